"""Frequency caps: the ads that a user has seen often enough."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.sorted_runs import IntRows, SortedRuns, key_of, keys_of
from adloom.schemas.times import UNIT_MS

# An impression outlives its use by this much, so that a cap still on its way finds it.
_SLACK_MS = UNIT_MS["h"]

# `limit` is 0 while the ad has no cap. `longest` is the longest window it ever had, which is how long its
# impressions are kept. Those logged before `since` may be gone, so they never count, evicted or not.
_CAP = np.dtype([(name, np.int64) for name in ("limit", "window", "longest", "since")])


class FrequencyCaps:
    """Exact sliding windows over each user's recent impressions. Ids are compared by 64-bit hash."""

    def __init__(self, memory_ms: int) -> None:
        self._memory_ms = memory_ms
        self._impressions = SortedRuns(4)  # user, ad, timestamp, time logged
        self._slots = SortedRuns(2)  # ad, its slot in the two below
        self._ad_ids: list[str] = []
        self._caps = np.zeros(0, _CAP)

    @property
    def nbytes(self) -> int:
        return self._impressions.nbytes + self._slots.nbytes + self._caps.nbytes

    def fold_events(self, events: pa.Table) -> None:
        users, ads, times = (
            keys_of(events["user_id"]),
            keys_of(events["ad_id"]),
            events["timestamp"].to_numpy(),
        )
        # A null has the key 0.
        shown = (users != 0) & (ads != 0) & (keys_of(events["type"]) == key_of("impression"))
        logged = np.maximum(times, events["logged_at"].fill_null(0).to_numpy())
        self._impressions.add(np.stack([users, ads, times, logged], dtype=np.int64).compress(shown, 1))

    def fold_ads(self, ads: pa.Table, accepted: pa.Table) -> None:
        self._extend_memory(ads)
        if self._ad_ids and len(accepted):
            slots = self._slots.lookup(keys_of(accepted["ad_id"]), 1)
            known = slots >= 0
            for field, column in (("limit", "cap_impressions"), ("window", "cap_window_ms")):
                self._caps[field][slots[known]] = accepted[column].fill_null(0).to_numpy()[known]

    def reached(self, user_id: str | None, now: int) -> list[str]:
        if user_id is None or not self._ad_ids:
            return []
        _, ads, times, logged = self._impressions.find(key_of(user_id))
        if not len(ads):
            return []
        slots = self._slots.lookup(ads, 1)
        caps = self._caps[slots]
        counted = (
            (slots >= 0) & (caps["limit"] > 0) & (times > now - caps["window"]) & (logged >= caps["since"])
        )
        slots = np.sort(slots[counted])
        # An ad at or past its limit has exactly one impression that is `limit` from the end of its run.
        ahead = slots.searchsorted(slots, "right") - np.arange(len(slots))
        return [self._ad_ids[slot] for slot in slots[ahead == self._caps["limit"][slots]].tolist()]

    def capped_ads(self) -> list[str]:
        return [self._ad_ids[slot] for slot in np.flatnonzero(self._caps["limit"]).tolist()]

    def evict(self, now: int) -> None:
        def wanted(rows: IntRows) -> NDArray[np.bool_]:
            age = now - _SLACK_MS - rows[3]
            keep: NDArray[np.bool_] = age <= self._memory_ms
            if self._ad_ids:
                old = np.flatnonzero(~keep)
                slots = self._slots.lookup(rows[1, old], 1)
                keep[old] = (slots >= 0) & (age[old] <= self._caps["longest"][slots])
            return keep

        self._impressions.sweep(wanted)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        return {
            **nested("impressions", self._impressions.snapshot()),
            "capped_ads": np.frombuffer(msgspec.json.encode(self._ad_ids), np.uint8),
            "caps": self._caps[: len(self._ad_ids)].view(np.int64).copy(),
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._impressions.restore(unnested("impressions", arrays))
        self._slots, self._ad_ids = SortedRuns(2), []
        self._register(pa.array(msgspec.json.decode(arrays["capped_ads"].tobytes()), pa.string()))
        self._caps = arrays["caps"].copy().view(_CAP)

    def _extend_memory(self, ads: pa.Table) -> None:
        """Lengthen each ad's retention to its longest window. Superseded messages count, as if unbatched."""
        ads = ads.select(["ad_id", "cap_window_ms", "logged_at"]).filter(ads["cap_window_ms"].is_valid())
        if not len(ads):
            return
        keys = keys_of(ads["ad_id"])
        self._register(ads["ad_id"].filter(self._slots.lookup(keys, 1) < 0).unique())
        slots = self._slots.lookup(keys, 1)
        windows, logged = ads["cap_window_ms"].to_numpy(), ads["logged_at"].fill_null(0).to_numpy()
        longest, since = self._caps["longest"], self._caps["since"]
        # Each round takes every ad's next message that lengthens its window.
        while len(longer := np.flatnonzero(windows > longest[slots])):
            grown, first = np.unique(slots[longer], return_index=True)
            rows = longer[first]
            kept_from = logged[rows] - np.maximum(longest[grown], self._memory_ms)
            since[grown] = np.maximum(since[grown], kept_from)
            longest[grown] = windows[rows]

    def _register(self, ad_ids: pa.Array) -> None:
        start = len(self._ad_ids)
        self._ad_ids += ad_ids.to_pylist()
        self._slots.add(np.stack([keys_of(ad_ids), np.arange(start, len(self._ad_ids))]))
        if len(self._ad_ids) > len(self._caps):
            self._caps = np.concatenate([self._caps, np.zeros(len(self._ad_ids), _CAP)])
