"""The set of events logged within a horizon, for dropping repeats."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.kernels.hashing import hash_strings
from adloom.kernels.jit import compiled
from adloom.operators.tables.memory import grown
from adloom.schemas.tables import MADE_ID_PREFIX

# A slot is two words: 63 bits of the event's hash, then 20 more bits above the time it was logged.
_TIME_BITS = 44
_TIME_MASK = (1 << _TIME_BITS) - 1
_MIN_SLOTS = 1 << 12
_MAX_LOAD = 0.75
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # spreads a number over all bits

Words = NDArray[np.int64]


def fingerprints(events: pa.Table) -> tuple[Words, Words]:
    """Two hashes of each event's IDENTITY. Its arrival counts only beside an id made from its offset."""
    ids, rest = events["event_id"].combine_chunks(), np.zeros(len(events), np.uint64)
    for seed, name in enumerate(("type", "user_id", "ad_id"), 3):
        rest ^= hash_strings(events[name], seed)
    # A topic that was rewound or made again gives an offset to a second message.
    if (is_made := pc.starts_with(ids, MADE_ID_PREFIX)).true_count:
        arrivals = pc.if_else(is_made, events["received_at"], 0).to_numpy().view(np.uint64)
        rest ^= arrivals * _GOLDEN_RATIO
    return (hash_strings(ids, 1) ^ rest).view(np.int64), (hash_strings(ids, 2) ^ rest).view(np.int64)


class Deduplicator:
    """An open-addressed table of the events' 83-bit fingerprints, at 21 to 32 bytes each.

    Time is the rows' `logged_at`, which must never decrease, so the same log always gives the same set.
    """

    def __init__(self, horizon_ms: int) -> None:
        self._horizon_ms = horizon_ms
        self._slots: Words = np.zeros((_MIN_SLOTS, 2), np.int64)
        self._used = 0

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    def fresh(self, events: pa.Table) -> pa.Table:
        """The events that were not logged less than a horizon earlier. They are remembered."""
        keep = self.remember(events)
        return events if keep.all() else events.filter(keep)

    def remember(self, events: pa.Table) -> NDArray[np.bool_]:
        """Take in the columns of IDENTITY and `logged_at`; true where an event is new."""
        keep = np.empty(len(events), np.bool_)
        if len(events):
            first, second = fingerprints(events)
            times = np.clip(events["logged_at"].to_numpy(), 0, _TIME_MASK)
            keys, stamps = first | 1, second & ~_TIME_MASK | times  # zero marks an empty slot
            self._make_room(len(events), int(times[0]))
            self._used += _insert(self._slots, keys, stamps, self._horizon_ms, keep)
        return keep

    def _make_room(self, count: int, now: int) -> None:
        """Rebuild a full table, which is the only time that expired ids are dropped."""
        if self._used + count <= _MAX_LOAD * len(self._slots):
            return
        old = self._slots
        live = _count_live(old, now - self._horizon_ms)
        # In a mapping of its own, which goes back to the system: malloc would keep each outgrown table.
        self._slots = grown(np.zeros((0, 2), np.int64), max(_MIN_SLOTS, 2 * (live + count)))
        _move_live(old, self._slots, now - self._horizon_ms)
        self._used = live


@compiled
def _find(slots: Words, key: int, stamp: int) -> int:
    """The slot that holds this fingerprint, or the empty one where it belongs."""
    at = ((key >> 33) & 0x7FFFFFFF) * len(slots) >> 31
    while slots[at, 0] != 0 and (slots[at, 0] != key or (slots[at, 1] ^ stamp) >> _TIME_BITS != 0):
        at = at + 1 if at + 1 < len(slots) else 0
    return at


@compiled
def _insert(slots: Words, keys: Words, stamps: Words, horizon: int, keep: NDArray[np.bool_]) -> int:
    added = 0
    for row in range(len(keys)):
        at = _find(slots, keys[row], stamps[row])
        empty = slots[at, 0] == 0
        keep[row] = empty or (stamps[row] & _TIME_MASK) - (slots[at, 1] & _TIME_MASK) >= horizon
        if keep[row]:
            slots[at, 0] = keys[row]
            slots[at, 1] = stamps[row]
            added += empty
    return added


@compiled
def _count_live(slots: Words, expired_at: int) -> int:
    live = 0
    for at in range(len(slots)):
        live += slots[at, 0] != 0 and slots[at, 1] & _TIME_MASK > expired_at
    return live


@compiled
def _move_live(old: Words, new: Words, expired_at: int) -> None:
    for at in range(len(old)):
        if old[at, 0] != 0 and old[at, 1] & _TIME_MASK > expired_at:
            to = _find(new, old[at, 0], old[at, 1])
            new[to, 0] = old[at, 0]
            new[to, 1] = old[at, 1]
