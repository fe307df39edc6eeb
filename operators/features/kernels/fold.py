"""The fold of a run of events into one store, in three short passes that each keep the processor busy.

1. Find each key's entry, asking early for the memory that later keys will need.
2. Apply the common cases, with no branch on which one an event is: that could not be predicted.
3. Give the events that are left to `update`, which handles every case.

Two events of one cell are either both left or neither is, so sums are added in one order in any batching.
"""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import items_at, pointer_to, prefetch
from adloom.kernels.jit import inlined, outlined
from adloom.operators.features.kernels.layout import (
    CAPACITY,
    COUNT,
    DISTINCT,
    FLOOR,
    HEAP,
    HOP,
    KEYS,
    KIND,
    LAST,
    LATEST,
    LENGTH,
    OLDEST,
    SUM,
    TABLE,
    TOP,
    UNIT,
    WIDTH,
    entry_at,
    find,
    home,
    order_of,
    scale,
)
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

# An item is an event under one key.
ROW, ITEM_KEY, ITEM_WORDS = range(3)

# A step is an item on its way into a store, with its entry's place in the table and its cell's stamp.
_ROW, _KEY, _ENTRY, _STAMP, STEP_WORDS = range(5)

RUN = 128  # items; the memory that they touch fits the first cache
AHEAD = 48  # items between asking for an entry and using it; so many past the last one must be readable
_CACHED_WORDS = 1 << 15  # a smaller array is soon in the cache anyway


@outlined
def locate(
    store: Pointer, items: Pointer, count: int, times: Pointer, values: Pointer, stride: int, steps: Pointer
) -> int:
    """Pass 1. Writes a step for each item that has a value and has not expired, and returns their number."""
    table, capacity, width = words_at(store[TABLE]), store[CAPACITY], store[WIDTH]
    is_large, floor = capacity * (1 + width) > _CACHED_WORDS, store[FLOOR]
    # The half makes the product round as the exact quotient does, for any time below 2**51.
    per_ms, unit = (1.0, 1) if store[KIND] in (LATEST, LAST) else (1.0 / store[HOP], store[UNIT])
    step, found = steps, 0
    for i in range(count):
        row, key = items[i * ITEM_WORDS + ROW], items[i * ITEM_WORDS + ITEM_KEY]
        if is_large:
            later = pointer_to(
                table, scale(items[(i + AHEAD) * ITEM_WORDS + ITEM_KEY], capacity) * (1 + width)
            )
            prefetch(later, 0)
            prefetch(later, 7)
        stamp = np.int64(np.floor((times[row] + 0.5) * per_ms)) * unit
        if values[row * stride] != NULL and stamp >= floor:
            at = scale(key, capacity) * (1 + width)
            # Until the entry is the key's, whatever its lowest bit, or is empty. One test is one branch.
            while min(np.uint64(table[at] ^ key) >> np.uint64(1), np.uint64(table[at])):
                at = at + 1 + width if at < (capacity - 1) * (1 + width) else 0
            step[_ROW], step[_KEY], step[_ENTRY], step[_STAMP] = row, key, at, stamp
            step, found = pointer_to(step, STEP_WORDS), found + 1
    if store[TOP] > _CACHED_WORDS:
        _fetch_cells(store, steps, found)
    return found


@inlined
def _fetch_cells(store: Pointer, steps: Pointer, count: int) -> None:
    table, heap, width = words_at(store[TABLE]), words_at(store[HEAP]), store[WIDTH]
    for i in range(count):
        entry = pointer_to(table, steps[i * STEP_WORDS + _ENTRY])
        reference = choose(entry[0] & 1 == 0, entry[1], 0)
        first = pointer_to(heap, reference >> 32)
        end = pointer_to(first, (reference & LENGTH) * width)
        prefetch(end, -1)
        prefetch(end, 0)
        if store[KIND] == DISTINCT:  # it is searched, and not only added to
            prefetch(first, 0)
            prefetch(first, 8)
            prefetch(end, -9)


@outlined
def apply_common(store: Pointer, steps: Pointer, count: int, values: Pointer, stride: int) -> int:
    """Pass 2. Moves the steps that it leaves to the front, and returns their number."""
    kind = store[KIND]
    if kind == COUNT:  # each call is compiled for its own kind
        return _apply(store, np.int64(COUNT), steps, count, values, stride)
    if kind == SUM:
        return _apply(store, np.int64(SUM), steps, count, values, stride)
    return _apply(store, np.int64(LATEST), steps, count, values, stride) if kind == LATEST else count


@inlined
def _apply(store: Pointer, kind: Any, steps: Pointer, count: int, values: Pointer, stride: int) -> int:
    """An event starts a key, or joins its newest tile, or follows that in a block that has room."""
    table, heap, width = words_at(store[TABLE]), words_at(store[HEAP]), 2 if kind == SUM else 1
    most, keys, oldest, left = np.uint64(store[UNIT] - 1), store[KEYS], HIGHEST, 0
    for i in range(count):
        step = pointer_to(steps, i * STEP_WORDS)
        row, key, stamp, entry = step[_ROW], step[_KEY], step[_STAMP], pointer_to(table, step[_ENTRY])
        is_new, reference = entry[0] == 0, entry[1]
        done: Any = False
        held = choose(is_new, key | 1, entry[0])
        if held | 1 == key | 1:  # unless another new key has just taken the place
            entry[0], keys, oldest = held, keys + is_new, min(oldest, stamp)
            if kind == LATEST:
                entry[1] = max(stamp, choose(is_new, stamp, reference))
                continue
            length = reference & LENGTH
            block = pointer_to(heap, reference >> 32)
            cell = choose_pointer(
                held & 1 == 1, pointer_to(entry, 1), pointer_to(block, (length - 1) * width)
            )
            newest = choose(is_new, stamp, cell[0])
            follows = np.int64((held & 1 | length >> order_of(reference)) == 0) & np.int64(newest < stamp)
            entry[1], cell = reference + follows, pointer_to(cell, follows * width)
            newest = choose(follows != 0, stamp, newest)
            done = np.uint64(newest - stamp) < most
            cell[0] = newest + done
            if kind == SUM:
                total = as_float(choose(follows != 0, 0, cell[1]))
                cell[1] = as_word(total + as_float(choose(done, values[row * stride], 0)))
        kept = pointer_to(steps, left * STEP_WORDS)
        kept[_ROW], kept[_KEY], kept[_ENTRY], kept[_STAMP] = row, key, step[_ENTRY], stamp
        left += 1 - done
    store[KEYS], store[OLDEST] = keys, min(store[OLDEST], oldest)
    return left


@outlined
def apply_rest(
    store: Pointer,
    steps: Pointer,
    count: int,
    times: Pointer,
    values: Pointer,
    stride: int,
    ids: Any,
    scratch: Pointer,
) -> int:
    """Pass 3. If the store must grow first, moves the remaining steps to the front; returns their number."""
    offsets, text = words_at(ids[0]), items_at(ids[1], np.uint8)
    for i in range(count):
        step = pointer_to(steps, i * STEP_WORDS)
        row, key = step[_ROW], step[_KEY]
        entry = pointer_to(words_at(store[TABLE]), step[_ENTRY])
        if step[_ENTRY] < 0 or (entry[0] | 1 != key | 1) & (entry[0] != 0):
            entry = entry_at(store, find(store, key, home(store, key)))
        id_ = text, offsets[row], offsets[row + 1] - offsets[row]
        if step[_STAMP] >= store[FLOOR] and not update(
            store, entry, key, step[_STAMP], times[row], values[row * stride], id_, scratch
        ):
            for j in range((count - i) * STEP_WORDS):  # growth moves the entries
                steps[j] = -1 if j % STEP_WORDS == _ENTRY else step[j]
            return count - i
    return 0
