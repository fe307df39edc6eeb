"""The most that any ad within a ball can score, for 64 balls at a time.

Within a ball of radius r, an expert's logit is at most the centre's plus r times the length of its row. A
gate moves by at most r times its row's distance from the mean gate row, since a softmax ignores what all
gates share. The mixture is greatest when the experts above some logit have their greatest weights and the
rest their least. Every step leaves room for rounding, so a bound holds for the scores as computed.
"""

import math
from typing import Any

import numpy as np

from adloom.kernels.intrinsics import pointer_to
from adloom.kernels.jit import compiled, inlined, outlined
from adloom.kernels.simd import LEAST_EXPONENT, at_least, exp, makers, maximum, minimum, store
from adloom.operators.index.dots import PACKED, dots, pack
from adloom.operators.index.lanes import where_at_least
from adloom.operators.index.layout import ROWS, WORD, Balls
from adloom.operators.index.scan import PackedQueries, Scratch

splat, load = makers(WORD)

_ROUNDING = 4e-6  # over 30 roundings of a float32
_LEAST_WEIGHT = 2.0 ** (LEAST_EXPONENT + 1)  # `exp` may give this much for anything less


@compiled
def measure_rows(codes: np.ndarray, requests: PackedQueries, lengths: np.ndarray) -> None:
    """For each request: how far a unit of distance can move each logit and gate, then the gates' rounding.

    That is so much for each unit of a vector's length, and so much besides.
    """
    _, _, padded, dim = codes.shape
    for request in range(len(codes)):
        first, own, longest, largest = 2 * padded * request, lengths[request], 0.0, 0.0
        own[:] = 0
        for column in range(dim):
            mean = 0.0
            for expert in range(requests.experts):
                scale = np.float64(requests.scales[first + padded + expert])
                mean += codes[request, 1, expert, column] * scale / requests.experts
            for expert in range(padded):
                logit = codes[request, 0, expert, column] * np.float64(requests.scales[first + expert])
                gate = codes[request, 1, expert, column] * np.float64(
                    requests.scales[first + padded + expert]
                )
                own[expert] += logit * logit
                own[padded + expert] += (gate - mean) * (gate - mean)
        for row in range(2 * padded):
            own[row] = math.sqrt(own[row])
        for row in range(first + padded, first + 2 * padded):
            longest = max(longest, requests.scales[row] * 127 * math.sqrt(dim))
            largest = max(largest, abs(requests.offsets[row]))
        own[2 * padded], own[2 * padded + 1] = _ROUNDING * longest, _ROUNDING * (largest + 4)


@outlined
def bound(
    balls: Balls,
    first: int,
    following: int,
    requests: PackedQueries,
    request: int,
    lengths: np.ndarray,
    share: float,
    cutoff: float,
    scratch: Scratch,
) -> None:
    """Write to `scratch.bounds` those of the balls from `first`, each shrunk to a `share` of its radius.

    The gates are left out if the logits alone put every ball under `cutoff`.
    """
    values, least, experts = scratch.values, scratch.least, requests.experts
    padded, dim = requests.weights.shape[2], balls.codes.shape[1]
    row, gates = 2 * padded * request, padded * WORD
    for part in range(0, WORD, PACKED):
        pack(scratch.block, part, balls.codes, first + part, None, 0)
    scale, bias, radius = (
        load(balls.scales, first),
        load(balls.biases, first),
        load(balls.radii, first) * share,
    )
    for half in range(2):
        ahead = pointer_to(balls.codes, (following + half * WORD // 2) * dim)
        for at in range(half * padded, (half + 1) * padded, ROWS):
            dots(values, at * WORD, scratch.block, requests.weights, requests.starts, row + at, ahead)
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

    longest = scale * (127 * math.sqrt(dim)) + radius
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
