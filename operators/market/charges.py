"""Which decisions are charged: each at most once, and neither a repeated click nor one that was voided.

Events come in any order, so a charge may be counted and then taken back. The sums do not depend on that.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adloom.operators.market.days import QUARTER_MS
from adloom.operators.market.repeats import CAMPAIGN, RepeatedClicks
from adloom.operators.market.sales import Sales
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.sorted_runs import IntRows, SortedRuns, key_of, keys_of
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.times import UNIT_MS, parse_duration

# A decision is remembered for this long after it expires, in case an event is still on its way.
_SLACK_MS = UNIT_MS["h"]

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

    def fold(self, sales: Sales) -> list[Charge]:
        """One charge for each campaign and quarter that the sales change."""
        self.latest, changes = max(self.latest, sales.latest), []
        for table, paid in ((self._impressions, sales.impressions), (self._clicks, sales.clicks)):
            if paid.size:
                changes.append(self._unless_voided(_added(table, paid), 1))
        if sales.repeatable.size:
            # Of free repeats too, since a later click may change a charge.
            self._learn_names(sales.repeatable[CAMPAIGN].tolist(), sales)
            changed, signs = self._repeats.fold(sales.repeatable)
            self._clicks.add(changed[:2])
            changes.append(self._unless_voided(changed, signs))
        if sales.voids.size:
            voided = _added(self._voided, sales.voids)
            changes.append(_signed(voided[:, [self._is_due(key) for key in voided[0].tolist()]], -1))
        return self._summed(np.hstack(changes), sales) if changes else []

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

    def _is_due(self, key: int) -> bool:
        return bool(self._clicks.find(key).shape[1] % 2 or self._impressions.find(key).shape[1])

    def _unless_voided(self, decisions: IntRows, signs: NDArray[np.int64] | int) -> IntRows:
        """A voided decision costs nothing either way."""
        return _signed(decisions, signs * ~self._voided.holds(decisions[0], decisions[1]))

    def _summed(self, changes: IntRows, sales: Sales) -> list[Charge]:
        if not changes.size:
            return []
        campaigns, quarters, nanos = changes.take((changes[0] + changes[1]).argsort(), 1)  # equals meet
        firsts = np.flatnonzero(np.append(True, (np.diff(campaigns) | np.diff(quarters)) != 0))
        sums = np.add.reduceat(nanos.astype(object), firsts)  # as Python's integers, which never overflow
        self._learn_names(keys := campaigns[firsts].tolist(), sales)
        names = map(self._names.__getitem__, keys)
        return list(zip(names, quarters[firsts].tolist(), sums.tolist(), strict=True))

    def _learn_names(self, campaigns: list[int], sales: Sales) -> None:
        if unknown := set(campaigns).difference(self._names):
            new = sales.names(np.array(list(unknown)))
            self._names.update(zip(keys_of(new).tolist(), new.to_pylist(), strict=True))


def _signed(decisions: IntRows, signs: NDArray[np.int64] | int) -> IntRows:
    """Each one's campaign, quarter and change in nanos."""
    _, times, nanos, campaigns = decisions
    return np.stack([campaigns, times // QUARTER_MS, nanos * signs])


def _added(table: SortedRuns, decisions: IntRows) -> IntRows:
    """Add the decisions that the table lacks, and return those."""
    ordered = decisions.take(decisions[0].argsort(), 1)
    is_first = np.append(True, np.diff(ordered[0]) != 0)
    fresh: IntRows = ordered.compress(is_first & ~table.holds(ordered[0], ordered[1]), 1)
    table.add(fresh[:2])
    return fresh
