"""Which decisions are charged: each at most once, and neither a repeated click nor one that was voided.

Events come in any order, so a charge may be counted and then taken back. The sums do not depend on that.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.arrays import Mask
from adloom.kernels.hashing import as_strings, string_buffers
from adloom.operators.market.days import QUARTER_MS
from adloom.operators.market.repeats import RepeatedClicks
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.sorted_runs import IntRows, SortedRuns, key_of, keys_of, numbers_of
from adloom.schemas.erasure.record import KEY_DIGITS, KEY_MARK
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.times import UNIT_MS, parse_duration

# Charges are summed in thousandths of a micro: one impression of a `cpm` ad costs its price in these.
NANOS = 1000
NO_CAMPAIGN = ""

# A decision is remembered for this long after it expires, in case an event is still on its way.
_SLACK_MS = UNIT_MS["h"]
_CLICK, _IMPRESSION, _VOID, _CPC, _VALID = map(key_of, ("click", "impression", "void", "cpc", "valid"))

Charge = tuple[str, int, int]  # campaign, quarter, nanos; negative where one is taken back


class Charges:
    """The decisions that are due, and those that were voided. A row of each table is a key and its time."""

    def __init__(self, settings: AuctionSettings) -> None:
        self.latest = 0  # the arrival of the newest event that paid
        self._lifetime_ms = parse_duration(settings.decision_lifetime)
        self._void_window_ms = max(parse_duration(settings.void_window), self._lifetime_ms)
        self._impressions = SortedRuns(2)
        self._clicks = SortedRuns(2)  # one that proves a repeat gets another row, so an odd number is due
        self._voided = SortedRuns(2)
        self._repeats = RepeatedClicks()
        self._names: dict[int, str] = {}  # of campaigns, by key

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._tables().values())

    def fold(self, events: pa.Table) -> list[Charge]:
        types, per_click = keys_of(events["type"]), keys_of(events["bid_type"]) == _CPC
        matters = (types == np.where(per_click, _CLICK, _IMPRESSION)) | (types == _VOID)
        rows = np.flatnonzero(matters)
        if not len(rows := rows[keys_of(events["decision_status"], rows) == _VALID]):
            return []
        pays, per_click = types[rows] != _VOID, per_click[rows]
        sales = self._sales(events, rows, per_click)
        self.latest = int(numbers_of(events["received_at"])[rows[pays]].max(initial=self.latest))
        may_repeat = pays & per_click & (numbers_of(events["repeat_window_ms"])[rows] > 0)
        if may_repeat.any():
            may_repeat &= events["decision_user_id"].is_valid().to_numpy()[rows]
        charges: list[Charge] = []
        for table, chosen in ((self._impressions, pays & ~per_click), (self._clicks, pays & per_click)):
            if (chosen := chosen & ~may_repeat).any():
                charges += self._changed(_added(table, sales.compress(chosen, 1)), 1)
        if may_repeat.any():
            changed, signs = self._repeats.fold(events, rows[may_repeat], sales.compress(may_repeat, 1))
            self._clicks.add(changed[:2])
            charges += self._changed(changed, signs)
        if not pays.all():
            voided = _added(self._voided, sales.compress(~pays, 1))
            charges += self._listed(voided[:, [self._is_due(key) for key in voided[0].tolist()]], -1)
        return charges

    def evict(self, now: int) -> None:
        # By the log's time too: while intake is down, events of old decisions wait in its input.
        past = min(now, self.latest) - _SLACK_MS
        self._impressions.sweep(lambda rows: rows[1] >= past - self._lifetime_ms)
        for table in (self._clicks, self._voided):
            table.sweep(lambda rows: rows[1] >= past - self._void_window_ms)
        # A click is compared with its decision's others, which may be a lifetime later.
        self._repeats.evict(past - 2 * self._lifetime_ms)

    def erase(self, erased: ErasedUsers) -> None:
        self._repeats.erase(erased)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        arrays = {"charges_apart": np.ones(1, np.int64)}
        for name, table in self._tables().items():
            arrays |= nested(name, table.snapshot())
        return arrays

    def restore(self, arrays: Mapping[str, NDArray[Any]], latest: int, campaigns: Iterable[str]) -> None:
        """Fill empty tables. `campaigns` are those that have been charged."""
        self.latest, self._names = latest, {key_of(name): name for name in campaigns}
        for name, table in self._tables().items():
            table.restore(unnested(name, arrays))
        if "charges_apart" not in arrays:  # clicks and impressions shared one table
            self._clicks.restore(unnested("decisions", arrays))

    def _tables(self) -> dict[str, SortedRuns]:
        return {
            "decisions": self._impressions,
            "clicks": self._clicks,
            "voided": self._voided,
            "repeats": self._repeats.clicks,
        }

    def _sales(self, events: pa.Table, rows: NDArray[np.int64], per_click: Mask) -> IntRows:
        """These events' decisions: each one's key, time, cost in nanos and campaign's key."""
        prices = events["price_micros"].combine_chunks().take(rows).to_numpy()  # which refuses a null
        names = as_strings(events["decision_campaign_id"])
        campaigns = keys_of(names, rows)
        campaigns[campaigns == 0] = key_of(NO_CAMPAIGN)
        if unknown := set(campaigns.tolist()).difference(self._names):
            new = names.take(rows[np.isin(campaigns, list(unknown))]).fill_null(NO_CAMPAIGN).unique()
            self._names.update(zip(keys_of(new).tolist(), new.to_pylist(), strict=True))
        keys = _decision_keys(as_strings(events["decision_id"]), rows)
        times = numbers_of(events["decision_time"])[rows]
        return np.stack([keys, times, prices * np.where(per_click, NANOS, 1), campaigns])

    def _is_due(self, key: int) -> bool:
        return bool(self._clicks.find(key).shape[1] % 2 or self._impressions.find(key).shape[1])

    def _changed(self, sales: IntRows, signs: NDArray[np.int64] | int) -> list[Charge]:
        """A voided decision costs nothing either way."""
        return self._listed(sales, signs * ~self._voided.holds(sales[0], sales[1]))

    def _listed(self, sales: IntRows, signs: NDArray[np.int64] | int) -> list[Charge]:
        _, times, nanos, campaigns = sales
        names = map(self._names.__getitem__, campaigns.tolist())
        return list(zip(names, (times // QUARTER_MS).tolist(), (nanos * signs).tolist(), strict=True))


def _decision_keys(ids: pa.Array, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """An erased id ends with its original's key, so a void or a second click still finds its charge."""
    keys, (bounds, text) = keys_of(ids, rows), string_buffers(ids)
    for at in np.flatnonzero(text[bounds[rows + 1] - 1] == ord(KEY_MARK)).tolist():
        keys.view(np.uint64)[at] = int(ids[rows[at]].as_py()[-1 - KEY_DIGITS : -1], 16)
    return keys


def _added(table: SortedRuns, sales: IntRows) -> IntRows:
    """Add the decisions that the table lacks, and return those."""
    distinct = sales.take(np.unique(sales[0], return_index=True)[1], 1)
    fresh = distinct.compress(~table.holds(distinct[0], distinct[1]), 1)
    table.add(fresh[:2])
    return fresh
