from collections import Counter
from random import Random

import pytest

from adloom.operators.state import State
from adloom.schemas.attributes import Attributes
from tests.markets import Market, prices

TITLED = Attributes(ad={"title": "text"}, context={"country": "string"})


def with_history(market, count, **fields):
    """Ads that bid well and are known to be clicked."""
    names = [f"old{n}" for n in range(count)]
    market.send(
        "ads", *({"ad_id": name, "bid_micros": 10**6 + 999 * n} | fields for n, name in enumerate(names))
    )
    types = ["impression"] * 5 + ["click"] * 2
    market.send("events", *({"type": type_, "ad_id": name} for name in names for type_ in types))
    return market


def exploring(share, **options):
    return Market(exploration={"share": share, "impressions": 5}, **options)


def requests(count, **fields):
    return [{"request_id": number} | fields for number in range(count)]


def explored(results):
    return [ad for result in results for ad in result.ads if ad.explored]


def test_new_ads_get_their_share_though_retrieval_would_never_find_them():
    market = with_history(exploring(0.1, k=10), 30)
    market.send("ads", *({"ad_id": f"new{n}", "bid_micros": 300_000} for n in range(100)))
    results = market.rank_all(requests(1000, slots=4))
    ads = explored(results)
    assert len(ads) == pytest.approx(400, rel=0.1)
    assert {(ad.rank, ad.ad_id[:3]) for ad in ads} == {(4, "new")} and len({ad.ad_id for ad in ads}) > 90
    assert all(len(result.ads) == 4 and result.ads[0].explored is False for result in results)
    shown = next(result for result in results if result.ads[-1].explored)
    verdict = market.judge(shown.ads[-1].ad_id, request_id=shown.request_id, slots=4)
    assert (verdict.stage, verdict.details["propensity"]) == ("shown", shown.ads[-1].propensity)
    assert market.judge("old26", request_id=shown.request_id, slots=4).details["displaced"]


def test_the_propensity_is_the_chance_of_being_shown():
    market = with_history(exploring(0.25, k=10), 30)
    market.send("ads", *({"ad_id": f"new{n}", "bid_micros": 100_000 * (1 + n % 2 * 4)} for n in range(60)))
    market.send("events", *({"type": "impression", "ad_id": f"new{n}"} for n in range(20) for _ in range(3)))
    counts, weights = Counter(), Counter()
    for ad in explored(market.rank_all(requests(6000, slots=2))):
        number = int(ad.ad_id[3:])
        counts[kind := (number < 20, number % 2)] += 1
        weights[kind] += 1 / ad.propensity / 6000 / (10 if number < 20 else 20)
    assert list(weights.values()) == pytest.approx([1] * 4, rel=0.25)
    assert counts[False, 1] > 3 * counts[False, 0] and counts[False, 1] > 1.5 * counts[True, 1]


def test_an_ad_stops_being_explored_once_it_has_history():
    market = with_history(exploring(1, k=5), 10)
    market.send("ads", {"ad_id": "new", "bid_micros": 1000})
    for _ in range(5):
        market.echo("impression", *explored([market.rank(slots=1)]))
    market.send("ads", {"ad_id": "new", "bid_micros": 2000})
    assert len(market.log) == 9 and not explored([market.rank(slots=1)])


@pytest.mark.parametrize("seed", range(4))
def test_it_obeys_every_rule_and_raises_no_price(seed):
    random = Random(seed)
    auction = {"floor_micros": 5 * 10**6, "min_cpc_micros": 150_000, "slots_per_advertiser": 2}
    auction["pricing"] = "first" if seed == 3 else "second"
    plain, market = (
        Market(k=12, attributes=TITLED, **auction),
        exploring(0.3, k=12, attributes=TITLED, **auction),
    )
    ads = [
        {
            "ad_id": f"new{n}",
            "advertiser_id": random.choice("abcdef"),
            "product_id": random.randrange(40),
            "campaign_id": random.choice(["open", "open", "spent"]),
            "status": random.choice(["active"] * 5 + ["paused"]),
            "bid_micros": random.randrange(900_000),
            "targeting": random.choice([None, {"attribute": "country", "in": ["DE"]}]),
            "attributes": {"title": random.choice(["red boots", "red hat"])},
        }
        for n in range(300)
    ]
    for each in (plain, market):
        with_history(each, 20, attributes={"title": "red boots"}).send("ads", *ads)
        each.send("campaigns", {"campaign_id": "spent", "daily_budget_micros": 0})
    by_id, count = {ad["ad_id"]: ad for ad in ads}, 0
    for number in range(60):
        request = {
            "request_id": number,
            "slots": random.randint(1, 8),
            "exclude": random.sample(list(by_id), 99),
        }
        request |= {
            "query": random.choice([None, "boots"]),
            "attributes": {"country": random.choice(["DE", "FR"])},
        }
        request["filter"] = {"not": {"attribute": "advertiser_id", "in": ["a"]}}
        before, result = plain.rank(**request), market.rank(**request)
        new = explored([result])
        assert prices(result)[: len(result.ads) - len(new)] == prices(before)[: len(result.ads) - len(new)]
        assert len(before.ads) <= len(result.ads) <= request["slots"]
        for ad in new:
            own, count = by_id[ad.ad_id], count + 1
            assert plain.judge(ad.ad_id, **request).stage in ("not_retrieved", "outbid", "duplicate")
            assert max(150_000, 5 * 10**6 / ad.p_click / 1000 - 1) <= ad.price_micros <= own["bid_micros"]
        listed = [by_id[ad.ad_id] for ad in result.ads if ad.ad_id in by_id]
        assert len({ad["product_id"] for ad in listed}) == len(listed)
        assert max(Counter(ad["advertiser_id"] for ad in listed).values(), default=0) <= 2
    assert count > 40


def test_the_draw_depends_neither_on_the_ads_slots_nor_on_the_batch():
    market = with_history(exploring(0.5, k=10), 30)
    market.send("ads", *({"ad_id": f"new{n}", "bid_micros": 1000 + n} for n in range(5000)))
    together = market.rank_all(requests(20, slots=3))
    market.state = State(market.settings)
    for kind, table in reversed(market.log):
        market.state.fold(kind, table[::-1])
    market.state.settle()
    assert [market.rank(**request) for request in requests(20, slots=3)] == together
    assert len(explored(together)) >= 20
