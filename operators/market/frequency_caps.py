"""Frequency caps: the ads that a user has seen often enough."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.jit import compiled
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.keys import KeyTable
from adloom.operators.tables.sorted_runs import IntRows, SortedRuns, key_of, keys_of, numbers_of
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.times import UNIT_MS

# An impression outlives its use by this much, so that a cap still on its way finds it.
_SLACK_MS = UNIT_MS["h"]
_IDS_A_STEP = 1024

# `limit` is 0 while the ad has no cap. `longest` is the longest window it ever had, which is how long its
# impressions are kept. Those logged before `since` may be gone, so they never count, evicted or not.
_CAP = np.dtype([(name, np.int64) for name in ("limit", "window", "longest", "since")])


class FrequencyCaps:
    """Exact sliding windows over each user's recent impressions. Ids are compared by 64-bit hash."""

    def __init__(self, memory_ms: int) -> None:
        self._memory_ms = memory_ms
        self._impressions = SortedRuns(4)  # user, ad, timestamp, time logged
        self._ads = KeyTable()  # those that ever had a cap
        self._caps = np.zeros(0, _CAP)  # by their slots

    @property
    def nbytes(self) -> int:
        return self._impressions.nbytes + (self._ads.nbytes + self._caps.nbytes if len(self._caps) else 0)

    @staticmethod
    def warm() -> None:
        """Compile or load the kernel."""
        _count(np.zeros(0, np.int64), np.zeros((4, 0), np.int64), np.zeros(0, _CAP), 0)

    def fold_events(self, events: pa.Table) -> None:
        users, ads, times = (
            keys_of(events["user_id"]),
            keys_of(events["ad_id"]),
            numbers_of(events["timestamp"]),
        )
        # A null has the key 0.
        shown = (users != 0) & (ads != 0) & (keys_of(events["type"]) == key_of("impression"))
        logged = np.maximum(times, numbers_of(events["logged_at"]))
        self._impressions.add(np.stack([users, ads, times, logged]), shown)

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
        impressions = self._impressions.find(key_of(user_id))
        if not impressions.shape[1]:
            return []
        slots = self._ads.lookup_hashes(impressions[1])
        if not (count := _count(slots, impressions, self._caps, now)):
            return []
        slots = np.sort(slots[:count])
        # An ad at or past its limit has exactly one impression that is `limit` from the end of its run.
        ahead = slots.searchsorted(slots, "right") - np.arange(count)
        return self._ids(slots[ahead == self._caps["limit"][slots]])

    def capped_ads(self) -> list[str]:
        return self._ids(np.flatnonzero(self._caps["limit"]))

    def evict(self, now: int) -> None:
        def wanted(rows: IntRows) -> NDArray[np.bool_]:
            age = now - _SLACK_MS - rows[3]
            keep: NDArray[np.bool_] = age <= self._memory_ms
            if len(self._caps):
                old = np.flatnonzero(~keep)
                slots = self._ads.lookup_hashes(rows[1, old])
                keep[old] = (slots >= 0) & (age[old] <= self._caps["longest"][slots])
            return keep

        self._impressions.sweep(wanted)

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
def _count(slots: Any, impressions: Any, caps: Any, now: int) -> int:
    """Move to the front the slots whose impression counts. Returns how many, or 0 if too few for any cap."""
    count, enough = 0, False
    for row, slot in enumerate(slots):
        if slot >= 0 and caps[slot].limit > 0:
            cap = caps[slot]
            if impressions[2, row] > now - cap.window and impressions[3, row] >= cap.since:
                slots[count] = slot
                count += 1
                enough |= count >= cap.limit
    return count if enough else 0
