import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adloom.schemas.attributes import Attributes
from tests.markets import HOUR, Market, T

GERMANS = {"all": [{"attribute": "age", "range": [18, None]}, {"attribute": "country", "in": ["DE"]}]}


def test_the_first_stage_that_drops_an_ad_is_named():
    market = Market()
    faults = {
        "paused": {"status": "paused"},
        "schedule": {"ends_at": T},
        "targeting": {"targeting": GERMANS},
        "budget": {"campaign_id": "spent"},
        "cap": {"frequency_cap": {"impressions": 1, "window": "1d"}},
        "below_floor": {"bid_micros": 1},
    }
    market.send("campaigns", {"campaign_id": "spent", "daily_budget_micros": 0})
    market.send("events", {"type": "impression", "user_id": "u", "ad_id": "a"})
    request = {"attributes": {"country": "FR", "age": 30}, "floor_micros": 1000}
    assert market.judge("a").stage == "unknown"
    for stage in list(faults):
        market.send(
            "ads",
            {"ad_id": "a"} | {name: value for fault in faults.values() for name, value in fault.items()},
        )
        assert market.judge("a", **request).stage == stage
        del faults[stage]
    market.send("ads", {"ad_id": "a"})
    assert market.judge("a", **request).stage == "shown"
    assert market.judge("a", exclude=["a"]).stage == market.judge("a", candidates=[]).stage == "excluded"


def test_the_stages_of_a_search_are_named():
    market = Market(k=3, min_p_click=0.03, attributes=Attributes(ad={"title": "text"}))
    titles = {
        "won": "red wool hat",
        "twin": "red wool hats",
        "poor": "red wool",
        "far": "sock",
        "off": "red",
    }
    ads = {name: {"ad_id": name, "attributes": {"title": title}} for name, title in titles.items()}
    ads["won"] |= {"product_id": "hat", "bid_micros": 2_000_000}
    ads["twin"] |= {"product_id": "hat"}
    ads["far"] |= {"keywords": ["hat"]}
    market.send("ads", *ads.values(), {"ad_id": "never", "negative_keywords": ["hats"]})
    verdicts = {name: market.judge(name, query="red wool hat", slots=1) for name in (*ads, "never")}
    stages = ["shown", "duplicate", "below_min_p_click", "not_retrieved", "query", "query"]
    assert [verdict.stage for verdict in verdicts.values()] == stages
    assert verdicts["twin"].details["shown_ad_id"] == "won"
    assert 2_000_000 <= verdicts["twin"].details["winning_bid_micros"] <= 2_000_001
    assert verdicts["far"].details["words_lacking"] == 2
    assert verdicts["off"].details["missing"] == ["wool", "hat"]
    assert 'negative keyword "hats"' in verdicts["never"].reason
    blocked = market.judge("won", filter={"not": {"attribute": "product_id", "in": ["hat"]}})
    assert (blocked.stage, blocked.details["values"]) == ("filter", {"product_id": "hat"})


def test_targeting_names_the_clause_and_the_requests_value():
    market = Market()
    market.send("ads", {"ad_id": "a", "targeting": GERMANS})
    verdict = market.judge("a", attributes={"country": "FR", "age": 30})
    assert verdict.details == {"clause": GERMANS["all"][1], "values": {"country": "FR"}}
    assert 'the request had country "FR"' in verdict.reason
    assert "the request had no age" in market.judge("a").reason


def test_an_ad_that_was_not_retrieved_has_its_score_and_the_cut_off():
    market = Market(k=2)
    market.send("ads", *({"ad_id": f"a{bid}", "bid_micros": bid * 1000} for bid in (1, 2, 4)))
    verdict = market.judge("a1")
    assert verdict.stage == "not_retrieved"
    assert verdict.details["cutoff"] == market.rank().ads[-1].retrieval_score
    assert verdict.details["cutoff"] - verdict.details["score"] == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.parametrize(
    ("limit", "slots", "words"), [(None, 1, "an eCPM of 7,777,777"), (1, 3, "advertiser's own ads")]
)
def test_the_bid_that_would_have_won_does_win_and_one_less_does_not(limit, slots, words):
    market = Market(slots_per_advertiser=limit)
    loser = {"ad_id": "loser", "advertiser_id": "x", "bid_micros": 100}
    market.send(
        "ads", loser, {"ad_id": "winner", "advertiser_id": "x", "bid_type": "cpm", "bid_micros": 7_777_777}
    )
    verdict = market.judge("loser", slots=slots)
    assert verdict.stage == "outbid" and words in verdict.reason
    for short, stage in ((1, "outbid"), (0, "shown")):
        market.send("ads", loser | {"bid_micros": verdict.details["winning_bid_micros"] - short})
        assert market.judge("loser", slots=slots).stage == stage


AD = st.fixed_dictionaries(
    {"campaign_id": st.sampled_from([None, "c0", "c1", "c2"]), "bid_micros": st.integers(100_000, 10**7)},
    optional={
        "status": st.sampled_from(["active", "active", "paused", "deleted"]),
        "starts_at": st.sampled_from([T, T + 1]),
        "targeting": st.just(GERMANS),
        "ends_at": st.sampled_from([T + HOUR, T + 99 * HOUR]),
        "frequency_cap": st.builds(dict, impressions=st.integers(1, 2), window=st.sampled_from(["1h", "1d"])),
    },
)
CAMPAIGN = st.fixed_dictionaries(
    {},
    optional={
        "status": st.sampled_from(["active", "paused"]),
        "daily_budget_micros": st.integers(0, 50_000),
        "lifetime_budget_micros": st.integers(0, 50_000),
    },
)
IDS = st.lists(st.integers(0, 15).map(str), max_size=12)
REQUEST = st.fixed_dictionaries(
    {
        "now": st.sampled_from([T, T + HOUR, T + 12 * HOUR]),
        "user_id": st.sampled_from(["u", "other", None]),
        "attributes": st.sampled_from([{}, {"country": "DE", "age": 18}, {"country": "DE", "age": 17}]),
        "exclude": IDS,
        "candidates": st.none() | IDS,
    }
)


@settings(max_examples=30)
@given(
    st.lists(AD, min_size=16, max_size=16),
    st.lists(CAMPAIGN, min_size=3, max_size=3),
    IDS,
    IDS,
    st.lists(REQUEST, min_size=4, max_size=4),
)
def test_no_ineligible_ad_is_returned_and_the_eligible_fill_the_slots(drawn, terms, seen, clicked, requests):
    market = Market(k=3)
    ads = {str(n): ad | {"ad_id": str(n)} for n, ad in enumerate(drawn)}
    campaigns = {f"c{n}": campaign | {"campaign_id": f"c{n}"} for n, campaign in enumerate(terms)}
    spent = dict.fromkeys([None, *campaigns], 0)
    for ad_id in set(clicked):
        market.send("ads", {name: ads[ad_id][name] for name in ("ad_id", "campaign_id", "bid_micros")})
        spent[ads[ad_id]["campaign_id"]] += market.click(ad_id)
    market.send("ads", *ads.values())
    market.send("campaigns", *campaigns.values())
    market.send("events", *({"type": "impression", "user_id": "u", "ad_id": ad_id} for ad_id in seen))

    def is_eligible(ad, now, user_id, attributes, exclude, candidates):
        campaign, cap = campaigns.get(ad["campaign_id"], {}), ad.get("frequency_cap")
        capped = cap and user_id == "u" and seen.count(ad["ad_id"]) >= cap["impressions"]
        return (
            ad.get("status", "active") == campaign.get("status", "active") == "active"
            and ad.get("starts_at", 0) <= now < ad.get("ends_at", np.inf)
            and ("targeting" not in ad or attributes.get("age") == 18)
            and ad["ad_id"] not in exclude
            and (candidates is None or ad["ad_id"] in candidates)
            and spent[ad["campaign_id"]] < campaign.get("lifetime_budget_micros", np.inf)
            and spent[ad["campaign_id"]] * (now < T + 12 * HOUR) < campaign.get("daily_budget_micros", np.inf)
            and not (capped and (cap["window"] == "1d" or now < T + HOUR))
        )

    for request in requests:
        eligible = {ad_id for ad_id, ad in ads.items() if is_eligible(ad, **request)}
        result = market.rank(**request)
        shown = {ad.ad_id for ad in result.ads}
        assert shown <= eligible
        assert (len(shown), result.counts.eligible) == (min(3, len(eligible)), len(eligible))
        stages = {ad_id: market.judge(ad_id, **request).stage for ad_id in ads}
        assert {ad_id for ad_id in ads if stages[ad_id] == "shown"} == shown
        assert {ad_id for ad_id in ads if stages[ad_id] in ("not_retrieved", "outbid")} == eligible - shown
