"""Rounding vectors to int8. It is compiled because a request would spend longer on NumPy's many calls."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from adloom.kernels.jit import compiled
from adloom.models.interface import ExpertQuery
from adloom.operators.index.layout import LINE, ROWS, Queries, round_up

_LARGEST = np.float32(1e9)  # inputs are clipped to this, so that no score overflows
_LEAST_SCALE = 1e-15  # products of smaller ones are denormal, and slow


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
    experts = len(queries[0].offsets) // 2
    rows = _padded_rows(experts)
    codes, scales = quantize(np.array([query.weights for query in queries]).take(rows, 1))
    return Queries(
        codes, scales, finite(np.array([query.offsets for query in queries]).take(rows, 1)), experts
    )


@cache
def _padded_rows(experts: int) -> np.ndarray:
    padded = np.minimum(np.arange(round_up(experts, ROWS)), experts - 1)
    return np.stack([padded, padded + experts])


@compiled
def _clean(values: np.ndarray) -> None:
    for at in range(len(values)):
        value = values[at]
        values[at] = max(-_LARGEST, min(value, _LARGEST)) if value == value else np.float32(0)


@compiled
def _round(vectors: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    for row in range(len(vectors)):
        largest = np.float32(0)
        for at in range(vectors.shape[1]):
            largest = max(largest, abs(vectors[row, at]))
        step = largest / np.float32(127)
        if step < _LEAST_SCALE:
            continue
        length = along = np.float32(0)
        for at in range(vectors.shape[1]):
            exact = vectors[row, at] / step
            codes[row, at] = rounded = np.rint(exact)
            length, along = length + exact * exact, along + exact * rounded
        # An ad ranks high for queries that point its way, so the scale leaves no error in that direction.
        scales[row] = step * (length / along)
