"""A starting worker and the groups of another number of shards."""

import threading
from contextlib import closing, contextmanager

import pytest
from confluent_kafka import Consumer, TopicPartition

from adloom.schemas.errors import AdloomError
from adloom.storage.data_dir import Storage
from adloom.streams.kafka.config import consumer_config
from adloom.streams.kafka.topics import TopicAdmin, ensure_topics
from adloom.streams.status import check_status
from adloom.streams.worker import handover
from tests.streams.worker.project import eventually

pytestmark = pytest.mark.usefixtures("real_kafka")


@pytest.fixture
def settings(kafka_settings):
    ensure_topics(kafka_settings)
    return kafka_settings


def with_shards(settings, count):
    return settings.model_copy(update={"worker": settings.worker.model_copy(update={"shards": count})})


@contextmanager
def member(settings, group):
    with closing(Consumer(consumer_config(settings.kafka, group))) as consumer:
        consumer.subscribe([settings.kafka.topic_name("requests")])
        eventually(lambda: consumer.poll(0.05) or bool(consumer.assignment()))
        yield


def test_one_worker_goes_on_from_the_shards_offsets_though_their_snapshots_are_gone(settings):
    requests = settings.kafka.topic_name("requests")
    for group, offset in (("workers", 2), ("workers-0-of-2", 9), ("workers-1-of-2", 7)):
        with closing(Consumer(consumer_config(settings.kafka, group))) as consumer:
            consumer.commit(offsets=[TopicPartition(requests, 0, offset)], asynchronous=False)
    handover.take_over(settings, Storage(settings), threading.Event(), pytest.fail)
    assert TopicAdmin(settings.kafka).committed("workers") == {(requests, 0): 7}


@pytest.mark.parametrize(("group", "theirs", "own"), [("workers", 1, 2), ("workers-1-of-2", 2, 3)])
def test_a_worker_waits_for_another_layout_and_says_so_once(settings, group, theirs, own, caplog):
    starting = handover._Handover(with_shards(settings, own), Storage(settings))
    with member(settings, group):
        assert not starting.attempt() and not starting.attempt()
        assert handover._Handover(with_shards(settings, theirs), Storage(settings)).attempt()
    assert caplog.text.count(f"worker.shards = {theirs} are running, and this one has {own}") == 1
    eventually(starting.attempt)


@pytest.mark.parametrize("count", [1, 2])
def test_only_a_project_without_shards_starts_when_groups_cannot_be_listed(settings, count, monkeypatch):
    def refuse(_):
        raise AdloomError("Could not list the consumer groups.")

    monkeypatch.setattr(handover, "list_layouts", refuse)
    assert handover._Handover(with_shards(settings, count), Storage(settings)).attempt() == (count == 1)


def test_status_fails_while_two_layouts_serve(settings):
    def said(count):
        checks = check_status(with_shards(settings, count)).checks
        return [(check.state, check.detail.partition(",")[0]) for check in checks if check.name == "shards"]

    with member(settings, "workers"):
        assert said(2) == [("warning", "Workers are running with worker.shards = 1")]
        with member(settings, "workers-2-of-3"):
            assert said(1) == [("failed", "Workers are running with worker.shards = 1 and 3")]
        assert said(1) == []
