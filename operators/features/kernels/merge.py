"""The value of an aggregate over a window of the kinds that keep several cells for each tile."""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import pointer_to
from adloom.kernels.jit import inlined, outlined
from adloom.operators.features.graph import MAX_ITEMS
from adloom.operators.features.kernels.layout import (
    FIRST,
    FREQUENT,
    HASHES,
    HISTOGRAM,
    KIND,
    LEVEL,
    LEVEL_BITS,
    SKETCH,
    UNIT,
    WIDTH,
    bucket_of,
    hash_of,
)
from adloom.operators.features.kernels.read import estimate_distinct
from adloom.operators.features.kernels.tiles import count_before
from adloom.operators.features.kernels.words import (
    HIGHEST,
    LOWEST,
    NULL,
    Pointer,
    as_float,
    count_below,
    move,
    number,
    stack_words,
)

_BINS = 64  # into which each pass of a quantile's search divides the buckets
_SLOTS = 4096  # of the table in which values' counts are added up, each of a count, a time and a value
_TABLE_WORDS, _BEST_WORDS = 3 * _SLOTS, 3 * MAX_ITEMS


@outlined
def read_tiles(store: Pointer, cells: Pointer, length: int, since: int, argument: int) -> Any:
    """The aggregate of the cells from `since` on. `argument` is a quantile's q."""
    kind, width = store[KIND], store[WIDTH]
    if kind == FREQUENT:
        item = stack_words(1)
        return item[0] if read_top(store, cells, length, since, np.int64(1), item) else NULL
    expired = count_below(cells, width, length, since)
    cells, length = pointer_to(cells, expired * width), length - expired
    if kind == HASHES:
        return _distinct(cells, length)
    if length == 0:
        return NULL
    if kind == HISTOGRAM:
        return _quantile(cells, length, store[UNIT] - 1, as_float(argument))
    return cells[1] if kind == FIRST else cells[3 * (length - 1) + 1]


@inlined
def _distinct(cells: Pointer, length: int) -> Any:
    smallest, found = stack_words(SKETCH), 0
    for i in range(length):
        hash_ = cells[2 * i + 1]
        if found == SKETCH and hash_ >= smallest[SKETCH - 1]:
            continue
        at = count_below(smallest, 1, found, hash_)
        if at == found or smallest[at] != hash_:
            found = min(found + 1, SKETCH)
            move(pointer_to(smallest, at + 1), pointer_to(smallest, at), found - 1 - at)
            smallest[at] = hash_
    return estimate_distinct(smallest[SKETCH - 1]) if found == SKETCH else found


@inlined
def _quantile(cells: Pointer, length: int, mask: int, q: float) -> int:
    count, low, high = 0, HIGHEST, LOWEST
    for i in range(length):
        bucket = bucket_of(cells[3 * i + 1])
        count, low, high = count + (cells[3 * i] & mask), min(low, bucket), max(high, bucket)
    place = q * (count - 1)
    bucket, rank = _bucket_at(cells, length, mask, low, high, np.int64(place))

    # The bucket's values are taken to be evenly spread from its least to its greatest.
    count, least, greatest, following = 0, np.inf, -np.inf, np.inf
    for i in range(length):
        own, value = bucket_of(cells[3 * i + 1]), as_float(cells[3 * i + 1])
        if own == bucket:
            count += cells[3 * i] & mask
            least, greatest = min(least, value), max(greatest, as_float(cells[3 * i + 2]))
        following = min(following, value if own > bucket else np.inf)
    part = place - np.floor(place)
    if rank < count - 1:
        return number(least + (greatest - least) * ((rank + part) / (count - 1)))
    return number(greatest * (1 - part) + following * part if part else greatest)


@inlined
def _bucket_at(cells: Pointer, length: int, mask: int, low: int, high: int, rank: Any) -> tuple[int, Any]:
    """The bucket that holds the value of this rank, and its rank there. Each pass narrows the range."""
    bins = stack_words(_BINS)
    while low < high:
        shift = 0
        while (high - low) >> shift >= _BINS:
            shift += 1
        for i in range(_BINS):
            bins[i] = 0
        for i in range(length):
            bucket = bucket_of(cells[3 * i + 1])
            if low <= bucket <= high:
                bins[(bucket - low) >> shift] += cells[3 * i] & mask
        at = 0
        while rank >= bins[at]:
            rank, at = rank - bins[at], at + 1
        low += at << shift
        high = min(high, low + (1 << shift) - 1)
    return low, rank


@outlined
def read_top(store: Pointer, cells: Pointer, length: int, since: int, most: Any, items: Pointer) -> int:
    """Write the most frequent values from `since` on, in order. Returns their number.

    A window may have more values than the table has slots, so they are added up by ranges of their hashes.
    """
    expired = count_below(cells, 3, length, since)
    cells, length = pointer_to(cells, 3 * expired), length - expired
    table, best, slots = stack_words(_TABLE_WORDS), stack_words(_BEST_WORDS), 2
    while slots < min(2 * length, _SLOTS):
        slots *= 2
    found, low, step = 0, 0, HIGHEST
    while length:
        high = low + min(step, HIGHEST - low)
        if not _add_up(cells, length, store[UNIT] - 1, low, high, table, slots):
            step >>= 1
            continue
        for slot in range(slots):
            if table[3 * slot]:
                found = _rank(best, found, most, pointer_to(table, 3 * slot))
        if high == HIGHEST:
            break
        low = high + 1
    for i in range(found):
        items[i] = best[3 * i + 2]
    return found


@inlined
def _add_up(cells: Pointer, length: int, mask: int, low: int, high: int, table: Pointer, slots: int) -> bool:
    """Fill the table with the values whose hashes are from `low` to `high`. False if they are too many."""
    for slot in range(slots):
        table[3 * slot] = 0
    start = filled = 0
    while start < length:
        tile, count = pointer_to(cells, 3 * start), length - start
        if low or high < HIGHEST:  # each tile has a run of them
            count = max(count_below(tile, 3, count, (tile[0] | mask) + 1), 1)
        for i in range(count_before(tile, count, low, False) if low else 0, count):
            cell = pointer_to(tile, 3 * i)
            hash_, time = hash_of(cell[1]), cell[2] >> 2 * LEVEL_BITS
            if hash_ > high:
                break
            slot = hash_ & slots - 1
            while table[3 * slot] and table[3 * slot + 2] != cell[1]:
                slot = slot + 1 & slots - 1
            total = pointer_to(table, 3 * slot)
            if not total[0]:
                total[1], total[2], filled = time, cell[1], filled + 1
                if 4 * filled > 3 * slots:
                    return False
            total[0], total[1] = total[0] + ((cell[0] & mask) << (cell[2] & LEVEL)), max(total[1], time)
        start += count
    return True


@inlined
def _rank(best: Pointer, found: int, most: int, total: Pointer) -> int:
    """Put a value's total among the best: by count, then by time. Returns how many those are."""
    at = found
    while at and (total[0], total[1], best[3 * at - 1]) > (best[3 * at - 3], best[3 * at - 2], total[2]):
        at -= 1
    if at < most:
        found = min(found + 1, most)
        move(pointer_to(best, 3 * at + 3), pointer_to(best, 3 * at), 3 * (found - 1 - at))
        best[3 * at], best[3 * at + 1], best[3 * at + 2] = total[0], total[1], total[2]
    return found
