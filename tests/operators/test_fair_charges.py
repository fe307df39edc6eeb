"""Rivals, bids for conversions, the least price, repeated clicks, test requests and voids."""

import pytest

from adloom.operators.intake import rank_requests
from adloom.operators.state import State
from adloom.operators.tasks import run_now
from tests.markets import DAY, HOUR, MINUTE, Market, prices


def flood(owner, count, bid, field="advertiser_id"):
    return [{"ad_id": f"{owner}{n}", field: owner, "bid_micros": bid + n} for n in range(count)]


@pytest.mark.parametrize("field", ["advertiser_id", "campaign_id"])
def test_an_owner_of_every_retrieved_place_pays_what_its_rival_bids(field):
    market = Market(k=20)
    market.send("ads", *flood("big", 50, 2_000_000, field), *flood("small", 1, 700_000, field))
    assert prices(market.rank(slots=2)) == [("big49", 700_000), ("big48", 700_000)]
    assert market.judge("small0", slots=2).stage == "outbid"
    assert market.judge("big0", slots=2).stage == "not_retrieved"
    assert prices(market.rank(slots=1, exclude=["small0"])) == [("big49", 0)]
    only_big = {"attribute": field, "in": ["big"]}
    assert prices(market.rank(slots=1, filter=only_big)) == [("big49", 0)]


def test_a_rival_that_wins_a_slot_does_not_leave_the_others_unpriced():
    market = Market(k=20)
    market.send("ads", *flood("big", 50, 2_000_000), *flood("top", 1, 9_000_000), *flood("small", 1, 700_000))
    assert prices(market.rank(slots=2)) == [("top0", 2_000_049), ("big49", 700_000)]


def test_several_offers_of_one_product_are_one_rival():
    market = Market(k=20)
    offers = flood("p", 4, 9_000_000, "product_id")
    market.send("ads", *flood("big", 50, 2_000_000), *offers, *flood("small", 1, 700_000))
    assert prices(market.rank(slots=3))[1:] == [("big49", 700_000), ("big48", 700_000)]


def test_forgetting_a_click_refunds_nothing():
    market = Market(repeat_click_window="10m", floor_micros=10**6)
    market.send("ads", {"ad_id": "a", "campaign_id": "c"})
    market.echo("click", first := market.rank().ads[0])
    market.now += 23 * HOUR
    second, clicked_at = market.rank(request_id="second").ads[0], market.now
    market.now += MINUTE
    market.echo("click", first)
    market.now += 5 * HOUR
    third = market.click("a", user_id="v")
    market.state.evict(market.now)
    market.echo("click", second, timestamp=clicked_at)
    assert market.charged() == {"c": first.price_micros + second.price_micros + third}


def test_a_bid_for_a_conversion_loses_no_micro():
    market = Market(min_cpc_micros=10_000)
    market.send("ads", {"ad_id": "a", "bid_type": "cpa", "bid_micros": 500_000})
    assert prices(market.rank()) == [("a", 10_000)]


def test_the_slots_fill_though_several_advertisers_or_a_product_could_each_take_all_places():
    market = Market(k=20, slots_per_advertiser=1)
    market.send("ads", *(ad for n, owner in enumerate("abcd") for ad in flood(owner, 40, (4 - n) * 10**6)))
    assert prices(market.rank(slots=3)) == [("a39", 3_000_039), ("b39", 2_000_039), ("c39", 1_000_039)]

    market = Market(k=20)
    market.send("ads", *flood("p", 40, 2_000_000, "product_id"), {"ad_id": "other", "bid_micros": 5})
    assert [ad.ad_id for ad in market.rank(slots=2).ads] == ["p39", "other"]


def test_a_request_with_rivals_enough_gets_no_more_candidates():
    market = Market(k=20)
    market.send("ads", *(ad for owner in "abc" for ad in flood(owner, 40, 10**6)))
    assert market.rank(slots=3).counts.retrieved == 20


def test_a_bid_for_a_conversion_is_scaled_and_charged_for_a_click():
    market = Market(k=2, default_p_conversion=0.125)
    cpa = {"ad_id": "cpa", "campaign_id": "c", "bid_type": "cpa", "bid_micros": 8_000_000}
    market.send(
        "ads", cpa, {"ad_id": "dear", "bid_micros": 1_100_000}, {"ad_id": "cheap", "bid_micros": 900_000}
    )
    dear, scaled = market.rank(slots=2).ads
    assert (dear.price_micros, dear.p_conversion) == (1_000_000, None)
    assert (scaled.ad_id, scaled.p_conversion, scaled.ecpm_micros) == ("cpa", 0.125, 50_000_001)
    assert market.judge("cpa", slots=1).details["winning_bid_micros"] == pytest.approx(8_800_000, abs=8)
    (shown,) = market.rank(slots=1, exclude=["dear"]).ads
    for type_ in ("impression", "conversion"):
        market.echo(type_, shown)
    assert market.charged() == {}
    market.echo("click", shown)
    assert market.charged() == {"c": 900_000}


def test_a_click_costs_the_least_price_and_a_lower_bid_is_not_shown():
    market = Market(min_cpc_micros=50_000)
    ads = [("a", 80_000, "cpc"), ("low", 49_999, "cpc"), ("m", 30, "cpm")]
    market.send("ads", *({"ad_id": name, "bid_micros": bid, "bid_type": type_} for name, bid, type_ in ads))
    assert prices(market.rank()) == [("a", 50_000), ("m", 0)]
    verdict = market.judge("low")
    assert (verdict.stage, verdict.details["winning_bid_micros"]) == ("below_floor", 50_000)


def test_a_users_further_clicks_within_the_window_are_free():
    market = Market(repeat_click_window="10m")
    market.send("ads", {"ad_id": "a", "campaign_id": "c"}, {"ad_id": "b", "campaign_id": "d"})
    first = market.click("a")
    for _ in range(9):
        market.now += MINUTE
        market.click("a")
    other_ad, other_user, nobody = market.click("b"), market.click("a", user_id="v"), 0
    for number in range(2):
        nobody += market.click("a", user_id=None, request_id=number)
    market.now += 10 * MINUTE
    assert market.charged() == {"c": first + other_user + nobody, "d": other_ad}
    later = market.click("a")
    assert market.charged()["c"] == first + other_user + nobody + later


def test_a_test_request_is_answered_and_its_events_feed_nothing():
    market = Market()
    cap = {"impressions": 1, "window": "1d"}
    market.send("ads", {"ad_id": "a", "campaign_id": "c", "frequency_cap": cap})
    usual, test = (market.rank(floor_micros=10**6, test=flag) for flag in (False, True))
    assert prices(usual) == prices(test) and not test.warnings
    for type_ in ("impression", "click"):
        market.echo(type_, *test.ads)
    assert market.log[-1][1]["decision_status"].to_pylist() == ["test"]
    assert rank_requests(market.log[-1][1], ["click"]) == []
    assert (market.charged(), market.rank(floor_micros=10**6).ads) == ({}, usual.ads)


@pytest.mark.parametrize(("days", "is_taken_back"), [(0, True), (59, True), (61, False)])
def test_a_void_gives_the_budget_back_within_its_window(days, is_taken_back):
    market = Market()
    market.send("campaigns", {"campaign_id": "c", "lifetime_budget_micros": 1})
    market.send("ads", {"ad_id": "a", "campaign_id": "c"}, {"ad_id": "other"})
    shown, never_clicked = (
        market.rank(request_id=n, candidates=["a"], floor_micros=10**6).ads[0] for n in "xy"
    )
    market.echo("click", shown)
    market.now += days * DAY + HOUR
    market.click("other")
    market.state.evict(market.now)
    market.state = State(market.settings, snapshot=run_now(market.state.snapshot()))
    market.echo("void", shown, shown, never_clicked)
    market.echo("void", shown)
    assert market.charged()["c"] == (0 if is_taken_back else shown.price_micros)
    assert bool(market.rank(candidates=["a"]).ads) == is_taken_back
