"""A paced campaign against a rival whose bids vary, through whole days."""

from random import Random

import numpy as np
import pytest

from adloom.operators.market.days import QUARTER_MS, local_day
from adloom.operators.market.traffic import Traffic, by_quarter
from adloom.operators.state import State
from adloom.operators.tasks import run_now
from adloom.schemas.times import parse_time
from tests.markets import DAY, HOUR, MINUTE, Market, T

MIDNIGHT, BUDGET, STEP = T + 12 * HOUR, 1_000_000, 10 * MINUTE


class Days(Market):
    """The paced ad pays for each impression, at the floor that each request names."""

    def __init__(self, start=MIDNIGHT, **terms):
        super().__init__()
        self.now, self.paid, self._random = start, [], Random(0)
        self.terms = {"campaign_id": "c", "daily_budget_micros": BUDGET, "pacing": "even"} | terms
        self.edit()
        self.send("ads", {"ad_id": "a", "campaign_id": "c", "bid_type": "cpm", "bid_micros": 10**7})

    def edit(self, **terms):
        self.terms |= terms
        self.send("campaigns", self.terms)

    def run(self, until, requests=lambda now: 10):
        while self.now < until:
            floors = [self._random.randrange(10**7) for _ in range(requests(self.now))]
            results = self.rank_all(
                [{"request_id": n, "floor_micros": floor} for n, floor in enumerate(floors)]
            )
            shown = [ad for result in results for ad in result.ads]
            views = [{"type": "view", "user_id": "u"}] * (len(floors) - len(shown))
            self.send(
                "events", *views, *({"type": "impression", "decision_id": ad.decision_id} for ad in shown)
            )
            self.paid += [(self.now, ad.price_micros / 1000) for ad in shown]
            self.now += STEP

    def spent(self, since, until):
        return sum(micros for time, micros in self.paid if since <= time < until) / BUDGET


def test_the_budget_lasts_the_first_day_and_buys_more_than_asap_does():
    even, asap = Days(), Days(pacing="asap")
    for market in (even, asap):
        market.run(MIDNIGHT + DAY)
    so_far = [even.spent(0, MIDNIGHT + hours * HOUR) for hours in (6, 12, 18, 24)]
    assert so_far == pytest.approx([0.25, 0.5, 0.75, 1], abs=0.04)
    assert asap.spent(0, MIDNIGHT + 6 * HOUR) >= 1 and len(even.paid) > 2 * len(asap.paid)


def test_the_plan_follows_the_traffic_on_the_campaigns_own_clock_across_summer_time():
    start = parse_time("2026-03-27T23:00:00Z")  # in Berlin, the second day has 23 hours
    second, third = start + DAY, start + 2 * DAY - HOUR
    market = Days(start, timezone="Europe/Berlin")

    def busy_evenings(now):
        return 30 if (second if now < second else third) - now <= 6 * HOUR else 4

    market.run(third, busy_evenings)
    assert market.spent(second, third - 6 * HOUR) == pytest.approx(17 * 4 / (17 * 4 + 6 * 30), abs=0.05)
    assert market.spent(second, third) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("factor", [2, 0.7])
def test_an_edit_at_noon_spreads_what_is_left_over_the_afternoon(factor):
    market, noon = Days(), MIDNIGHT + 12 * HOUR
    market.run(noon)
    market.edit(daily_budget_micros=int(factor * BUDGET))
    market.run(MIDNIGHT + DAY)
    left = factor - market.spent(0, noon)
    so_far = [market.spent(noon, noon + hours * HOUR) for hours in (2, 6, 12)]
    assert so_far == pytest.approx([left / 6, left / 2, left], abs=0.05 * factor)


def test_a_campaign_that_could_not_spend_all_morning_does_not_rush():
    market, noon = Days(), MIDNIGHT + 12 * HOUR
    market.now = noon
    market.run(MIDNIGHT + DAY)
    assert market.spent(0, noon + 3 * HOUR) == pytest.approx(0.25, abs=0.07)
    assert market.spent(0, MIDNIGHT + DAY) > 0.97


def clicked_market(**options):
    market = Market(**options)
    market.send("campaigns", {"campaign_id": "c", "daily_budget_micros": 5_000_000, "pacing": "even"})
    market.send("ads", {"ad_id": "a", "campaign_id": "c"}, {"ad_id": "rival", "bid_micros": 900_000})
    return market


def test_ads_on_screen_count_until_their_clicks_are_no_longer_awaited():
    market = clicked_market(k=1)
    shown = [result.ads[0] for result in market.rank_all([{"request_id": n, "slots": 1} for n in range(200)])]
    market.echo("impression", *shown)
    market.send("events", *[{"type": "click", "ad_id": "a"}] * 15)  # uncharged, to keep its click rate up
    verdict = market.judge("a", slots=1)
    assert (verdict.stage, market.charged()) == ("paced", {})
    assert verdict.details["pacing"]["on_screen_micros"] == pytest.approx(200 * 0.05 * 900_000, rel=0.01)
    assert [ad.ad_id for ad in market.rank(slots=1).ads] == ["rival"]
    assert market.judge("a", now=T + 30 * MINUTE, slots=1).stage == "shown"


def test_a_click_never_costs_more_than_is_left():
    market = clicked_market()
    market.send("campaigns", {"campaign_id": "c", "daily_budget_micros": 300_000, "pacing": "even"})
    assert [(ad.ad_id, ad.price_micros) for ad in market.rank().ads] == [("rival", 300_000), ("a", 0)]


@pytest.mark.parametrize("auction", [{"min_cpc_micros": 10_000}, {"floor_micros": 10**6}])
def test_a_campaign_with_only_crumbs_left_gives_up_its_retrieved_places(auction):
    market = Market(k=6, pricing="first", **auction)
    for name in "cd":
        market.send("campaigns", {"campaign_id": name, "daily_budget_micros": 1_005_000, "pacing": "even"})
        market.send("ads", *({"ad_id": f"{name}{n}", "campaign_id": name} for n in range(4)))
        market.click(f"{name}0")
    market.send("ads", *({"ad_id": n, "bid_micros": 50_000} for n in range(5)))
    assert len(market.rank(now=T + 11 * HOUR, slots=2).ads) == 2


def test_retrieval_has_the_multiplier_through_edits_and_until_pacing_ends():
    market = clicked_market(k=1)
    market.echo("click", *market.rank(slots=1).ads)
    market.send("ads", {"ad_id": "late", "campaign_id": "c", "bid_micros": 1_000_000})
    assert (
        market.judge("late", slots=1).details["retrieval_score"]
        < market.rank(slots=1).ads[0].retrieval_score - 0.3
    )
    market.send("ads", {"ad_id": "late", "bid_micros": 9_000_000})
    assert market.rank(slots=1).ads[0].ad_id == "late"
    market.send("campaigns", {"campaign_id": "c"})
    assert market.rank(slots=1, exclude=["late"]).ads[0].ad_id == "a"


def test_every_worker_finds_the_same_multiplier():
    market = Days(MIDNIGHT + 10 * HOUR)
    market.run(MIDNIGHT + 30 * HOUR, lambda now: 3 + now // HOUR % 5)
    market.edit(lifetime_budget_micros=9 * BUDGET)
    market.run(MIDNIGHT + 34 * HOUR)
    market.state.evict(market.now)
    events = [record for record in market.log if record[0] == "events"]
    shuffled = State(market.settings)
    for kind, table in [*Random(0).sample(events, len(events)), *(r for r in market.log if r[0] != "events")]:
        shuffled.fold(kind, table)
    restored = State(market.settings, snapshot=run_now(market.state.snapshot()))
    first, *others = (
        state.ledger.campaigns.pacer.describe("c", market.now) for state in (market.state, shuffled, restored)
    )
    assert others == [first, first] and 0 < first["multiplier"] < 1


def test_a_trial_or_a_late_event_does_not_bend_the_plan():
    traffic, day = Traffic(), local_day(MIDNIGHT // QUARTER_MS, "UTC")
    traffic.fold(by_quarter(np.arange(T - DAY, T - DAY + HOUR, 1000)))
    assert traffic.plan(day, "UTC") == pytest.approx(np.linspace(0, 1, 97))
    assert traffic.fold(by_quarter(np.arange(MIDNIGHT - DAY, MIDNIGHT, 100)))
    assert not any(traffic.fold(by_quarter(np.array([at]))) for at in (T, MIDNIGHT + HOUR))
