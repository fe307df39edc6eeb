"""A table from strings to dense, reusable slots, worked a whole Arrow column at a time."""

from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.arrays import null_mask, string_array
from adloom.kernels.hashing import as_strings, hash_bytes, hash_strings, string_buffers
from adloom.kernels.intrinsics import load_word, prefetch, store_word
from adloom.kernels.jit import compiled, inlined
from adloom.operators.tables.hash_index import HashIndex
from adloom.operators.tables.memory import growable, resized
from adloom.schemas.errors import check_format
from adloom.schemas.rows import LIST_BITS, LIST_LENGTH, NULL, WordColumn, Words

Slots = NDArray[np.int64]
Joined = NDArray[np.uint8]
Strings: TypeAlias = pa.Array | pa.ChunkedArray

_FORMAT = 1
_WORD = 8
_HASH, _START, _LENGTH = range(3)  # the columns of an entry; a free slot has length -1
# How much is in use of the entries, the text and the stack of free slots. From _BLOCKS on are the heads of
# the lists of free blocks of text, one for each size, so that churn does not grow the table.
_SLOTS, _BYTES, _FREE, _BLOCKS = range(4)
_BLOCK_SIZES = 300
_AHEAD = 16  # keys between asking for a part of the index and reading it
_LOOKUP, _INSERT, _REMOVE = range(3)
_USUAL_BYTES = 48
END, _NONE = 0xFF, 0xFE  # never part of UTF-8
_NO_KEY = bytes([_NONE])


class KeyTable:
    """A hash table of strings, compared by their bytes. The slots depend only on the sequence of calls."""

    def __init__(self) -> None:
        self._entries = np.empty((0, 3), np.int64)
        self._free = np.empty(0, np.int64)
        self._text = np.empty(0, np.uint8)
        self._used = np.zeros(_BLOCKS + _BLOCK_SIZES, np.int64)
        self._index = HashIndex()

    def __len__(self) -> int:
        return int(self._used[_SLOTS] - self._used[_FREE])

    @property
    def capacity(self) -> int:
        """Every slot ever given out is below this."""
        return int(self._used[_SLOTS])

    @property
    def nbytes(self) -> int:
        """Without the arrays' unused ends, to which the system gives no memory until they are written."""
        slots, text, free = self._used[:_BLOCKS].tolist()
        return int(_WORD * (3 * slots + free) + text + self._index.nbytes)

    @staticmethod
    def warm() -> None:
        """Compile or load every kernel, that of growth too."""
        table = KeyTable()
        slots = table.insert(pa.array(list("adloom")))
        table.take(table.lookup_hashes(table.hashes(slots)))
        table.texts(slots)
        table.rehashed(table.split_hashes(slots, 0), 1)
        KeyTable.restore(table.snapshot())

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
        slots = np.array(hashes, np.int64)
        _find_hashes(self._index.entries, self._entries, slots)
        return slots

    def rehashed(self, keys: WordColumn, seed: int) -> WordColumn:
        """These keys' hashes from another seed; `NULL` for an unknown one."""
        _, words, items = keys
        held = words if items is None else items
        hashes = np.zeros(len(held), np.int64)
        _rehash(self._index.entries, self._entries, self._text, words, held, items is not None, seed, hashes)
        return WordColumn("string", hashes) if items is None else WordColumn("string", words, hashes)

    def slots(self) -> Slots:
        """The slots in use, ascending."""
        return np.flatnonzero(self._entries[: self.capacity, _LENGTH] >= 0)

    def take(self, slots: Slots) -> pa.Array:
        """The key in each slot; null for -1 or a free slot."""
        valid, offsets, text = self._gather(np.array(slots, np.int64))
        return string_array(offsets, text, pa.py_buffer(valid))

    def joined(self, slots: Slots) -> Joined:
        """The keys' bytes, each followed by `END`."""
        joined = np.empty(_USUAL_BYTES * len(slots), np.uint8)
        while (size := _join_keys(self._entries, self._used, self._text, slots, joined)) > len(joined):
            joined = np.empty(size, np.uint8)
        return joined[:size]

    def texts(self, slots: Slots) -> list[Any]:
        """`take` as Python's strings or None, which is quicker than by way of Arrow."""
        keys = self.joined(slots).tobytes().split(bytes([END]))[:-1]
        return [None if key == _NO_KEY else key.decode() for key in keys]

    def hashes(self, slots: Slots, seed: int = 0) -> Words:
        """The hash from `seed` of the key in each slot; `NULL` for -1 or a free slot."""
        hashes = np.empty(len(slots), np.int64)
        _hash_keys(self._entries, self._used, self._text, slots, seed, hashes)
        return hashes

    def split_hashes(self, slots: Slots, mark: int, seed: int = 0) -> WordColumn:
        """`hashes` for keys that are lists, with the byte `mark` before each item."""
        lists, items = np.empty(len(slots), np.int64), np.empty(4 * len(slots), np.int64)
        keys = self._entries, self._used, self._text, slots, mark, seed, lists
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
        entries, text, free = growable(arrays["entries"]), np.array(arrays["text"]), arrays["free"]
        table._reserve(len(entries), len(text))
        table._entries, table._free[: len(free)] = entries, free
        table._used[_SLOTS], table._used[_FREE] = len(entries), len(free)
        _unpack_keys(entries, text, table._text, table._used)
        table._index.add(table._hashes(), table.slots())
        return table

    def _apply(self, action: int, keys: Strings) -> Slots:
        keys = as_strings(keys)
        offsets, data = string_buffers(keys)
        if action == _INSERT:
            self._reserve(len(keys), int(offsets[-1] - offsets[0]))
        slots = -null_mask(keys).astype(np.int64) if keys.null_count else np.zeros(len(keys), np.int64)
        return self._probe(action, hash_strings(keys).view(np.int64), offsets, data, slots)

    def _probe(self, action: int, hashes: Any, offsets: Any, data: Any, slots: Slots) -> Slots:
        state = self._index.entries, self._entries, self._text, self._free, self._used
        if action != _INSERT:
            _probe(action, hashes, offsets, data, slots, *state)
            return slots
        free = self._used[_FREE]
        self._index.note(_probe(action, hashes, offsets, data, slots, *state))
        self._index.note_reused(self._hashes(), self._free[self._used[_FREE] : free])
        return slots

    def _hashes(self) -> Slots:
        return self._entries[: self.capacity, _HASH]

    def _gather(self, slots: Slots) -> tuple[NDArray[np.uint8], Slots, NDArray[np.uint8]]:
        """The slots' keys as Arrow lays strings out: validity bits, offsets and bytes."""
        valid, offsets = np.zeros(len(slots) // 8 + 1, np.uint8), np.zeros(len(slots) + 1, np.int64)
        _measure_keys(self._entries[: self.capacity], slots, valid, offsets)
        packed = np.empty(offsets[-1] + _WORD, np.uint8)
        _copy_keys(self._entries, self._text, slots, offsets, packed)
        return valid, offsets, packed[:-_WORD]

    def _reserve(self, keys: int, size: int) -> None:
        if (rows := self.capacity + keys) > len(self._entries):
            self._entries, self._free = resized(self._entries, 2 * rows), resized(self._free, 2 * rows)
        if (end := int(self._used[_BYTES]) + size * 9 // 8 + _WORD * keys) > len(self._text):
            self._text = resized(self._text, 2 * end)
        self._index.reserve(self._hashes(), keys)


@inlined
def _slot_of(index: Any, entries: Any, hash_: int) -> Any:
    mask = len(index) - 1
    at, tag = hash_ >> 32 & mask, hash_ & ~mask & 0xFFFFFFFF
    while index[at]:
        slot = (index[at] & mask) - 1
        if index[at] & ~mask == tag and entries[slot, _HASH] == hash_ and entries[slot, _LENGTH] >= 0:
            return slot
        at = at + 1 & mask
    return -1


@compiled
def _find_hashes(index: Any, entries: Any, hashes: Any) -> None:
    """Replace each hash with its slot."""
    for row in range(-_AHEAD, len(hashes)):
        if row + _AHEAD < len(hashes):
            prefetch(index, hashes[row + _AHEAD] >> 32 & len(index) - 1)
        if row >= 0:
            hashes[row] = _slot_of(index, entries, hashes[row])


@compiled
def _rehash(
    index: Any, entries: Any, text: Any, words: Any, held: Any, is_list: bool, seed: int, hashes: Any
) -> None:
    for row, word in enumerate(words):
        first = word >> LIST_BITS if is_list else row
        end = first + (1 if not is_list else 0 if word == NULL else word & LIST_LENGTH)
        for i in range(first, end):
            prefetch(index, held[i] >> 32 & len(index) - 1)
        for i in range(first, end):
            slot, hashes[i] = _slot_of(index, entries, held[i]), NULL
            if slot >= 0:
                start, size = entries[slot, _START], entries[slot, _LENGTH]
                hashes[i] = hash_bytes(text, len(text), start, start + size, np.uint64(seed))


@compiled
def _hash_keys(entries: Any, used: Any, text: Any, slots: Any, seed: int, hashes: Any) -> None:
    capacity = used[_SLOTS]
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
    entries: Any, used: Any, text: Any, slots: Any, mark: int, seed: int, lists: Any, items: Any
) -> int:
    """Fills `items` as far as it reaches, and returns the length that it needs."""
    capacity, top = used[_SLOTS], 0
    for slot in slots:
        if 0 <= slot < capacity:
            prefetch(text, entries[slot, _START])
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
def _join_keys(entries: Any, used: Any, text: Any, slots: Any, joined: Any) -> int:
    """Fills `joined` as far as it reaches, and returns the length that it needs."""
    capacity, at = used[_SLOTS], 0
    for slot in slots:
        if 0 <= slot < capacity:
            prefetch(text, entries[slot, _START])
    for slot in slots:
        length = entries[slot, _LENGTH] if 0 <= slot < capacity else -1
        end = at + abs(length)
        if end < len(joined):
            joined[at], joined[end] = _NONE, END
            for i in range(length):
                joined[np.uint64(at + i)] = text[np.uint64(entries[slot, _START] + i)]
        at = end + 1
    return at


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
def _unpack_keys(entries: Any, packed: Any, text: Any, used: Any) -> None:
    for slot in range(len(entries)):
        if entries[slot, _LENGTH] >= 0:
            entries[slot, _START] = _keep(text, used, packed, entries[slot, _START], entries[slot, _LENGTH])


@inlined
def _block_for(length: int) -> tuple[int, int]:
    """Where in `used` the list of such blocks starts, and their size: a word, or at most 1/8 too long."""
    last, shift = max(length, _WORD) - 1, 0
    while last >> shift >= 16:
        shift += 1
    return _BLOCKS + 8 * shift + (last >> shift) - 7, (last >> shift) + 1 << shift


@inlined
def _keep(text: Any, used: Any, data: Any, start: int, length: int) -> Any:
    """Copy a key into a block of text, and return where that starts. A link to a block is its start + 1."""
    head, size = _block_for(length)
    at = used[head] - 1
    if at >= 0:
        used[head] = load_word(text, at)
    else:
        at, used[_BYTES] = used[_BYTES], used[_BYTES] + size
    for i in range(0, length - length % _WORD, _WORD):
        store_word(text, at + i, load_word(data, start + i))
    for i in range(length - length % _WORD, length):
        text[at + i] = data[start + i]
    return at


@inlined
def _same(text: Any, at: int, data: Any, start: int, length: int) -> bool:
    same = 0
    while same + _WORD <= length and load_word(text, at + same) == load_word(data, start + same):
        same += _WORD
    while same < length and text[at + same] == data[start + same]:
        same += 1
    return same == length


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
) -> int:
    """Find each key and act on it; rows whose slot is already -1 are nulls. Returns the index's growth."""
    mask, added = len(index) - 1, 0
    for row, hash_ in enumerate(hashes):
        prefetch(index, hashes[min(row + _AHEAD, len(hashes) - 1)] >> 32 & mask)
        if slots[row] < 0:
            continue
        start, length = offsets[row], offsets[row + 1] - offsets[row]
        at, slot, stale, tag = hash_ >> 32 & mask, -1, -1, hash_ & ~mask & 0xFFFFFFFF
        while slot < 0 and index[at]:
            if index[at] & ~mask == tag:
                held = (index[at] & mask) - 1
                if entries[held, _LENGTH] < 0 or entries[held, _HASH] & ~mask & 0xFFFFFFFF != tag:
                    stale = at  # taken over, or a key that comes and goes would lengthen its own search
                elif (
                    entries[held, _HASH] == hash_
                    and entries[held, _LENGTH] == length
                    and _same(text, entries[held, _START], data, start, length)
                ):
                    slot = held
            at = at + 1 & mask

        if slot < 0 and action == _INSERT:
            if used[_FREE]:
                used[_FREE] -= 1
                slot = free[used[_FREE]]
            else:
                slot = used[_SLOTS]
                used[_SLOTS] += 1
            index[at if stale < 0 else stale], added = tag | slot + 1, added + (stale < 0)
            entries[slot, _HASH], entries[slot, _LENGTH] = hash_, length
            entries[slot, _START] = _keep(text, used, data, start, length)
        elif slot >= 0 and action == _REMOVE:
            head = _block_for(length)[0]
            store_word(text, entries[slot, _START], np.uint64(used[head]))
            used[head], entries[slot, _LENGTH] = entries[slot, _START] + 1, -1
            free[used[_FREE]] = slot
            used[_FREE] += 1
        slots[row] = slot
    return added
