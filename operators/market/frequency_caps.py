"""Frequency caps: the ads that a user has seen often enough."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.intrinsics import items_at
from adloom.kernels.jit import compiled
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.keys import KeyTable
from adloom.operators.tables.sorted_runs import IntRows, SortedRuns, first_above, key_of, keys_of, numbers_of
from adloom.operators.tables.users import are_held
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.shards import WHOLE, Shard
from adloom.schemas.times import UNIT_MS

# An impression outlives its use by `memory_ms`, within these, so that a cap still on its way finds it.
_LEAST_SLACK_MS, _MOST_SLACK_MS = UNIT_MS["m"], UNIT_MS["h"]
_IDS_A_STEP = 1024

# `limit` is 0 while the ad has no cap. `longest` is the longest window it ever had, which is how long its
# impressions are kept. Those logged before `since` may be gone, so they never count, evicted or not.
_CAP = np.dtype([(name, np.int64) for name in ("limit", "window", "longest", "since")])


class FrequencyCaps:
    """Exact sliding windows over each user's recent impressions. Ids are compared by 64-bit hash."""

    def __init__(self, memory_ms: int, shard: Shard = WHOLE) -> None:
        self._memory_ms, self._shard = memory_ms, shard
        self._slack_ms = min(max(memory_ms, _LEAST_SLACK_MS), _MOST_SLACK_MS)
        self._impressions = SortedRuns(4, ordered=3)  # user, ad, timestamp, time logged
        self._ads = KeyTable()  # those that ever had a cap
        self._caps = np.zeros(0, _CAP)  # by their slots

    @property
    def nbytes(self) -> int:
        return self._impressions.nbytes + (self._ads.nbytes + self._caps.nbytes if len(self._caps) else 0)

    @property
    def personal_nbytes(self) -> int:
        return self._impressions.nbytes

    @staticmethod
    def warm() -> None:
        """Compile or load the kernels."""
        slots, spans, caps = np.zeros(0, np.int64), np.zeros((0, 4), np.int64), np.zeros(0, _CAP)
        _count(slots, spans, caps, 0)
        _full(slots, slots, spans, caps)

    def fold_events(self, events: pa.Table) -> None:
        users = keys_of(events["user_id"])  # a null has the key 0
        shown = (users != 0) & (keys_of(events["type"]) == key_of("impression"))
        rows = np.flatnonzero(shown if self._shard == WHOLE else shown & are_held(users, self._shard))
        ads, times = keys_of(events["ad_id"], rows), numbers_of(events["timestamp"])[rows]
        logged = np.maximum(times, numbers_of(events["logged_at"])[rows])
        self._impressions.add(np.stack([users[rows], ads, times, logged]), ads != 0)

    def fold_ads(self, ads: pa.Table, accepted: pa.Table) -> None:
        self._extend_memory(ads)
        if len(self._caps) and len(accepted):
            slots = self._ads.lookup(accepted["ad_id"])
            known = slots >= 0
            for field, column in (("limit", "cap_impressions"), ("window", "cap_window_ms")):
                self._caps[field][slots[known]] = accepted[column].fill_null(0).to_numpy()[known]

    def reached(self, user_id: str | None, now: int) -> list[str]:
        if user_id is None or not len(self._caps):
            return []
        if not len(spans := self._impressions.spans(key_of(user_id))):
            return []
        slots = self._ads.lookup_hashes(spans[:, 0].copy())
        if not (count := _count(slots, spans, self._caps, now)):
            return []
        order = slots[:count].argsort()
        return self._ids(slots[order[: _full(order, slots, spans, self._caps)]])

    def capped_ads(self) -> pa.Array:
        return self._ads.take(np.flatnonzero(self._caps["limit"]))

    def evict(self, now: int) -> None:
        def wanted(rows: IntRows) -> NDArray[np.bool_]:
            age = now - self._slack_ms - rows[3]
            keep: NDArray[np.bool_] = age <= self._memory_ms
            if len(self._caps):
                old = np.flatnonzero(~keep)
                slots = self._ads.lookup_hashes(rows[1, old])
                keep[old] = (slots >= 0) & (age[old] <= self._caps["longest"][slots])
            return keep

        self._impressions.sweep(wanted)

    def keep(self, shard: Shard) -> None:
        """Become another shard, with those of its users that this one held."""
        former, self._impressions, self._shard = self._impressions, SortedRuns(4, ordered=3), shard
        self._add_held(former)

    def take_from(self, other: "FrequencyCaps") -> None:
        self._add_held(other._impressions)

    def erasing(self, erased: ErasedUsers) -> Task[None]:
        for _ in self._impressions.removing(lambda rows: erased.find(rows[0])):
            yield None

    def snapshot(self) -> Task[dict[str, NDArray[Any]]]:
        count, parts = len(self._ads), []
        for start in range(0, count, _IDS_A_STEP):
            ids = self._ids(np.arange(start, min(count, start + _IDS_A_STEP)))
            parts.append(msgspec.json.encode(ids)[1:-1])
            yield None
        return {
            **nested("impressions", self._impressions.snapshot()),
            "capped_ads": np.frombuffer(b"[%b]" % b",".join(parts), np.uint8),
            "caps": (yield from elsewhere(self._caps[:count].view(np.int64).copy)),
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._impressions.restore(unnested("impressions", arrays))
        self._ads, self._caps = KeyTable(), arrays["caps"].copy().view(_CAP)
        self._ads.insert(pa.array(msgspec.json.decode(arrays["capped_ads"].tobytes()), pa.string()))

    def _add_held(self, impressions: SortedRuns) -> None:
        for run in impressions.snapshot().values():
            self._impressions.add(run, are_held(run[0], self._shard))

    def _ids(self, slots: NDArray[np.int64]) -> list[str]:
        return self._ads.take(slots).to_pylist() if len(slots) else []

    def _extend_memory(self, ads: pa.Table) -> None:
        """Lengthen each ad's retention to its longest window. Superseded messages count, as if unbatched."""
        ads = ads.select(["ad_id", "cap_window_ms", "logged_at"]).filter(ads["cap_window_ms"].is_valid())
        if not len(ads):
            return
        slots = self._ads.insert(ads["ad_id"])
        if len(self._ads) > len(self._caps):
            self._caps = np.concatenate([self._caps, np.zeros(len(self._ads), _CAP)])
        windows, logged = ads["cap_window_ms"].to_numpy(), ads["logged_at"].fill_null(0).to_numpy()
        longest, since = self._caps["longest"], self._caps["since"]
        # Each round takes every ad's next message that lengthens its window.
        while len(longer := np.flatnonzero(windows > longest[slots])):
            grown, first = np.unique(slots[longer], return_index=True)
            rows = longer[first]
            kept_from = logged[rows] - np.maximum(longest[grown], self._memory_ms)
            since[grown] = np.maximum(since[grown], kept_from)
            longest[grown] = windows[rows]


@compiled
def _count(slots: Any, spans: Any, caps: Any, now: int) -> int:
    """Move to the front the spans that have impressions which count, each with their number as its length.

    Returns how many, or 0 if all together are too few for any cap.
    """
    count, total, enough = 0, 0, False
    for row, slot in enumerate(slots):
        if slot >= 0 and caps[slot].limit > 0:
            cap, length, address, stride = caps[slot], spans[row, 1], spans[row, 2], spans[row, 3]
            times, logged = (
                items_at(address + 16 * stride, np.int64),
                items_at(address + 24 * stride, np.int64),
            )
            start = first_above(times, 0, length, now - cap.window)
            # None is logged before its time, so only these need a look.
            unsure = first_above(times, start, length, cap.since - 1)
            seen = length - unsure
            for at in range(start, unsure):
                seen += logged[at] >= cap.since
            if seen:
                slots[count], spans[count, 1] = slot, seen
                count, total = count + 1, total + seen
                enough |= total >= cap.limit
    return count if enough else 0


@compiled
def _full(order: Any, slots: Any, spans: Any, caps: Any) -> int:
    """Move to the front of `order`, which sorts the spans by ad, one span of each ad at its limit."""
    count, seen, last = 0, 0, -1
    for row in order:
        slot = slots[row]
        before = seen if slot == last else 0
        seen, last = before + spans[row, 1], slot
        if before < caps[slot].limit <= seen:
            order[count] = row
            count += 1
    return count
