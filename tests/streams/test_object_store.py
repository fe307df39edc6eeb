"""`data_dir` on an S3-compatible server: SeaweedFS, on loopback."""

import json
import time
from contextlib import suppress

import pytest
from pyarrow import fs

from adloom.offline.analysis.sql import connect
from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import read_snapshots
from adloom.streams.client import Client
from adloom.streams.local.pipeline import Pipeline
from adloom.streams.local.processes import Child, free_port
from adloom.streams.status import check_status
from tests.needs import require_program

KEY, SECRET = "adloom", "only-for-this-test"


def eventually(check, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The address of an empty bucket."""
    require_program("weed")
    for name, value in {
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)

    folder = tmp_path / "weed"
    folder.mkdir()
    user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    flags = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.raftHashicorp": "true",
        "master.volumeSizeLimitMB": 64,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    endpoint = f"127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("w") as log:
        server = Child(
            ["weed", "server", *(f"-{k}={v}" for k, v in flags.items())], cwd=folder, stdout=log, stderr=log
        )
    options = {"endpoint_override": endpoint, "scheme": "http", "region": "us-east-1"}
    store = fs.S3FileSystem(access_key=KEY, secret_key=SECRET, allow_bucket_creation=True, **options)

    def create():
        assert server.running, (folder / "log").read_text()
        with suppress(OSError):
            store.create_dir("ads")
            return True

    try:
        eventually(create)
        yield "s3://ads/adloom?" + "&".join(f"{name}={value}" for name, value in options.items())
    finally:
        server.kill()


def test_a_project_lives_in_a_bucket(bucket, kafka_settings, real_kafka, tmp_path):
    sim = Simulator(users=5, ads=5, end=now_ms(), targeted=0, capped=0)
    kafka = kafka_settings.kafka
    overrides = {
        "data_dir": bucket,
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

    with Client(settings) as client, Pipeline(settings):
        client.send_ads(messages(sim.ads()))
        client.send_events({"type": "click", "event_id": "live", "user_id": "user-0", "ad_id": "ad-1"})
        eventually(lambda: count("events WHERE event_id = 'live'") == 1)
        assert client.rank(user_id="user-0", debug=True)["ads"][0]["features"] == {"recent_clicks": expected}
        assert check_status(settings).ok

    assert next(read_snapshots(Storage(settings))).header.positions.events > (0,)
    assert count("events") == len(sim.events(200)) + 1
    assert not settings.path("data").exists()
