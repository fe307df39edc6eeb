"""An index from 64-bit hashes to slots, which grows a little at each insert and so never stalls."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adloom.kernels.intrinsics import prefetch
from adloom.kernels.jit import compiled
from adloom.operators.tables.memory import resized

Hashes = NDArray[np.int64]

_MIN_ENTRIES = 16
_AT_ONCE = 1 << 15  # entries; so small an index is rebuilt in one go
# What each insert pays towards the next index. It is enough between 5/8 full and 3/4 full.
_TOUCHED, _INDEXED = 256, 8
_AHEAD = 32


class HashIndex:
    """An open-addressed table of 32-bit entries, probed linearly. Its owner keeps the keys, and probes it.

    With `mask = len(entries) - 1`, a search starts at `hash >> 32 & mask` and ends at a zero. An entry is
    `hash & ~mask | slot + 1`. It is only a hint, which the owner checks against the slot's key. So removing
    a key leaves its entry behind, and those go when the next index, built beside this one, takes over.
    """

    def __init__(self) -> None:
        self.entries = np.zeros(_MIN_ENTRIES, np.uint32)
        self._used = 0
        self._next: NDArray[np.uint32] | None = None
        self._next_used = self._touched = self._indexed = 0

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes + (0 if self._next is None else 4 * self._touched)

    def reserve(self, hashes: Hashes, count: int) -> int:
        """Make room for `count` more entries, given each slot's hash. Returns the room, which may be more."""
        size = len(self.entries)
        room = 5 * size // 8 - self._used
        if self._next is None:
            fitting = max(1 << (2 * (len(hashes) + count)).bit_length(), _MIN_ENTRIES)
            if count <= room and size <= 4 * fitting:
                return room
            self._next = resized(self.entries[:0], fitting)
            self._next_used = self._touched = self._indexed = 0
        urgent = self._used + count > 3 * size // 4 or len(self._next) <= _AT_ONCE
        self._build(self._next, hashes, len(self._next) + len(hashes) if urgent else count)
        return count if self._next is not None else self.reserve(hashes, count)

    def note(self, entries: int) -> None:
        """Count the entries that the owner has written."""
        self._used += entries

    def note_reused(self, hashes: Hashes, slots: NDArray[np.int64]) -> None:
        """Tell the next index of slots that have a new key, in case it has passed them."""
        if self._next is not None:
            self._next_used += _add(self._next, hashes, slots[slots < self._indexed])

    def add(self, hashes: Hashes, slots: NDArray[np.int64]) -> None:
        """Write entries for these slots, in room that was reserved."""
        self.note(_add(self.entries, hashes, slots))
        self.note_reused(hashes, slots)

    def _build(self, entries: NDArray[np.uint32], hashes: Hashes, inserts: int) -> None:
        # Pages are written in order first. Entries land all over, and would fault in every page at once.
        touched = min(self._touched + _TOUCHED * inserts, len(entries))
        entries[self._touched : touched : 1024] = 0
        inserts -= (touched - self._touched) // _TOUCHED
        self._touched = touched
        if touched == len(entries):
            run = np.ascontiguousarray(hashes[self._indexed : self._indexed + _INDEXED * inserts])
            _write_entries(entries, run, np.arange(self._indexed, self._indexed + len(run)))
            self._next_used, self._indexed = self._next_used + len(run), self._indexed + len(run)
            if self._indexed >= len(hashes):
                self.entries, self._used, self._next = entries, self._next_used, None


def _add(entries: NDArray[np.uint32], hashes: Hashes, slots: NDArray[np.int64]) -> int:
    _write_entries(entries, hashes[slots], slots)
    return len(slots)


@compiled
def _write_entries(entries: Any, hashes: Any, slots: Any) -> None:
    mask = len(entries) - 1
    for i, slot in enumerate(slots):
        prefetch(entries, hashes[min(i + _AHEAD, len(slots) - 1)] >> 32 & mask)
        at = hashes[i] >> 32 & mask
        while entries[at]:
            at = at + 1 & mask
        entries[at] = hashes[i] & ~mask | slot + 1
