"""The stages together, on the simulator's marketplace, with the baseline and with a trained model."""

import random

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import train
from adloom.operators.answers import Stamp
from adloom.operators.baseline import Baseline
from adloom.operators.pipeline import answer
from adloom.operators.request_rows import RequestRows
from adloom.operators.shadow import Shadow
from adloom.operators.state import State
from adloom.operators.tasks import run_now
from adloom.operators.variants import Arms, Treatment, pinned_graphs
from adloom.schemas.attributes import CONTEXT_PREFIX, Attributes
from adloom.schemas.requests import check_request
from adloom.schemas.rows import LIST_BITS, NULL, ArrowRows
from adloom.streams.playback.replay_setup import replay_state
from tests.operators.stepping import run_with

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


def test_a_shadow_of_the_live_model_predicts_what_was_served(project):
    state, _ = replay_state(project[0], None, project[1])
    state.fold_ads(SIM.ads())
    state.fold_events(SIM.events(2_000))
    state.settle()
    requests, shadow = requests_for(state), Shadow(state.model)
    served = [
        (r, a.result) for r, a in zip(requests, answer(state, requests, STAMP), strict=True) if a.result.ads
    ]
    assert len(served) > 20
    for request, result in served:
        assert shadow.score(state, request, result)[0].tolist() == [ad.p_click for ad in result.ads]


@pytest.mark.parametrize("trained_is_live", [False, True])
def test_a_model_on_trial_answers_as_it_would_alone_though_ads_change_while_it_is_prepared(
    project, trained_is_live
):
    settings, version = project
    trained = replay_state(settings, None, version)[0].model
    models = (trained, Baseline()) if trained_is_live else (Baseline(), trained)
    state, *alone = (
        State(settings, model=model, warm=pinned_graphs(trained)) for model in (models[0], *models)
    )
    ads = SIM.ads()

    def fold(kind, table):
        for each in (state, *alone):
            each.fold(kind, table)
            each.settle()

    def edited(first, **values):
        table = ads.slice(first, 20)
        for name, value in values.items():
            table = table.set_column(table.schema.get_field_index(name), table.field(name), [[value] * 20])
        return table

    fold("ads", ads[:300])
    fold("events", SIM.events(2_000))
    edits = [
        edited(280, status="deleted"),
        ads[300:],
        edited(0, bid_micros=10**7),
        edited(20, status="paused"),
    ]

    def edit():
        if edits:
            fold("ads", edits.pop(0))

    arms = Arms((Treatment("other", 0.5, models[1]),))
    state.use_arms(arms, run_with(state.prepare_arms(arms), edit))
    assert not edits
    fold("ads", edited(40, bid_micros=10**8))
    requests = [request for request in requests_for(state) if not request.error]

    def served(state):
        results = [each.result for each in answer(state, requests, STAMP)]
        return [(r.counts, [(ad.ad_id, ad.p_click, ad.price_micros) for ad in r.ads]) for r in results]

    taken, (control, treatment) = [arms.treatments[0].takes(r.user_id) for r in requests], map(served, alone)
    assert control != treatment and 5 < sum(taken) < len(taken) - 5
    assert served(state) == [
        new if takes else old for old, new, takes in zip(control, treatment, taken, strict=True)
    ]
    state.use_arms(Arms(), promote=True)
    state.settle()
    assert served(state) == treatment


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
