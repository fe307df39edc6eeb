import random
import zlib
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adloom.models.interface import ExpertQuery
from adloom.operators.index import AdIndex, Search, ad_index, clustering, cpu, reference
from adloom.operators.index.layout import BLOCK, TILE, WORD, Ads
from adloom.operators.index.metric import fitted_metric, plain_metric
from adloom.operators.index.quantize import quantize, quantize_queries
from adloom.operators.index.query_sample import QuerySample
from adloom.operators.index.skipping import Route, plan_route
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.settings.retrieval import RetrievalSettings
from tests.operators.index.cases import (
    ATTRIBUTES,
    ads_table,
    assert_same,
    random_ad,
    random_query,
    random_searches,
)


@dataclass
class TopicModel:
    """An ad's vector is one of a few topics plus noise, both fixed by its `look`."""

    version: str = "one"
    dim: int = 24
    experts: int = 3
    noise: float = 0.03
    mean_click_rate: float = 0.02
    live_terms = ()

    @property
    def retriever_key(self):
        return id(self)

    def encode_ads(self, ads):
        return np.zeros((len(ads), 0), np.int32)

    def embed_ads(self, ads):
        rng, looks = np.random.default_rng(zlib.crc32(self.version.encode())), ads["ad__look"].to_numpy()
        topics, noise = rng.normal(size=(40, self.dim)), rng.normal(size=(looks.max() + 1, self.dim + 1))
        vectors = topics[looks % len(topics)] + self.noise * noise[looks, 1:]
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f"), 0.1 * noise[looks, 0]


@pytest.fixture(autouse=True)
def small_catalogues_are_clustered(monkeypatch):
    monkeypatch.setattr(ad_index, "_LEAST_CLUSTERED", 1000)
    monkeypatch.setattr(clustering, "_AT_ONCE", 1500)


def plain_ads(numbers, looks=None):
    return pa.table({"ad_id": numbers, "ad__look": numbers if looks is None else looks})


def build(count, model, threads=1):
    catalog = Catalog(ATTRIBUTES)
    catalog.apply(plain_ads(np.arange(count)))
    return catalog, AdIndex(catalog, RetrievalSettings(threads=threads), model)


def queries(index, count, seed=0):
    rng = np.random.default_rng(seed)
    return [random_query(rng, index.model.experts, index.model.dim, 6) for _ in range(count)]


def share_read(index, count=20):
    found = [index.search([Search(query, 0, 20)])[0] for query in queries(index, count)]
    return sum(each.read for each in found) / count / len(index)


def assert_exact(index, searches):
    masks = np.array([index.eligible(search) for search in searches])
    case = index.ads, quantize_queries([each.query for each in searches]), masks
    assert_same(index.search(searches), reference.top_k(*case, [each.k for each in searches]))


def advance(task, steps):
    """Run some of a task, and return what goes on with it, or None if it ended."""
    try:
        for _ in range(steps):
            next(task)
    except StopIteration:
        return None
    return task


def stepwise(task, results):
    outcome = None
    try:
        while True:
            work = task.send(outcome)
            yield
            outcome = work() if work else None
    except StopIteration as end:
        results.append(end.value)
    finally:
        task.close()


@pytest.mark.parametrize("seed", range(4))
def test_results_equal_the_reference_while_ads_change_and_are_clustered(seed, monkeypatch):
    monkeypatch.setattr(cpu, "_REST", seed == 0)  # with 0, no search falls back to the plain scan
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    catalog, prepared, ids = Catalog(ATTRIBUTES), [], 9000
    index = AdIndex(catalog, RetrievalSettings(), TopicModel(noise=[0.03, 0, 0.3, 0.03][seed]))
    kinds = ads_table([random_ad(rng, 1) for _ in range(200)]).drop_columns(["ad_id", "ad__look"])

    def edit(count):
        ads = kinds.take(numbers.integers(len(kinds), size=count))
        ads = ads.append_column("ad_id", pa.array(numbers.integers(ids, size=count).astype(str)))
        index.update(catalog.apply(ads.append_column("ad__look", [numbers.integers(3000, size=count)])))

    edit(8000)
    run_now(index.maintenance())
    task, release, bounded = None, None, 0
    for turn in range(24):
        ids += 300
        edit(rng.choice([1, 30, 900]))
        slots = numbers.choice(catalog.slots(), rng.choice([1, 200]), replace=False)
        index.set_bias(slots, numbers.normal(size=len(slots)) * rng.choice([0.1, 5]))
        task = advance(task or stepwise(index.cluster(), []), rng.choice([1, 3, 12]))
        if task and rng.random() < 0.1:
            task = task.close()
        if turn == 8:
            release = stepwise(index.prepare(TopicModel("two", dim=70, experts=1 + 2 * seed)), prepared)
        release = release and advance(release, 8)
        if prepared and turn % 2:
            index.switch(prepared.pop())
        searches = random_searches(rng, None, rng.choice([1, 3, 10]), ids, frozenset({"c1"}))
        searches = [
            replace(search, query=query, k=rng.choice([0, 1, 20, 200]))
            for search, query in zip(searches, queries(index, len(searches), turn), strict=True)
        ]
        assert_exact(index, searches)
        bounded += sum(found.bounded for found in index.search(searches))
    assert index.model.version == "two" and bounded
    fresh = AdIndex(catalog, RetrievalSettings(), index.model)
    for search in searches:
        np.testing.assert_array_equal(index.eligible(search), fresh.eligible(search))
    np.testing.assert_array_equal(index.ads.codes[catalog.slots()], fresh.ads.codes[catalog.slots()])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    dim=st.sampled_from([1, 2, 64, 130]),
    experts=st.integers(1, 9),
    noise=st.sampled_from([0, 1e-6, 0.01, 1]),
    length=st.sampled_from([0, 1e-12, 1, 1e6]),
    logits=st.sampled_from([0, 1, 30, 1e5]),
    gates=st.sampled_from([0, 1, 300, 1e7]),
    offsets=st.sampled_from([0, 1, 1e4]),
    alike=st.booleans(),
)
def test_no_score_passes_its_blocks_bound(seed, dim, experts, noise, length, logits, gates, offsets, alike):
    rng, count = np.random.default_rng(seed), WORD * BLOCK
    vectors = rng.normal(size=(WORD, dim)).repeat(BLOCK, 0) * (1 + noise * rng.normal(size=(count, dim)))
    ads = Ads(*quantize(length * vectors), np.zeros(count, np.float32), np.arange(count))
    rows = rng.normal(size=(2, 1 if alike else experts, dim)) * np.array([logits, gates])[:, None, None]
    weights = np.broadcast_to(rows, (2, experts, dim)).reshape(-1, dim) / np.sqrt(dim)
    query = quantize_queries([ExpertQuery(weights, offsets * rng.normal(size=2 * experts))])

    kernel = cpu.choose_kernel("auto")
    requests = cpu._packed(query, np.zeros((1, 1), np.uint64), [1], kernel)
    sample = Ads(*(column[: BLOCK * (1 + seed % WORD)] for column in ads))
    asked = query.codes[0, 0] * query.scales[0, 0, :, None] if seed % 2 else None
    metric, _ = clustering.metric_for(sample, asked, plain_metric(ads.codes.shape[1]))
    balls, route = clustering.enclosing(ads, BLOCK, metric), Route.empty(1, query.codes.shape[2], WORD)
    plan_route(balls, metric, query.codes, requests, route, cpu._scratch_for(requests, kernel))
    assert sorted(route.order[0]) == list(range(WORD))
    scores = reference.score(ads, np.arange(count), query, 0)[0].numpy()
    assert (scores.reshape(WORD, BLOCK).max(1) <= route.bounds[0]).all()


def test_clustering_spares_most_ads_until_edits_undo_it():
    catalog, index = build(3 * TILE, TopicModel())
    assert share_read(index) == 1
    run_now(index.maintenance())
    assert index.maintenance() is None and share_read(index) < 0.2

    numbers = np.arange(0, 3 * TILE, 5)
    index.update(catalog.apply(plain_ads(numbers)))  # as they were
    assert index.maintenance() is None
    index.update(catalog.apply(plain_ads(numbers, looks=numbers + 1)))
    assert 0.2 < share_read(index) < 0.4
    run_now(index.maintenance())
    index.take_counts()
    share = share_read(index)
    assert share < 0.2
    searched, read = index.take_counts()
    assert read / searched == pytest.approx(share)


def test_results_stay_exact_at_every_step_of_a_change_of_metric(monkeypatch):
    monkeypatch.setattr(cpu, "_REST", 0)
    catalog, index = build(TILE + 100, TopicModel())
    run_now(index.maintenance())
    before, numbers = index._live.placement.metric.copy(), np.arange(1000, TILE + 900)
    index.update(catalog.apply(plain_ads(numbers, looks=numbers * 20 + 1)))
    for turn, _ in enumerate(stepwise(index.maintenance(), [])):
        assert_exact(index, [Search(query, 0, 50) for query in queries(index, 2, turn)])
    assert not np.allclose(index._live.placement.metric, before) and index.maintenance() is None


def test_the_balls_follow_the_queries_once_and_results_stay_exact(monkeypatch):
    monkeypatch.setattr(cpu, "_REST", 0)
    _, index = build(3 * TILE, TopicModel(noise=0.3))
    run_now(index.maintenance())
    along = np.arange(index.model.dim) < 3
    narrow = [Search(each._replace(weights=each.weights * along), 0, 50) for each in queries(index, 256)]
    before = sum(found.read for found in index.search(narrow))
    for turn, _ in enumerate(stepwise(index.maintenance(), [])):
        assert_exact(index, narrow[turn : turn + 1])
    assert sum(found.read for found in index.search(narrow)) < before / 2
    assert index.maintenance() is None


def test_later_samples_of_queries_span_many_searches():
    sample, search = QuerySample(), Search(ExpertQuery(np.ones((4, 3)), np.zeros(4)), 0, 1)
    sizes = []
    for _ in range(2):
        sizes.append(0)
        while not sample.is_full:
            sample.add([search] * 7)
            sizes[-1] += 7
        assert sample.take(64).sum(0)[:4].tolist() in ([518] * 3 + [0], [512] * 3 + [0])
    assert sizes == [259, pytest.approx(256 * 255, abs=7)]


def test_the_metric_shrinks_directions_in_which_only_neighbours_differ():
    rng = np.random.default_rng(0)
    vectors, steps = rng.normal(size=(2, 1000, 64)) * (np.arange(64) // 32 == [[[0]], [[1]]])
    for_ads, for_queries = fitted_metric(vectors, steps)
    np.testing.assert_allclose(for_ads @ for_queries, np.eye(64), atol=1e-5)
    assert np.linalg.norm(for_ads, 2) == pytest.approx(1)
    norm = np.linalg.norm
    assert norm(vectors @ for_queries) * norm(steps @ for_ads) < norm(vectors) * norm(steps) / 5


def test_many_changed_biases_make_clustering_due():
    catalog, index = build(TILE, TopicModel())
    run_now(index.maintenance())
    index.set_bias(catalog.slots(), np.random.default_rng(0).normal(size=TILE))
    task = index.maintenance()
    next(task)
    assert index.maintenance() is None  # one at a time
    task.close()
    run_now(index.maintenance())
    assert index.maintenance() is None


def test_a_new_model_is_clustered_before_it_serves():
    _, index = build(3 * TILE, TopicModel())
    index.switch(run_now(index.prepare(TopicModel("two"))))
    assert index.maintenance() is None and share_read(index) < 0.2


def test_biases_alone_are_enough_to_skip():
    catalog, index = build(3 * TILE, TopicModel(dim=1, experts=1))
    index.set_bias(catalog.slots(), np.random.default_rng(0).normal(size=3 * TILE))
    run_now(index.maintenance())
    search = Search(ExpertQuery(np.zeros((2, 1), "f"), np.zeros(2, "f")), 0, 20)
    assert index.search([search])[0].read < len(index) / 5
    assert_exact(index, [search])


def test_vectors_with_no_structure_get_the_plain_scan():
    _, index = build(2 * TILE, TopicModel(dim=64, noise=100))
    run_now(index.maintenance())
    found = [index.search([Search(query, 0, 20)])[0] for query in queries(index, 100)]
    assert 1 <= sum(each.bounded > 0 for each in found) <= 3


def test_threads_find_what_one_does(monkeypatch):
    monkeypatch.setattr(cpu, "_TILES_PER_PART", 1)
    _, index = build(25 * TILE, TopicModel(dim=8), threads=3)
    run_now(index.maintenance())
    assert_exact(index, [Search(query, 0, 200) for query in queries(index, 9)])
