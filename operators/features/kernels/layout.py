"""The memory layout of a store: a header, a hash table of keys, and a heap.

A key has one or more cells of `WIDTH` words. An entry of the table is the key's hash and then either its only
cell, or a reference to a block of cells in the heap; the hash's lowest bit says which. So the many keys
that saw one event cost one cache miss, and a window is one run of memory.

A cell's first word grows with time, so one comparison says whether the cell is in a window:

    count           tile * UNIT + count
    sum, min, max   tile * UNIT + count, value
    moments         tile * UNIT + count, mean, sum of squared deviations
    decayed         tile * UNIT + count, the sum as of the newest time, that time
    latest          time
    last            time, value, reference to the event id's bytes
    distinct        the newest tile of a value, its hash

Cells are in order of time, except those of `distinct`, which are in order of hash.
"""

from typing import Any

from adloom.kernels.intrinsics import pointer_to, prefetch
from adloom.kernels.jit import compiled, inlined
from adloom.operators.features.kernels.words import Pointer, choose_pointer, move, shift_right, words_at

KINDS = {
    "count": 1,
    "sum": 2,
    "min": 2,
    "max": 2,
    "moments": 3,
    "decayed": 3,
    "latest": 1,
    "last": 3,
    "distinct": 2,
}
COUNT, SUM, MIN, MAX, MOMENTS, DECAYED, LATEST, LAST, DISTINCT = range(9)

# The header. Cells below FLOOR have expired, and none is below OLDEST. WANTED is the heap space that a fold
# stopped for. From FREE on are the heads of the lists of free blocks, one for each size.
KIND, WIDTH, HOP, UNIT, SIZE, FLOOR, TABLE, CAPACITY, KEYS, HEAP, ROOM, TOP, OLDEST, WANTED, FREE = range(15)
HEADER_WORDS = FREE + 32

# A reference is `start << 32 | log2(cells in the block) << 27 | length`. The heap's word 0 is never used.
MAX_HEAP_WORDS = 2**31
MAX_CELLS = 2**26
LENGTH = 2**27 - 1

# `distinct` keeps the values with the smallest hashes. While a window has fewer than this, it has them all.
SKETCH = 1025

COPY_RUN = 128  # entries that `copy_store` sifts at a time, and so the words of its scratch


@inlined
def threshold(store: Pointer, time: int) -> Any:
    """The lowest first word of a cell in the tile that holds `time`."""
    return time // store[HOP] * store[UNIT]


@inlined
def scale(key: int, capacity: int) -> Any:
    return shift_right(shift_right(key, 32) * capacity, 32)


@inlined
def home(store: Pointer, key: int) -> Any:
    """Where the search for a key starts. It grows with the key, so copying a table writes in order."""
    return scale(key, store[CAPACITY])


@inlined
def entry_at(store: Pointer, place: int) -> Pointer:
    return pointer_to(words_at(store[TABLE]), place * (1 + store[WIDTH]))


@inlined
def find(store: Pointer, key: int, place: int) -> int:
    """The place of the key's entry, or of the empty one that it would take, searching on from `place`."""
    while True:
        held = entry_at(store, place)[0]
        if (held | 1 == key | 1) | (held == 0):
            return place
        place = place + 1 if place + 1 < store[CAPACITY] else 0


@inlined
def block_at(store: Pointer, reference: int) -> Pointer:
    return pointer_to(words_at(store[HEAP]), reference >> 32)


@inlined
def order_of(reference: int) -> int:
    return reference >> 27 & 31


@inlined
def cells_of(store: Pointer, entry: Pointer) -> tuple[Pointer, int, int]:
    """An entry's cells, their number, and how many fit."""
    if entry[0] == 0 or entry[0] & 1:
        return pointer_to(entry, 1), entry[0] & 1, 1
    return block_at(store, entry[1]), entry[1] & LENGTH, 1 << order_of(entry[1])


@inlined
def in_heap(entry: Pointer) -> Any:
    return (entry[0] != 0) & (entry[0] & 1 == 0)


@inlined
def free_entries(store: Pointer) -> Any:
    """How many more keys the table takes before it is three quarters full, and must grow."""
    return (3 * store[CAPACITY] >> 2) - store[KEYS]


@inlined
def allocate(store: Pointer, cells: int) -> Any:
    """A reference, of length 0, to a block for at least that many cells. The caller has checked for room."""
    order = 0
    while 1 << order < cells:
        order += 1
    start = store[FREE + order]
    if start:
        store[FREE + order] = words_at(store[HEAP])[start]
        prefetch(words_at(store[HEAP]), store[FREE + order])
    else:
        start = store[TOP]
        store[TOP] += store[WIDTH] << order
    return start << 32 | order << 27


@inlined
def release(store: Pointer, reference: int) -> None:
    head = FREE + order_of(reference)
    block_at(store, reference)[0], store[head] = store[head], reference >> 32


@compiled
def copy_store(source_address: int, target_address: int, compact: bool, scratch: int) -> None:
    """Move every key to the target's empty table; with `compact`, also its live cells to the empty heap."""
    source, target = words_at(source_address), words_at(target_address)
    width = source[WIDTH]
    places = words_at(scratch)
    for start in range(0, source[CAPACITY], COPY_RUN):
        count = 0
        for place in range(start, min(start + COPY_RUN, source[CAPACITY])):  # no branch on what it holds
            old = entry_at(source, place)
            wanted = old[0] != 0
            if compact:
                prefetch(choose_pointer(in_heap(old), block_at(source, old[1]), old), 0)
                wanted &= in_heap(old) | (old[1] >= source[FLOOR])
            places[count] = place
            count += wanted
        for i in range(count):
            old = entry_at(source, places[i])
            new = entry_at(target, find(target, old[0], home(target, old[0])))
            if compact and in_heap(old):
                _copy_live_cells(source, old, target, new)
            else:
                new[0], new[1], new[width - 1], new[width] = old[0], old[1], old[width - 1], old[width]
                if compact:
                    _settle(source, target, pointer_to(new, 1))
            target[KEYS] += new[0] != 0


@inlined
def _copy_live_cells(source: Pointer, old: Pointer, target: Pointer, new: Pointer) -> None:
    width = source[WIDTH]
    cells, length, _ = cells_of(source, old)
    live = 0
    for i in range(length):
        live += cells[i * width] >= source[FLOOR]
    if live == 1:
        new[0] = old[0] | 1
    elif live:
        new[0], new[1] = old[0] & ~1, allocate(target, live) | live

    copy = cells_of(target, new)[0]
    for i in range(length):
        if cells[i * width] >= source[FLOOR]:
            cell = pointer_to(cells, i * width)
            copy[0], copy[width >> 1], copy[width - 1] = cell[0], cell[width >> 1], cell[width - 1]
            _settle(source, target, copy)
            copy = pointer_to(copy, width)


@inlined
def _settle(source: Pointer, target: Pointer, cell: Pointer) -> None:
    """Note a copied cell's age, and bring along the event id that it refers to."""
    target[OLDEST] = min(target[OLDEST], cell[0])
    if source[KIND] == LAST:
        held, size = cell[2], 1 << order_of(cell[2])
        cell[2] = allocate(target, size) | held & LENGTH
        move(block_at(target, cell[2]), block_at(source, held), size * source[WIDTH])
