"""Ranking metrics, and the calibration of probabilities."""

from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_EARLIER_CLICKS = 100.0  # an earlier calibration weighs as about so many


class RankingMetrics(msgspec.Struct, frozen=True):
    """The quality of predicted probabilities.

    `normalized_entropy` is log loss over the entropy of the rows' own rate, so below 1 beats a constant.
    `calibration` is predicted over observed positives. All are None unless both outcomes occur.
    """

    rows: int
    positives: int
    auc: float | None = None
    normalized_entropy: float | None = None
    calibration: float | None = None
    log_loss: float | None = None


class Calibration(msgspec.Struct, frozen=True):
    """Platt scaling: a probability is sigmoid(scale * logit + shift)."""

    scale: float = 1.0
    shift: float = 0.0


def ranking_metrics(probabilities: Array, labels: Array) -> RankingMetrics:
    labels = labels.astype(bool)
    rows, positives = len(labels), int(labels.sum())
    if positives in (0, rows):
        return RankingMetrics(rows, positives)
    entropy, loss = log_loss(np.full(rows, positives / rows), labels), log_loss(probabilities, labels)
    return RankingMetrics(
        rows,
        positives,
        auc(probabilities, labels),
        loss / entropy,
        float(probabilities.sum(dtype=np.float64) / positives),
        loss,
    )


def auc(scores: Array, labels: Array) -> float:
    """The chance that a positive outscores a negative, with ties as half."""
    _, level = np.unique(scores, return_inverse=True)
    positives = np.bincount(level, labels)
    negatives = np.bincount(level) - positives
    return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))


def log_loss(probabilities: Array, labels: Array) -> float:
    return float(log_losses(probabilities, labels).mean())


def log_losses(probabilities: Array, labels: Array) -> Array:
    given = np.where(labels, probabilities, 1 - probabilities.astype(np.float64))
    losses: Array = -np.log(given.clip(1e-7))
    return losses


def calibrate(logits: Array, labels: Array, earlier: Calibration | None = None) -> Calibration:
    """Platt scaling, by Newton's method. A weak pull towards no change keeps a few labels from ruling it.

    Given an `earlier` one, only its shift moves.
    """
    design = np.stack([logits.astype(np.float64), np.ones(len(logits))], 1)
    start = np.array([earlier.scale, earlier.shift] if earlier else [1.0, 0.0])
    pull = np.diag([1e12, _EARLIER_CLICKS] if earlier else [10.0, 1.0])

    def loss(at: np.ndarray) -> float:
        scaled = design @ at
        return float(
            (np.logaddexp(0, scaled) - labels * scaled).sum() + (at - start) @ pull @ (at - start) / 2
        )

    fitted = start
    for _ in range(100):
        p = 0.5 + 0.5 * np.tanh(design @ fitted / 2)
        gradient = design.T @ (p - labels) + pull @ (fitted - start)
        step = np.linalg.solve(design.T * (p * (1 - p)) @ design + pull, gradient)
        # With a few extreme logits, whole steps would swing past the best for ever.
        before = loss(fitted)
        while loss(fitted - step) > before and np.abs(step).max() >= 1e-8:
            step /= 2
        fitted = fitted - step
        if np.abs(step).max() < 1e-8:
            break
    return Calibration(float(fitted[0]), float(fitted[1]))
