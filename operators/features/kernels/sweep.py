"""The freeing of what has expired, in steps of bounded work between which events may be folded."""

from typing import Any

from adloom.kernels.intrinsics import pointer_to, prefetch
from adloom.kernels.jit import compiled, inlined
from adloom.operators.features.kernels.layout import (
    FLOOR,
    KEYS,
    KIND,
    LENGTH,
    OLDEST,
    SIDE,
    WIDTH,
    allocate,
    block_at,
    entry_at,
    has_ids,
    order_of,
    release,
    side_of,
)
from adloom.operators.features.kernels.rows import LAST_ROW, ROW_KEYS
from adloom.operators.features.kernels.words import HIGHEST, Pointer, Words, choose, move, words_at

SWEEP_RUN = 128  # rows that are sifted at a time, and so the words of the scratch


@compiled
def sweep_cells(header: Words, row: int, end: int, budget: int, scratch: Words) -> Any:
    """Drop expired cells from `row` on, and move the rest out of the old heap. Returns the next row."""
    store = words_at(header.ctypes.data)
    floor, with_ids = store[FLOOR], has_ids(store[KIND])
    while row < end and budget > 0:
        count, emptied, oldest, stop = 0, 0, HIGHEST, min(row + SWEEP_RUN, end)
        for each in range(row, stop):  # no branch on what an entry holds
            entry = entry_at(store, each)
            first = entry[0]
            live, expired = first >= floor, (first > 0) & (first < floor)
            entry[0], emptied = choose(expired, 0, first), emptied + expired
            oldest = min(oldest, choose(live, first, HIGHEST))
            scratch[count] = each
            count += (first < 0) | (with_ids & live)
        store[KEYS], store[OLDEST] = store[KEYS] - emptied, min(store[OLDEST], oldest)
        for i in range(count):
            prefetch(block_at(store, entry_at(store, scratch[i])[0]), 0)
        budget -= stop - row
        for i in range(count):
            entry = entry_at(store, scratch[i])
            budget -= 16 + (_move_live_cells(store, entry) if entry[0] < 0 else _settle(store, entry))
            if budget < 0 and i + 1 < count:
                return scratch[i + 1]
        row = stop
    return row


@inlined
def _move_live_cells(store: Pointer, entry: Pointer) -> Any:
    """Returns the work that it took."""
    width, floor, reference = store[WIDTH], store[FLOOR], entry[0]
    cells, length, live = block_at(store, reference), reference & LENGTH, 0
    for i in range(length):
        live += cells[i * width] >= floor
    copy, work, stays = entry, 2 * length, live > 1 and side_of(reference) == store[SIDE]
    entry[0] = 0
    if live > 1:
        entry[0] = (reference & ~LENGTH if stays else allocate(store, live)) | live
        copy = block_at(store, entry[0])
    cell, kept, oldest = cells, 0, store[OLDEST]
    while kept < live:  # no branch on a cell's age: the next one overwrites one that has expired
        stamp, target = cell[0], pointer_to(copy, kept * width)
        target[0], target[width >> 1], target[width - 1] = stamp, cell[width >> 1], cell[width - 1]
        kept, oldest = kept + (stamp >= floor), min(oldest, choose(stamp >= floor, stamp, HIGHEST))
        cell = pointer_to(cell, width)
    store[OLDEST] = oldest
    for i in range(live if has_ids(store[KIND]) else 0):
        work += _settle(store, pointer_to(copy, i * width))
    if not stays:
        release(store, reference)
    store[KEYS] -= live == 0
    return work


@inlined
def _settle(store: Pointer, cell: Pointer) -> int:
    """Note a cell's age, and bring along the event id that it refers to. Returns the work that it took."""
    store[OLDEST] = min(store[OLDEST], cell[0])
    if not has_ids(store[KIND]) or side_of(cell[2]) == store[SIDE]:
        return 0
    held, size = cell[2], 1 << order_of(cell[2])
    cell[2] = allocate(store, size) | held & LENGTH
    move(block_at(store, cell[2]), block_at(store, held), size * store[WIDTH])
    return 16


@compiled
def sweep_keys(group: Words, stores: Words, row: int, budget: int, moved: Words) -> tuple[int, int]:
    """Give each empty row from `row` on to the last key. Returns the next row, and how many `moved`."""
    keys, count = words_at(group[ROW_KEYS]), 0
    while row <= group[LAST_ROW] and budget > 0 and count < len(moved):
        last, budget = group[LAST_ROW], budget - 1
        if not _is_empty(stores, row):
            row += 1
            continue
        budget -= 4 * len(stores)
        if not _is_empty(stores, last):
            for address in stores:
                store = words_at(address)
                move(entry_at(store, row), entry_at(store, last), store[WIDTH])
            keys[row], moved[count] = keys[last], row
            row, count, budget = row + 1, count + 1, budget - 16
        for address in stores:
            entry, width = entry_at(words_at(address), last), words_at(address)[WIDTH]
            entry[0] = entry[width >> 1] = entry[width - 1] = 0
        keys[last], group[LAST_ROW] = 0, last - 1
    return row, count


@inlined
def _is_empty(stores: Words, row: int) -> bool:
    i = 0
    while i < len(stores) and entry_at(words_at(stores[i]), row)[0] == 0:
        i += 1
    return i == len(stores)
