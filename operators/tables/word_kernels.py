"""A catalogue column's rows as words, each in one call.

Integers are stored as narrow as their values allow. They come here as bytes, so that a column that widens
compiles nothing while requests wait.
"""

import math
from typing import Any

import numpy as np

from adloom.kernels.intrinsics import items_at, pointer_to
from adloom.kernels.jit import compiled
from adloom.schemas.rows import NULL


@compiled
def take_integers(values: Any, width: int, rows: Any, offset: Any, words: Any) -> None:
    """Each row's integer of `width` bytes, plus `offset`."""
    at, last = pointer_to(values, 0), len(values) // width - 1
    for i, row in enumerate(rows):
        row = min(row, last)
        if width == 1:
            words[i] = items_at(at, np.int8)[row] + offset
        elif width == 2:
            words[i] = items_at(at, np.int16)[row] + offset
        elif width == 4:
            words[i] = items_at(at, np.int32)[row] + offset
        else:
            words[i] = items_at(at, np.int64)[row] + offset


@compiled
def take_numbers(values: Any, width: int, is_float: bool, valid: Any, rows: Any, words: Any) -> None:
    """A column that never held a value has only its null row, which then stands for all."""
    take_integers(values, width, rows, np.int64(0), words)
    for i, row in enumerate(rows):
        word, is_valid = words[i], valid[min(row, len(valid) - 1)]
        if is_float:
            number = np.int64(word).view(np.float64) if width == 8 else np.int32(word).view(np.float32)
            word, is_valid = np.float64(number + 0.0).view(np.int64), is_valid & math.isfinite(number)
        words[i] = word if is_valid else NULL
