"""A table from strings to dense, reusable slots, worked a whole Arrow column at a time."""

from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.arrays import null_mask, string_array
from adloom.kernels.hashing import as_strings, hash_bytes, hash_strings, string_buffers
from adloom.kernels.intrinsics import load_word, prefetch, store_word
from adloom.kernels.jit import compiled
from adloom.schemas.errors import check_format
from adloom.schemas.rows import LIST_BITS, NULL, WordColumn, Words

Slots = NDArray[np.int64]
Strings: TypeAlias = pa.Array | pa.ChunkedArray

_FORMAT = 1
_WORD = 8
_HASH, _START, _LENGTH = range(3)  # the columns of an entry; a free slot has length -1
_SLOTS, _BYTES, _FREE = range(3)  # how much is in use of the entries, the text and the stack of free slots
_LOOKUP, _INSERT, _REMOVE, _BY_HASH = range(4)
_NO_TEXT = string_buffers(pa.array([], pa.string()))


class KeyTable:
    """A hash table of strings, compared by their bytes. The slots depend only on the sequence of calls."""

    def __init__(self) -> None:
        self._entries = np.empty((0, 3), np.int64)
        self._free = np.empty(0, np.int64)
        self._text = np.empty(0, np.uint8)
        self._used = np.zeros(3, np.int64)
        self._index = np.full(8, -1, np.int32)  # linear probing, at most half full

    def __len__(self) -> int:
        return int(self._used[_SLOTS] - self._used[_FREE])

    @property
    def capacity(self) -> int:
        """Every slot ever given out is below this."""
        return int(self._used[_SLOTS])

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes + self._free.nbytes + self._text.nbytes + self._index.nbytes

    @staticmethod
    def warm() -> None:
        """Compile or load every kernel, that of growth too."""
        table = KeyTable()
        table.take(table.insert(pa.array(list("adloom"))))

    def lookup(self, keys: Strings) -> Slots:
        """Each key's slot, or -1 for an unknown or null one."""
        return self._apply(_LOOKUP, keys)

    def insert(self, keys: Strings) -> Slots:
        """Each key's slot, taking a free one for a new key; -1 for a null."""
        return self._apply(_INSERT, keys)

    def remove(self, keys: Strings) -> Slots:
        """Free the keys' slots and return them; -1 for a key that was not there."""
        return self._apply(_REMOVE, keys)

    def lookup_hashes(self, hashes: NDArray[np.int64]) -> Slots:
        """The slot of the key with each `hash_strings` value, or -1."""
        return self._probe(_BY_HASH, np.array(hashes, np.int64), *_NO_TEXT, np.zeros(len(hashes), np.int64))

    def slots(self) -> Slots:
        """The slots in use, ascending."""
        return np.flatnonzero(self._entries[: self.capacity, _LENGTH] >= 0)

    def take(self, slots: Slots) -> pa.Array:
        """The key in each slot; null for -1 or a free slot."""
        valid, offsets, text = self._gather(np.array(slots, np.int64))
        return string_array(offsets, text, pa.py_buffer(valid))

    def hashes(self, slots: Slots, seed: int = 0) -> Words:
        """The hash from `seed` of the key in each slot; `NULL` for -1 or a free slot."""
        hashes = np.empty(len(slots), np.int64)
        _hash_keys(self._entries, self.capacity, self._text, slots, seed, hashes)
        return hashes

    def split_hashes(self, slots: Slots, mark: int, seed: int = 0) -> WordColumn:
        """`hashes` for keys that are lists, with the byte `mark` before each item."""
        lists, items = np.empty(len(slots), np.int64), np.empty(4 * len(slots), np.int64)
        keys = self._entries, self.capacity, self._text, slots, mark, seed, lists
        while (size := _hash_items(*keys, items)) > len(items):
            items = np.empty(size, np.int64)
        return WordColumn("string", lists, items[:size])

    def snapshot(self) -> dict[str, NDArray[Any]]:
        entries = self._entries[: self.capacity].copy()
        _, offsets, text = self._gather(np.arange(self.capacity))
        entries[:, _START] = offsets[:-1]
        free = self._free[: self._used[_FREE]].copy()
        return {"format": np.array([_FORMAT]), "entries": entries, "text": text, "free": free}

    @classmethod
    def restore(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        check_format("The snapshot of a key table", int(arrays["format"][0]), _FORMAT)
        table = cls()
        table._entries, table._text = np.array(arrays["entries"]), np.array(arrays["text"])
        table._free = _grown(arrays["free"], len(table._entries))
        table._used[:] = len(table._entries), len(table._text), len(arrays["free"])
        table._reindex(len(table))
        return table

    def _apply(self, action: int, keys: Strings) -> Slots:
        keys = as_strings(keys)
        offsets, data = string_buffers(keys)
        if action == _INSERT:
            self._reserve(len(keys), int(offsets[-1] - offsets[0]))
        slots = -null_mask(keys).astype(np.int64) if keys.null_count else np.zeros(len(keys), np.int64)
        return self._probe(action, hash_strings(keys).view(np.int64), offsets, data, slots)

    def _probe(self, action: int, hashes: Any, offsets: Any, data: Any, slots: Slots) -> Slots:
        state = self._index, self._entries, self._text, self._free, self._used
        _probe(action, hashes, offsets, data, slots, *state)
        return slots

    def _gather(self, slots: Slots) -> tuple[NDArray[np.uint8], Slots, NDArray[np.uint8]]:
        """The slots' keys as Arrow lays strings out: validity bits, offsets and bytes."""
        valid, offsets = np.zeros(len(slots) // 8 + 1, np.uint8), np.zeros(len(slots) + 1, np.int64)
        _measure_keys(self._entries[: self.capacity], slots, valid, offsets)
        packed = np.empty(offsets[-1] + _WORD, np.uint8)
        _copy_keys(self._entries, self._text, slots, offsets, packed)
        return valid, offsets, packed[:-_WORD]

    def _reserve(self, keys: int, size: int) -> None:
        if self.capacity + keys > len(self._entries):
            rows = max(self.capacity + keys, len(self._entries) * 3 // 2)
            self._entries, self._free = _grown(self._entries, rows), _grown(self._free, rows)
        if self._used[_BYTES] + size > len(self._text):
            # The bytes of removed keys are dropped here, so churn does not grow the table.
            _, offsets, text = self._gather(np.arange(self.capacity))
            self._entries[: self.capacity, _START] = offsets[:-1]
            self._text, self._used[_BYTES] = _grown(text, (len(text) + size) * 3 // 2), len(text)
        if 2 * (len(self) + keys) > len(self._index):
            self._reindex(len(self) + keys)

    def _reindex(self, keys: int) -> None:
        self._index = np.full(1 << (2 * keys - 1).bit_length(), -1, np.int32)
        _fill_index(self._index, self._entries[: self.capacity])


def _grown(array: NDArray[Any], rows: int) -> NDArray[Any]:
    grown = np.empty((rows, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


@compiled
def _hash_keys(entries: Any, capacity: int, text: Any, slots: Any, seed: int, hashes: Any) -> None:
    # Two loops, so that the first's cache misses overlap.
    for row, slot in enumerate(slots):
        hashes[row] = entries[slot, _HASH] if 0 <= slot < capacity and entries[slot, _LENGTH] >= 0 else NULL
        if seed and hashes[row] != NULL:
            prefetch(text, entries[slot, _START])
    for row, slot in enumerate(slots):
        if seed and hashes[row] != NULL:
            start = entries[slot, _START]
            hashes[row] = hash_bytes(text, len(text), start, start + entries[slot, _LENGTH], np.uint64(seed))


@compiled
def _hash_items(
    entries: Any, capacity: int, text: Any, slots: Any, mark: int, seed: int, lists: Any, items: Any
) -> int:
    """Fills `items` as far as it reaches, and returns the length that it needs."""
    top = 0
    for row, slot in enumerate(slots):
        lists[row] = NULL
        if 0 <= slot < capacity and entries[slot, _LENGTH] >= 0:
            first, start = top, entries[slot, _START] + 1
            end = start + entries[slot, _LENGTH] - 1
            for at in range(start, end + 1):
                if at == end or text[at] == mark:
                    if top < len(items):
                        items[top] = hash_bytes(text, len(text), start, at, np.uint64(seed))
                    top, start = top + 1, at + 1
            lists[row] = first << LIST_BITS | top - first
    return top


@compiled
def _measure_keys(entries: Any, slots: Any, valid: Any, offsets: Any) -> None:
    size = 0
    for row, slot in enumerate(slots):
        if 0 <= slot < len(entries) and entries[slot, _LENGTH] >= 0:
            valid[row >> 3] |= 1 << (row & 7)
            size += entries[slot, _LENGTH]
        offsets[row + 1] = size


@compiled
def _copy_keys(entries: Any, text: Any, slots: Any, offsets: Any, packed: Any) -> None:
    """Whole words at a time, so `packed` has a spare one. The next key overwrites what was too much."""
    for row, slot in enumerate(slots):
        at, length = offsets[row], offsets[row + 1] - offsets[row]
        start = entries[slot, _START] if length else 0
        if start + length + _WORD <= len(text):
            for i in range(0, length, _WORD):
                store_word(packed, at + i, load_word(text, start + i))
        else:
            for i in range(length):
                packed[at + i] = text[start + i]


@compiled
def _fill_index(index: Any, entries: Any) -> None:
    mask = len(index) - 1
    for slot in range(len(entries)):
        if entries[slot, _LENGTH] >= 0:
            at = entries[slot, _HASH] & mask
            while index[at] >= 0:
                at = (at + 1) & mask
            index[at] = slot


@compiled
def _probe(
    action: int,
    hashes: Any,
    offsets: Any,
    data: Any,
    slots: Any,
    index: Any,
    entries: Any,
    text: Any,
    free: Any,
    used: Any,
) -> None:
    """Find each key and act on it. Rows whose slot is already -1 are nulls, and are skipped."""
    mask = len(index) - 1
    for row in range(len(hashes)):
        if slots[row] < 0:
            continue
        start = length = 0
        if action != _BY_HASH:
            start, length = offsets[row], offsets[row + 1] - offsets[row]
        at = hashes[row] & mask
        slot = np.int64(index[at])
        while slot >= 0:
            if entries[slot, _HASH] == hashes[row] and (
                action == _BY_HASH or entries[slot, _LENGTH] == length
            ):
                held, same = entries[slot, _START], 0
                while same < length and text[held + same] == data[start + same]:
                    same += 1
                if same == length:
                    break
            at = (at + 1) & mask
            slot = index[at]

        if slot < 0 and action == _INSERT:
            if used[_FREE]:
                used[_FREE] -= 1
                slot = free[used[_FREE]]
            else:
                slot = used[_SLOTS]
                used[_SLOTS] += 1
            index[at] = slot
            entries[slot, _HASH], entries[slot, _START], entries[slot, _LENGTH] = (
                hashes[row],
                used[_BYTES],
                length,
            )
            for i in range(length):
                text[used[_BYTES] + i] = data[start + i]
            used[_BYTES] += length
        elif slot >= 0 and action == _REMOVE:
            entries[slot, _LENGTH] = -1
            free[used[_FREE]] = slot
            used[_FREE] += 1
            # Later keys of the run move back into the gap, so no tombstone is needed.
            later = (at + 1) & mask
            while index[later] >= 0:
                if (later - entries[index[later], _HASH]) & mask >= (later - at) & mask:
                    index[at], at = index[later], later
                later = (later + 1) & mask
            index[at] = -1
        slots[row] = slot
