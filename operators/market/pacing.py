"""Pacing: one multiplier on each campaign's bids, which makes its daily budget last its day.

    log(multiplier) = its recent level + gain x (planned - charged - expected from ads on screen) / budget

That is a PI controller whose memory is the log: a decision id carries the multiplier that it was made under,
and its events bring that back. So every worker, and any replay, finds the same one from sums alone.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.jit import compiled, inlined
from adloom.operators.index.discounts import Discounts
from adloom.operators.market.days import QUARTER_MS, local_day
from adloom.operators.market.sales import NANOS, Sales
from adloom.operators.market.traffic import Traffic
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.keys import KeyTable
from adloom.operators.tables.memory import growable, grown
from adloom.schemas.decisions.payload import MAX_PACE_STEPS

STEP = 1 / 64  # of the multiplier's logarithm
MULTIPLIERS = np.array([math.exp(-STEP * steps) for steps in range(MAX_PACE_STEPS + 1)])

_TICK_MS = 10_000  # by which the plan advances
_COARSE = 32  # steps that retrieval takes as one, since it rewrites a campaign's ads at each change
_LEAD = 1.02  # the plan ends a little early, because a click cannot be bought at a given moment
_LEVEL_QUARTERS, _LEVEL_DECAY = 48, 0.5 ** (1 / 8)  # a half-life of two hours
_IDLE_QUARTERS = 4  # with no win, after which a campaign plans afresh and does not rush to catch up
# The gain grows with the root of the number of charges that a budget buys, as their noise falls.
_GAIN, _LEAST_GAIN, _MOST_GAIN = 2.0, 4.0, 200.0

_RING = 128  # quarters, which hold the longest day
_SUMS = np.dtype([(name, np.int64) for name in ("quarter", "nanos", "events", "steps", "costs", "expected")])
_MOST_NANOS = 2**62  # so that no sum overflows
# The budget is 0 for a campaign that is not paced.
_TERMS = np.dtype([(name, np.int64) for name in ("budget", "since", "zone", "lifetime_left")])
# `level` is the steps as retrieval takes them.
_PACE = np.dtype([(name, np.int64) for name in ("steps", "level", "left", "planned", "charged", "on_screen")])
_LONGEST_DAY = 104  # quarters


class EvenBudget(NamedTuple):
    """The terms of a campaign that is paced."""

    micros: int
    timezone: str
    since: int  # when they last changed


class Paces(NamedTuple):
    """How some campaigns bid. For one that is not paced, all but `left` are 0."""

    is_paced: NDArray[np.bool_]
    steps: NDArray[np.int64]  # an index of `MULTIPLIERS`
    left: NDArray[np.int64]  # micros of the budgets, less what the ads on screen are expected to cost


class Pacer:
    """Recent sums of each campaign that is paced, or lately was. Row 0 stands for all others."""

    def __init__(self, least_price: int = 0) -> None:
        self.traffic, self._least_price = Traffic(), least_price
        self._names = KeyTable()  # in which a campaign's slot is its row less one
        self._rows: dict[str, int] = {}  # of those that are paced now
        self._sums, self._terms = np.zeros((1, _RING), _SUMS), np.zeros(1, _TERMS)
        self._zones: dict[str, int] = {}
        # What `_advance` last found, which follows from the above.
        self._paces, self._is_stale = np.zeros(1, _PACE), np.zeros(1, np.bool_)
        self._tick: int | None = None
        self._plans, self._starts = np.zeros((0, _LONGEST_DAY + 1)), np.zeros(0, np.int64)
        self._any_stale = False
        self._discounts: Discounts | None = None

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    @property
    def nbytes(self) -> int:
        return self._sums.nbytes + self._names.nbytes if len(self._names) else 0

    @staticmethod
    def warm() -> None:
        """Compile or load the kernels."""
        pacer, none = Pacer(), np.zeros(0, np.int64)
        pacer.follow({"": EvenBudget(1, "UTC", 0)})
        pacer.charged("", 0, 0)
        pacer.discounts(0)
        _count(pacer._sums, none, none, none, none, none)

    def follow(self, budgets: Mapping[str, EvenBudget | None]) -> None:
        """Take some campaigns' new terms, or None for no pacing. `charged` must follow for each quarter."""
        names = [name for name, budget in budgets.items() if budget or name in self._rows]
        if not names:
            return
        for name, row in zip(names, self._insert(pa.array(names, pa.string())).tolist(), strict=True):
            if budget := budgets[name]:
                zone = self._zones.setdefault(budget.timezone, len(self._zones))
                self._terms[row], self._rows[name] = (budget.micros, budget.since, zone, _MOST_NANOS), row
            else:
                self._terms[self._rows.pop(name)] = 0
            self._is_stale[row] = True
        self._any_stale, self._discounts = True, None
        if len(self._zones) > len(self._plans):
            self._tick = None

    def charged(self, name: str, quarter: int, nanos: int) -> None:
        """Note all that a paced campaign has been charged for a quarter."""
        row = self._rows[name]
        _set_charges(self._sums, row, quarter, max(min(nanos, _MOST_NANOS), 0))
        self._is_stale[row] = self._any_stale = True

    def limit(self, name: str, micros: int) -> None:
        """Note what is left of a paced campaign's lifetime budget."""
        row = self._rows[name]
        self._terms["lifetime_left"][row] = max(micros, 0)
        self._is_stale[row] = self._any_stale = True

    def fold(self, sales: Sales) -> None:
        if self.traffic.fold(sales.traffic):
            self._tick = None
        if not sales.paced.size:
            return
        campaigns, *counted = sales.paced
        if not (rows := self._names.lookup_hashes(campaigns) + 1).all():
            self._insert(sales.names(campaigns[rows == 0]))
            rows = self._names.lookup_hashes(campaigns) + 1
        _count(self._sums, rows, *counted)
        self._is_stale[rows] = self._any_stale = True

    def paces(self, campaigns: NDArray[np.int64], now: int) -> Paces:
        """Of the campaigns with these keys."""
        self._advance(now)
        rows = self._names.lookup_hashes(campaigns) + 1
        return Paces(self._terms["budget"][rows] > 0, self._paces["steps"][rows], self._paces["left"][rows])

    def discounts(self, now: int) -> Discounts:
        """The multipliers as retrieval takes them. It is the same object for as long as they stand."""
        self._advance(now)
        if self._discounts is None:
            rows = np.flatnonzero(levels := self._paces["level"])
            amounts = (levels[rows] * (_COARSE * STEP)).astype(np.float32)
            self._discounts = Discounts(self._names.hashes(rows - 1), amounts)
        return self._discounts

    def describe(self, name: str, now: int) -> dict[str, Any]:
        """How a paced campaign stands."""
        self._advance(now)
        steps, _, *micros = self._paces[self._rows[name]].tolist()
        names = (f"{field}_micros" for field in _PACE.names[2:])  # type: ignore[index]
        return {"multiplier": float(MULTIPLIERS[steps]), **dict(zip(names, micros, strict=True))}

    def delivery(self, now: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Each paced campaign's daily budget, its plan so far and its charges today, in micros."""
        self._advance(now)
        paced = (budgets := self._terms["budget"]) > 0
        return budgets[paced], self._paces["planned"][paced], self._paces["charged"][paced]

    def evict(self, oldest: int) -> None:
        """Forget the campaigns that have been neither paced nor shown so since this quarter."""
        self.traffic.evict(oldest)
        rows = self._names.slots() + 1
        rows = rows[self._terms["budget"][rows] == 0]
        if len(rows := rows[self._sums["quarter"][rows].max(1) < oldest]):
            self._names.remove(self._names.take(rows - 1))
            self._sums[rows] = 0

    def snapshot(self) -> dict[str, NDArray[Any]]:
        """Copies of the arrays. The terms are left out, since the campaigns have them."""
        return {
            "traffic": np.array(list(self.traffic.counts.items()), np.int64),
            "sums": self._sums.view(np.int64).copy(),
            **nested("names", self._names.snapshot()),
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Fill an empty pacer. A snapshot from before pacing has nothing for it."""
        if arrays:
            self.traffic.counts = dict(arrays["traffic"].tolist())
            self._names = KeyTable.restore(unnested("names", arrays))
            self._sums = growable(arrays["sums"].view(_SUMS))
            self._insert(pa.array([], pa.string()))

    def _insert(self, names: pa.Array) -> NDArray[np.int64]:
        """The campaigns' rows."""
        rows = self._names.insert(names) + 1
        tables = self._sums, self._terms, self._paces, self._is_stale
        size = max(self._names.capacity + 1, len(self._sums))
        self._sums, self._terms, self._paces, self._is_stale = (grown(table, size) for table in tables)
        return rows

    def _advance(self, now: int) -> None:
        if (tick := now // _TICK_MS) != self._tick:
            self._tick, self._any_stale, self._is_stale[:] = tick, True, True
            days = [local_day(now // QUARTER_MS, zone) for zone in self._zones]
            self._starts = np.array([day.start for day in days], np.int64)
            self._plans = np.ones((len(days), _LONGEST_DAY + 1))
            for plan, day, zone in zip(self._plans, days, self._zones, strict=True):
                plan[: len(day) + 1] = self.traffic.plan(day, zone)
        if self._any_stale:
            given = self._sums, self._terms, self._plans, self._starts, tick * _TICK_MS, self._least_price
            if _pace_stale(*given, self._is_stale, self._paces):
                self._discounts = None
            self._any_stale = False


@compiled
def _set_charges(sums: Any, row: int, quarter: int, nanos: int) -> None:
    if _claim(sums[row], quarter):
        sums[row, quarter % _RING].nanos = nanos


@compiled
def _count(sums: Any, rows: Any, quarters: Any, steps: Any, costs: Any, expected: Any) -> None:
    for at, row in enumerate(rows):
        if _claim(sums[row], quarters[at]):
            own = sums[row, quarters[at] % _RING]
            own.events += 1
            own.steps += steps[at]
            own.costs += costs[at]
            own.expected += expected[at]


@inlined
def _claim(ring: Any, quarter: int) -> bool:
    """Whether the ring keeps this quarter. Of those that share a place, it keeps the latest."""
    own = ring[quarter % _RING]
    if own.quarter < quarter:
        own.quarter, own.nanos, own.events, own.steps, own.costs, own.expected = quarter, 0, 0, 0, 0, 0
    return bool(own.quarter == quarter)


@compiled
def _pace_stale(
    sums: Any, terms: Any, plans: Any, starts: Any, now: int, least_price: int, is_stale: Any, paces: Any
) -> bool:
    """It tells whether retrieval has to hear of a change."""
    is_changed = False
    for row in range(len(terms)):
        if is_stale[row]:
            own, pace, before = terms[row], paces[row], paces[row].level
            pace.steps, pace.level, pace.left, is_stale[row] = 0, 0, _MOST_NANOS, False
            if own.budget:
                _pace(sums[row], own, plans[own.zone], starts[own.zone], now, least_price, pace)
            is_changed |= pace.level != before
    return is_changed


@inlined
def _pace(ring: Any, terms: Any, plan: Any, start: int, now: int, least_price: int, pace: Any) -> None:
    quarter, into = now // QUARTER_MS, now % QUARTER_MS / QUARTER_MS
    passed = plan[quarter - start] * (1 - into) + plan[quarter - start + 1] * into
    planned, charged = _planned_and_charged(ring, terms, plan, start, quarter, passed)
    # The clicks on an impression are awaited for its own quarter, and less and less through the next.
    on_screen = 0.0
    for age in range(min(2, quarter - start + 1)):
        own = ring[(quarter - age) % _RING]
        on_screen += own.expected * (1 - age * into) * (own.quarter == quarter - age)
    level, cost = _recent_means(ring, quarter)
    gain = min(max(_GAIN * math.sqrt(terms.budget / max(cost, 1.0)), _LEAST_GAIN), _MOST_GAIN)
    steps = level + gain * (charged + on_screen - planned * _LEAD) / terms.budget / STEP
    pace.left = max(min(terms.budget - charged, terms.lifetime_left) - on_screen, 0.0)
    pace.steps = min(max(np.rint(steps), 0.0), MAX_PACE_STEPS) if pace.left else MAX_PACE_STEPS
    # The last of a budget caps the bids too, and ads that cannot pay must not hold retrieved places.
    capped = level + math.log(cost / pace.left) / STEP if 0 < pace.left < cost else 0.0
    capped = MAX_PACE_STEPS if pace.left < least_price else min(capped, MAX_PACE_STEPS)
    pace.level = max(pace.steps, np.int64(capped)) // _COARSE
    pace.planned, pace.charged, pace.on_screen = planned, min(charged, _MOST_NANOS), on_screen


@inlined
def _planned_and_charged(
    ring: Any, terms: Any, plan: Any, start: int, current: int, passed: float
) -> tuple[float, float]:
    """Micros so far today. After an edit or an idle hour, what is left is spread over the traffic to come."""
    planned, charged, idle, edited = terms.budget * passed, 0.0, 0, min(terms.since // QUARTER_MS, current)
    for quarter in range(start, current + 1):
        own, before = ring[quarter % _RING], plan[quarter - start]
        has_won = own.quarter == quarter and own.events > 0
        if quarter == edited or (has_won and idle >= _IDLE_QUARTERS):
            afresh = charged + max(terms.budget - charged, 0.0) * (passed - before) / (1 - before)
            planned = afresh if quarter == edited else min(planned, afresh)
        idle = 0 if has_won else idle + 1
        charged += own.nanos / NANOS * (own.quarter == quarter)
    return planned, charged


@inlined
def _recent_means(ring: Any, current: int) -> tuple[float, float]:
    """The steps at which the campaign has won, and the cost of a charge."""
    steps = costs = weights = 0.0
    weight = 1.0
    for quarter in range(current, current - _LEVEL_QUARTERS, -1):
        own = ring[quarter % _RING]
        if own.quarter == quarter and own.events:
            steps, costs = steps + weight * own.steps / own.events, costs + weight * own.costs / own.events
            weights += weight
        weight *= _LEVEL_DECAY
    return (steps / weights, costs / weights) if weights else (0.0, 0.0)
