"""The reading of an Arrow batch into a frame, through Arrow's C data interface."""

from typing import Any

import numpy as np

from adloom.kernels.hashing import _finish, _words
from adloom.kernels.intrinsics import items_at, pointer_to
from adloom.kernels.jit import compiled, inlined, outlined
from adloom.operators.features.kernels.frames import ARENA, ARENA_ROOM, ARENA_TOP, column
from adloom.operators.features.kernels.words import LIST_BITS, NULL, Pointer, Words, choose, number, words_at

# How a column is read.
ABSENT, BOOL, INT32, INT64, FLOAT32, FLOAT64, STRING, STRINGS = range(8)

# The words of a `struct ArrowArray`.
_LENGTH, _NULL_COUNT, _OFFSET, _BUFFERS, _CHILDREN = 0, 1, 2, 5, 6


@compiled
def read_batch(batch_address: int, sources: Words, frame: Words, first_row: int, scratch: Any) -> bool:
    """Each source is a slot, a column's number and how it is read. False if the arena is too small."""
    batch = words_at(batch_address)
    rows = batch[_LENGTH]
    for i in range(len(sources)):
        words, kind = pointer_to(column(frame, sources[i, 0])[0], first_row), sources[i, 2]
        if kind == ABSENT:
            for row in range(rows):
                words[row] = NULL
            continue
        array = _child(batch, sources[i, 1])
        first = array[_OFFSET]
        if kind != STRINGS:
            _read(array, kind, first, rows, words, scratch)
            continue
        bounds, top = pointer_to(items_at(_buffer(array, 1), np.int32), first), frame[ARENA_TOP]
        count, items = np.int64(bounds[rows] - bounds[0]), _child(array, 0)
        if top + count > frame[ARENA_ROOM]:
            return False
        _read(
            items,
            np.int64(STRING),
            items[_OFFSET] + bounds[0],
            count,
            pointer_to(words_at(frame[ARENA]), top),
            scratch,
        )
        for row in range(rows):
            words[row] = top + bounds[row] - bounds[0] << LIST_BITS | bounds[row + 1] - bounds[row]
        _set_nulls(array, first, rows, words)
        frame[ARENA_TOP] = top + count
    return True


@inlined
def _child(array: Pointer, index: int) -> Pointer:
    return words_at(words_at(array[_CHILDREN])[index])


@inlined
def _buffer(array: Pointer, index: int) -> Any:
    return words_at(array[_BUFFERS])[index]


@inlined
def _bit(bits: int, at: int) -> Any:
    return items_at(bits, np.uint8)[at >> 3] >> (at & 7) & 1


@outlined
def _read(array: Pointer, kind: Any, first: int, count: Any, words: Pointer, scratch: Any) -> None:
    data = _buffer(array, 1)
    if kind == STRING and count:
        bounds, text = pointer_to(items_at(data, np.int32), first), items_at(_buffer(array, 2), np.uint8)
        hash_run(bounds, text, count, np.uint64(0), items_at(words, np.uint64), scratch)
    elif kind == INT64:
        for i in range(count):
            words[i] = words_at(data)[first + i]
    elif kind == INT32:
        for i in range(count):
            words[i] = items_at(data, np.int32)[first + i]
    elif kind == FLOAT64:
        for i in range(count):
            words[i] = number(items_at(data, np.float64)[first + i])
    elif kind == FLOAT32:
        for i in range(count):
            words[i] = number(np.float64(items_at(data, np.float32)[first + i]))
    else:
        for i in range(count):
            words[i] = _bit(data, first + i)
    _set_nulls(array, first, count, words)


@inlined
def _set_nulls(array: Pointer, first: int, count: int, words: Pointer) -> None:
    valid = _buffer(array, 0)
    if valid and array[_NULL_COUNT]:
        for i in range(count):
            words[i] = choose(_bit(valid, first + i) == 1, words[i], NULL)


@inlined
def hash_run(offsets: Any, data: Any, count: int, seed: Any, hashes: Any, tails: Any) -> None:
    """Whole words a string at a time, then the last few bytes of many in a loop that has no branch."""
    size = np.int64(offsets[count])
    for first in range(0, count, len(tails)):
        states, bounds, rows = (
            pointer_to(hashes, first),
            pointer_to(offsets, first),
            min(len(tails), count - first),
        )
        for row in range(rows):
            states[row], tails[row] = _words(
                data, size, np.int64(bounds[row]), np.int64(bounds[row + 1]), seed
            )
        for row in range(rows):
            states[row] = _finish(states[row], tails[row])
