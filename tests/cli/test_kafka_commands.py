import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka import Consumer, TopicPartition

from adloom.schemas.codecs.log import LogIdentity
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.streams.client import Client
from adloom.streams.kafka.config import consumer_config
from adloom.streams.kafka.topics import ensure_topics
from adloom.streams.local.processes import free_port
from adloom.streams.status import check_status


@pytest.fixture
def adloom(kafka_settings, tmp_path):
    kafka = kafka_settings.kafka
    (tmp_path / "adloom.toml").write_text(
        f'[kafka]\nbrokers = "{kafka.brokers}"\nprefix = "{kafka.prefix}"\npartitions = 1\n'
    )

    def run(*arguments, stdin=b""):
        command = [Path(sys.executable).with_name("adloom"), *arguments]
        return subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True, timeout=120)

    return run


def test_what_is_produced_is_consumed_whole(adloom, tmp_path):
    lines = b'{"type": "click", "ad_id": 9007199254740993}\nnot json\n'
    assert json.loads(adloom("produce", "events", "-", "--json", stdin=lines).stdout)["sent"] == 2
    (tmp_path / "more.csv").write_text("type,user_id\nview,007\n")
    assert adloom("produce", "events", "more.csv").returncode == 0

    consumed = adloom("consume", "events", "--from-beginning", "--timeout", "0").stdout
    messages = [json.loads(line) for line in consumed.splitlines()]
    assert len(messages) == 3
    assert {"type": "click", "ad_id": 9007199254740993} in messages
    assert {"key_base64": None, "value_base64": "bm90IGpzb24="} in messages
    assert {"type": "view", "user_id": "007"} in messages


def test_produce_warns_of_topics_that_another_data_dir_set_up(adloom, kafka_settings):
    def warns():
        done = adloom("produce", "ads", "-", stdin=b'{"ad_id": "a"}')
        assert done.returncode == 0 and done.stdout.startswith(b"Sent 1 ")
        return b"its own kafka.prefix" in done.stderr

    assert not warns()
    identity = ensure_topics(kafka_settings)
    assert warns()
    Archive(Storage(kafka_settings)).adopt(identity)
    assert not warns()


def test_consume_starts_at_the_end_and_stops_in_silence(adloom, kafka_settings):
    Client(kafka_settings).send_ads({"ad_id": "old"})
    done = adloom("consume", "ads", "--timeout", "0.3")
    assert (done.returncode, done.stdout) == (0, b"")


def test_a_wrong_topic_is_a_wrong_call(adloom):
    done = adloom("produce", "event", "-")
    assert done.returncode == 2
    assert b"did you mean 'events'" in done.stderr


def test_status_without_a_broker_says_so(adloom):
    done = adloom("--brokers", f"127.0.0.1:{free_port()}", "status", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["checks"][0]["state"] == "failed"
    assert b"adloom broker" in done.stderr
    assert b"Traceback" not in done.stderr


def test_status_creates_nothing_and_measures_lag(kafka_settings, real_kafka):
    for _ in range(2):
        states = {check.name: check.state for check in check_status(kafka_settings).checks}
        assert states["topics"] == states["worker"] == "warning"

    ensure_topics(kafka_settings)
    Client(kafka_settings).send_events([{"type": "click", "user_id": "u"}] * 5)
    events = kafka_settings.kafka.topic_name("events")
    consumer = Consumer(consumer_config(kafka_settings.kafka, "intake"))
    consumer.commit(offsets=[TopicPartition(events, p, 2) for p in range(2)], asynchronous=False)
    consumer.close()
    status = check_status(kafka_settings)
    assert status.ok
    assert [(lag.topic, lag.lag) for lag in status.lag if lag.lag] == [(events, 3)]


def test_status_says_what_to_do_about_a_group_that_is_far_behind(kafka_settings, real_kafka):
    ensure_topics(kafka_settings)
    Client(kafka_settings).send_requests([{}] * 1_001)
    with closing(Consumer(consumer_config(kafka_settings.kafka, "workers"))) as worker:
        worker.subscribe([kafka_settings.kafka.topic_name("requests")])
        assert worker.poll(120)
        details = {check.name: check.detail for check in check_status(kafka_settings).checks}
    assert details["worker"] == "1 running."
    assert details["lag"].endswith("requests: add workers.")


def test_status_notices_the_archive_of_another_log(kafka_settings, real_kafka):
    ensure_topics(kafka_settings)
    Archive(Storage(kafka_settings)).adopt(LogIdentity("another", 2))
    (failed,) = (check for check in check_status(kafka_settings).checks if check.state == "failed")
    assert "another log" in failed.detail
