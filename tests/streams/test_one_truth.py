"""Traffic goes through Kafka to two workers, across releases, and is then computed again and explained."""

import json
import random
import shutil
import sys
import time
import uuid
from itertools import islice
from types import SimpleNamespace

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from adloom.cli.main import main
from adloom.offline import connect
from adloom.offline.analysis.compare import compare
from adloom.offline.analysis.explain import explain_request
from adloom.offline.features.lifecycle import release_features
from adloom.offline.features.verify import verify_features
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.offline.training import release_model, train
from adloom.schemas.messages import Result
from adloom.storage.archive import Archive
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.streams import replay
from adloom.streams.local.pipeline import Pipeline
from adloom.streams.playback.rebuild import Rebuilder
from adloom.streams.playback.recorder import record
from adloom.streams.testing.settling import SettlingClient
from tests.archives import answer_again
from tests.kafka_fixtures import delete_topics

HOUR = 3_600_000
ROUNDS, REQUESTS = 6, 8
BUDGET = 1_000
QUICK = {
    "training.retriever": {"epochs": 1},
    "training.ranker": {"epochs": 1, "hidden": 32},
    "kafka.partitions": 3,
    "feature_store.log_share": 1,
    "exploration.share": 0.1,
    "worker.deadline": "5m",
    "worker.snapshot_every": "2s",
}


@pytest.fixture(scope="module")
def live(real_kafka, tmp_path_factory):
    sim = Simulator(seed=1, users=30, ads=120, end=now_ms() - 3 * HOUR, days=3, capped=0.3, searches=0.4)
    kafka = {"kafka.brokers": real_kafka, "kafka.prefix": f"test-{uuid.uuid4().hex[:8]}."}
    settings = make_project(tmp_path_factory.mktemp("project"), sim, 2000, QUICK | kafka)
    release_features(settings)
    train(settings)
    recording = settings.root / "traffic.jsonl"
    try:
        # Intake stops last, and so archives all that the workers saw and said.
        with Pipeline(settings) as first, Pipeline(settings, "worker") as second:
            results, last = run_traffic(settings, sim, [first, second])
            record(settings, recording)
            lone = overspend(settings, [first, second])
            spends = [worker.state()["spend"] for worker in (first, second)]
    finally:
        delete_topics(settings.kafka)
    results = sorted(msgspec.convert(results, list[Result]), key=lambda result: result.timestamp)
    return SimpleNamespace(
        settings=settings, results=results, last=last, recording=recording, lone=lone, spends=spends
    )


def run_traffic(settings, sim, workers):
    rng, results = random.Random(0), []
    with SettlingClient(settings, workers[0]) as client:
        paced = {"daily_budget_micros": 40_000_000, "pacing": "even", "timestamp": None}
        client.send_campaigns(each | paced for each in messages(sim.campaigns()))
        client.send_ads(messages(sim.ads()))
        client.settle()
        stream = client.results(timeout=60)
        for turn in range(ROUNDS):
            if turn == ROUNDS // 2:
                release_a_model_and_edit_its_feature(settings, workers)
            # Nothing waits for these, so the requests race with them.
            client.send_events(
                disorderly([e for result in results[-REQUESTS:] for e in sim.react(result)], rng)
            )
            client.send_ads(
                ad | {"bid_micros": 50_000, "timestamp": None} for ad in messages(sim.ads(turn, turn + 1))
            )
            client.send_requests(sim.requests(REQUESTS))
            results += islice(stream, REQUESTS)
        settle(settings, workers)
        stream.close()
        return results, client.rank(sim.request(3, debug=True, query=None))


def overspend(settings, workers):
    """A lone ad whose first click, sent twice and forged once, costs more than its budget."""
    with SettlingClient(settings, workers[0]) as client:
        client.send_campaigns({"campaign_id": "small", "lifetime_budget_micros": BUDGET})
        client.send_ads({"ad_id": "lone", "campaign_id": "small", "bid_micros": 10**10})
        settle(settings, workers)
        (lone,) = client.rank(candidates=["lone"], floor_micros=2_000_000)["ads"]
        click = {"type": "click", "ad_id": "lone", "decision_id": lone["decision_id"]}
        client.send_events(
            [click, click | {"user_id": "other"}, click | {"decision_id": lone["decision_id"][:-1]}]
        )
        settle(settings, workers)
        client.rank(request_id="spent", candidates=["lone"])
        client.rank(request_id="bad", slots=0)
    return lone


def settle(settings, workers):
    for worker in workers:
        with SettlingClient(settings, worker) as client:
            client.settle(120)


def disorderly(events, rng):
    """Some late by up to two hours, some twice, and all out of order."""
    events = [event | {"timestamp": now_ms() - rng.choice([0, rng.randrange(2 * HOUR)])} for event in events]
    events += rng.sample(events, len(events) // 4)
    rng.shuffle(events)
    return events


def release_a_model_and_edit_its_feature(settings, workers):
    release_model(settings, force=True)
    settings.features_path.write_text(settings.features_path.read_text().replace('"1h"', '"2h"'))
    release_features(settings)
    deadline = time.monotonic() + 120
    while any((now := worker.state()["releases"])["features"] < 2 or not now["model"] for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_each_result_is_the_same_at_its_recorded_positions_and_time(live):
    assert len(live.results) == ROUNDS * REQUESTS
    assert all(result.ads for result in live.results if "query" not in result.request)
    assert any(ad.explored for result in live.results for ad in result.ads)
    assert {result.model_version for result in live.results} == {"baseline", "v1"}
    assert len({result.positions for result in live.results}) > 2
    rebuilder = Rebuilder(live.settings)
    for result in live.results:
        again = answer_again(rebuilder, result)
        assert (again.ads, again.counts) == (result.ads, result.counts)


def test_it_is_the_same_in_any_order_and_with_no_snapshots(live, tmp_path):
    settings = copied(live.settings, tmp_path)
    shutil.rmtree(tmp_path / "data" / "snapshots")
    rebuilder = Rebuilder(settings)
    for result in random.Random(0).sample(live.results, 8):
        assert answer_again(rebuilder, result).ads == result.ads
    assert len(rebuilder.state_at(live.results[0]).catalog) == live.results[0].counts.indexed


def test_served_features_verify_despite_late_repeated_and_reordered_events(live):
    report = verify_features(live.settings)
    with_ads = sum(bool(result.ads) for result in live.results) + 2
    assert (report.requests, report.pending, report.mismatches) == (with_ads, 0, 0)
    checked = {feature.name.partition("@")[::2] for feature in report.features if feature.checked}
    assert len(checked) == 20 and sum(name == "user_clicks_1h" for name, _ in checked) == 2


def test_verify_finds_the_features_that_a_changed_archive_moves(live, tmp_path):
    settings = copied(live.settings, tmp_path)
    for file in Archive(Storage(settings)).files("events"):
        table = pq.ParquetFile(tmp_path / "data" / file.path).read()
        types = pc.replace_substring(table["type"], "impression", "view").cast(pa.string())
        pq.write_table(table.set_column(1, table.field(1), types), tmp_path / "data" / file.path)
    wrong = {feature.name for feature in verify_features(settings).features if feature.mismatches}
    assert wrong == {"user_ctr_7d", "ad_ctr_7d", "brand_ctr_7d", "user_category_ctr_7d"}


def test_a_recording_of_the_topics_replays_to_the_live_result(live):
    results = replay(live.recording, live.settings, from_history=True)
    assert len(results) == len(live.results) + 1
    for again, served in zip(results[-1]["ads"], live.last["ads"], strict=True):
        assert again["ad_id"] == served["ad_id"]
        # The worker's clock was a few milliseconds past the arrival, which a decayed sum can tell.
        assert again["p_click"] == pytest.approx(served["p_click"], rel=1e-3)
        assert again["features"]["recent_clicks"] == served["features"]["recent_clicks"]


def test_compare_agrees_with_two_separate_replays(live):
    found = compare(live.recording, live.settings, model="baseline")
    before, after = (replay(live.recording, live.settings, model=model) for model in ("v1", "baseline"))
    shown = [
        [[ad["ad_id"] for ad in result["ads"]] for result in pair] for pair in zip(before, after, strict=True)
    ]
    assert (found.model_before, found.model_after) == ("v1", "baseline")
    assert 0 < found.changed_winners == sum(old[:1] != new[:1] for old, new in shown)
    shares = [len({*old} & {*new}) / max(len(old), len(new)) for old, new in shown if old or new]
    assert found.overlap == pytest.approx(sum(shares) / len(shares))


def test_explain_gives_what_was_served_before_and_after_the_releases(live):
    first, last = next(each for each in live.results if len(each.ads) > 1), msgspec.convert(live.last, Result)
    assert first.releases.features < last.releases.features and first.releases.model < last.releases.model
    for result in (first, last):
        ad = result.ads[1]
        found = explain_request(live.settings, result.request_id, ad.ad_id)
        assert (found.reproduced, found.stage, found.model_version) == (True, "shown", result.model_version)
        for name in ("rank", "price_micros", "p_click", "retrieval_score"):
            assert found.details[name] == getattr(ad, name)
        assert sum(found.details["experts"].values()) == pytest.approx(1, abs=1e-4)
    assert found.details["features"] == {
        name: pytest.approx(value) if isinstance(value, float) else value
        for name, value in ad.features.items()
    }


def test_an_ad_is_judged_as_of_the_request(live):
    assert explain_request(live.settings, live.results[0].request_id, "lone").stage == "unknown"
    spent = explain_request(live.settings, "spent", "lone")
    assert (spent.stage, spent.details["lifetime_charged_micros"]) == ("budget", live.lone["price_micros"])
    assert explain_request(live.settings, "bad", "lone").stage == "unanswered"


def test_the_explain_command_prints_text_or_json(live, monkeypatch, capsys):
    def explain(*options):
        asked = [live.last["request_id"], live.last["ads"][0]["ad_id"]]
        monkeypatch.setattr(
            sys, "argv", ["adloom", "-C", str(live.settings.root), "explain", *asked, *options]
        )
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    assert "shown at rank 1" in (text := explain()) and "recent_clicks" in text
    assert json.loads(explain("--json"))["details"]["price_micros"] == live.last["ads"][0]["price_micros"]


def test_the_spend_view_agrees_with_both_workers_and_bills_up_to_the_budget(live):
    with connect(live.settings) as connection:
        charged = dict(
            connection.sql("SELECT campaign_id, sum(charged_micros) FROM spend GROUP BY 1").fetchall()
        )
        small = connection.sql(
            "SELECT clicks, charged_micros, billed_micros FROM spend WHERE campaign_id = 'small'"
        )
        assert small.fetchall() == [(1, live.lone["price_micros"], BUDGET)]
    assert live.spends == [charged, charged] and len(charged) > 1


def copied(settings, folder):
    shutil.copytree(settings.data_location, folder / "data")
    return settings.model_copy(update={"data_dir": str(folder / "data")})
