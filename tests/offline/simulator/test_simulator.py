import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from adloom.offline.simulator import ATTRIBUTES, FEATURES, Simulator, make_project, messages
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.decisions import Signer
from adloom.schemas.errors import UsageError
from adloom.schemas.targeting import failing_clause
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import load_features
from adloom.storage.imports import Segments

SIM = Simulator(seed=3, users=300, ads=400, budgeted=0.5)


@pytest.fixture(scope="module")
def history():
    return pa.concat_tables(SIM.history(30_000, batch=7_000))


def of_type(events, name):
    return events.filter(pc.field("type") == name)


def numbers(ids):
    return np.array([int(text.rpartition("-")[2]) for text in ids.to_pylist()])


def test_the_seed_fixes_everything():
    def draw(seed):
        sim = Simulator(seed, users=50, ads=60)
        return sim.ads(), sim.events(500), sim.requests(20)

    assert draw(1) == draw(1)
    assert all(one != other for one, other in zip(draw(1), draw(2), strict=True))
    assert SIM.ads(100, 130) == SIM.ads().slice(100, 30)


def test_messages_decode_to_the_same_tables(history):
    decoder = Decoder(ATTRIBUTES)
    events = history.slice(0, 2000)
    for kind, table in (("ads", SIM.ads()), ("campaigns", SIM.campaigns()), ("events", events)):
        decoded = decoder.decode(kind, messages(table), table["timestamp"].to_numpy())
        joined = ("campaign_id", "advertiser_id", "known_ad", "ad__") if kind == "events" else ()
        names = [name for name in table.column_names if not name.startswith(joined)]
        assert not decoded.refusals
        assert decoded.table.select(names).to_pylist() == table.select(names).to_pylist()


def test_history_is_in_order_and_shows_only_ads_that_existed_and_fitted(history):
    times = history["timestamp"].to_numpy()
    assert SIM.start <= times[0] and times[-1] < SIM.end and (np.diff(times) >= 0).all()
    assert len(history["event_id"].unique()) == len(history)
    assert len(of_type(history, "impression")) == 30_000
    ads = {ad["ad_id"]: ad for ad in SIM.ads().to_pylist()}
    shown = set()
    for event in messages(history.slice(0, 3000)):
        ad, pair = ads[event["ad_id"]], (event["user_id"], event["ad_id"])
        assert ad["timestamp"] <= event["timestamp"]
        assert failing_clause(ad["targeting"], event["attributes"]) is None
        assert event["type"] == "impression" or pair in shown
        shown.add(pair)


def test_clicks_follow_the_stated_truth(history):
    for position in (1, 5):
        events = history.filter(
            (pc.field("position") == position) & (pc.field("context__placement") == "home")
        )
        shown = of_type(events, "impression")
        truth = SIM.click_probability(
            numbers(shown["user_id"]), numbers(shown["ad_id"]), shown["timestamp"].to_numpy(), position
        )
        assert abs(len(of_type(events, "click")) - truth.sum()) < 3 * np.sqrt(truth.sum())


def test_interests_drift_and_decide_what_is_clicked():
    ads = np.arange(SIM.ad_count)
    liked = pc.is_in(SIM.ads()["ad__category"], pa.array(SIM.interests(7, SIM.end))).to_numpy()
    truth = SIM.click_probability(7, ads, SIM.end)
    assert truth[liked].mean() > 3 * truth[~liked].mean()
    assert sum(SIM.interests(user, SIM.start) != SIM.interests(user, SIM.end) for user in range(50)) > 40


def test_full_targeting_leaves_about_a_tenth():
    sim = Simulator(ads=300, targeted=1)
    trees = [ad["targeting"] for ad in messages(sim.ads())]
    fits = [
        failing_clause(tree, request["attributes"]) is None for request in sim.requests(100) for tree in trees
    ]
    assert 0.07 < np.mean(fits) < 0.13


def test_reactions_echo_decisions_and_come_in_order():
    sim = Simulator(seed=1)
    request = sim.request(5)
    ads = [{"rank": 1 + n % 3, "ad_id": f"ad-{n}", "decision_id": f"d{n}"} for n in range(600)]
    events = sim.react(request | {"request": request, "timestamp": sim.end, "ads": ads}, delayed=True)
    times = {(event["decision_id"], event["type"]): event["timestamp"] for event in events}
    cause = {"click": "impression", "conversion": "click"}
    assert {kind for _, kind in times} == {"impression", "click", "conversion"}
    assert all(
        time > times.get((decision, cause.get(kind)), sim.end) for (decision, kind), time in times.items()
    )
    assert all((decision, cause[kind]) in times for decision, kind in times if kind in cause)


def test_a_project_comes_with_features_a_key_and_imported_history(tmp_path):
    settings = make_project(tmp_path, SIM, 500)
    assert settings.attributes == ATTRIBUTES
    assert Signer.from_settings(settings).has_key
    assert {definition.error for definition in load_features(FEATURES, ATTRIBUTES)} == {None}
    imported = pa.concat_tables(Segments(Storage(settings)).events(ATTRIBUTES))
    names = ["event_id", "timestamp", "user_id", "campaign_id", "ad__tags", "context__age", "value"]
    assert (
        imported.select(names).sort_by("event_id").to_pylist()
        == SIM.events(500).select(names).sort_by("event_id").to_pylist()
    )
    with pytest.raises(UsageError, match="exists already"):
        make_project(tmp_path)


def test_searches_are_clicked_as_their_true_relevance_says():
    sim = Simulator(users=100, ads=3000, searches=0.5)
    titles, events = sim.ads()["ad__title"].to_pylist(), sim.events(20_000)
    searched = [e for e in events.select(["type", "ad_id", "query"]).to_pylist() if e["query"]][:4000]
    on_topic = {"impression": [], "click": [], "conversion": []}
    for event in searched:
        number = int(event["ad_id"].rpartition("-")[2])
        on_topic[event["type"]].append(relevance := sim.relevance(event["query"], number)[0] > 0)
        assert not relevance or event["query"].split()[-1].removesuffix("s") in titles[number].lower()
    assert 0.6 < np.mean(on_topic["impression"]) < 0.8 < 0.95 < np.mean(on_topic["click"])
    accessory = next(number for number, title in enumerate(titles) if " For " in title)
    assert sim.relevance(titles[accessory].split()[-1], accessory) == 0
    assert 0.4 < np.mean(["query" in request for request in sim.requests(400)]) < 0.6


def test_flares_make_the_last_hours_clicks_a_strong_retriever_and_interests_still_count():
    def recall(clicks):
        ads, hours = numbers(clicks["ad_id"]), clicks["timestamp"].to_numpy() // 3_600_000
        best = {hour: np.bincount(ads[hours == hour], minlength=3000).argsort()[-100:] for hour in set(hours)}
        return np.mean(
            [ad in best[hour - 1] for ad, hour in zip(ads, hours, strict=True) if hour - 1 in best]
        )

    sim = Simulator(ads=3000, days=1, flares=0.5)
    events, ads = sim.events(60_000), np.arange(3000)
    assert recall(of_type(events, "click")) > 0.5
    assert recall(of_type(Simulator(ads=3000, days=1).events(60_000), "click")) < 0.25

    shown = of_type(events, "impression")
    seen, times = numbers(shown["ad_id"]), shown["timestamp"].to_numpy()
    hot, created = sim.heat(seen, times) > 0, sim.ads()["timestamp"].to_numpy()[seen]
    assert 0.49 < hot.mean() < 0.53 and (created <= times).all()
    assert 0.15 < (times - created < 6 * 3_600_000)[hot & (created > sim.start)].sum() / hot.sum() < 0.5

    flaring = ads[sim.heat(ads, sim.end) > 0.5]
    assert 15 < len(flaring) < 45 and (sim.heat(flaring, sim.end - 7 * 3_600_000) > 0).mean() < 0.2
    truth = sim.click_probability(7, flaring, sim.end)
    liked = np.isin(sim.ads()["ad__category"].to_numpy()[flaring], sim.interests(7, sim.end))
    assert truth[liked].mean() > 2 * truth[~liked].mean()
    assert truth.mean() > 2 * Simulator(ads=3000, days=1).click_probability(7, flaring, sim.end).mean()


def test_clicks_follow_the_truth_with_flares_and_drift():
    sim = Simulator(flares=0.5, drift=1)
    events = sim.events(60_000).filter(
        (pc.field("position") == 1) & (pc.field("context__placement") == "home")
    )
    shown = of_type(events, "impression")
    truth = sim.click_probability(
        numbers(shown["user_id"]), numbers(shown["ad_id"]), shown["timestamp"].to_numpy()
    )
    assert abs(len(of_type(events, "click")) - truth.sum()) < 3 * np.sqrt(truth.sum())


def test_drift_has_its_stated_size_and_takes_days():
    pairs, end = np.arange(2000), Simulator().end

    def shift(hours):
        truths = [
            Simulator(drift=d).click_probability(pairs, pairs, end - hours * 3_600_000) for d in (0.5, 0)
        ]
        return np.subtract(*(np.log(truth / (1 - truth)) for truth in truths))

    assert 0.4 < shift(0).std() < 0.6
    assert np.corrcoef(shift(0), shift(1))[0, 1] > 0.99 and abs(np.corrcoef(shift(0), shift(96))[0, 1]) < 0.3


def test_a_project_takes_a_simulators_arguments(tmp_path):
    make_project(tmp_path, impressions=0, ads=30, flares=0.5, days=2)
    assert len((tmp_path / "ads.jsonl").read_text().splitlines()) == 30
    with pytest.raises(UsageError, match="pass those to Simulator"):
        make_project(tmp_path / "other", SIM, flares=0.5)
    with pytest.raises(UsageError, match="a share from 0 to 1"):
        Simulator(flares=2)
