"""Campaigns: what each has been charged, and which of them may not be served."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.operators.market.charges import Charge, Charges
from adloom.operators.market.days import QUARTER_MS, local_day
from adloom.operators.market.pacing import EvenBudget, Pacer
from adloom.operators.market.sales import NANOS, Sales
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.times import DAY_MS

_SPENDS_A_STEP, _ENTRIES_A_STEP = 16_384, 4096


class _CampaignTerms(msgspec.Struct, array_like=True, gc=False):
    timestamp: int
    status: str
    daily_budget_micros: int | None
    lifetime_budget_micros: int | None
    timezone: str
    even_since: int | None = None  # from when it has been paced on these terms, if it is

    @property
    def even_budget(self) -> EvenBudget | None:
        if self.even_since is None or not self.daily_budget_micros or self.status != "active":
            return None
        return EvenBudget(self.daily_budget_micros, self.timezone, self.even_since)


class _Saved(msgspec.Struct):
    terms: dict[str, _CampaignTerms]
    lifetime: dict[str, int]
    quarters: dict[str, dict[int, int]]
    latest: int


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

    def __init__(self, settings: AuctionSettings) -> None:
        self.pacer = Pacer(settings.min_cpc_micros)
        self._charges = Charges(settings)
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
        return self._charges.nbytes + self.pacer.nbytes

    def fold_campaigns(self, campaigns: pa.Table) -> None:
        changed = set()
        for row in campaigns.to_pylist():
            held = self._terms.get(row["campaign_id"])
            if held is None or row["timestamp"] >= held.timestamp:
                self._terms[row["campaign_id"]] = terms = _CampaignTerms(
                    row["timestamp"],
                    row["status"] or "active",
                    row["daily_budget_micros"],
                    row["lifetime_budget_micros"],
                    row["timezone"] or "UTC",
                    row["received_at"] if row["pacing"] == "even" else None,
                )
                old, new = held and held.even_budget, terms.even_budget
                if old and new and new._replace(since=old.since) == old:  # sent again, so its plan stands
                    terms.even_since = old.since
                changed.add(row["campaign_id"])
        self._reassess(changed)

    def fold_sales(self, sales: Sales) -> None:
        self.pacer.fold(sales)
        if not (charges := self._charges.fold(sales)):
            return
        lifetime, quarters, limited, refunded = self._lifetime, self._quarters, [], set()
        for charge in charges:
            name, quarter, nanos = charge
            spend = quarters[quarter]
            spend[name] = spend.get(name, 0) + nanos
            lifetime[name] = lifetime.get(name, 0) + nanos
            if name in self._budgeted:
                limited.append(charge)
                if nanos < 0:
                    refunded.add(name)
        self._close({name for name, _, _ in limited if self._terms[name].lifetime_budget_micros})
        self._spend_daily(limited)
        if refunded:
            self._reassess(refunded)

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
        today = local_day(now // QUARTER_MS, terms.timezone)
        daily = sum(self._quarters[at].get(campaign_id, 0) for at in today if at in self._quarters)
        fields = msgspec.structs.asdict(terms)
        fields["pacing"] = "asap" if fields.pop("even_since") is None else "even"
        return fields | {
            "daily_charged_micros": daily // NANOS,
            "lifetime_charged_micros": self._lifetime.get(campaign_id, 0) // NANOS,
        }

    def charged_micros(self) -> dict[str, int]:
        return {campaign: nanos // NANOS for campaign, nanos in self._lifetime.items()}

    def daily_delivery(self, now: int) -> tuple[int, int]:
        """Today's charges of the campaigns with a daily budget, and the part over it, in micros."""
        today = [day for day in self._days if now // QUARTER_MS in day]
        over = sum(
            self._days[day][name] - (self._terms[name].daily_budget_micros or 0) * NANOS
            for day in today
            for name in self._spent.get(day, ())
        )
        return sum(sum(self._days[day].values()) for day in today) // NANOS, over // NANOS

    def erase(self, erased: ErasedUsers) -> None:
        self._charges.erase(erased)

    def evict(self, now: int) -> None:
        oldest = (now - 2 * DAY_MS) // QUARTER_MS
        self._charges.evict(now)
        self.pacer.evict(oldest)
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
            "latest": self._charges.latest,
        }
        return {
            **self._charges.snapshot(),
            **nested("pacer", (yield from elsewhere(self.pacer.snapshot))),
            "campaigns": np.frombuffer(msgspec.json.encode(saved), np.uint8),
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Fill an empty ledger."""
        saved = msgspec.json.decode(arrays["campaigns"].tobytes(), type=_Saved)
        self._charges.restore(arrays, saved.latest, saved.lifetime)
        self.pacer.restore(unnested("pacer", arrays))
        self._terms, self._lifetime = saved.terms, saved.lifetime
        for name, spend in saved.quarters.items():
            for quarter, nanos in spend.items():
                self._quarters[quarter][name] = nanos
        self._reassess(set(self._terms))

    def _reassess(self, names: set[str]) -> None:
        """Work out afresh when these campaigns are stopped, since their terms changed or a charge fell."""
        if not names.isdisjoint(self._closed):
            self._closed -= names
        for day, spend in self._days.items():
            for name in spend.keys() & names:
                del spend[name]
            if not names.isdisjoint(self._spent.get(day, ())):
                self._spent[day] -= names
        self.pacer.follow({name: self._terms[name].even_budget for name in names})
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
        for name in names if self.pacer else ():
            if name in self.pacer and (budget := self._terms[name].lifetime_budget_micros) is not None:
                self.pacer.limit(name, budget - self._lifetime.get(name, 0) // NANOS)
        if closing := [name for name in names - self._closed if self._is_closed(name)]:
            self._closed = self._closed.union(closing)

    def _is_closed(self, name: str) -> bool:
        terms = self._terms[name]
        lifetime = terms.lifetime_budget_micros
        spent = lifetime is not None and self._lifetime.get(name, 0) >= lifetime * NANOS
        return spent or terms.status != "active" or terms.daily_budget_micros == 0

    def _spend_daily(self, spends: Iterable[Charge]) -> None:
        """Count each charge against its campaign's daily budget."""
        spent = defaultdict(list)
        for name, quarter, nanos in spends:
            if (terms := self._terms[name]).daily_budget_micros:
                spend = self._days[day := local_day(quarter, terms.timezone)]
                spend[name] = total = spend.get(name, 0) + nanos
                if total - nanos < terms.daily_budget_micros * NANOS <= total:
                    spent[day].append(name)
                if name in self.pacer:
                    self.pacer.charged(name, quarter, self._quarters[quarter][name])
        for day, names in spent.items():
            self._spent[day] = self._spent.get(day, frozenset()).union(names)
