"""The requests feed alone, with the test in the part of the owner."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from prometheus_client import REGISTRY

from adloom.schemas.settings import Settings
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import TopicAdmin
from adloom.streams.worker import feed
from tests.streams.worker.project import eventually

pytestmark = pytest.mark.usefixtures("real_kafka")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(feed, "_DRAIN_S", 0)
    monkeypatch.setattr(feed, "_HANDOVER_S", 0)


@contextmanager
def feeding(settings):
    """The jobs that one feed takes in. None is delivered unless the test says so."""
    jobs, stop, joined = [], threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(feed.RequestFeed(settings, jobs.extend).run, stop, joined)
        try:
            eventually(joined.is_set)
            yield jobs
        finally:
            stop.set()
            running.result()


def send(settings, keys, value=b"{}"):
    topic = settings.kafka.topic_name("requests")
    TopicAdmin(settings.kafka).ensure([topic])
    sender = Sender(settings.kafka)
    for key in keys:
        sender.send(topic, value, key)
    sender.flush()


def changed(settings, worker=None, **kafka):
    fields = settings.model_dump()
    return Settings.model_validate(fields | {"worker": worker or {}, "kafka": fields["kafka"] | kafka})


def ids(jobs):
    return [job.request.request_id for job in jobs]


def test_a_backlog_waits_in_kafka_and_only_what_was_delivered_in_order_is_passed(kafka_settings):
    settings = changed(kafka_settings, {"max_pending": 5}, partitions=1)
    send(settings, ["k"] * 100)
    with feeding(settings) as jobs:
        eventually(lambda: REGISTRY.get_sample_value("adloom_request_lag_messages"), 95)
        assert len(jobs) == 5
        for at in (0, 1, 3):
            jobs[at].receipt.delivered = True
        eventually(lambda: REGISTRY.get_sample_value("adloom_request_lag_messages"), 92)
        assert len(jobs) == 8
    with feeding(settings) as again:
        eventually(lambda: ids(again), ids(jobs[2:7]))


def test_a_large_request_takes_several_places_and_one_set_aside_takes_none(kafka_settings):
    settings = changed(kafka_settings, {"max_pending": 3}, partitions=1)
    send(settings, ["k"], b" " * 40_000)
    with feeding(settings) as jobs:
        eventually(lambda: len(jobs), 1)
        time.sleep(2 * feed._PAUSE_AFTER_S)  # the lag is told while the feed is paused too
        send(settings, ["k"] * 10)
        eventually(lambda: REGISTRY.get_sample_value("adloom_request_lag_messages"), 10)
        jobs[0].receipt.is_aside = True
        eventually(lambda: len(jobs), 4)


def test_a_partition_that_stays_through_a_rebalance_keeps_its_unanswered_requests(kafka_settings):
    settings = changed(kafka_settings, client={"partition.assignment.strategy": "cooperative-sticky"})
    keys = list("abcdefgh")
    send(settings, keys)
    with feeding(settings) as first:
        eventually(lambda: len(first), len(keys))
        with feeding(settings) as second:
            eventually(lambda: bool(second))
            send(settings, keys)
            eventually(lambda: len({*ids(first), *ids(second)}), 2 * len(keys))
            later = first[len(keys) :]
            assert later
            for job in later:
                job.receipt.delivered = True
    with feeding(settings) as third:
        eventually(lambda: len(third), 2 * len(keys))


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_a_feed_that_stays_full_keeps_its_place_lets_another_join_and_goes_on(
    kafka_settings, caplog, strategy
):
    client = {"max.poll.interval.ms": 2000, "session.timeout.ms": 2000, "heartbeat.interval.ms": 200}
    client["partition.assignment.strategy"] = strategy
    settings, keys = changed(kafka_settings, {"max_pending": 2}, client=client), list("abcdefgh") * 2
    send(settings, keys)

    def deliver(*feeds):
        jobs = [job for each in feeds for job in each]
        for job in jobs:
            job.receipt.delivered = True
        return len(set(ids(jobs)))

    with feeding(settings) as full:
        eventually(lambda: len(full), 2)
        time.sleep(3)
        assert (len(full), TopicAdmin(settings.kafka).members("workers")) == (2, 1)
        with feeding(settings) as other:
            eventually(lambda: deliver(other) > 0)
            eventually(lambda: deliver(full, other), len(keys))
        send(settings, keys)
        eventually(lambda: deliver(full, other), 2 * len(keys))
    assert "poll interval" not in caplog.text


def test_a_feed_runs_under_the_newer_group_protocol(kafka_settings):
    settings = changed(kafka_settings, client={"group.protocol": "consumer"})
    send(settings, ["k"])
    with feeding(settings) as jobs:
        eventually(lambda: len(jobs), 1)
