"""The stages together, on the simulator's marketplace, with the baseline and with a trained model."""

import random

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import train
from adloom.operators.answers import Stamp
from adloom.operators.pipeline import answer
from adloom.operators.request_rows import RequestRows
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import CONTEXT_PREFIX, Attributes
from adloom.schemas.requests import check_request
from adloom.schemas.rows import LIST_BITS, NULL, ArrowRows
from adloom.streams.playback.replay_setup import replay_state

SIM = Simulator(users=40, ads=400, capped=0.5)
STAMP = Stamp(SIM.end)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    short = {"training.retriever": {"epochs": 1}, "training.ranker": {"epochs": 1}}
    settings = make_project(tmp_path_factory.mktemp("pipeline"), SIM, 2_000, short | {"device": "cpu"})
    return settings, train(settings).version


@pytest.fixture(params=["baseline", "trained"])
def state(project, request):
    settings, version = project
    state, _ = replay_state(settings, None, version if request.param == "trained" else "baseline")
    state.fold_ads(SIM.ads())
    state.fold_campaigns(SIM.campaigns())
    state.fold_events(SIM.events(2_000))
    state.settle()
    return state


def requests_for(state, count=40):
    odd = [{}, {}, {"debug": True}, {"slots": 1}, {"slots": 0}, {"user_id": None}, {"attributes": None}]
    odd += [
        {"candidates": []},
        {"candidates": ["ad-3", "gone"]},
        {"exclude": ["ad-1"]},
        {"floor_micros": 10**8},
    ]
    sent = (request | odd[n % len(odd)] for n, request in enumerate(SIM.requests(count)))
    return [check_request(each, "", state.settings.attributes, 200) for each in sent]


def published(state, requests):
    return [
        msgspec.json.encode([each.result, each.served, each.retrieval()])
        for each in answer(state, requests, STAMP)
    ]


def test_a_result_is_the_same_whatever_shares_its_batch(state):
    requests = requests_for(state)
    alone = [published(state, [request])[0] for request in requests]
    assert len(set(alone)) == len(alone) and sum(b"decision_id" in each for each in alone) > 20
    for size in (2, 16, 17, 40):
        chosen = random.Random(size).sample(range(40), size)
        assert published(state, [requests[at] for at in chosen]) == [alone[at] for at in chosen]


def test_answering_changes_no_state(state):
    before = run_now(state.snapshot())
    published(state, requests_for(state))
    np.testing.assert_equal(run_now(state.snapshot()), before)


def test_a_request_gives_the_words_that_its_row_of_a_table_would():
    declared = {"s": "string", "i": "int", "f": "float", "b": "bool", "l": "string[]", "v": "float[2]"}
    attributes = Attributes(context=declared)
    contexts = [
        {"s": "é", "i": -3, "f": 0.1, "b": True, "l": ["a", "b"], "v": [0.1, -0.0]},
        {},
        {"s": "", "i": 0, "f": -0.0, "b": False, "l": [], "v": [1, 2]},
    ]
    rows = RequestRows(
        [check_request({"attributes": each}, "r", attributes, 1) for each in contexts], attributes, 5
    )
    table = ArrowRows(
        pa.table(
            {
                f.name: pa.array([c.get(f.name.removeprefix(CONTEXT_PREFIX)) for c in contexts], f.type)
                for f in attributes.context_fields()
            }
        )
    )
    for name in declared:
        found, expected = (each.words(CONTEXT_PREFIX + name, seed=7) for each in (rows, table))
        assert lists_of(found) == lists_of(expected)


def lists_of(column):
    if column.items is None:
        return column.type, column.words.tolist()
    spans = [None if word == NULL else divmod(word, 1 << LIST_BITS) for word in column.words.tolist()]
    return column.type, [span and column.items[span[0] : sum(span)].tolist() for span in spans]
