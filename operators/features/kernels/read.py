"""The value of an aggregate over one window of one key's cells."""

import math
from typing import Any

import numpy as np

from adloom.kernels.intrinsics import pointer_to
from adloom.kernels.jit import inlined
from adloom.operators.features.kernels.layout import (
    COUNT,
    DECAYED,
    DISTINCT,
    EPOCH,
    KIND,
    LAST,
    LATEST,
    MIN,
    MOMENTS,
    SIZE,
    SKETCH,
    SUM,
    UNIT,
    WIDTH,
)
from adloom.operators.features.kernels.words import NULL, Pointer, as_float, count_below, number

_DISTINCT_RUN = 128
_SEARCHED = 32  # cells; fewer are added up sooner than a window's start is found among them


@inlined
def read(store: Pointer, cells: Pointer, length: int, since: int, time: int, mean: bool) -> Any:
    """The aggregate of the cells from `since` on, for a query at `time`."""
    kind, width = store[KIND], store[WIDTH]
    if kind == COUNT:
        return read_count(cells, length, since, store[UNIT] - 1)
    if kind == DISTINCT:
        return _distinct(cells, length, since)
    if length and cells[0] < since:
        expired = count_below(cells, width, length, since)
        cells, length = pointer_to(cells, expired * width), length - expired
    if length == 0:
        return 0 if kind == SUM and not mean else NULL
    if kind == LATEST:
        return time - (cells[0] - EPOCH)
    if kind == LAST:
        return cells[(length - 1) * width + 1]

    mask, count = store[UNIT] - 1, 0
    for i in range(length):
        count += cells[i * width] & mask
    result = 0.0
    for i in range(length):
        cell = pointer_to(cells, i * width)
        value = as_float(cell[1])
        if kind == SUM:
            result += value
        elif kind == MOMENTS:
            result += (value - as_float(cells[1])) * (cell[0] & mask)
        elif kind == DECAYED:
            result += value * np.exp2((cell[2] - time) / store[SIZE])
        elif i == 0 or (value < result) == (kind == MIN):
            result = value
    if kind == MOMENTS:
        return _deviation(cells, length, mask, count, as_float(cells[1]) + result / count)
    return number(result / count if mean else result)


@inlined
def read_count(cells: Pointer, length: int, since: int, mask: int) -> int:
    count, first = 0, count_below(cells, 1, length, since) if length > _SEARCHED and cells[0] < since else 0
    for i in range(first, length):
        count += cells[i] & mask if cells[i] >= since else 0
    return count


@inlined
def read_newest(cells: Pointer, length: int, since: int, most: int, items: Pointer) -> int:
    """Write the values of `last` from `since` on, newest first. Returns their number."""
    count = 0
    while count < min(length, most) and cells[3 * (length - 1 - count)] >= since:
        items[count] = cells[3 * (length - 1 - count) + 1]
        count += 1
    return count


@inlined
def _deviation(cells: Pointer, length: int, mask: int, count: int, mean: float) -> int:
    squares = 0.0
    for i in range(length):
        gap = as_float(cells[3 * i + 1]) - mean
        squares += as_float(cells[3 * i + 2]) + gap * gap * (cells[3 * i] & mask)
    return number(math.sqrt(squares / (count - 1)))


@inlined
def _distinct(cells: Pointer, length: int, since: int) -> Any:
    found = 0
    for start in range(0, length, _DISTINCT_RUN):  # counted a run at a time, in a loop that is vectorised
        run, before = pointer_to(cells, 2 * start), found
        for i in range(min(_DISTINCT_RUN, length - start)):
            found += run[2 * i] >= since
        if found >= SKETCH:
            while before + (run[0] >= since) < SKETCH:
                run, before = pointer_to(run, 2), before + (run[0] >= since)
            return estimate_distinct(run[1])
    return found


@inlined
def estimate_distinct(hash_: int) -> Any:
    """From the last hash of a full sketch: the k-th smallest of n lies near k / n of their range."""
    return max(SKETCH, np.int64((SKETCH - 1) * 2.0**63 / hash_ + 0.5))
