"""The update of the kinds that keep several cells for each tile. The order of events does not matter."""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import pointer_to
from adloom.kernels.jit import inlined, outlined
from adloom.operators.features.kernels.layout import (
    FIRST,
    FREQUENT,
    FREQUENT_VALUES,
    HASHES,
    HISTOGRAM,
    KEYS,
    KIND,
    LENGTH,
    LEVEL,
    LEVEL_BITS,
    OLDEST,
    ROOM,
    SIZE,
    SKETCH,
    TOP,
    UNIT,
    WANTED,
    WIDTH,
    bucket_of,
    cells_of,
    has_ids,
    hash_of,
    in_range,
    release,
    threshold,
)
from adloom.operators.features.kernels.update import cells_for_id, id_span, is_newer, keep_id, open_gap
from adloom.operators.features.kernels.words import Pointer, as_float, count_below, mix, move


@outlined
def update_tile(store: Pointer, entry: Pointer, stamp: int, time: int, value: int, id_: Any) -> bool:
    """Returns False, with nothing changed, if the heap must grow first."""
    kind, width = store[KIND], store[WIDTH]
    cells, length, fit = cells_of(store, entry)
    wanted = 2 * width * ((cells_for_id(id_) if has_ids(kind) else 0) + (fit if length == fit else 0))
    if store[TOP] + wanted > store[ROOM]:
        store[WANTED] = wanted
        return False

    start = threshold(store, time)
    before = count_below(cells, width, length, start)
    tile = pointer_to(cells, before * width)
    count = count_below(tile, width, length - before, start + store[UNIT])
    store[OLDEST] = min(store[OLDEST], stamp)
    if kind == HISTOGRAM:
        _count_in_bucket(store, entry, tile, before, count, stamp, value)
    elif kind == FREQUENT:
        _count_value(store, entry, tile, before, count, stamp, time, value, _level(id_, time, value))
    elif kind == HASHES:
        _keep_hash(store, entry, tile, before, count, stamp, hash_of(value))
    else:
        _keep_event(store, entry, tile, before, count, stamp, value, id_)
    return True


@inlined
def count_before(tile: Pointer, count: int, code: int, by_bucket: bool) -> int:
    """How many cells of a `histogram` tile have a lower bucket, or of a `frequent` one a lower hash."""
    low = 0
    while count:
        half = count >> 1
        word = tile[3 * (low + half) + 1]
        is_lower = (bucket_of(word) if by_bucket else hash_of(word)) < code
        low, count = (low + half + 1, count - half - 1) if is_lower else (low, half)
    return low


@outlined
def _insert(store: Pointer, entry: Pointer, at: int) -> Pointer:
    """A new cell before the key's cell `at`. The others may have moved."""
    if entry[0] == 0:
        store[KEYS] += 1
        return entry
    cells, length, fit = cells_of(store, entry)
    cells = open_gap(store, entry, cells, length, at, 2 * fit if length == fit else 0)
    return pointer_to(cells, at * store[WIDTH])


@inlined
def _keep_event(
    store: Pointer, entry: Pointer, tile: Pointer, before: int, count: int, stamp: int, value: int, id_: Any
) -> None:
    at = count
    while at and is_newer(store, pointer_to(tile, 3 * (at - 1)), stamp, value, id_):
        at -= 1
    if count < store[SIZE]:
        cell = _insert(store, entry, before + at)
    elif at == (count if store[KIND] == FIRST else 0):
        return
    else:  # the tile's first cell makes way, which for `first` is its only one
        release(store, tile[2])
        at = max(at - 1, 0)
        move(tile, pointer_to(tile, 3), 3 * at)
        cell = pointer_to(tile, 3 * at)
    cell[0], cell[1], cell[2] = stamp, value, keep_id(store, id_, cells_for_id(id_))


@inlined
def _keep_hash(
    store: Pointer, entry: Pointer, tile: Pointer, before: int, count: int, stamp: int, hash_: int
) -> None:
    at = count_below(pointer_to(tile, 1), 2, count, hash_)
    if at == SKETCH or (at < count and tile[2 * at + 1] == hash_):
        return
    if count < SKETCH:
        cell = _insert(store, entry, before + at)
    else:
        cell = pointer_to(tile, 2 * at)
        move(pointer_to(cell, 2), cell, 2 * (count - 1 - at))
    cell[0], cell[1] = stamp, hash_


@inlined
def _count_in_bucket(
    store: Pointer, entry: Pointer, tile: Pointer, before: int, count: int, stamp: int, value: int
) -> None:
    at = count_before(tile, count, bucket_of(value), True)
    cell = pointer_to(tile, 3 * at)
    if at < count and bucket_of(cell[1]) == bucket_of(value) and cell[0] - stamp < store[UNIT] - 1:
        cell[0] += 1
        cell[1] = value if as_float(value) < as_float(cell[1]) else cell[1]
        cell[2] = value if as_float(value) > as_float(cell[2]) else cell[2]
    else:  # a full count starts another cell
        cell = _insert(store, entry, before + at)
        cell[0], cell[1], cell[2] = stamp + 1, value, value


@inlined
def _level(id_: Any, time: int, value: int) -> Any:
    """One event in 2 ** n has a level of n or more, by its hash."""
    text, start, length = id_span(id_)
    bits: Any = mix(time) ^ value
    for i in range(length):
        bits = (bits ^ np.int64(text[start + i])) * 0x100000001B3
    bits, level = mix(bits), 0
    while bits & 1 and level < LEVEL - 1:
        bits, level = bits >> 1, level + 1
    return level


@inlined
def _count_value(
    store: Pointer,
    entry: Pointer,
    tile: Pointer,
    before: int,
    count: int,
    stamp: int,
    time: int,
    value: int,
    level: int,
) -> None:
    lowest = tile[2] & LEVEL if count else 0
    if level < lowest:
        return
    marks = (in_range(time) << LEVEL_BITS | level) << LEVEL_BITS | lowest
    at = start = count_before(tile, count, hash_of(value), False)
    while at < count and tile[3 * at + 1] == value:
        cell = pointer_to(tile, 3 * at)
        if cell[2] >> LEVEL_BITS & LEVEL == level and cell[0] - stamp < store[UNIT] - 1:
            cell[0], cell[2] = cell[0] + 1, max(cell[2], marks)
            return
        at += 1
    cell = _insert(store, entry, before + at)
    cell[0], cell[1], cell[2] = stamp + 1, value, marks
    if at == start and count >= FREQUENT_VALUES:
        _thin(store, entry, before, count + 1)


@inlined
def _thin(store: Pointer, entry: Pointer, before: int, count: int) -> None:
    """Halve a tile's sample, by dropping its lowest level, until it has few enough values."""
    cells, length, _ = cells_of(store, entry)
    tile, kept = pointer_to(cells, 3 * before), count
    while _count_values(tile, kept) > FREQUENT_VALUES:
        lowest, held, kept = (tile[2] & LEVEL) + 1, kept, 0
        for i in range(held):
            if tile[3 * i + 2] >> LEVEL_BITS & LEVEL >= lowest:
                cell = pointer_to(tile, 3 * kept)
                cell[0], cell[1], cell[2] = tile[3 * i], tile[3 * i + 1], tile[3 * i + 2] + 1
                kept += 1
    if kept < count:
        move(pointer_to(tile, 3 * kept), pointer_to(tile, 3 * count), 3 * (length - before - count))
        entry[0] = entry[0] & ~LENGTH | length - count + kept


@inlined
def _count_values(tile: Pointer, count: int) -> int:
    values = min(count, 1)
    for i in range(1, count):
        values += tile[3 * i + 1] != tile[3 * i - 2]
    return values
