import json
import threading
import time
from contextlib import contextmanager

import pytest

from adloom.offline.features.lifecycle import roll_back_features
from adloom.offline.importing import import_files
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from adloom.streams.client import Client
from tests.streams.worker.project import (
    clicks,
    eventually,
    features_of,
    metric,
    rank,
    release,
    small_project,
)


@pytest.fixture(scope="module")
def settings(tmp_path_factory, real_kafka):
    limit = {"feature_store.memory_limit_mb": 0.05}
    with small_project(tmp_path_factory.mktemp("updates"), real_kafka, **limit) as settings:
        yield settings


@contextmanager
def steady_clicks(settings, user_id):
    """Sends clicks of value 2 until the block ends, and yields the size of each batch."""
    sent, stop = [], threading.Event()

    def send():
        with Client(settings) as client:
            while not stop.wait(0.01):
                sent.append(client.send_events(clicks(user_id, 7, value=2)))

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield sent
    finally:
        stop.set()
        thread.join()


def test_a_feature_released_under_load_misses_no_event_and_doubles_none(settings, pipeline):
    with steady_clicks(settings, "busy") as sent:
        eventually(lambda: features_of(pipeline, "busy")["user_clicks"] > 50)
        release(settings, spent="clicks.by(user.id).sum(event.value)")
        eventually(lambda: "spent" in features_of(pipeline, "busy"))
        for _ in range(10):
            values = features_of(pipeline, "busy")
            assert values["spent"] == 2 * values["user_clicks"]
            time.sleep(0.03)
    eventually(lambda: features_of(pipeline, "busy"), {"user_clicks": sum(sent), "spent": 2 * sum(sent)})


def test_a_rollback_finds_the_last_version_warm(settings, pipeline):
    with Client(settings) as client:
        release(settings, extreme="clicks.by(user.id).max(event.value)")
        client.send_events([*clicks("r", 1, value=5), *clicks("r", 1, value=3)])
        eventually(lambda: features_of(pipeline, "r").get("extreme"), 5)
        release(settings, extreme="clicks.by(user.id).min(event.value)")
        eventually(lambda: features_of(pipeline, "r")["extreme"], 3)
        client.send_events(clicks("r", 1, value=9))
    backfills = metric(pipeline, "adloom_backfills_total")
    roll_back_features(settings, ["extreme"])
    eventually(lambda: features_of(pipeline, "r")["extreme"], 9)
    assert metric(pipeline, "adloom_backfills_total") == backfills > 0


def test_an_import_is_taken_in_while_serving(settings, pipeline):
    file = settings.root / "history.jsonl"
    rows = [click | {"timestamp": now_ms() - 86_400_000 - n} for n, click in enumerate(clicks("old", 4))]
    file.write_text("\n".join(map(json.dumps, rows)))
    with steady_clicks(settings, "old") as sent:
        import_files(settings, "events", [file])
        eventually(lambda: rank(pipeline)["positions"]["imports"], [1])
    eventually(lambda: features_of(pipeline, "old")["user_clicks"], 4 + sum(sent))


def test_a_feature_that_outgrows_its_memory_is_null_named_and_counted(settings, pipeline):
    kept_ids = "clicks.where(user.id == 'big').by(user.id).last(event.id, n=1000)"
    release(settings, events_seen=f"{kept_ids}.length()", small="clicks.by(ad.category).count()")
    eventually(lambda: features_of(pipeline, "big").get("events_seen"), 0)
    with Client(settings) as client:
        client.send_events(clicks("big", 1000))
    eventually(lambda: features_of(pipeline, "big")["user_clicks"], 1000)
    result = rank(pipeline, user_id="big", debug=True)
    assert (result["status"], result["failed_features"]) == ("ok", ["events_seen"])
    assert [result["ads"][0]["features"][name] for name in ("events_seen", "small")] == [None, 0]
    eventually(lambda: metric(pipeline, "adloom_feature_failures_total", feature="events_seen") > 0)


def test_a_model_that_cannot_be_loaded_leaves_the_old_one_serving(settings, pipeline):
    Releases(Storage(settings)).publish("model", {"version": "v1", "checksum": "0" * 64})
    eventually(lambda: metric(pipeline, "adloom_release_failures_total", kind="model"), 1)
    result = rank(pipeline)
    assert (result["status"], result["model_version"], result["releases"]["model"]) == ("ok", "baseline", 0)
