"""Some days of 200 campaigns, run as `asap`, paced, and paced with exploration."""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa

from adloom.offline.simulator import Simulator
from adloom.operators.answers import Stamp
from adloom.operators.market.auction import BARRED
from adloom.operators.pipeline import answer, trace
from adloom.schemas.messages import Result
from adloom.schemas.requests import CheckedRequest, check_request
from adloom.schemas.settings import Settings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, conform
from adloom.schemas.times import DAY_MS, UNIT_MS
from benchmarks.marketplace.market import (
    START,
    Event,
    as_init_writes,
    fold,
    number,
    opening_state,
    with_columns,
)

CAMPAIGNS, ADS, NEW_ADS_A_DAY, SLOTS, RETRIEVED = 200, 1000, 300, 8, 64
_STEP_MS = 60_000  # results are made this often, and see only the events of earlier steps
_STEPS_A_DAY, _HOUR = DAY_MS // _STEP_MS, UNIT_MS["h"]
_LEAST_BUDGET = 5
_CLICK_DELAY_MS, _CLICK_SPREAD = 30_000, 1.5  # log-normal: the median, and one click in 20 after 6 minutes
_PROBED = 1 / 16  # of the requests


def simulator(seed: int) -> Simulator:
    return Simulator(seed, users=20_000, ads=ADS, end=START, capped=0)


def hourly_shares(file: Path, seed: int) -> np.ndarray:
    """One region's share of a week's traffic in each hour from Monday's midnight."""
    with file.open(newline="") as lines:
        rows = list(csv.DictReader(lines))
    region = np.random.default_rng(seed).choice(sorted({row["region_id"] for row in rows}))
    own = sorted(
        (int(r["dow"]), int(r["hour"]), float(r["traffic_share"])) for r in rows if r["region_id"] == region
    )
    return np.array([share for *_, share in own])


class Run:
    """One way to run the days. All is counted from the results and the clicks."""

    def __init__(self, settings: Settings, seed: int, days: int, pacing: str, explores: bool) -> None:
        self.charged, self.requests = (
            np.zeros((CAMPAIGNS, days, _STEPS_A_DAY)),
            np.zeros((days, _STEPS_A_DAY)),
        )
        self.clicks, self.capacity = np.zeros((2, CAMPAIGNS, days))
        self.created: dict[str, int] = {}  # the new ads
        self.first_shown: dict[str, int] = {}
        self.slots_filled = self.slots_explored = 0
        self._seed, self._days, self._pacing, self._sim = seed, days, pacing, simulator(seed)
        self._is_probed = pacing == "even" and not explores
        self._state = opening_state(_retrieving(as_init_writes(settings, explores), RETRIEVED), self._sim)
        self._due: defaultdict[int, list[Event]] = defaultdict(list)  # by step
        self._per_click: dict[str, bool] = {}

    def play(self, shares: np.ndarray, requests_a_day: int, largest_budget: float) -> "Run":
        random, state = np.random.default_rng(self._seed), self._state
        self.budgets = random.permutation(
            np.geomspace(_LEAST_BUDGET, largest_budget, CAMPAIGNS) * 1e6
        ).round()
        names = [f"campaign-{each}" for each in range(CAMPAIGNS)]
        terms = {
            "campaign_id": names,
            "daily_budget_micros": self.budgets,
            "pacing": [self._pacing] * CAMPAIGNS,
        }
        terms |= dict.fromkeys(("timestamp", "received_at"), [START] * CAMPAIGNS)
        state.fold_campaigns(conform(pa.table(terms), CAMPAIGN_SCHEMA))
        self._add_ads(0, ADS)
        rates = shares / shares.sum() * 7 * requests_a_day * _STEP_MS / _HOUR
        for step in range(self._days * _STEPS_A_DAY):
            now, (hour, into) = START + step * _STEP_MS, divmod(step * _STEP_MS, _HOUR)
            if hour and not into:
                new = self._add_ads(*(ADS + each * NEW_ADS_A_DAY // 24 for each in (hour - 1, hour)))
                self.created |= dict.fromkeys(new, now)
                state.evict(now)
            if events := self._due.pop(step, None):
                fold(state, events)
            state.settle()
            self._serve(step, now, random.poisson(rates[hour % len(rates)]))
        return self

    @property
    def used(self) -> np.ndarray:
        return self.charged.sum(2) / self.budgets[:, None]

    @property
    def revenue(self) -> float:
        return float((np.minimum(self.used, 1) * self.budgets[:, None]).sum() / 1e6)

    def shown_in_a_day(self) -> float:
        due = {ad: time for ad, time in self.created.items() if time <= START + (self._days - 1) * DAY_MS}
        return float(np.mean([self.first_shown.get(ad, np.inf) < time + DAY_MS for ad, time in due.items()]))

    def _add_ads(self, start: int, stop: int) -> list[str]:
        """The simulator's ads, dealt out to the campaigns. Each campaign is an advertiser."""
        owners = [f"campaign-{each % CAMPAIGNS}" for each in range(start, stop)]
        ads = with_columns(self._sim.ads(start, stop), campaign_id=owners, advertiser_id=owners)
        self._state.fold_ads(ads)
        ids = ads["ad_id"].to_pylist()
        self._per_click |= {
            ad: kind == "cpc" for ad, kind in zip(ids, ads["bid_type"].to_pylist(), strict=True)
        }
        return ids

    def _serve(self, step: int, now: int, count: int) -> None:
        attributes = self._state.settings.attributes
        requests = [check_request(each, "", attributes, SLOTS) for each in self._sim.requests(count, SLOTS)]
        self.requests[divmod(step, _STEPS_A_DAY)] = count
        random = np.random.default_rng([self._seed, step])  # so that runs which are compared share their luck
        luck, delays = (
            random.random((count, SLOTS)),
            random.lognormal(np.log(_CLICK_DELAY_MS), _CLICK_SPREAD, (count, SLOTS)),
        )
        results = [each.result for each in answer(self._state, requests, Stamp(now))]
        if any(result.ads for result in results):
            self._react(results, step, luck, delays.clip(max=DAY_MS / 2).astype(np.int64))
        for request, lot in zip(requests, random.random(count), strict=True):
            if self._is_probed and lot < _PROBED:
                self._probe(request, now)

    def _react(self, results: list[Result], step: int, luck: np.ndarray, delays: np.ndarray) -> None:
        now, (day, minute) = results[0].timestamp, divmod(step, _STEPS_A_DAY)
        shown = [(place, result, ad) for place, result in enumerate(results) for ad in result.ads]
        places, users, ads, ranks = np.array(
            [(at, number(r.user_id), number(ad.ad_id), ad.rank) for at, r, ad in shown]
        ).T
        clicked = luck[places, ranks - 1] < self._sim.click_probability(users, ads, now, ranks)
        for (_, _, ad), is_clicked, delay in zip(
            shown, clicked.tolist(), delays[places, ranks - 1].tolist(), strict=True
        ):
            self._due[step + 1].append(("impression", ad.decision_id, now))
            self.first_shown.setdefault(ad.ad_id, now)
            self.slots_filled, self.slots_explored = (
                self.slots_filled + 1,
                self.slots_explored + bool(ad.explored),
            )
            if is_clicked:
                self._due[step + 1 + delay // _STEP_MS].append(("click", ad.decision_id, now + delay))
                self.clicks[number(ad.campaign_id), day] += 1
            paid = is_clicked if self._per_click[ad.ad_id] else 0.001
            self.charged[number(ad.campaign_id), day, minute] += paid * ad.price_micros

    def _probe(self, request: CheckedRequest, now: int) -> None:
        """What each campaign could expect to pay here, if it alone bid in full."""
        state, settings = self._state, self._state.settings
        state.settings = _retrieving(settings, 8 * RETRIEVED)
        batch, state.settings = trace(state, request, now), settings
        (found,), bids = batch.found, batch.bids
        scores = found.scores + np.array(list(map(state.index.discount_of, found.slots)))
        rows = np.flatnonzero(scores >= found.scores[:RETRIEVED][-1])
        ads, rates = np.array(list(map(number, batch.ads.texts("ad_id", rows)))), bids.rates[rows] / 1e6
        owners, full = ads % CAMPAIGNS, batch.unpaced.micros[rows] * rates
        paced = bids.micros[rows] * rates * ((rows < RETRIEVED) & (bids.floors[rows] != BARRED))
        is_own = owners[:, None] == owners
        others = np.where(is_own, full, paced)  # a line for each ad
        ranks = 1 + (others > full[:, None]).sum(1)
        prices = np.where(is_own | (others > full[:, None]), 0, others).max(1) / rates
        clicking = self._sim.click_probability(number(request.user_id), ads, now, ranks)
        paid = np.where(bids.per_click[rows], clicking, 0.001) * prices * (ranks <= SLOTS)
        np.add.at(self.capacity[:, (now - START) // DAY_MS], owners, paid / _PROBED)


def _retrieving(settings: Settings, k: int) -> Settings:
    return settings.model_copy(update={"retrieval": settings.retrieval.model_copy(update={"k": k})})


def compare(asap: Run, paced: Run, explored: Run) -> dict[str, float]:
    """A campaign could spend its budget on a day if its full bids would have, or if it did."""
    could = (paced.capacity >= paced.budgets[:, None]) | (paced.used >= 1)
    traffic = paced.requests.cumsum(1) / paced.requests.sum(1, keepdims=True)
    errors = np.abs(paced.charged.cumsum(2) / paced.budgets[:, None, None] - traffic).mean(2)
    return {
        "could_spend": could.mean(),
        "budget_used": np.minimum(paced.used, 1)[could].mean(),
        "pacing_error": errors[could].mean(),
        "pacing_error_first_day": errors[:, 0][could[:, 0]].mean(),
        "paced_clicks": paced.clicks[could].sum() / asap.clicks[could].sum(),
        "paced_clicks_of_all": paced.clicks.sum() / asap.clicks.sum(),
        "over_delivery": np.quantile(np.maximum(paced.used - 1, 0)[could], 0.95),
        "over_delivery_asap": np.quantile(np.maximum(asap.used - 1, 0)[could], 0.95),
        "revenue_asap": asap.revenue,
        "revenue_paced": paced.revenue,
        "new_ads_shown": explored.shown_in_a_day(),
        "new_ads_shown_unexplored": paced.shown_in_a_day(),
        "share_explored": explored.slots_explored / explored.slots_filled,
        "exploration_cost": 1 - explored.revenue / paced.revenue,
    }
