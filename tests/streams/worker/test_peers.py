"""A worker's look at the shards' groups, while Kafka goes and comes back."""

import asyncio
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.streams.kafka import topics
from adloom.streams.worker import peers


@pytest.fixture
def timeouts(monkeypatch):
    """The first admin client never answers, and later ones find every group empty. Gives their timeouts."""
    clients, timeouts = [], []

    class Admin:
        def __init__(self, _):
            clients.append(self)

        def describe_consumer_groups(self, groups, request_timeout):
            timeouts.append(request_timeout)
            answer = Future()
            if self is not clients[0]:
                answer.set_result(SimpleNamespace(members=[]))
            return dict.fromkeys(groups, answer)

    monkeypatch.setattr(topics, "AdminClient", Admin)
    monkeypatch.setattr(topics, "is_in_memory", lambda _: False)
    monkeypatch.setattr(topics, "REQUEST_TIMEOUT_S", 0.01)
    return timeouts


def test_a_look_is_given_up_long_before_librdkafka_would_end_it(timeouts):
    """librdkafka aborts the process if the coordinator comes back after the request has timed out."""
    with pytest.raises(AdloomError, match=r"describe the group adloom\.workers.*brokers are up"):
        topics.TopicAdmin(Settings().kafka).members("workers")
    assert timeouts[0] >= 3600


@pytest.mark.usefixtures("timeouts")
def test_a_shard_is_covered_though_the_client_from_before_an_outage_never_answers(monkeypatch):
    monkeypatch.setattr(peers, "_LOOK_S", 0.01)
    monkeypatch.setattr(peers, "_GRACE_S", 0)
    covered, stop = [], threading.Event()

    def cover(shard, done):
        covered.append(shard)
        stop.set()
        done.wait()

    async def watch():
        others = peers.Peers(Settings(worker={"shards": 2, "shard": 0}), threading.Event())
        try:
            await asyncio.wait_for(others.watch(cover, stop), 20)
        finally:
            await others.close()

    asyncio.run(watch())
    assert covered == [Shard(1, 2)]
