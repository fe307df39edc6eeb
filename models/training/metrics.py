"""Ranking metrics, and the calibration of probabilities."""

from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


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


class Calibration(msgspec.Struct, frozen=True):
    """Platt scaling: a probability is sigmoid(scale * logit + shift)."""

    scale: float = 1.0
    shift: float = 0.0


def ranking_metrics(probabilities: Array, labels: Array) -> RankingMetrics:
    labels = labels.astype(bool)
    rows, positives = len(labels), int(labels.sum())
    if positives in (0, rows):
        return RankingMetrics(rows, positives)
    entropy = log_loss(np.full(rows, positives / rows), labels)
    return RankingMetrics(
        rows,
        positives,
        auc(probabilities, labels),
        log_loss(probabilities, labels) / entropy,
        float(probabilities.sum(dtype=np.float64) / positives),
    )


def auc(scores: Array, labels: Array) -> float:
    """The chance that a positive outscores a negative, with ties as half."""
    _, level = np.unique(scores, return_inverse=True)
    positives = np.bincount(level, labels)
    negatives = np.bincount(level) - positives
    return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))


def log_loss(probabilities: Array, labels: Array) -> float:
    given = np.where(labels, probabilities, 1 - probabilities.astype(np.float64))
    return float(-np.log(given.clip(1e-7)).mean())


def calibrate(logits: Array, labels: Array) -> Calibration:
    """Platt scaling, by Newton's method. A weak pull towards no change keeps a few labels from ruling it."""
    design = np.stack([logits.astype(np.float64), np.ones(len(logits))], 1)
    start = np.array([1.0, 0.0])
    pull = np.diag([10.0, 1.0])
    fitted = start
    for _ in range(100):
        p = 0.5 + 0.5 * np.tanh(design @ fitted / 2)
        gradient = design.T @ (p - labels) + pull @ (fitted - start)
        step = np.linalg.solve(design.T * (p * (1 - p)) @ design + pull, gradient)
        fitted = fitted - step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-8:
            break
    return Calibration(float(fitted[0]), float(fitted[1]))
