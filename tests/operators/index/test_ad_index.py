import logging
import math
import random

import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.index import AdIndex, Search, targeting
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.settings.retrieval import RetrievalSettings
from adloom.schemas.targeting import MAX_CLAUSES
from tests.operators.index.cases import (
    ATTRIBUTES,
    HashModel,
    ads_table,
    check_eligibility_under_edits,
    matches,
    random_ad,
    random_attributes,
    random_query,
    random_tree,
)

QUERY = random_query(np.random.default_rng(0), experts=2, dim=8)


def build(ads=(), **settings):
    catalog = Catalog(ATTRIBUTES)
    catalog.apply(ads_table(ads))
    return catalog, AdIndex(catalog, RetrievalSettings(**settings), HashModel())


def ranking(catalog, index, k=50, query=QUERY, **fields):
    (found,) = index.search([Search(query, 5, k, **fields)])
    return list(zip(catalog.take(found.slots)["ad_id"].to_pylist(), found.scores.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(6))
def test_eligibility_equals_brute_force_under_random_edits(seed):
    check_eligibility_under_edits(random.Random(seed), *build(), rounds=25, most_requests=19)


def test_eligibility_holds_when_threads_split_the_rules_and_the_ads(monkeypatch):
    monkeypatch.setattr(targeting, "_STEPS_PER_PART", 8192)
    rng = random.Random(0)
    trees = [
        {
            "any": [
                random_tree(rng),
                {"attribute": "country", "in": [str(i)]},
                *[{"attribute": "age", "in": []}] * 70,
            ]
        }
        for i in range(2000)
    ]
    texts = ads_table([{"targeting": tree} for tree in trees])["targeting"]
    which = np.random.default_rng(0).integers(len(trees), size=270_000)
    catalog, index = build(threads=2)
    index.update(catalog.apply(pa.table({"ad_id": np.arange(len(which)), "targeting": texts.take(which)})))
    assert len(index._eligibility.targeting.rules.steps.rules) > 16 * targeting._STEPS_PER_PART
    searches = [Search(QUERY, 0, 100, random_attributes(rng)) for _ in range(3)]
    for search, found in zip(searches, index.search(searches), strict=True):
        expected = np.array([matches(tree, search.attributes) for tree in trees])[which]
        assert found.eligible == expected.sum()
        assert expected[found.slots].all()


def test_rules_of_one_shape_are_judged_side_by_side_through_edits():
    rng, (catalog, index), held = random.Random(0), build(), {}
    shapes = [random_tree(rng) for _ in range(6)]

    def refilled(tree):
        if "attribute" in tree:
            return random_tree(rng, 0)
        ((kind, parts),) = tree.items()
        return {kind: refilled(parts) if kind == "not" else [refilled(part) for part in parts]}

    for count in (1500, 3, 40, 1500, 1500):
        edits = {f"ad-{rng.randrange(1500)}": refilled(rng.choice(shapes)) for _ in range(count)}
        index.update(catalog.apply(ads_table([{"ad_id": id_, "targeting": t} for id_, t in edits.items()])))
        held |= edits
        searches = [Search(QUERY, 0, 1500, random_attributes(rng)) for _ in range(9)]
        for search, found in zip(searches, index.search(searches), strict=True):
            expected = {id_ for id_, tree in held.items() if matches(tree, search.attributes)}
            assert set(catalog.take(found.slots)["ad_id"].to_pylist()) == expected
    rules = index._eligibility.targeting.rules
    assert rules.compactions and len(rules.runs) < len(rules.spans) / 20


def test_the_largest_tree_is_exact():
    leaves = [{"attribute": "age", "in": [age]} for age in range(MAX_CLAUSES - 1)]
    catalog, index = build([{"ad_id": "a", "targeting": {"any": leaves}}])
    shown = [age for age in range(300) if ranking(catalog, index, attributes={"age": age})]
    assert shown == list(range(MAX_CLAUSES - 1))


def test_editing_long_lists_does_not_grow_the_index():
    catalog, index = build()
    sizes = []
    for turn in range(40):
        values = [f"{turn:02}-{i}" for i in range(2000)]
        tree = {"not": {"attribute": "segments", "in": values}}
        index.update(catalog.apply(ads_table([{"ad_id": "a", "targeting": tree}])))
        sizes.append(index.nbytes)
        assert not ranking(catalog, index, attributes={"segments": values[:1]})
        assert ranking(catalog, index, attributes={"segments": [f"{turn - 1:02}-0"]})
    assert max(sizes[20:]) <= 1.1 * max(sizes[:20])


def test_results_depend_on_neither_slots_nor_batching():
    ads = [{"ad_id": f"ad-{i}", "ad__look": i % 3} for i in range(500)]
    catalog, index = build()
    for ad in reversed(ads[:20]):
        index.update(catalog.apply(ads_table([ad])))
    index.update(catalog.apply(ads_table(ads[:19:-1])))
    expected = ranking(*build(ads))
    assert ranking(catalog, index) == expected
    batch = index.search([Search(QUERY, 5, 50)] * 70)
    assert [found.scores.tolist() for found in batch] == [[score for _, score in expected]] * 70


def test_bids_of_both_types_lift_the_score_by_their_ecpm():
    ads = [
        {"ad_id": "click", "bid_micros": 1_000_000},  # 20.00 a thousand at the mean click rate of 2%
        {"ad_id": "view", "bid_micros": 40_000_000, "bid_type": "cpm"},
        {"ad_id": "free", "bid_micros": 0},
    ]
    scores = dict(ranking(*build(ads, bid_weight=0.5)))
    assert list(scores) == ["view", "click", "free"]
    assert scores["view"] - scores["click"] == pytest.approx(0.5 * math.log(2), abs=1e-5)


def test_a_set_bias_replaces_the_models_and_keeps_the_bids():
    catalog, index = build([{"ad_id": "a"}, {"ad_id": "b"}])
    index.set_bias(catalog.lookup(["a", "unknown"]), np.array([9, 99], np.float32))
    (first, score), (_, other) = ranking(catalog, index)
    parts = index.score(QUERY, catalog.lookup(["a"])[0])
    assert (first, parts.score) == ("a", score) and other < score
    assert parts.bias == pytest.approx(9 + math.log(20))
    assert np.dot(parts.weights, parts.logits) + parts.bias == pytest.approx(score)


def test_a_new_model_is_embedded_beside_edits_and_switches_at_once():
    rng = random.Random(0)
    catalog, index = build([random_ad(rng, 300) for _ in range(300)])

    def edit(ids):
        index.update(catalog.apply(ads_table([random_ad(rng, ids) for _ in range(ids // 2)])))

    class Interrupted(HashModel):
        edits = 2

        def embed_ads(self, ads):
            if self.edits:  # the owner is free while the model works
                self.edits -= 1
                edit(400)
            return super().embed_ads(ads)

    prepared = run_now(index.prepare(Interrupted("two", dim=70, experts=5)))
    edit(16_000)  # outgrows what was prepared
    assert ranking(catalog, index) == ranking(catalog, AdIndex(catalog, RetrievalSettings(), HashModel()))
    index.switch(prepared)
    fresh = AdIndex(catalog, RetrievalSettings(), HashModel("two", dim=70, experts=5))
    query = random_query(np.random.default_rng(1), experts=5, dim=70)
    assert index.model.version == "two"
    assert ranking(catalog, index, 9000, query) == ranking(catalog, fresh, 9000, query)


def test_an_abandoned_model_is_no_longer_kept_up():
    _, index = build([{"ad_id": "a"}])
    run_now(index.prepare(HashModel("two")))
    assert not index._waiting


def test_an_empty_index_warms_up_and_finds_nothing(caplog):
    catalog, index = build()
    with caplog.at_level(logging.INFO):
        index.warm()
    assert index.kernel in caplog.text
    assert ranking(catalog, index) == []


def test_a_missed_change_is_an_error():
    catalog, index = build()
    catalog.apply(ads_table([{"ad_id": "a"}]))
    with pytest.raises(RuntimeError, match="after each"):
        index.update(catalog.apply(ads_table([{"ad_id": "b"}])))


def test_a_block_follows_its_campaign_when_codes_are_reused():
    catalog, index = build([{"ad_id": "a", "campaign_id": "stopped"}])
    blocked = frozenset({"stopped"})

    def shown_after(*ads):
        for ad in ads:
            index.update(catalog.apply(ads_table([ad])))
        return [ad_id for ad_id, _ in ranking(catalog, index, blocked_campaigns=blocked)]

    assert shown_after() == []
    assert shown_after({"ad_id": "a", "status": "deleted"}, {"ad_id": "b", "campaign_id": "running"}) == ["b"]
    assert shown_after({"ad_id": "c", "campaign_id": "stopped"}) == ["b"]
