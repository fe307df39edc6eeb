"""Kafka's ids of the topics that intake reads. An offset means nothing in a topic that was made again.

Kafka deletes a group's offsets with their topic, so the ids are further records of `log.identity`.
"""

import ctypes
import sys
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from importlib.metadata import version

import msgspec
from confluent_kafka import TopicCollection
from confluent_kafka.admin import AdminClient, TopicDescription

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import client_config
from adloom.streams.kafka.reader import SERVICE_TIMEOUT_S, Reader
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.stranded import BrokerWatch

_PATIENCE_S = 1.0
_POLL_S = 1.0
_LEAKS_IDS = version("confluent-kafka").startswith("2.16.")  # the versions in which it has been seen


class _Followed(msgspec.Struct):
    """A record of `log.identity` that gives the ids of topics, by name. A later one overrules it."""

    followed: dict[str, str] = {}


def ids_of(found: Mapping[str, TopicDescription]) -> dict[str, str]:
    return {name: str(topic.topic_id) for name, topic in found.items()}


def followed_ids(kafka: KafkaSettings) -> dict[str, str]:
    ids: dict[str, str] = {}
    with Reader(kafka) as reader:
        reader.assign_topic(kafka.topic_name("log.identity"))
        for messages in reader.read_until(reader.ends(reader.positions)):
            for message in messages:
                ids |= msgspec.json.decode(message.value() or b"{}", type=_Followed).followed
    return ids


def follow(kafka: KafkaSettings, ids: dict[str, str]) -> None:
    sender = Sender(kafka)
    sender.send(kafka.topic_name("log.identity"), msgspec.json.encode(_Followed(ids)), key="identity")
    sender.flush()


def remade(followed: Mapping[str, str], ids: Mapping[str, str]) -> list[str]:
    return [name for name, id_ in ids.items() if followed.get(name, id_) != id_]


def remade_error(topic: str) -> AdloomError:
    return AdloomError(
        f"The topic {topic} was deleted and made again, so intake has no position in it, and what it had not "
        "read is lost: to read the new one from its start, stop every intake and "
        "`adloom run --skip-lost-input`."
    )


class TopicWatch:
    """A check, while intake runs, that topics are still those with these ids. Silence is no failure."""

    def __init__(self, kafka: KafkaSettings, ids: Mapping[str, str]) -> None:
        self._kafka, self._ids = kafka, ids
        self._admin = self._connect() if ids else None
        self._asked: dict[str, Future[TopicDescription]] = {}
        self._due = 0.0

    def confirm(self, topics: Collection[str]) -> None:
        """Call it before resuming or committing a read, so that no new topic is taken for the old."""
        asked = self._ask(topics)
        wait(asked.values(), _PATIENCE_S)
        self._check(asked)

    def poll(self) -> None:
        """Look at every topic, without waiting. It is for one thread."""
        if self._admin is None:
            return
        self._admin.poll(0)
        if self._brokers.is_stranded:  # and so every `confirm` would wait in vain
            self._admin, self._asked = self._connect(), {}
        if time.monotonic() > self._due and all(answer.done() for answer in self._asked.values()):
            self._check(self._asked)
            self._asked, self._due = self._ask(self._ids), time.monotonic() + _POLL_S

    def _connect(self) -> AdminClient:
        self._brokers = BrokerWatch()
        return AdminClient(client_config(self._kafka) | self._brokers.config)

    def _ask(self, topics: Collection[str]) -> dict[str, Future[TopicDescription]]:
        if self._admin is None:
            return {}
        return self._admin.describe_topics(TopicCollection(list(topics)), request_timeout=SERVICE_TIMEOUT_S)

    def _check(self, asked: Mapping[str, Future[TopicDescription]]) -> None:
        found = {name: each.result() for name, each in asked.items() if each.done() and not each.exception()}
        for description in found.values():
            _disown_id(description)
        for topic in remade(self._ids, ids_of(found)):
            raise AdloomError(
                f"The topic {topic} was deleted and made again, so intake has no position in it: "
                "`adloom status` says how to go on."
            )


def _disown_id(topic: TopicDescription) -> None:
    """confluent-kafka leaks a reference to each id, and intake asks for millions of them a day."""
    if _LEAKS_IDS and sys.getrefcount(topic.topic_id) == 3:  # the topic's, this call's and that one
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(topic.topic_id))
