"""The metric that balls are round in.

For any invertible M, a query u gains at most |u M^-1| |d M| from a step d. That is far less than |u| |d| if M
shrinks the directions in which neighbouring ads differ but queries seldom point. A metric is M and its
inverse as float32 [2, d, d]. Both are symmetric, and M makes no vector longer.
"""

import math
from typing import Any

import numpy as np

from adloom.kernels.jit import compiled, inlined
from adloom.kernels.simd import makers, store
from adloom.operators.index.lanes import total
from adloom.operators.index.layout import LINE, Ads

splat, load = makers(LINE)

FOR_ADS, FOR_QUERIES = 0, 1
MOST_STRETCH = 16  # of a query: it limits what rounding, or a sample that misleads, can cost
_DOUBT = 0.02  # every direction is taken to have this much of the mean spread besides its own
MARGIN = 1.001  # for rounding in a length


def plain_metric(dim: int) -> np.ndarray:
    return np.stack([np.eye(dim, dtype=np.float32)] * 2)


def fitted_metric(queries: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The best M for queries and steps like these.

    Its square is the geometric mean of the queries' second moments and the inverse of the steps'.
    """
    if not (queries.any() and steps.any()):
        return plain_metric(queries.shape[1])
    root = _power(_moments(steps), 0.5)
    inverse = np.linalg.inv(root)
    squares, axes = np.linalg.eigh(inverse @ _power(root @ _moments(queries) @ root, 0.5) @ inverse)
    weights = np.maximum(np.sqrt(squares / squares[-1]), 1 / MOST_STRETCH)
    return np.array([axes * weights @ axes.T, axes / weights @ axes.T], np.float32)


def slack(metric: np.ndarray, queries: np.ndarray, steps: np.ndarray) -> float:
    """How far a typical bound lies above its centre's score."""
    pairs = (steps, metric[FOR_ADS]), (queries, metric[FOR_QUERIES])
    return math.prod(float(np.linalg.norm(np.einsum("ij,jk", *pair), axis=1).mean()) for pair in pairs)


def _moments(rows: np.ndarray) -> np.ndarray:
    moments = np.einsum("ij,ik", rows, rows, dtype=np.float64)
    shares: np.ndarray = moments / moments.diagonal().mean() + _DOUBT * np.eye(len(moments))
    return shares


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    values, axes = np.linalg.eigh(matrix)
    return np.asarray(axes * values**power @ axes.T)


@compiled
def transform(ads: Ads, metric: np.ndarray, points: np.ndarray) -> None:
    """Write each ad's vector times M at the start of its row of `points`."""
    for row in range(len(points)):
        codes = ads.codes[row]
        for column in range(0, len(codes), LINE):
            store(points[row], column, _times(codes, ads.scales[row], codes, 0, metric[FOR_ADS], column))


@inlined
def distance(left: np.ndarray, scale: float, right: np.ndarray, other: float, matrix: np.ndarray) -> float:
    """The length of `(left * scale - right * other) @ matrix`, rounded up."""
    squares = splat(0.0)
    for column in range(0, len(left), LINE):
        part = _times(left, scale, right, other, matrix, column)
        squares = squares + part * part
    return math.sqrt(total(squares)) * MARGIN


@inlined
def _times(
    left: np.ndarray, scale: float, right: np.ndarray, other: float, matrix: np.ndarray, column: int
) -> Any:
    sums = splat(0.0)
    for row in range(len(left)):
        at = np.uint64(row)
        gap = np.float32(left[at]) * np.float32(scale) - np.float32(right[at]) * np.float32(other)
        sums = sums + load(matrix, row * len(left) + column) * gap
    return sums
