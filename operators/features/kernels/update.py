"""The update of one key's cells by one event. The result does not depend on the order of events."""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import items_at, pointer_to
from adloom.kernels.jit import inlined
from adloom.operators.features.kernels.layout import (
    COUNT,
    DECAYED,
    DISTINCT,
    KEYS,
    KIND,
    LAST,
    LATEST,
    LENGTH,
    MAX,
    MIN,
    MOMENTS,
    OLDEST,
    ROOM,
    SIZE,
    SKETCH,
    SUM,
    TOP,
    UNIT,
    WANTED,
    WIDTH,
    allocate,
    block_at,
    cells_of,
    hash_of,
    release,
)
from adloom.operators.features.kernels.words import (
    LOWEST,
    Pointer,
    as_float,
    as_word,
    count_below,
    move,
)

_CELL_BYTES = 24  # of `last`, whose event ids are kept in blocks of cells too


@inlined
def update(
    store: Pointer, entry: Pointer, stamp: int, time: int, value: int, id_: Any, scratch: Pointer
) -> bool:
    """Returns False, with nothing changed, if the heap must grow first. `id_` is (bytes, offsets, event)."""
    kind, width = store[KIND], store[WIDTH]
    cells, length, fit = cells_of(store, entry)

    # Either the event joins a cell, or a new one goes in before cell `at`.
    at = length
    if kind < LATEST:
        unit = store[UNIT]
        if length and cells[(length - 1) * width] >= stamp + unit:
            at = count_below(cells, width, length, stamp + unit)
        if at and stamp <= cells[(at - 1) * width] < stamp + unit - 1:  # a full count starts another cell
            _merge(store, pointer_to(cells, (at - 1) * width), time, as_float(value))
            return True
        stamp += 1
    elif kind == DISTINCT:
        value = hash_of(value)
        at = count_below(pointer_to(cells, 1), width, length, value)
        if at < length and cells[at * width + 1] == value:
            cells[at * width] = max(cells[at * width], stamp)
            return True
    elif kind == LAST:
        while at and is_newer(store, pointer_to(cells, (at - 1) * width), stamp, value, id_):
            at -= 1
        if at == 0 and length == store[SIZE]:
            return True
    elif length:
        cells[0] = max(cells[0], stamp)
        return True

    id_cells = cells_for_id(id_) if kind == LAST else 0
    wanted = 2 * width * (id_cells + (fit if length == fit else 0))
    if store[TOP] + wanted > store[ROOM]:
        store[WANTED] = wanted
        return False

    if length == 0:
        store[KEYS] += 1
    elif kind == LAST and length == store[SIZE]:
        release(store, cells[2])
        at -= 1
        move(cells, pointer_to(cells, width), at * width)
    else:
        grow = length == fit
        if grow and kind == DISTINCT and length > SKETCH:
            length = _prune(cells, length, scratch)
            at, grow = count_below(pointer_to(cells, 1), width, length, value), 4 * length > 3 * fit
        cells = open_gap(store, entry, cells, length, at, 2 * fit if grow else 0)

    cell = pointer_to(cells, at * width)
    cell[0], store[OLDEST] = stamp, min(store[OLDEST], stamp)
    if width > 1:
        cell[1] = value
    if width > 2:
        cell[2] = keep_id(store, id_, id_cells) if kind == LAST else time if kind == DECAYED else 0
    return True


@inlined
def _merge(store: Pointer, cell: Pointer, time: int, value: float) -> None:
    kind = store[KIND]
    cell[0] += 1
    if kind == COUNT:
        return
    held = as_float(cell[1])
    if kind == SUM:
        held += value
    elif kind in (MIN, MAX):
        held = value if (value < held) == (kind == MIN) else held
    elif kind == MOMENTS:  # Welford's update
        deviation = value - held
        held += deviation / (cell[0] & (store[UNIT] - 1))
        cell[2] = as_word(as_float(cell[2]) + deviation * (value - held))
    else:
        decay = np.exp2(-abs(time - cell[2]) / store[SIZE])
        held = held * decay + value if time > cell[2] else held + value * decay
        cell[2] = max(cell[2], time)
    cell[1] = as_word(held)


@inlined
def open_gap(store: Pointer, entry: Pointer, cells: Pointer, length: int, at: int, grow_to: int) -> Pointer:
    """Make way for a cell before cell `at`, in a new block if `grow_to` is set. Returns the cells."""
    width, target = store[WIDTH], cells
    reference = allocate(store, grow_to) if grow_to else entry[0] & ~LENGTH
    if grow_to:
        target = block_at(store, reference)
        _move_cells(target, cells, at * width)
    if at < length:
        _move_cells(
            pointer_to(target, (at + 1) * width), pointer_to(cells, at * width), (length - at) * width
        )
    if grow_to and entry[0] < 0:
        release(store, entry[0])
    entry[0] = reference | length + 1
    return target


@inlined
def _move_cells(target: Pointer, source: Pointer, words: int) -> None:
    """`move`, with no call for the many moves of a single cell."""
    if words > 3:
        move(target, source, words)
    elif words:
        target[0], target[words >> 1], target[words - 1] = source[0], source[words >> 1], source[words - 1]


@inlined
def _prune(cells: Pointer, length: int, newest: Pointer) -> int:
    """Drop each value for which SKETCH smaller hashes are at least as new: no window's sketch can hold it."""
    for i in range(SKETCH):
        newest[i] = LOWEST  # a min-heap of the newest tiles so far
    kept = 0
    for i in range(length):
        tile = cells[2 * i]
        if tile <= newest[0]:
            continue
        cells[2 * kept], cells[2 * kept + 1] = tile, cells[2 * i + 1]
        kept += 1
        parent = 0
        while 2 * parent + 2 < SKETCH:  # it is odd, so children come in pairs
            child = 2 * parent + 1
            child += newest[child + 1] < newest[child]
            if newest[child] >= tile:
                break
            newest[parent], parent = newest[child], child
        newest[parent] = tile
    return kept


@inlined
def is_newer(store: Pointer, cell: Pointer, stamp: int, value: int, id_: Any) -> Any:
    """Whether the cell's event comes after this one, by time and then by the bytes of the id."""
    if cell[0] != stamp:
        return cell[0] > stamp
    text, start, length = id_span(id_)
    held, held_length = items_at(block_at(store, cell[2]), np.uint8), cell[2] & LENGTH
    for i in range(min(length, held_length)):
        if held[i] != text[start + i]:
            return held[i] > text[start + i]
    return held_length > length if held_length != length else cell[1] > value


@inlined
def cells_for_id(id_: Any) -> int:
    return id_span(id_)[2] // _CELL_BYTES + 1


@inlined
def keep_id(store: Pointer, id_: Any, cells: int) -> Any:
    text, start, length = id_span(id_)
    reference = allocate(store, cells)
    kept = items_at(block_at(store, reference), np.uint8)
    for i in range(length):
        kept[i] = text[start + i]
    return reference | length


@inlined
def id_span(id_: Any) -> tuple[Any, int, int]:
    text, offsets, event = id_
    return text, offsets[event], offsets[event + 1] - offsets[event]
