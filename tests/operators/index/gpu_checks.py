"""Checks of the GPU's scan, run in their own process: Triton's interpreter is chosen at import.

`python -m tests.operators.index.gpu_checks` runs them all, and needs only what `benchmarks.gpu` does.
"""

import random
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# isort: split
import benchmarks.gpu  # noqa: F401  (it makes a checkout that is not installed importable)

# isort: split
from adloom.models.interface import ExpertQuery
from adloom.models.runtime.gpu.graphs import DeviceGraph, Download
from adloom.models.runtime.gpu.static import StaticPool
from adloom.operators.index import AdIndex, Search, ad_index, gpu_trial, reference, resolve_device, rules
from adloom.operators.index.discounts import Discounts
from adloom.operators.index.gpu import rounds, scans
from adloom.operators.index.gpu.scanner import no_ads
from adloom.operators.index.layout import TILE
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.sorted_runs import key_of
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.settings.retrieval import RetrievalSettings
from adloom.schemas.tables import ad_schema
from benchmarks.gpu.interpreting import hurry_the_interpreter, short_rounds
from benchmarks.gpu.market import NO_STEMS, Marketplace
from tests.operators.index import cases
from tests.operators.stepping import run_with

DEVICE = resolve_device("cuda")


def scanned(ads, queries, masks, k):
    placed, no_rules = no_ads(ads.codes.shape[1], len(ads.ties), DEVICE)
    for column, values in zip(placed.rows, ads, strict=False):
        column.copy_(torch.from_numpy(values))
    lanes = [scans.Lane(query, own, None, mask) for query, own, mask in zip(queries, k, masks, strict=True)]
    rows, dim = queries[0].weights.shape
    return list(scans.scan(placed, no_rules, (rows // 2, dim), lanes, skipping=False))


def random_case(seed, count, dim, experts, shares, looks):
    ads, _, masks = cases.random_scan(seed, count, dim, experts, shares, looks)
    rng = np.random.default_rng(seed)
    return ads, [cases.random_query(rng, experts, dim, rng.choice([0, 1, 50])) for _ in shares], masks


def assert_as_the_reference(ads, queries, masks, k):
    found = scanned(ads, queries, masks, k)
    cases.assert_same(found, reference.top_k(ads, quantize_queries(queries), masks, k))
    return found


def the_trial_tells_a_wrong_part():
    with short_rounds(), patch.object(gpu_trial, "_ADS", 300):
        with patch.object(StaticPool, "summed", lambda self, table, ids: 2 * self(table, ids).sum(1)):
            assert gpu_trial.wrong_part(DEVICE) == "model"
        with patch.object(scans, "_queries", lambda queries, real=scans._queries: real(queries[::-1])):
            assert gpu_trial.wrong_part(DEVICE) == "scan"


def the_tiles_that_serve_give_the_references_results():
    assert_as_the_reference(*random_case(0, TILE, 64, 4, [0.004, 0.001], 3000), [10, 20])


def top_k_equals_the_reference():
    rng = random.Random(0)
    shapes = [(1, 1, 1, 1), (TILE, 64, 4, 3000), (TILE + 1, 7, 2, 5), (900, 130, 5, 300), (TILE, 64, 1, 1)]
    with short_rounds():
        for seed, (count, dim, experts, looks) in enumerate(shapes):
            shares = [1, *rng.choices([0, 0.01, 0.3, 1], k=8 if seed == 0 else rng.randrange(3))]
            k = [300 if seed == 3 else 200, *rng.choices([0, 1, 20], k=len(shares) - 1)]
            assert_as_the_reference(*random_case(seed, count, dim, experts, shares, looks), k)


def wild_queries_are_rounded_as_on_the_cpu():
    ads, (query,), masks = random_case(0, 40, 8, 2, [1], 40)
    queries = [
        ExpertQuery(query.weights * np.float32(scale), query.offsets) for scale in (1e-14, 1e-12, 1e30)
    ]
    queries.append(ExpertQuery(query.weights.copy(), np.array([np.nan, 0, np.inf, -0.0], np.float32)))
    queries[-1].weights[:, 0] = np.nan, np.inf, -np.inf, 0
    with short_rounds():
        assert_as_the_reference(ads, queries, masks.repeat(4, 0), [40] * 4)


def few_ads_reach_the_gate():
    ads, _, masks = random_case(0, 2 * TILE, 64, 4, [1], TILE)
    with short_rounds():
        query = cases.random_query(np.random.default_rng(0), 4, 64, 0.3)
        (found,) = assert_as_the_reference(ads._replace(biases=3 * ads.biases), [query], masks, [10])
    assert 10 < found.gated < found.eligible / 6


def a_round_that_overflows_is_scanned_again():
    case, waits = random_case(1, TILE, 8, 1, [1, 0.01], 3), []
    with (
        short_rounds(room=1),
        patch.object(scans, "Download", lambda each: waits.append(1) or Download(each)),
    ):
        assert_as_the_reference(*case, [150, 5])
    assert len(waits) > 1


def the_index_follows_edits():
    catalog = Catalog(cases.ATTRIBUTES)
    with short_rounds(), patch.object(rules, "_SLACK", 0):
        index = AdIndex(catalog, RetrievalSettings(), cases.HashModel(experts=1), DEVICE)
        assert index.kernel == "triton"
        cases.check_eligibility_under_edits(random.Random(0), catalog, index, rounds=6, most_requests=3)
    assert index._eligibility.targeting.rules.compactions


def skipping_changes_no_result():
    """Through clustering, a new metric, edits, biases, discounts and a new model."""
    catalog, rng = Catalog(cases.ATTRIBUTES), np.random.default_rng(0)

    def ads(numbers, looks):
        rows = [{"ad_id": str(i), "campaign_id": f"c{i % 3}", "ad__look": i % looks} for i in numbers]
        return cases.ads_table(rows)

    catalog.apply(ads(range(3000), 99))
    both = [AdIndex(catalog, RetrievalSettings(), cases.HashModel(), each) for each in (DEVICE, "cpu")]
    index, plain = both[0], Search(cases.random_query(rng, 2, 8), 0, 30)

    def compare(first=plain):
        searches = [
            first,
            replace(first, exclude=[*range(99), 5, -1]),
            replace(first, capped=range(0, 2000, 2)),
        ]
        found = index.search(searches)
        cases.assert_same(found, both[1].search(searches))
        return found[0]

    with short_rounds(), patch.object(ad_index, "_LEAST_CLUSTERED", 1000):
        run_now(index.cluster())
        assert (found := compare()).read < found.eligible / 2
        change = catalog.apply(ads(range(2900, TILE + 50), 120))
        for each in both:
            each.update(change)
            each.set_bias(catalog.lookup(["7", "8"]), np.array([50.0, -50.0]))
        discounts = Discounts(np.array([key_of("c1")]), np.array([2], np.float32))
        assert catalog.lookup(["7"])[0] in compare(replace(plain, discounts=discounts)).slots

        held, metric = index._live, index._live.placement.metric.copy()
        midway = [compare]
        run_with(
            held._reorder(catalog.capacity, metric * np.float32([[[0.1]], [[10]]])),
            lambda: midway and held.placement.metric[0, 0, 0] != metric[0, 0, 0] and midway.pop()(),
        )
        assert not midway and (found := compare()).read < found.eligible / 2
        for each in both:
            each.switch(run_now(each.prepare(cases.HashModel("two"))))
        compare()


def a_query_finds_what_it_does_on_the_cpu():
    attributes = Attributes(ad={"look": "int", "title": "text"})
    catalog, titles = Catalog(attributes), ["red wool hat", "red hat", "wool", None]
    ads = [{"ad_id": str(i), "ad__look": i % 9, "ad__title": titles[i % 4]} for i in range(100)]
    catalog.apply(pa.Table.from_pylist(ads, ad_schema(attributes)))
    query = cases.random_query(np.random.default_rng(0), 2, 8)
    searches = [Search(query, 0, 30, words=words) for words in (["red", "wool", "hat"], ["none"], [])]
    searches.append(Search(query, 0, 30, filter={"attribute": "look", "range": [2, 4]}))
    with short_rounds():
        indexes = (
            AdIndex(catalog, RetrievalSettings(), cases.HashModel(), each, search=NO_STEMS)
            for each in (DEVICE, "cpu")
        )
        cases.assert_same(*(index.search(searches) for index in indexes))


class Traffic(TorchDispatchMode):
    """Counts what the host asks of the device. A graph is one launch, and a wait covers all before it."""

    _should_skip_dynamo = staticmethod(lambda: False)  # or torch spends seconds importing its compiler

    def __init__(self):
        super().__init__()
        self.launches = self.graphs = self.waits = self._awaited = self._depth = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags) or (
            operator is torch.ops.aten.index.Tensor
            and all(each is None or each.dtype != torch.bool for each in arguments[1])
        ), operator
        self.launches += not (
            self._depth or operator.is_view or operator is torch.ops.aten.empty.memory_format
        )
        return operator(*arguments, **keywords or {})

    @contextmanager
    def counting(self):
        replay, start, get, launch = DeviceGraph.replay, Download.__init__, Download.get, rounds.launch

        def replayed(recorded):
            self.launches, self.graphs, self._depth = self.launches + 1, self.graphs + 1, 1
            result = replay(recorded)
            self._depth = 0
            return result

        def launched(*arguments, **keywords):
            assert self._depth, "a kernel was launched outside a graph"
            with _disable_current_modes():  # the interpreter copies its arguments with torch
                launch(*arguments, **keywords)

        def started(download, tensor):
            start(download, tensor)
            download.after = self.launches

        def got(download):
            if download.after > self._awaited:
                self.waits, self._awaited = self.waits + 1, download.after
            with _disable_current_modes():
                return get(download)

        with (
            patch.object(DeviceGraph, "replay", replayed),
            patch.multiple(Download, __init__=started, get=got),
            patch.object(rounds, "launch", launched),
            self,
        ):
            yield


def launches_and_waits_do_not_grow_with_the_batch():
    market = Marketplace(150, DEVICE)
    with short_rounds():
        state = market.state(market.model(dim=8, experts=1), exploration={"share": 0.5})
        asked = {"slots": 2, "exclude": ["ad-1"], "filter": {"attribute": "price", "range": [0, 60]}}
        counted = []
        for size in (1, 16):
            bodies = market.bodies(size, query=None, **asked)
            # Biases settle and graphs are recorded, for which the interpreter need run no kernel.
            with nullcontext() if DEVICE == "cuda" else patch.object(rounds, "launch"):
                market.answer(state, bodies)
            with (traffic := Traffic()).counting():
                results = market.answer(state, bodies)
            assert all(result.ads for result in results) and any(ad.explored for ad in results[0].ads)
            counted.append((traffic.launches, traffic.graphs, traffic.waits))
    print("launches, graphs and waits:", counted)
    assert counted[0] == counted[1] and counted[0][1:] == (4, 2)


CHECKS = [
    the_trial_tells_a_wrong_part,
    the_tiles_that_serve_give_the_references_results,
    top_k_equals_the_reference,
    wild_queries_are_rounded_as_on_the_cpu,
    few_ads_reach_the_gate,
    a_round_that_overflows_is_scanned_again,
    the_index_follows_edits,
    skipping_changes_no_result,
    a_query_finds_what_it_does_on_the_cpu,
    launches_and_waits_do_not_grow_with_the_batch,
]

if __name__ == "__main__":
    hurry_the_interpreter()
    for check in [globals()[name] for name in sys.argv[1:]] or CHECKS:
        check()
        print("passed:", check.__name__, flush=True)
