"""Rounding vectors to int8. It is compiled because a request would spend longer on NumPy's many calls."""

from collections.abc import Sequence

import numpy as np

from adloom.kernels.jit import compiled, inlined
from adloom.models.interface import ExpertQuery
from adloom.operators.index.layout import LINE, ROWS, Queries, round_up

LARGEST = np.float32(1e9)  # inputs are clipped to this, so that no score overflows
LEAST_SCALE = 1e-15  # products of smaller ones are denormal, and slow


def finite(values: np.ndarray) -> np.ndarray:
    """Float32, with NaN as 0 and huge values clipped."""
    cleaned = np.array(values, np.float32, order="C")
    _clean(cleaned.reshape(-1))
    return cleaned


def quantize(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes from -127 to 127, and a scale, for each vector along the last axis."""
    *shape, dim = vectors.shape
    codes, scales = np.zeros((*shape, round_up(dim, LINE)), np.int8), np.zeros(shape, np.float32)
    _round(finite(vectors).reshape(-1, dim), codes.reshape(-1, codes.shape[-1]), scales.reshape(-1))
    return codes, scales


def quantize_queries(queries: Sequence[ExpertQuery]) -> Queries:
    weights, offsets = (np.array(part, np.float32) for part in zip(*queries, strict=True))
    count, rows, dim = weights.shape
    shape = count, 2, round_up(rows // 2, ROWS)
    codes = np.zeros((*shape, round_up(dim, LINE)), np.int8)
    rounded = Queries(codes, np.empty(shape, np.float32), np.empty(shape, np.float32), rows // 2)
    _round_queries(weights, offsets, *rounded)
    return rounded


@compiled
def _clean(values: np.ndarray) -> None:
    for at in range(len(values)):
        values[at] = _finite(values[at])


@compiled
def _round(vectors: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    for row in range(len(vectors)):
        scales[row] = _round_one(vectors[row], codes[row])


@compiled
def _round_queries(
    weights: np.ndarray,
    given: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    experts: int,
) -> None:
    for request, half, expert in np.ndindex(scales.shape):
        row = half * experts + min(expert, experts - 1)
        vector = weights[request, row]
        for at in range(len(vector)):
            vector[at] = _finite(vector[at])
        scales[request, half, expert] = _round_one(vector, codes[request, half, expert])
        offsets[request, half, expert] = _finite(given[request, row])


@inlined
def _finite(value: np.float32) -> np.float32:
    return max(-LARGEST, min(value, LARGEST)) if value == value else np.float32(0)


@inlined
def _round_one(vector: np.ndarray, codes: np.ndarray) -> np.float32:
    """Write the codes, which start as zeros, and return the scale."""
    largest = np.float32(0)
    for at in range(len(vector)):
        largest = max(largest, abs(vector[at]))
    step = largest / np.float32(127)
    if step < LEAST_SCALE:
        return np.float32(0)
    length = along = np.float32(0)
    for at in range(len(vector)):
        exact = vector[at] / step
        codes[at] = rounded = np.rint(exact)
        length, along = length + exact * exact, along + exact * rounded
    # An ad ranks high for queries that point its way, so the scale leaves no error in that direction.
    return step * (length / along)
