"""The compiled networks against their torch modules."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from adloom.kernels.hashing import hash_strings
from adloom.models.inputs.fields import field_of
from adloom.models.interface import Requests
from adloom.models.nn.pruning import prune
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.compiled.networks import CompiledNetworks
from adloom.models.runtime.compiled.tape import Tape
from adloom.models.runtime.networks import TorchNetworks
from adloom.schemas.rows import ArrowRows
from adloom.schemas.settings.training import RankerSettings, RetrieverSettings
from tests.models.conftest import FIELDS

SHAPES = [
    ({}, {}),
    ({"dim": 8, "experts": 1, "history": 2}, {"dim": 5, "layers": 3, "tokens": 5, "rank": 3, "bias": True}),
    ({"dim": 24, "experts": 7}, {"layers": 1, "hidden": 19, "history": 1}),
    ({"dim": 16}, None),
]


@pytest.fixture
def build(shaken):
    def build(encoder, retriever=SHAPES[0][0], ranker=SHAPES[0][1]):
        torch.manual_seed(0)
        return TorchNetworks(
            encoder,
            shaken(RetrieverNetwork(encoder, RetrieverSettings(**retriever))),
            None if ranker is None else shaken(RankerNetwork(encoder, RankerSettings(**ranker))),
        )

    return build


def describing(ads):
    known = pa.array(hash_strings(ads["ad_id"]).view(np.int64))
    return lambda hashes: ArrowRows(ads.take(pc.index_in(hashes, known)))


def outputs(networks, request, candidates, describe=None):
    (query,) = networks.queries(networks.encode(Requests(ArrowRows(request), describe)))
    ranked = logits(networks, request, candidates, [len(candidates)], describe)
    return [*query, ranked, *networks.embed_ads(candidates)]


def logits(networks, requests, candidates, counts=None, describe=None):
    """By default each request has the candidate of its own row."""
    asked = networks.encode(Requests(ArrowRows(requests), describe))
    return networks.logits(asked, ArrowRows(candidates), np.array(counts or [1] * len(requests)))


def assert_alike(reference, rows, requests=6):
    compiled = CompiledNetworks(reference)
    for row in range(requests):
        call = (
            rows.slice(row, 1),
            rows.slice(9 * row, 1 + 7 * row),
            describing(rows[:30]) if row % 2 else None,
        )
        for found, expected in zip(outputs(compiled, *call), outputs(reference, *call), strict=True):
            assert found.dtype == np.float32
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("shapes", SHAPES)
def test_compiled_networks_match_torch(rows, encoder, build, shapes):
    assert_alike(build(encoder, *shapes), rows)


@pytest.mark.parametrize("seed", range(12))
def test_any_choice_of_inputs_matches_torch(rows, builder, build, seed):
    random = np.random.default_rng(seed)
    second = field_of("feature__again", "request", "string[]", holds="ad_id")
    rows = rows.append_column(second.column, rows["feature__recent"][::-1])
    fields = [FIELDS[0], *(field for field in [*FIELDS[1:], second] if random.random() < seed / 11)]
    assert_alike(build(builder(rows[:60], fields), *SHAPES[1]), rows, requests=3)


def test_a_pruned_ranker_matches_torch(rows, encoder, build):
    reference = build(encoder)
    prune(reference.ranker, 0.75, lambda: logits(reference, rows, rows))
    assert_alike(reference, rows)


def test_extreme_numbers_match_torch(rows, encoder, build):
    values = [None, float("nan"), float("inf"), -float("inf"), 1e300, 0.0] * 10
    vectors = [[value] * 3 for value in values]
    odd = {"ad__price": values, "feature__rate": values, "ad__text": vectors, "context__profile": vectors}
    assert_alike(build(encoder), pa.table(rows[:60].to_pydict() | odd))


def test_a_shared_request_gives_the_same_bits_as_each_pair_alone(rows, encoder, build):
    compiled, candidates = CompiledNetworks(build(encoder)), rows[:37]
    alone = np.concatenate([logits(compiled, rows[2:3], candidates[i : i + 1]) for i in range(37)])
    assert np.array_equal(logits(compiled, rows[2:3], candidates, [37]), alone)
    assert np.array_equal(logits(compiled, rows.take([2] * 37), candidates), alone)
    assert alone.std(0).min() > 0.01


@pytest.mark.parametrize("counts", [[1] * 50, [3, 0, 40, 1, 0, 17], [0, 0, 5], [2] * 17 + [33]])
def test_requests_pair_with_their_own_candidates_whatever_shares_their_batch(rows, encoder, build, counts):
    reference, describe = build(encoder), describing(rows)
    compiled, requests, candidates = CompiledNetworks(reference), rows[: len(counts)], rows[: sum(counts)]
    together = logits(compiled, requests, candidates, counts, describe)
    np.testing.assert_allclose(together, logits(reference, requests, candidates, counts, describe), atol=1e-4)
    alone = [
        logits(
            compiled, requests.slice(row, 1), candidates.slice(sum(counts[:row]), count), [count], describe
        )
        for row, count in enumerate(counts)
        if count
    ]
    assert np.array_equal(together, np.concatenate(alone))


def test_what_no_candidate_feeds_is_left_out_of_the_candidates_steps():
    def network(tape):
        asked, offered = tape.input(2), tape.input(2, of_candidate=True)
        mixed = tape.multiply(asked, offered)
        return tape.add(mixed, tape.linear(asked, torch.tensor([[1.0, 1.0], [0.0, -1.0]])))

    program = Tape.record(network)
    assert (len(program.code.request_steps), len(program.code.candidate_steps)) == (1, 2)
    assert program(np.float32([[2, 3]]), np.float32([[1, 1], [0, 2]]), counts=np.array([2])).tolist() == [
        [7, 0],
        [5, 3],
    ]


def test_an_ad_that_training_never_saw_brings_its_attributes_to_a_history(rows, encoder, build):
    networks = CompiledNetworks(build(encoder))

    def scores(history, **ads):
        table = pa.table(
            {"ad_id": pa.array(ads, pa.string()), "ad__tags": pa.array(ads.values(), rows["ad__tags"].type)}
        )
        request = pa.table({"feature__recent": pa.array([history], pa.list_(pa.string()))})
        weights, _, ranked, *_ = outputs(networks, request, rows[:5], describing(table))
        return weights.tobytes(), ranked.tobytes()

    nobody, new = scores([]), scores(["new"], new=["tag1"])
    assert all(
        a != b for other in (nobody, scores(["new"], new=["tag2"])) for a, b in zip(new, other, strict=True)
    )
    assert scores(["other"], other=["tag1"]) == new
    assert scores(["new"]) == scores(["new"], new=["unknown"]) == nobody
    assert scores(["ad1"]) != nobody  # deleted since, and still as training knew it


@torch.no_grad()
def test_training_sees_the_ads_of_a_history_as_serving_does(rows, builder, build):
    encoder = builder(rows[:12])
    ads = rows.take(np.unique(rows["ad_id"].to_numpy(), return_index=True)[1])
    ids = encoder.encode(ads, "ad").ids
    encoder.known_ads[ids[ids[:, 0] > 0, 0]] = ids[ids[:, 0] > 0]
    encoder.meet(ads)
    assert len(encoder.newcomers) > 0
    reference = build(encoder)
    trained = reference.ranker(*(encoder.encode(rows, side) for side in ("request", "ad", "pair")))
    served = logits(reference, rows, rows, describe=describing(ads))
    np.testing.assert_allclose(served, trained, atol=1e-4)


def test_the_kernel_for_narrower_vectors_matches_torch_too(tmp_path):
    test = f"{__file__}::{test_compiled_networks_match_torch.__name__}"
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test], env=os.environ | generic, capture_output=True
    )
    assert run.returncode == 0, run.stdout.decode()
