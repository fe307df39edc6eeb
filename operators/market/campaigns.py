"""Campaigns: what each has been charged, and which of them may not be served."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from itertools import islice
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.hashing import as_strings
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.sorted_runs import SortedRuns, key_of, keys_of, numbers_of
from adloom.operators.tasks import Task
from adloom.schemas.times import DAY_MS, UNIT_MS

# Every time zone's day starts on a quarter of an hour, so spend kept by the quarter suits any zone.
QUARTER_MS = 15 * UNIT_MS["m"]
# Charges are summed in thousandths of a micro: one impression of a `cpm` ad costs its price in these.
NANOS = 1000
NO_CAMPAIGN = ""

# A decision is remembered for this long after it expires, in case a repeat is still on its way.
_SLACK_MS = UNIT_MS["h"]
_SPENDS_A_STEP, _ENTRIES_A_STEP = 16_384, 4096

_Charge = tuple[str, int, int]  # campaign, quarter, nanos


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


@lru_cache(maxsize=16_384)
def _local_day(quarter: int, timezone: str) -> range:
    """The quarters of the local day that holds this one."""
    today = local_date(quarter, timezone)
    start, stop = (
        int(datetime.combine(day, time(), ZoneInfo(timezone)).timestamp()) * 1000 // QUARTER_MS
        for day in (today, today + timedelta(days=1))
    )
    return range(start, stop)


@lru_cache(maxsize=16)
def _union(*sets: frozenset[str]) -> frozenset[str]:
    return frozenset().union(*sets)


def _encoding(named: Mapping[str, Any]) -> Task[msgspec.Raw]:
    entries, parts = iter(named.items()), []
    while part := dict(islice(entries, _ENTRIES_A_STEP)):
        parts.append(msgspec.json.encode(part)[1:-1])
        yield None
    return msgspec.Raw(b"{%b}" % b",".join(parts))


class Campaigns:
    """The budgets and spend of all campaigns.

    Charges are summed uncapped and dated by their decision, so their order does not matter.
    """

    def __init__(self, decision_lifetime_ms: int) -> None:
        self._decision_lifetime_ms = decision_lifetime_ms
        self._charged = SortedRuns(2)  # decision id, its time
        self._latest = 0
        self._terms: dict[str, _CampaignTerms] = {}
        self._lifetime: dict[str, int] = {}
        self._quarters: defaultdict[int, dict[str, int]] = defaultdict(dict)

        # These follow from the above. A day is a range of quarters, in the campaign's own time zone.
        self._budgeted: set[str] = set()
        self._days: defaultdict[range, dict[str, int]] = defaultdict(dict)  # spend under daily budgets
        self._closed: frozenset[str] = frozenset()  # stopped on every day
        self._spent: dict[range, frozenset[str]] = {}

    @property
    def nbytes(self) -> int:
        return self._charged.nbytes

    def fold_campaigns(self, campaigns: pa.Table) -> None:
        changed = set()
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
                changed.add(row["campaign_id"])
        self._reassess(changed)

    def fold_events(self, events: pa.Table) -> None:
        if events["decision_status"].null_count == len(events):
            return
        lifetime, quarters, limited = self._lifetime, self._quarters, []
        for charge in self._first_charges(events):
            name, quarter, nanos = charge
            spend = quarters[quarter]
            spend[name] = spend.get(name, 0) + nanos
            lifetime[name] = lifetime.get(name, 0) + nanos
            if name in self._budgeted:
                limited.append(charge)
        self._close({name for name, _, _ in limited if self._terms[name].lifetime_budget_micros})
        self._spend_daily(limited)

    def stopped(self, now: int) -> frozenset[str]:
        """The paused and the spent. The same object is returned for as long as nothing changes."""
        if not self._spent:
            return self._closed
        quarter = now // QUARTER_MS
        return _union(self._closed, *[names for day, names in self._spent.items() if quarter in day])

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
        daily = sum(self._quarters[at].get(campaign_id, 0) for at in today if at in self._quarters)
        return msgspec.structs.asdict(terms) | {
            "daily_charged_micros": daily // NANOS,
            "lifetime_charged_micros": self._lifetime.get(campaign_id, 0) // NANOS,
        }

    def charged_micros(self) -> dict[str, int]:
        return {campaign: nanos // NANOS for campaign, nanos in self._lifetime.items()}

    def evict(self, now: int) -> None:
        # By the log's time too: while intake is down, repeats of old decisions wait in its input.
        expired = min(now, self._latest) - self._decision_lifetime_ms - _SLACK_MS
        self._charged.sweep(lambda rows: rows[1] >= expired)
        oldest = (now - 2 * DAY_MS) // QUARTER_MS
        for quarter in [quarter for quarter in self._quarters if quarter < oldest]:
            del self._quarters[quarter]
        for day in [day for day in self._days if day.start < oldest]:
            del self._days[day]
            self._spent.pop(day, None)

    def snapshot(self) -> Task[dict[str, NDArray[Any]]]:
        names, quarters = list(self._lifetime), {}
        step = _SPENDS_A_STEP // (len(self._quarters) + 8) + 1
        for start in range(0, len(names), step):
            for name in names[start : start + step]:
                spend = {quarter: held[name] for quarter, held in self._quarters.items() if name in held}
                quarters[name] = msgspec.Raw(msgspec.json.encode(spend))
            yield None
        saved = {
            "terms": (yield from _encoding(self._terms)),
            "lifetime": (yield from _encoding(self._lifetime)),
            "quarters": (yield from _encoding(quarters)),
            "latest": self._latest,
        }
        return {
            **nested("decisions", self._charged.snapshot()),
            "campaigns": np.frombuffer(msgspec.json.encode(saved), np.uint8),
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Fill an empty ledger."""
        saved = msgspec.json.decode(arrays["campaigns"].tobytes(), type=_Saved)
        self._charged.restore(unnested("decisions", arrays))
        self._terms, self._lifetime, self._latest = saved.terms, saved.lifetime, saved.latest
        for name, spend in saved.quarters.items():
            for quarter, nanos in spend.items():
                self._quarters[quarter][name] = nanos
        self._reassess(set(self._terms))

    def _first_charges(self, events: pa.Table) -> Iterable[_Charge]:
        """The charges of the events that are the first to pay for their decision."""
        per_click = keys_of(events["bid_type"]) == key_of("cpc")
        paid_on = np.where(per_click, key_of("click"), key_of("impression"))
        due = (keys_of(events["type"]) == paid_on) & (keys_of(events["decision_status"]) == key_of("valid"))
        if not len(rows := np.flatnonzero(due)):
            return ()
        self._latest = max(self._latest, int(numbers_of(events["received_at"])[rows].max()))
        keys, firsts = np.unique(keys_of(events["decision_id"], rows), return_index=True)
        times = numbers_of(events["decision_time"])[rows := rows[firsts]]
        fresh = ~self._charged.holds(keys, times)
        keys, times, rows = keys[fresh], times[fresh], rows[fresh]
        self._charged.add(np.stack([keys, times]))
        names = as_strings(events["decision_campaign_id"]).take(rows).to_numpy(zero_copy_only=False).tolist()
        prices = events["price_micros"].combine_chunks().take(rows).to_numpy()  # which refuses a null
        nanos = prices * np.where(per_click[rows], NANOS, 1)
        quarters = (times // QUARTER_MS).tolist()
        return zip([name or NO_CAMPAIGN for name in names], quarters, nanos.tolist(), strict=True)

    def _reassess(self, names: set[str]) -> None:
        """Work out afresh when these campaigns are stopped, since their terms have changed."""
        if not names.isdisjoint(self._closed):
            self._closed -= names
        for day, spend in self._days.items():
            for name in spend.keys() & names:
                del spend[name]
            if not names.isdisjoint(self._spent.get(day, ())):
                self._spent[day] -= names
        self._close(names)
        daily = {name for name in names if self._terms[name].daily_budget_micros}
        self._budgeted -= names
        self._budgeted |= daily.union(name for name in names if self._terms[name].lifetime_budget_micros)
        self._spend_daily(
            (name, quarter, spend[name])
            for quarter, spend in self._quarters.items()
            for name in spend.keys() & daily
        )

    def _close(self, names: set[str]) -> None:
        if closing := [name for name in names - self._closed if self._is_closed(name)]:
            self._closed = self._closed.union(closing)

    def _is_closed(self, name: str) -> bool:
        terms = self._terms[name]
        lifetime = terms.lifetime_budget_micros
        spent = lifetime is not None and self._lifetime.get(name, 0) >= lifetime * NANOS
        return spent or terms.status != "active" or terms.daily_budget_micros == 0

    def _spend_daily(self, spends: Iterable[_Charge]) -> None:
        """Count each charge against its campaign's daily budget."""
        spent = defaultdict(list)
        for name, quarter, nanos in spends:
            if (terms := self._terms[name]).daily_budget_micros:
                spend = self._days[day := _local_day(quarter, terms.timezone)]
                spend[name] = total = spend.get(name, 0) + nanos
                if total - nanos < terms.daily_budget_micros * NANOS <= total:
                    spent[day].append(name)
        for day, names in spent.items():
            self._spent[day] = self._spent.get(day, frozenset()).union(names)
