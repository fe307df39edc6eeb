"""The most that any ad within a ball can score, for 64 balls at a time.

Within a ball of radius r, an expert's logit is at most the centre's plus r times the length of its row. A
gate moves by at most r times its row's distance from the mean gate row, since a softmax ignores what all
gates share. The mixture is greatest when the experts above some logit have their greatest weights and the
rest their least. Every step leaves room for rounding, so a bound holds for the scores as computed.
"""

import math
from typing import Any

import numpy as np

from adloom.kernels.intrinsics import items_at, pointer_to, prefetch
from adloom.kernels.jit import inlined, outlined
from adloom.kernels.simd import LEAST_EXPONENT, at_least, exp, makers, maximum, minimum, store
from adloom.operators.index.dots import PACKED, dots, pack
from adloom.operators.index.lanes import where_at_least
from adloom.operators.index.layout import LINE, ROWS, WORD, Balls
from adloom.operators.index.metric import FOR_QUERIES, MOST_STRETCH, distance
from adloom.operators.index.scan import PackedQueries, Scratch

splat, load = makers(WORD)
_, load_run = makers(PACKED)

RUNS = WORD // PACKED  # the 64 balls are this many runs of neighbours

_ROUNDING = 4e-6  # over 30 roundings of a float32
_LEAST_WEIGHT = 2.0 ** (LEAST_EXPONENT + 1)  # `exp` may give this much for anything less


@inlined
def measure_rows(
    codes: np.ndarray,
    metric: np.ndarray,
    requests: PackedQueries,
    request: int,
    lengths: np.ndarray,
    mean: np.ndarray,
) -> None:
    """How far a unit of distance can move each of a request's logits and gates, then the gates' rounding.

    That is so much for each unit of a vector's length, and so much besides.
    """
    _, padded, dim = codes.shape
    first, longest, largest = 2 * padded * request, 0.0, 0.0
    mean[:] = 0
    for expert in range(requests.experts):
        row = first + padded + expert
        for column in range(np.uint64(dim)):
            mean[column] += codes[1, expert, column] * requests.scales[row]
        longest = max(longest, requests.scales[row] * 127 * math.sqrt(dim))
        largest = max(largest, abs(requests.offsets[row]))
    for half in range(2):
        for expert in range(requests.experts):
            scale, share = requests.scales[first + half * padded + expert], half / requests.experts
            lengths[half * padded + expert] = distance(
                codes[half, expert], scale, mean, share, metric[FOR_QUERIES]
            )
    lengths[2 * padded], lengths[2 * padded + 1] = _ROUNDING * longest, _ROUNDING * (largest + 4)


@outlined
def bound(
    balls: Balls, requests: PackedQueries, request: int, lengths: np.ndarray, cutoff: float, scratch: Scratch
) -> None:
    """Write to `scratch.bounds` those of the balls that `scratch.runs` names, and fetch the next.

    The gates are left out if the logits alone put every ball under `cutoff`.
    """
    values, least, experts = scratch.values, scratch.least, requests.experts
    padded, dim = requests.weights.shape[2], balls.codes.shape[1]
    row, gates, cached = 2 * padded * request, padded * WORD, items_at(pointer_to(scratch.block, 0), np.int8)
    for run in range(RUNS):
        first, following = scratch.runs[run], scratch.runs[RUNS + run]
        for at in range(following * dim, (following + PACKED) * dim, LINE):
            prefetch(balls.codes, at)
        pack(scratch.block, run * PACKED, balls.codes, first, None, 0)
        _move(balls.scales, first, following, scratch.scales, run)
        _move(balls.biases, first, following, scratch.biases, run)
        _move(balls.radii, first, following, scratch.radii, run)
    scale, bias, radius = load(scratch.scales, 0), load(scratch.biases, 0), load(scratch.radii, 0)
    for half in range(2):
        for at in range(half * padded, (half + 1) * padded, ROWS):
            dots(values, at * WORD, scratch.block, requests.weights, requests.starts, row + at, cached)
        if half:
            break
        top = splat(-np.inf)
        for expert in range(experts):
            product = load(values, expert * WORD) * requests.scales[row + expert] * scale
            logit = (product + radius * lengths[expert]) + requests.offsets[row + expert]
            store(values, expert * WORD, logit)
            top = maximum(top, logit)
        store(scratch.bounds, 0, top + bias)
        if experts == 1 or not at_least(top + bias, cutoff):
            return

    longest = scale * (127 * math.sqrt(dim)) + radius * MOST_STRETCH
    rounding, highest = longest * lengths[2 * padded] + lengths[2 * padded + 1], splat(-np.inf)
    for expert in range(experts):
        at = row + padded + expert
        gate = load(values, gates + expert * WORD) * requests.scales[at] * scale + requests.offsets[at]
        slack = radius * lengths[padded + expert] + rounding
        store(values, gates + expert * WORD, gate + slack)
        store(least, expert * WORD, gate - slack)
        highest = maximum(highest, gate + slack)
    for at in range(0, experts * WORD, WORD):
        store(values, gates + at, exp(load(values, gates + at) - highest))
        store(least, at, maximum(exp(load(least, at) - highest) - _LEAST_WEIGHT, 0.0))
    store(scratch.bounds, 0, minimum(_best_mixture(values, least, gates, experts), top) + bias)


@inlined
def _move(column: np.ndarray, first: int, following: int, lanes: np.ndarray, run: int) -> None:
    prefetch(column, following)
    store(lanes, run * PACKED, load_run(column, first))


@inlined
def _best_mixture(values: np.ndarray, least: np.ndarray, gates: int, experts: int) -> Any:
    best, largest = splat(-np.inf), splat(0.0)
    for pivot in range(0, experts * WORD, WORD):
        level = load(values, pivot)
        weights = mixed = splat(0.0)
        for at in range(0, experts * WORD, WORD):
            logit = load(values, at)
            weight = where_at_least(logit, level, load(values, gates + at), load(least, at))
            weights, mixed = weights + weight, mixed + weight * logit
        best, largest = maximum(best, mixed / weights), maximum(largest, maximum(level, level * -1.0))
    return best + (largest * (_ROUNDING * experts) + 1e-20)
