"""An inverted index that is edited in place: for each term, the slots that hold it.

A rare term's slots are an unordered list, and a frequent one's a bitmap. Both are blocks of one pool.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.intrinsics import lowest_bit
from adloom.kernels.jit import compiled, inlined
from adloom.operators.tables.columns import Dictionary, TextLists
from adloom.operators.tables.memory import grown
from adloom.schemas.rows import Words

_START, _SIZE, _COUNT, _IS_BITMAP = range(4)  # a term's block. Its size is a power of two
_TOP = 0  # the place of the pool's end among the heads of the lists of free blocks, one for each size
_BITS = 32  # in an item of the pool
# A term in more than one of so many slots is a bitmap, which is four times the bytes and far quicker to read.
_FREQUENT = 128

_at = np.uint64  # so that Numba adds no test for a negative index


class InvertedLists(TextLists):
    """A column of lists of distinct terms, which also knows the slots that hold each term."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths = np.zeros(1, np.int32)  # of each row's list
        self._terms = Dictionary()
        self._blocks, self._pool = np.zeros((1, 4), np.int64), np.zeros(2, np.uint32)
        self._free = np.zeros(_BITS + 1, np.int64)
        self._free[_TOP] = len(self._pool)  # so that no block starts at 0, which ends a list

    @property
    def nbytes(self) -> int:
        arrays = self.lengths, self._blocks, self._pool
        return super().nbytes + self._terms.nbytes + sum(array.nbytes for array in arrays)

    @property
    def in_use(self) -> bool:
        return len(self._terms.keys) > 0

    @staticmethod
    def warm() -> None:
        """Compile or load the kernels."""
        column, row = InvertedLists(), np.ones(1, np.int64)
        for _ in range(2):
            column.write(row, pa.array([["a"]]), 2)
        column.mark(column.find(row), np.zeros(1, np.int64), np.zeros((1, 1), np.uint64))

    def reserve(self, length: int) -> None:
        """Make the rows below `length` readable."""
        self.lengths, self.codes = grown(self.lengths, length), grown(self.codes, length)

    def write(self, rows: np.ndarray, values: pa.Array, length: int) -> None:
        self.reserve(length)
        if self.lengths[rows].any():
            slots, old = _postings(rows, self.take(rows))
            _remove(terms := self._terms.lookup(old), slots, self._blocks, self._pool, self._free)
            self._terms.release(terms)
        super().write(rows, values, length)
        self.lengths[rows] = pc.list_value_length(values).fill_null(0).to_numpy()
        slots, new = _postings(rows, values)
        if len(slots):
            terms, done = self._terms.acquire(new).codes, 0
            self._blocks = grown(self._blocks, self._terms.size)
            while (done := _add(terms, slots, done, length, self._blocks, self._pool, self._free)) < len(
                slots
            ):
                self._pool = grown(self._pool, len(self._pool) * 9 // 8 + length // 8 + 1024)

    def find(self, hashes: Words) -> Words:
        """The code of the term with each `hash_strings` value, or 0 where no slot holds it."""
        return self._terms.keys.lookup_hashes(hashes) + 1

    def mark(self, terms: Words, lines: Words, bitmaps: np.ndarray) -> None:
        """Set the bits of each term's slots in its line of the bitmaps, which must cover every slot."""
        _mark(terms, lines, self._blocks, self._pool, bitmaps.view(np.uint32))


def _postings(rows: np.ndarray, lists: pa.Array) -> tuple[Words, pa.Array]:
    return rows[pc.list_parent_indices(lists).to_numpy()].astype(np.int64) - 1, lists.flatten()


@compiled
def _add(terms: Any, slots: Any, first: int, capacity: int, blocks: Any, pool: Any, free: Any) -> int:
    """Add the postings from `first` on. Returns the one for which the pool is too small, or their number."""
    for at in range(first, len(terms)):
        block, slot = blocks[terms[at]], slots[at]
        is_full = slot >= _BITS * block[_SIZE] if block[_IS_BITMAP] else block[_COUNT] == block[_SIZE]
        if is_full and not _move(block, capacity, pool, free):
            return at
        _put(pool, block[_START], block[_IS_BITMAP], block[_COUNT], slot)
        block[_COUNT] += 1
    return len(terms)


@compiled
def _remove(terms: Any, slots: Any, blocks: Any, pool: Any, free: Any) -> None:
    for at in range(len(terms)):
        block, slot = blocks[terms[at]], slots[at]
        start = block[_START]
        block[_COUNT] -= 1
        if block[_IS_BITMAP]:
            pool[start + slot // _BITS] &= ~np.uint32(1 << slot % _BITS)
        else:
            last, gone = pool[start + block[_COUNT]], np.uint32(slot)
            for place in range(_at(start), _at(start + block[_COUNT])):  # with no exit, so it is vectorised
                pool[place] = last if pool[place] == gone else pool[place]
        if not block[_COUNT]:
            _release(block, pool, free)
            block[:] = 0


@compiled
def _mark(terms: Any, lines: Any, blocks: Any, pool: Any, bitmaps: Any) -> None:
    for at in range(len(terms)):
        block, bitmap = blocks[terms[at]], bitmaps[lines[at]]
        own = pool[block[_START] :]
        if block[_IS_BITMAP]:
            for place in range(_at(min(block[_SIZE], len(bitmap)))):
                bitmap[place] |= own[place]
        else:
            for place in range(_at(block[_COUNT])):
                bitmap[_at(own[place]) // _at(_BITS)] |= np.uint32(1) << own[place] % np.uint32(_BITS)


@inlined
def _put(pool: Any, start: int, is_bitmap: int, count: int, slot: Any) -> None:
    if is_bitmap:
        pool[start + slot // _BITS] |= np.uint32(1 << slot % _BITS)
    else:
        pool[start + count] = slot


@inlined
def _move(block: Any, capacity: int, pool: Any, free: Any) -> bool:
    """Give a term a block with room for one more slot, in the form that suits it now."""
    is_bitmap = int(block[_COUNT] >= max(capacity // _FREQUENT, _BITS))
    needed, size = capacity // _BITS if is_bitmap else block[_COUNT], 2
    while size <= needed:
        size *= 2
    head = lowest_bit(_at(size))
    start = free[head]
    if start:
        free[head] = pool[start]
    elif free[_TOP] + size <= len(pool):
        start = free[_TOP]
        free[_TOP] += size
    else:
        return False
    pool[start : start + size] = 0
    old, count = pool[block[_START] :], 0
    if block[_IS_BITMAP]:
        for place in range(block[_SIZE]):
            bits = _at(old[place])
            while bits:
                _put(pool, start, is_bitmap, count, place * _BITS + lowest_bit(bits))
                bits &= bits - _at(1)
                count += 1
    else:
        for place in range(block[_COUNT]):
            _put(pool, start, is_bitmap, place, np.int64(old[place]))
    if block[_SIZE]:
        _release(block, pool, free)
    block[_START], block[_SIZE], block[_IS_BITMAP] = start, size, is_bitmap
    return True


@inlined
def _release(block: Any, pool: Any, free: Any) -> None:
    head = lowest_bit(_at(block[_SIZE]))
    pool[block[_START]], free[head] = free[head], block[_START]
