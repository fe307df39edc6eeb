"""Fitting a retriever's live terms, and the weights of the rest of it beside them.

It is a softmax regression on clicks that the network has not learnt. On those that it has, its ads' own
biases would seem to know the future. Clicks tell what was shown as much as what was liked, and a score
that follows what was shown brings the same ads for ever. So the fit is bounded in three ways: by each
feature's direction, by `_LEAST_TOWERS` and by `_WIDEST`.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adloom.models.live import LiveTerm, live_bias

_KNOTS = 9
_PULL = 2.0  # the precision of a prior that leaves the network's score as it is
# Their weight. Their errors differ by request and the ranker mends them, where a bias errs for everyone.
_LEAST_TOWERS = 0.7
# The score adds to the log of a bid, and no term shows that one ad is worth over ten times another.
_WIDEST = math.log(10)


class Choices(NamedTuple):
    """Some clicks, each with its ad first and then rivals drawn at its moment. All are [clicks, ads]."""

    scores: Tensor  # of the experts
    biases: Tensor
    log_chances: Tensor  # of being drawn
    values: Mapping[str, Tensor]  # by feature


class LiveFit(NamedTuple):
    scales: tuple[float, float]  # of the experts' score and of the bias
    terms: tuple[LiveTerm, ...]
    shift: float  # restores a clicked ad's mean score, once the first scale is undone


def fit_live_terms(choices: Choices, directions: Mapping[str, int], most: int) -> LiveFit:
    """Terms for the best of the features in `directions`. One rises at 1, falls at -1 and is free at 0."""
    knots = {name: own for name in directions if len(own := _knots(choices.values[name])) > 1}
    if len(knots) > most:
        alone = {name: _fit(choices, {name: own}, directions)[1] for name, own in knots.items()}
        knots = {name: knots[name] for name in sorted(alone, key=alone.__getitem__)[:most]}
    if not knots:
        return LiveFit((1, 1), (), 0)
    weights, _ = _fit(choices, knots, directions)
    # The rest is put in units of the towers' score, though the bias never grows by that.
    towers = max(float(weights[0]), _LEAST_TOWERS)
    bias, ramps = float(weights[1]) / max(towers, 1), weights[2:] / towers
    live = live_bias(_terms(knots, ramps), [choices.values[name].numpy() for name in knots])
    shift = (1 - bias) * float(choices.biases[:, 0].mean()) - float(live[:, 0].mean())
    shrink = _WIDEST / max(float(np.ptp(live)), _WIDEST)  # of everything, so that the order of ads stays
    terms = tuple(term for term in _terms(knots, shrink * ramps) if any(term.heights))
    return LiveFit((shrink, shrink * bias), terms, shift)


def _terms(knots: Mapping[str, Tensor], weights: Tensor) -> tuple[LiveTerm, ...]:
    """A feature has a weight for the ramp between each two knots, and a last one for a null."""
    terms = []
    for (name, own), part in zip(knots.items(), weights.split([*map(len, knots.values())]), strict=True):
        heights = [0, *part[:-1].cumsum(0).tolist()]
        missing = min(max(float(part[-1]), min(heights)), max(heights))  # it often means never shown
        terms.append(LiveTerm(name, own.tolist(), heights, missing))
    return tuple(terms)


def _knots(values: Tensor) -> Tensor:
    """Quantiles of the clicked ads' values, and the least and the greatest of all."""
    clicked, finite = (each[each.isfinite()].numpy() for each in (values[:, 0], values))
    if not len(clicked):
        return values.new_zeros(0)
    # A count is mostly 0, 1 or 2, and those steps matter as much as the long tail's.
    levels = np.linspace(0, 1, _KNOTS - 1)[1:-1]
    inner = np.quantile(clicked, levels, method="nearest")
    least = np.unique(finite)[:2]
    return torch.from_numpy(np.unique([*least, *inner, finite.max()]))


def _fit(
    choices: Choices, knots: Mapping[str, Tensor], directions: Mapping[str, int]
) -> tuple[Tensor, float]:
    """The weights of the score, the bias and each ramp, by projected Newton steps, and their loss."""
    columns, allowed = [choices.scores[..., None], choices.biases[..., None]], [0, 0]
    for name, own in knots.items():
        values = choices.values[name][..., None]
        columns += [((values - own[:-1]) / own.diff()).clamp_(0, 1).nan_to_num_(), values.isnan()]
        allowed += [directions[name]] * (len(own) - 1) + [0]
    design, signs = torch.cat(columns, -1), torch.tensor(allowed)
    design -= design[:, :1].clone()  # so the clicked ad's logit is 0
    offsets = choices.log_chances[:, :1] - choices.log_chances
    start = torch.zeros(design.shape[-1])
    start[:2] = 1

    def loss(weights: Tensor) -> float:
        fit = (design @ weights + offsets).logsumexp(1).sum()
        return float(fit + _PULL / 2 * (weights - start).square().sum())

    def projected(weights: Tensor) -> Tensor:
        return weights.masked_fill(weights * signs < 0, 0)

    weights, least = start, loss(start)
    for _ in range(50):
        shares = (design @ weights + offsets).softmax(1)
        means = (shares[:, None] @ design)[:, 0]
        spread = ((design - means[:, None]) * shares.sqrt_()[..., None]).flatten(0, 1)
        slope = means.sum(0) + _PULL * (weights - start)
        is_free = (weights != 0) | (slope * signs <= 0)
        curvature = (spread.T @ spread).double() * is_free.outer(is_free) + _PULL * torch.eye(len(start))
        step = torch.linalg.solve(curvature, (slope * is_free).double()).float()
        while (found := loss(projected(weights - step))) > least and step.abs().max() > 1e-4:
            step /= 2
        weights, gain, least = projected(weights - step), least - found, found
        if not gain > 0.01:
            break
    return weights, least
