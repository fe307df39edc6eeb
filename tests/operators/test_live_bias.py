"""A trained model's live terms in the index, against a state that is built afresh for each moment."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import train
from adloom.operators.answers import Stamp
from adloom.operators.features import ad, candidate, context, event, events, feature, hour, user
from adloom.operators.features.compiler import compile_feature
from adloom.operators.index import ad_index
from adloom.operators.live_bias import can_move_bias
from adloom.operators.pipeline import answer
from adloom.operators.state import State
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.requests import check_request
from adloom.schemas.settings import load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore
from tests.operators.stepping import run_with

SIM = Simulator(users=100, ads=1200, days=1, flares=0.6, targeted=0, capped=0)
EVENTS, MINUTE = SIM.events(20_000), 60_000
REQUESTS = SIM.requests(3)
FEATURES = """
feature(clicks.by(ad.id).count(window="1h"), name="ad_clicks_1h")
feature(clicks.by(ad.id).decayed_sum(half_life="20m"), name="ad_heat")
"""
clicks = events.where(event.type == "click")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    small = {"training.retriever": {"epochs": 1, "dim": 16}, "device": "cpu", "retrieval.k": 20}
    settings = make_project(tmp_path_factory.mktemp("flares"), SIM, 20_000, small)
    with settings.path("features.py").open("a") as file:
        file.write(FEATURES)
    report = train(settings, only="retriever")
    return settings, ModelStore(Storage(settings)).load(report.version), report


def between(start, end):
    return EVENTS.filter((pc.field("timestamp") >= start) & (pc.field("timestamp") < end))


def built(project, until, ads=None):
    state = State(project[0], model=project[1])
    state.fold_ads(SIM.ads() if ads is None else ads)
    state.fold_events(between(0, until))
    return state


def retrieved(state, now):
    state.settle()
    requests = [check_request(each, "", state.settings.attributes, 20) for each in REQUESTS]
    return [msgspec.json.encode(each.retrieval()) for each in answer(state, requests, Stamp(now))]


@pytest.mark.parametrize(
    ("expression", "moves"),
    [
        (clicks.by(ad.id).count(window="1h") / ad.price, True),
        (clicks.where(context.country == "DE").by(ad.id, ad.category).distinct(user.id), True),
        (clicks.by(ad.id).time_since_last(), True),
        (ad.price * 2, False),
        (clicks.by(ad.category).count(), False),
        (clicks.by(ad.id).count() / clicks.by().count(), False),
        (clicks.by(ad.id, user.id).count(), False),
        (clicks.by(ad.id).count() * candidate.bm25, False),
        (clicks.by(ad.id).count() * hour(), False),
        (clicks.by(ad.id).count().bucketize([1, 2]), False),
    ],
)
def test_which_features_can_move_a_bias(expression, moves):
    declared = {"ad": {"price": "float", "category": "string"}, "context": {"country": "string"}}
    attributes = Attributes(**declared, candidate={"bm25": "float"})
    assert can_move_bias(compile_feature(feature(expression, name="f"), attributes)) is moves


def test_the_model_finds_what_is_trending(project):
    report = project[2]
    recall = {name: getattr(report, name).retrieval.recall["50"] for name in ("popularity", "trending")}
    assert report.retrieval.recall["50"] > 0.95 * recall["trending"] > 2 * recall["popularity"]
    assert report.retrieval.ads < SIM.ad_count  # some were not there yet


def test_with_no_ranker_a_typical_clicked_ad_gets_the_mean_click_rate(project):
    clicked = between(SIM.end - 300 * MINUTE, SIM.end).filter(pc.field("type") == "click").to_pylist()[::10]
    state, folded, found = built(project, 0), 0, []
    for click in clicked:
        state.fold_events(between(folded, folded := click["timestamp"] - MINUTE))
        state.settle()
        asked = SIM.request(int(click["user_id"][5:]), candidates=[click["ad_id"]])
        (answered,) = answer(state, [check_request(asked, "", state.settings.attributes, 20)], Stamp(folded))
        found += [each.p_click for each in answered.result.ads]
    assert project[1].config.click.scale * project[1].config.scales[0] == pytest.approx(1)
    assert len(found) > 20 and np.median(found) == pytest.approx(project[1].mean_click_rate, rel=0.4)


def test_live_terms_can_be_turned_off(project):
    off = {"training.retriever": {"epochs": 1, "dim": 16, "live_terms": 0}, "device": "cpu"}
    settings = load_settings(project[0].root, off)
    model = ModelStore(Storage(settings)).load(train(settings, only="retriever").version)
    assert project[1].live_terms and not model.live_terms and model.config.scales == (1, 1)


def test_biases_depend_on_the_state_and_the_time_alone(project, monkeypatch):
    monkeypatch.setattr(ad_index, "_LEAST_CLUSTERED", 0)
    random, folded = np.random.default_rng(0), SIM.end - 300 * MINUTE
    state, now = built(project, folded), folded
    first = retrieved(state, now)
    run_now(state.index.cluster())
    for number, step in enumerate([0, 700, 1500, 40_000, -30_000, 290_000, 310_000, 60 * MINUTE, 90_000]):
        now += step
        state.fold_events(between(folded, until := max(now, folded)))
        folded = until
        state.fold_ads(SIM.ads().take(random.integers(SIM.ad_count, size=5)))
        state.evict(now - MINUTE)
        fresh = built(project, folded)
        assert retrieved(state, now) == retrieved(fresh, now), number
        np.testing.assert_array_equal(state.index.ads.biases, fresh.index.ads.biases)
    assert retrieved(state, now) != first


def test_an_ad_is_retrieved_once_it_is_clicked_and_not_after_it_fades(project):
    state = built(project, SIM.end)
    retrieved(state, SIM.end)
    slot = int(state.index.ads.biases[: SIM.ad_count].argmin())
    ad_id, before = (
        state.catalog.rows(np.array([slot])).texts("ad_id", np.arange(1))[0],
        state.index.ads.biases,
    )
    burst = between(SIM.end - 20 * MINUTE, SIM.end)
    state.fold_events(
        burst.set_column(burst.schema.get_field_index("ad_id"), "ad_id", pa.repeat(ad_id, len(burst)))
    )
    retrieved(state, SIM.end)
    risen = state.index.ads.biases[slot]
    retrieved(state, SIM.end + 180 * MINUTE)
    assert risen > max(before[slot], state.index.ads.biases[slot]) + 1


def test_a_model_that_was_prepared_while_events_came_has_them_all(project):
    settings, model, _ = project
    state, start = State(settings, warm=built(project, 0).pinned), SIM.end - 100 * MINUTE
    state.fold_ads(SIM.ads())
    state.fold_events(between(0, start))
    state.settle(start)

    def go_on():
        nonlocal start
        state.fold_events(between(start, start := start + 2 * MINUTE))
        state.settle(start)

    state.use_model(model, run_with(state.index.prepare(model), go_on))
    assert start > SIM.end - 100 * MINUTE
    assert retrieved(state, start) == retrieved(built(project, start), start)
