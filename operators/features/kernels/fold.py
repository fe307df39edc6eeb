"""The fold of a run of events into one store, in two short passes that each keep the processor busy.

1. Ask early for the memory that later events will need, and apply the common cases, with no branch on which
   one an event is: that could not be predicted.
2. Give the events that are left to `update` or `update_tile`, which handle every case.

Two events of one cell are either both left or neither is, so sums are added in one order in any batching.

An item is an event under one key. `items` has each one's event and its key's row, and `columns` has the
events' stamps, their values, and the step from one value to the next.
"""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import items_at, pointer_to, prefetch
from adloom.kernels.jit import inlined, outlined
from adloom.operators.features.kernels.layout import (
    COLUMN,
    COUNT,
    DISTINCT,
    FIRST,
    FLOOR,
    HEAPS,
    HOP,
    KEYS,
    KIND,
    LATEST,
    LENGTH,
    MAX_TIME,
    OLDEST,
    SIDE,
    SUM,
    TOP,
    UNIT,
    WIDTH,
    entry_at,
    is_in_heap,
    order_of,
    start_of,
)
from adloom.operators.features.kernels.tiles import update_tile
from adloom.operators.features.kernels.update import update
from adloom.operators.features.kernels.words import (
    HIGHEST,
    NULL,
    Pointer,
    as_float,
    as_word,
    choose,
    choose_pointer,
    words_at,
)

RUN = 128  # items; the memory that they touch fits the first cache
AHEAD = 32  # items between asking for an entry and using it; so many rows past the last one must be 0
_CACHED_WORDS = 1 << 14  # a smaller array is soon in the cache anyway
_TOTAL, _OTHER = -2, -1  # a lifetime count, which seldom needs a block, and a kind that has no common case


@outlined
def apply_common(store: Pointer, columns: Any, items: Any, start: int, end: int, left: Pointer) -> int:
    """Pass 1. Lists in `left` the items that it leaves, and returns their number."""
    kind = store[KIND]
    for i in range(0 if start else AHEAD):
        prefetch(entry_at(store, items[1][i]), 0)
    if kind == COUNT and store[HOP] > MAX_TIME:
        return _apply(store, np.int64(_TOTAL), columns, items, start, end, left)
    if kind == COUNT:  # each call is compiled for its own kind
        return _apply(store, np.int64(COUNT), columns, items, start, end, left)
    if kind == SUM:
        return _apply(store, np.int64(SUM), columns, items, start, end, left)
    if kind == LATEST:
        return _apply(store, np.int64(LATEST), columns, items, start, end, left)
    return _apply(store, np.int64(_OTHER), columns, items, start, end, left)


@inlined
def _apply(store: Pointer, kind: Any, columns: Any, items: Any, start: int, end: int, left: Pointer) -> int:
    """An event starts a key, or joins its newest tile, or follows that in a block that has room."""
    (stamps, values, stride), (events, rows) = columns, items
    column, heap, side = words_at(store[COLUMN]), words_at(store[HEAPS + store[SIDE]]), store[SIDE]
    width = store[WIDTH] if kind == _OTHER else 2 if kind == SUM else 1
    if store[TOP] > _CACHED_WORDS:
        _fetch_cells(store, column, width, rows, start, end)
    else:
        for i in range(start + AHEAD, end + AHEAD if store[KEYS] > _CACHED_WORDS else 0):
            prefetch(column, rows[i] * width)
    most, floor, keys, oldest, count = np.uint64(store[UNIT] - 1), store[FLOOR], store[KEYS], HIGHEST, 0
    for i in range(start, end):
        stamp, entry = stamps[events[i]], pointer_to(column, rows[i] * width)
        if stamp < floor or (kind in (SUM, _OTHER) and values[events[i] * stride] == NULL):
            continue
        left[count] = i
        if kind == _OTHER:
            count += 1
            continue
        held = entry[0]
        keys, oldest = keys + (held == 0), min(oldest, stamp)
        if kind == LATEST:
            entry[0] = max(stamp, held)
            continue
        cell, newest, is_new = entry, held, held == 0
        if kind != _TOTAL:
            length, in_heap = held & LENGTH, is_in_heap(held, side)
            cell = choose_pointer(in_heap, pointer_to(heap, start_of(held) + (length - 1) * width), entry)
            newest = cell[0]
            follows = in_heap & (length >> order_of(held) == 0) & (newest < stamp)
            entry[0], cell, is_new = held + follows, pointer_to(cell, follows * width), is_new | follows
        newest = choose(is_new, stamp, newest)
        done = np.uint64(newest - stamp) < most
        cell[0] = newest + done
        if kind == SUM:
            total = as_float(choose(is_new, 0, cell[1])) + as_float(values[events[i] * stride])
            cell[1] = choose(done, as_word(total), cell[1])
        count += not done
    store[KEYS], store[OLDEST] = keys, min(store[OLDEST], oldest)
    return count


@inlined
def _fetch_cells(store: Pointer, column: Pointer, width: int, rows: Pointer, start: int, end: int) -> None:
    heap, is_searched = words_at(store[HEAPS + store[SIDE]]), store[KIND] == DISTINCT
    for i in range(start, end):
        prefetch(column, rows[i + AHEAD] * width)
        reference = min(column[rows[i] * width], 0)
        first = pointer_to(heap, start_of(reference))
        last = pointer_to(first, (reference & LENGTH) * width)
        prefetch(last, -1)
        if is_searched:
            prefetch(first, 0)
            prefetch(first, 8)
            prefetch(last, -9)


@outlined
def apply_rest(
    store: Pointer,
    columns: Any,
    items: Any,
    left: Pointer,
    count: int,
    times: Pointer,
    ids: Any,
    scratch: Pointer,
) -> int:
    """Pass 2. If the heap must grow first, moves the remaining items to the front; returns their number."""
    (stamps, values, stride), (events, rows) = columns, items
    offsets, text, by_tile = words_at(ids[0]), items_at(ids[1], np.uint8), store[KIND] >= FIRST
    for i in range(count):
        event, entry = events[left[i]], entry_at(store, rows[left[i]])
        stamp, time, value, id_ = stamps[event], times[event], values[event * stride], (text, offsets, event)
        if stamp >= store[FLOOR] and not (  # the store may have been stopped since pass 1
            update_tile(store, entry, stamp, time, value, id_)
            if by_tile
            else update(store, entry, stamp, time, value, id_, scratch)
        ):
            for j in range(count - i):
                left[j] = left[i + j]
            return count - i
    return 0
