"""`data_dir` on an S3-compatible server: SeaweedFS, on loopback."""

import time

import pytest

from adloom.offline.analysis.sql import connect
from adloom.offline.erasure import forget
from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import read_snapshots
from adloom.streams.client import Client
from adloom.streams.local.pipeline import Pipeline
from adloom.streams.status import check_status
from benchmarks.object_store import ENVIRONMENT, ObjectStore
from tests.needs import require_program
from tests.offline.erasure.searching import traces


def eventually(check, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def store(tmp_path, monkeypatch):
    require_program("weed")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    with ObjectStore(tmp_path / "weed") as store:
        yield store


def test_a_project_lives_in_a_bucket_which_it_seldom_asks_and_never_waits_for(
    store, kafka_settings, real_kafka, tmp_path
):
    sim = Simulator(users=5, ads=5, end=now_ms(), targeted=0, capped=0)
    kafka = kafka_settings.kafka
    overrides = {
        "data_dir": store.address,
        "kafka.brokers": kafka.brokers,
        "kafka.prefix": kafka.prefix,
        "kafka.partitions": 1,
    }
    settings = make_project(tmp_path / "project", sim, 200, overrides)
    assert release_features(settings, ["recent_clicks"]).ok
    imported = [
        e["ad_id"] for e in messages(sim.events(200)) if (e["type"], e["user_id"]) == ("click", "user-0")
    ]
    expected = ["ad-1", *reversed(imported)][:20]

    def count(query):
        with connect(settings) as connection:
            return connection.execute(f"SELECT count(*) FROM {query}").fetchone()[0]

    def recent_clicks(user_id):
        return client.rank(user_id=user_id, debug=True)["ads"][0]["features"]["recent_clicks"]

    def requests_in(seconds):
        before = store.requests
        time.sleep(seconds)
        return store.requests - before

    def click(event_id, user_id):
        client.send_events({"type": "click", "event_id": event_id, "user_id": user_id, "ad_id": "ad-1"})

    with Client(settings) as client, Pipeline(settings, "worker") as worker:
        eventually(
            lambda: requests_in(6) < 6, timeout_s=10
        )  # under one a second, once it has read the releases
        with Pipeline(settings, "intake"):
            client.send_ads(messages(sim.ads()))
            click("live", "user-0")
            eventually(lambda: count("events WHERE event_id = 'live'") == 1)
            eventually(lambda: recent_clicks("user-0") == expected)
            assert check_status(settings).ok
            with store.hung():
                for clicks in (1, 2):
                    time.sleep(2)  # by when intake and the worker are waiting for the store
                    click(f"hung-{clicks}", "new")
                    eventually(lambda wanted=clicks: len(recent_clicks("new")) == wanted, timeout_s=8)
            assert release_features(settings, ["last_category"]).ok
            eventually(lambda: worker.state()["releases"]["features"] == 2)
            click("on-its-way", "user-0")
            assert forget(settings, ["user-0"]).rewritten["imports"]
            eventually(lambda: not recent_clicks("user-0"), timeout_s=10)
            eventually(lambda: count("events WHERE event_id = 'on-its-way'") == 1)

    assert next(read_snapshots(Storage(settings))).header.positions.events > (0,)
    assert count("events") == len(sim.events(200)) + 4
    assert traces(settings, "user-0") == set()
    assert not settings.path("data").exists()
