"""Search as a project sees it, through a replay."""

import pytest

from adloom.schemas.decisions import new_key
from adloom.schemas.settings import load_settings
from adloom.streams import Replay

SETTINGS = """
[attributes.ad]
title = "text"
tags = "string[]"
[attributes.context]
country = "string"
segments = "string[]"
interests = "float[2]"
[attributes.candidate]
bm25 = "float"
"""
FEATURES = """
from adloom.operators.features import ad, candidate, context, event, events, feature, overlap, query, user
clicks = events.where(event.type == "click")
for name, expression in {
    "by_query": clicks.by(query, ad.id).count(),
    "by_country": clicks.by(context.country).count(),
    "by_segment": clicks.by(context.segments).count().sum(),
    "by_product": events.by(ad.product_id).count(),
    "last_query": clicks.by(user.id).last(query),
    "is_red_boots": query == "RED boots",
    "has_boots": ad.title.contains("Boots"),
    "query_words": query.length(),
    "in_title": overlap(query, ad.title),
    "last_word": query.words()[-1],
    "no_such_word": query.words()[2],
    "red_in_title": ad.title.words().index("red"),
    "first_word_again": ad.title.words()[ad.title.words().index(query.words()[0])],
    "in_tags": overlap(query, ad.tags),
    "shared_items": overlap(ad.tags, context.segments),
    "country_tag": overlap(context.country, ad.tags),
    "score": candidate.bm25 * 2,
}.items():
    feature(expression, name=name)
"""


def shop(folder, settings=SETTINGS, **overrides):
    (folder / "adloom.toml").write_text(settings)
    (folder / "features.py").write_text(FEATURES if settings == SETTINGS else "")
    replay = Replay(load_settings(folder, {"auction.key": new_key(), **overrides}))
    replay.set_time("2026-01-01T00:00:00Z")
    return replay


def titled(ad_id, title, **fields):
    return {"ad_id": ad_id, "attributes": {"title": title}, **fields}


def shown(result):
    return [ad["ad_id"] for ad in result["ads"]]


def test_the_baseline_prefers_the_more_relevant_ad_in_retrieval_and_ranking(tmp_path):
    replay = shop(tmp_path, **{"retrieval.k": 5})
    replay.send_ads(titled(f"rich-{n}", "Red leather bag", bid_micros=1_500_000 + n) for n in range(50))
    replay.send_ads([titled("long", "Laces for red leather boots"), titled("exact", "Red Leather Boot")])
    replay.send_ads(titled("other", "Red kettle", bid_micros=10**9))
    result = replay.rank(query="red leather boots", slots=3)
    assert shown(result) == ["exact", "long", "rich-49"]
    assert [round(ad["relevance"], 2) for ad in result["ads"]] == [1, 0.97, 0.64]
    assert result["counts"] == {"indexed": 53, "eligible": 52, "retrieved": 5}
    for nothing in ("", " ?! ", None):
        (ad,) = replay.rank(query=nothing, slots=1)["ads"]
        assert ad["ad_id"] == "other" and "relevance" not in ad


def test_without_text_or_keywords_a_query_changes_no_price(tmp_path):
    replay = shop(tmp_path, "")
    replay.send_ads([{"ad_id": "a"}, {"ad_id": "b", "bid_micros": 5}])
    plain, asked = (replay.rank(**fields)["ads"] for fields in ({}, {"query": "boots"}))
    assert [(a["p_click"], a["price_micros"]) for a in asked] == [
        (a["p_click"], a["price_micros"]) for a in plain
    ]


def test_a_poor_ad_leaves_its_slot_empty_and_sets_no_price(tmp_path):
    replay = shop(tmp_path, **{"auction.min_p_click": 0.04})
    replay.send_ads(
        [titled("good", "red leather boots"), titled("poor", "red leather bag", bid_micros=10**8)]
    )
    (ad,) = replay.rank(query="red leather boots")["ads"]
    assert (ad["ad_id"], ad["price_micros"]) == ("good", 0)


def test_an_event_with_only_a_decision_id_feeds_the_same_features(tmp_path):
    replay = shop(tmp_path)
    ad = {
        "ad_id": "a",
        "product_id": 7,
        "attributes": {"title": "Red boots", "tags": ["DE", "run", "Boots", "run"]},
    }
    replay.send_ads(ad)
    context = {"country": "DE", "segments": ["run", "x"], "interests": [0.5, 1]}
    request = {"user_id": "u", "query": "Boots, RED", "attributes": context, "debug": True}
    decision_id = replay.rank(request)["ads"][0]["decision_id"]
    replay.send_events({"type": "click", "decision_id": decision_id})
    replay.send_events(
        {"type": "click", "decision_id": decision_id, "query": "red boot", "attributes": {"country": "FR"}}
    )
    replay.send_events({"type": "purchase", "user_id": "v", "product_id": 7})
    replay.send_events({"type": "click", "decision_id": decision_id[:-4]})
    (letter,) = replay.dead_letters
    assert "not one of this project's" in letter.reason

    candidates = [{"ad_id": "a", "attributes": {"bm25": 1.25}}, "b"]
    (ad,) = replay.rank(request, query="boot red", candidates=candidates)["ads"]
    assert ad["product_id"] == "7"
    assert ad["features"] == {
        "by_query": 1,
        "by_country": 1,
        "by_segment": 4,
        "by_product": 3,
        "last_query": "red boot",
        "is_red_boots": False,
        "has_boots": True,
        "query_words": 2,
        "in_title": 2,
        "last_word": "red",
        "no_such_word": None,
        "red_in_title": 0,
        "first_word_again": "boot",
        "in_tags": 1,
        "shared_items": 1,
        "country_tag": 1,
        "score": 2.5,
    }
    assert replay.rank(request, query="Red Boot's")["ads"][0]["features"]["is_red_boots"]


def test_broad_keywords_do_not_crowd_out_the_ad_with_every_word(tmp_path):
    replay = shop(tmp_path, **{"retrieval.k": 5})
    replay.send_ads(titled(n, "Rubber Boots", keywords=["boots"], bid_micros=1_100_000) for n in range(20))
    replay.send_ads(titled("best", "Red boots"))
    assert shown(replay.rank(query="red boots", slots=2))[0] == "best"


def test_with_no_text_a_keyword_costs_the_other_ads_half_their_click_rate(tmp_path):
    replay = shop(tmp_path, settings="")
    replay.send_ads([{"ad_id": "plain"}, {"ad_id": "keyed", "keywords": ["boots"]}])
    assert [round(ad["p_click"], 4) for ad in replay.rank(query="red boots")["ads"]] == [0.0375, 0.025]


def test_what_is_ignored_or_not_inherited_is_a_warning(tmp_path):
    replay = shop(tmp_path)
    replay.send_ads({"ad_id": "a"})
    assert "warnings" not in replay.rank(user_id="u")
    result = replay.rank(
        qeury="boots",
        candidates=[{"ad_id": "a", "attributes": {"bm52": 1}}],
        attributes={"country": "DE", "segments": [f"segment-{n}" for n in range(900)]},
    )
    typo, undeclared, too_long = result["warnings"]
    assert "did you mean 'query'" in typo and "'bm52'" in undeclared and "'segments'" in too_long
    assert result["status"] == "ok" and len(result["ads"][0]["decision_id"]) < 100


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"filter": {"attribute": "country", "in": ["DE"]}}, "it describes requests"),
        ({"filter": {"not": {"attribute": "seller", "in": ["s"]}}}, "filter.not uses 'seller'"),
        ({"filter": {"attribute": "title", "range": [1, 2]}}, "has a range"),
        ({"query": "a " * 65}, "at most 64"),
        ({"query": "a" * 513}, "length <= 512"),
        ({"candidates": [{"ad_id": "a", "attributes": {"bm25": "high"}}]}, "candidates[0]: attribute 'bm25'"),
    ],
)
def test_a_bad_search_is_invalid(tmp_path, fields, error):
    result = shop(tmp_path).rank(fields)
    assert result["status"] == "invalid" and error in result["error"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"keywords": ["!!"]}, "has 0 words"),
        ({"keywords": [{"text": "a", "match_type": "exact"}]}, "unknown field `match_type`"),
        ({"negative_keywords": ["a"] * 1001}, "length <= 1000"),
        ({"landing_url": "javascript:alert(1)"}, "not a whole http or https address"),
        ({"landing_url": "https://shop.example/\r\nSet-Cookie: a=b"}, "not a whole http"),
        ({"landing_url": "/products/7"}, "not a whole http"),
    ],
)
def test_a_bad_ad_is_refused(tmp_path, fields, reason):
    replay = shop(tmp_path)
    replay.send_ads({"ad_id": "a", **fields})
    assert reason in replay.dead_letters[0].reason
