"""The memory layout of a store: a header, a column with an entry for each key of its group, and a heap.

A key has cells of `WIDTH` words. Its entry is zero, or its only cell, or a reference to a block of cells in
the heap; the sign of the first word says which. So the many keys that saw one event take no block, and a
window is one run of memory.

A cell's first word is its stamp, which grows with time, so one comparison says whether the cell is in a
window. `EPOCH` is added to each, to keep it positive.

    count           tile * UNIT + count
    sum, min, max   tile * UNIT + count, value
    moments         tile * UNIT + count, mean, sum of squared deviations
    decayed         tile * UNIT + count, the sum as of the newest time, that time
    latest          time
    last            time, value, reference to the event id's bytes
    distinct        the newest tile of a value, its hash

Cells are in order of time, except those of `distinct`, which are in order of hash.

`latest`, `last` and `distinct` forget what only a window that ends in the past would need. The kinds below
keep a run of cells for each tile, and a read merges those of its window.

    first           as `last`, for the tile's oldest event
    newest          as `last`, for the tile's newest events
    hashes          tile, hash; the tile's smallest, in order
    histogram       tile * UNIT + count, least value, greatest value; one for each bucket, in order
    frequent        tile * UNIT + count, value, (newest time, level, the tile's lowest level); by hash

An event's level comes from its hash, and `frequent` counts a value apart for each level. A tile with too
many values drops its lowest level, which leaves exact counts of a random half of its events, in any order.
"""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import pointer_to, prefetch
from adloom.kernels.jit import inlined
from adloom.operators.features.kernels.words import HIGHEST, LOWEST, Pointer, mix, shift_right, words_at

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
    "first": 3,
    "newest": 3,
    "hashes": 2,
    "histogram": 3,
    "frequent": 3,
}
COUNT, SUM, MIN, MAX, MOMENTS, DECAYED, LATEST, LAST, DISTINCT = range(9)
FIRST, NEWEST, HASHES, HISTOGRAM, FREQUENT = range(9, 14)

EPOCH = 2**62
MAX_TIME = 2**48 - 1  # past the year 10000; no stamp up to it overflows

# The header. GROUP, COLUMN and the two HEAPS are addresses. Blocks are allocated in the heap at SIDE, and the
# other is there only while a sweep empties it. Cells below FLOOR have expired, and none is below OLDEST. KEYS
# counts the entries that are not zero. WANTED is the heap space that a fold stopped for. From FREE on are the
# heads of the lists of free blocks, one for each size.
KIND, WIDTH, HOP, UNIT, SIZE, FLOOR, GROUP, COLUMN, KEYS, SIDE, ROOM, TOP, OLDEST, WANTED, HEAPS = range(15)
FREE = HEAPS + 2
HEADER_WORDS = FREE + 32

# A reference is `LOWEST | start << 32 | log2(cells in the block) << 27 | side << 26 | length`.
# A heap's word 0 is never used.
MAX_HEAP_WORDS = 2**31
MAX_CELLS = 2**25
LENGTH = 2**26 - 1

# `distinct` keeps the values with the smallest hashes. While a window has fewer than this, it has them all.
SKETCH = 1025

FREQUENT_VALUES = 1024  # in a tile
LEVEL_BITS = 6
LEVEL = 2**LEVEL_BITS - 1


@inlined
def has_ids(kind: int) -> bool:
    """Whether cells refer to event ids."""
    return kind in (LAST, FIRST, NEWEST)


@inlined
def hash_of(value: int) -> Any:
    return shift_right(mix(value), 1)


@inlined
def bucket_of(value: int) -> int:
    """A float's sign, exponent and first 7 bits, as a number that grows with it."""
    return (value ^ value >> 63 & HIGHEST) >> 45


@inlined
def in_range(time: int) -> int:
    return min(max(time, -MAX_TIME), MAX_TIME)


@inlined
def stamp_of(time: int, per_ms: float, unit: int) -> Any:
    """The stamp of an event, given the tiles in a millisecond."""
    # The half makes the product round as the exact quotient does.
    return np.int64(np.floor((in_range(time) + 0.5) * per_ms)) * unit + EPOCH


@inlined
def threshold(store: Pointer, time: int) -> Any:
    """The lowest stamp in the tile that holds `time`."""
    return in_range(time) // store[HOP] * store[UNIT] + EPOCH


@inlined
def entry_at(store: Pointer, row: int) -> Pointer:
    return pointer_to(words_at(store[COLUMN]), row * store[WIDTH])


@inlined
def start_of(reference: int) -> int:
    return reference >> 32 & MAX_HEAP_WORDS - 1


@inlined
def order_of(reference: int) -> int:
    return reference >> 27 & 31


@inlined
def side_of(reference: int) -> int:
    return reference >> 26 & 1


@inlined
def is_in_heap(word: int, side: int) -> bool:
    """Whether an entry's first word refers to the heap at that side."""
    return word & (LOWEST | 1 << 26) == LOWEST | side << 26


@inlined
def block_at(store: Pointer, reference: int) -> Pointer:
    return pointer_to(words_at(store[HEAPS + side_of(reference)]), start_of(reference))


@inlined
def cells_of(store: Pointer, entry: Pointer) -> tuple[Pointer, int, int]:
    """An entry's cells, their number, and how many fit."""
    if entry[0] >= 0:
        return entry, min(entry[0], 1), 1
    return block_at(store, entry[0]), entry[0] & LENGTH, 1 << order_of(entry[0])


@inlined
def allocate(store: Pointer, cells: int) -> Any:
    """A reference, of length 0, to a block for at least that many cells. The caller has checked for room."""
    order, heap = 0, words_at(store[HEAPS + store[SIDE]])
    while 1 << order < cells:
        order += 1
    start = store[FREE + order]
    if start:
        store[FREE + order] = heap[start]
        prefetch(heap, store[FREE + order])
    else:
        start = store[TOP]
        store[TOP] += store[WIDTH] << order
    return LOWEST | start << 32 | order << 27 | store[SIDE] << 26


@inlined
def release(store: Pointer, reference: int) -> None:
    if side_of(reference) == store[SIDE]:
        head = FREE + order_of(reference)
        block_at(store, reference)[0], store[head] = store[head], start_of(reference)
