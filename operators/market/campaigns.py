"""Campaigns: what each has been charged, and which of them may not be served."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.sorted_runs import SortedRuns, keys_of
from adloom.schemas.times import DAY_MS, UNIT_MS

# Every time zone's day starts on a quarter of an hour, so spend kept by the quarter suits any zone.
QUARTER_MS = 15 * UNIT_MS["m"]
# Charges are summed in thousandths of a micro: one impression of a `cpm` ad costs its price in these.
NANOS = 1000
NO_CAMPAIGN = ""

# A decision is remembered for this long after it expires, in case a repeat is still on its way.
_SLACK_MS = UNIT_MS["h"]
_CHARGE = ("decision_campaign_id", "decision_time", "bid_type", "price_micros")


class _CampaignTerms(msgspec.Struct, array_like=True, gc=False):
    timestamp: int
    status: str
    daily_budget_micros: int | None
    lifetime_budget_micros: int | None
    timezone: str


class _Saved(msgspec.Struct):
    terms: dict[str, _CampaignTerms]
    lifetime: dict[str, int]
    quarters: dict[str, dict[int, int]]
    latest: int


def local_date(quarter: int, timezone: str) -> date:
    return datetime.fromtimestamp(quarter * QUARTER_MS // 1000, ZoneInfo(timezone)).date()


@lru_cache(maxsize=4096)
def _local_day(quarter: int, timezone: str) -> range:
    """The quarters of the local day that holds this one."""
    today = local_date(quarter, timezone)
    start, stop = (
        int(datetime.combine(day, time(), ZoneInfo(timezone)).timestamp()) * 1000 // QUARTER_MS
        for day in (today, today + timedelta(days=1))
    )
    return range(start, stop)


class Campaigns:
    """The budgets and spend of all campaigns.

    Charges are summed uncapped and dated by their decision, so their order does not matter.
    """

    def __init__(self, decision_lifetime_ms: int) -> None:
        self._decision_lifetime_ms = decision_lifetime_ms
        self._charged = SortedRuns(2)  # decision id, its time
        self._latest = 0
        self._terms: dict[str, _CampaignTerms] = {}
        self._lifetime: Counter[str] = Counter()
        self._quarters: defaultdict[str, Counter[int]] = defaultdict(Counter)

        # `_stopped` holds for all but the `_changed` campaigns, while each zone's day lasts.
        self._stopped: frozenset[str] = frozenset()
        self._changed: set[str] = set()
        self._days: dict[str, range] = {}
        self._quarter = 0

    @property
    def nbytes(self) -> int:
        return self._charged.nbytes

    def fold_campaigns(self, campaigns: pa.Table) -> None:
        for row in campaigns.to_pylist():
            held = self._terms.get(row["campaign_id"])
            if held is None or row["timestamp"] >= held.timestamp:
                self._terms[row["campaign_id"]] = _CampaignTerms(
                    row["timestamp"],
                    row["status"] or "active",
                    row["daily_budget_micros"],
                    row["lifetime_budget_micros"],
                    row["timezone"] or "UTC",
                )
                self._changed.add(row["campaign_id"])

    def fold_events(self, events: pa.Table) -> None:
        if events["decision_status"].null_count == len(events):
            return
        charges = self._first_charges(events)
        columns = (charges[name].to_pylist() for name in _CHARGE)
        for campaign, decided_at, bid_type, price in zip(*columns, strict=True):
            campaign = campaign or NO_CAMPAIGN
            nanos = price * NANOS if bid_type == "cpc" else price
            self._lifetime[campaign] += nanos
            self._quarters[campaign][decided_at // QUARTER_MS] += nanos
            self._changed.add(campaign)

    def stopped(self, now: int) -> frozenset[str]:
        """The paused and the spent. The same object is returned for as long as it stays true."""
        if (quarter := now // QUARTER_MS) != self._quarter:
            self._move_to(quarter)
        if self._changed:
            flipped = [name for name in self._changed if self._is_stopped(name) != (name in self._stopped)]
            self._changed.clear()
            if flipped:
                self._stopped = self._stopped.symmetric_difference(flipped)
        return self._stopped

    def limited(self) -> frozenset[str]:
        """The campaigns that cannot be served without knowing their spend."""
        return frozenset(
            name
            for name, terms in self._terms.items()
            if terms.status != "active"
            or terms.daily_budget_micros is not None
            or terms.lifetime_budget_micros is not None
        )

    def describe(self, campaign_id: str, now: int) -> dict[str, Any]:
        """A known campaign's terms and what it had been charged."""
        terms = self._terms[campaign_id]
        today = _local_day(now // QUARTER_MS, terms.timezone)
        return msgspec.structs.asdict(terms) | {
            "daily_charged_micros": self._charged_in(campaign_id, today) // NANOS,
            "lifetime_charged_micros": self._lifetime[campaign_id] // NANOS,
        }

    def charged_micros(self) -> dict[str, int]:
        return {campaign: nanos // NANOS for campaign, nanos in self._lifetime.items()}

    def evict(self, now: int) -> None:
        # By the log's time too: while intake is down, repeats of old decisions wait in its input.
        expired = min(now, self._latest) - self._decision_lifetime_ms - _SLACK_MS
        self._charged.sweep(lambda rows: rows[1] >= expired)
        oldest = (now - 2 * DAY_MS) // QUARTER_MS
        for campaign, quarters in list(self._quarters.items()):
            # Quarters come nearly in order; one that came late goes when those before it have.
            while quarters and (first := next(iter(quarters))) < oldest:
                del quarters[first]
            if not quarters:
                del self._quarters[campaign]

    def snapshot(self) -> dict[str, NDArray[Any]]:
        quarters = {campaign: dict(spend) for campaign, spend in self._quarters.items()}
        saved = _Saved(self._terms, dict(self._lifetime), quarters, self._latest)
        return {
            **nested("decisions", self._charged.snapshot()),
            "campaigns": np.frombuffer(msgspec.json.encode(saved), np.uint8),
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        saved = msgspec.json.decode(arrays["campaigns"].tobytes(), type=_Saved)
        self._charged.restore(unnested("decisions", arrays))
        self._terms, self._lifetime, self._latest = saved.terms, Counter(saved.lifetime), saved.latest
        self._quarters = defaultdict(
            Counter, {name: Counter(spend) for name, spend in saved.quarters.items()}
        )
        self._stopped, self._changed = frozenset(), set(self._terms)

    def _first_charges(self, events: pa.Table) -> pa.Table:
        """The events that charge a decision for the first time."""
        paid_on = pc.if_else(pc.equal(events["bid_type"], "cpc"), "click", "impression")
        due = pc.and_(pc.equal(events["decision_status"], "valid"), pc.equal(events["type"], paid_on))
        events = events.select(["decision_id", "received_at", *_CHARGE]).filter(due)
        if not len(events):
            return events
        self._latest = max(self._latest, pc.max(events["received_at"]).as_py())
        keys, rows = np.unique(keys_of(events["decision_id"]), return_index=True)
        fresh = self._charged.lookup(keys, 1) < 0
        events = events.take(rows[fresh])
        self._charged.add(np.stack([keys[fresh], events["decision_time"].to_numpy()]))
        return events

    def _move_to(self, quarter: int) -> None:
        self._quarter = quarter
        if ended := {zone for zone, day in self._days.items() if quarter not in day}:
            self._days = {zone: day for zone, day in self._days.items() if zone not in ended}
            known = self._terms.keys() & self._stopped.union(self._quarters)
            self._changed.update(name for name in known if self._terms[name].timezone in ended)

    def _is_stopped(self, campaign_id: str) -> bool:
        terms = self._terms.get(campaign_id)
        if terms is None:
            return False
        lifetime, daily = terms.lifetime_budget_micros, terms.daily_budget_micros
        if terms.status != "active" or (
            lifetime is not None and self._lifetime[campaign_id] >= lifetime * NANOS
        ):
            return True
        if daily is None:
            return False
        today = self._days[terms.timezone] = _local_day(self._quarter, terms.timezone)
        return self._charged_in(campaign_id, today) >= daily * NANOS

    def _charged_in(self, campaign_id: str, day: range) -> int:
        quarters = self._quarters.get(campaign_id, Counter())
        return sum(nanos for quarter, nanos in quarters.items() if quarter in day)
