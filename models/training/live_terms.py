"""Fitting a retriever's live terms, and how far to trust the rest of it beside them.

It is a softmax regression on clicks that the network has not learnt. On those that it has, its ads' own
biases would seem to know the future.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adloom.models.live import LiveTerm

MAX_TERMS = 8
_KNOTS = 9
_PULL = 2.0  # the precision of a prior that leaves the network's score as it is
_LEAST_SCALE = 0.05


class Choices(NamedTuple):
    """Some clicks, each with its ad first and then rivals drawn at its moment. All are [clicks, ads]."""

    scores: Tensor  # of the experts
    biases: Tensor
    log_chances: Tensor  # of being drawn
    values: Mapping[str, Tensor]  # by feature


class LiveFit(NamedTuple):
    score_scale: float
    bias_scale: float
    terms: list[LiveTerm]


def fit_live_terms(choices: Choices) -> LiveFit:
    knots = {name: own for name, values in choices.values.items() if len(own := _knots(values)) > 1}
    if len(knots) > MAX_TERMS:
        alone = {name: _fit(choices, {name: own})[1] for name, own in knots.items()}
        knots = {name: knots[name] for name in sorted(alone, key=alone.__getitem__)[:MAX_TERMS]}
    if not knots:
        return LiveFit(1, 1, [])
    weights, _ = _fit(choices, knots)
    scales, *parts = weights.split([2, *map(len, knots.values())])
    terms = [
        LiveTerm(name, own.tolist(), [0, *part[:-1].cumsum(0).tolist()], float(part[-1]))
        for (name, own), part in zip(knots.items(), parts, strict=True)
    ]
    return LiveFit(max(float(scales[0]), _LEAST_SCALE), float(scales[1]), terms)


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


def _fit(choices: Choices, knots: Mapping[str, Tensor]) -> tuple[Tensor, float]:
    """The weights of the two scales and of each ramp, by Newton's method, and their loss."""
    columns = [choices.scores[..., None], choices.biases[..., None]]
    for name, own in knots.items():
        values = choices.values[name][..., None]
        columns += [((values - own[:-1]) / own.diff()).clamp_(0, 1).nan_to_num_(), values.isnan()]
    design = torch.cat(columns, -1)
    design -= design[:, :1].clone()  # so the clicked ad's logit is 0
    offsets = choices.log_chances[:, :1] - choices.log_chances
    start = torch.zeros(design.shape[-1])
    start[:2] = 1

    def loss(weights: Tensor) -> float:
        fit = (design @ weights + offsets).logsumexp(1).sum()
        return float(fit + _PULL / 2 * (weights - start).square().sum())

    weights, least = start, loss(start)
    for _ in range(30):
        shares = (design @ weights + offsets).softmax(1)
        means = (shares[:, None] @ design)[:, 0]
        spread = ((design - means[:, None]) * shares.sqrt_()[..., None]).flatten(0, 1)
        curvature = (spread.T @ spread).double() + _PULL * torch.eye(len(start))
        step = torch.linalg.solve(curvature, (means.sum(0) + _PULL * (weights - start)).double()).float()
        while (found := loss(weights - step)) > least and step.abs().max() > 1e-4:
            step /= 2
        weights, gain, least = weights - step, least - found, found
        if not gain > 0.1:
            break
    return weights, least
