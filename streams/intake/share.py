"""This process's share of some topics' partitions, as handed out by a Kafka consumer group."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka import consumer_config, explain

log = logging.getLogger(__name__)

TIMEOUT_S = 5.0

Partition = tuple[str, int]
Offsets = dict[Partition, int]


class Batch(NamedTuple):
    messages: list[Message]
    offsets: Offsets
    """The next offset of each partition that moved, past any transaction markers at its end."""


class Share:
    """A group member that reads nothing, beside a reader that is in no group.

    A new owner must fence the old one, or look at the archive, before it knows where to start. Keeping
    the two apart lets it take as long as it needs while it still answers the group.
    """

    def __init__(self, kafka: KafkaSettings, group: str, topics: Sequence[str]) -> None:
        self.owned: set[Partition] = set()
        self.joined = False
        self.positions: Offsets = {}
        self._revoked: set[Partition] = set()
        self._reader = open_reader(kafka)
        # A cooperative rebalance leaves alone the partitions that stay, and so their state.
        own = {"partition.assignment.strategy": "cooperative-sticky", "group.protocol": "classic"}
        self._member = Consumer(consumer_config(kafka, group, own))
        self._member.subscribe(list(topics), on_assign=self._assign, on_revoke=self._revoke)

    def close(self) -> None:
        self._reader.close()
        self._member.close()

    def refresh(self) -> set[Partition]:
        """Answer the group. Returns the partitions taken away since the last call."""
        while (message := self._member.poll(0)) is not None:
            if error := message.error():
                _check(error)
        revoked, self._revoked = self._revoked, set()
        return revoked

    def read_from(self, offsets: Mapping[Partition, int]) -> Offsets:
        """Start reading at these offsets, or at the first that Kafka holds. Returns the offsets chosen."""
        firsts, ends = self._limits(offsets, OFFSET_BEGINNING), self.ends(offsets)
        starts = {
            key: offset if firsts[key] <= offset <= ends[key] else firsts[key]
            for key, offset in offsets.items()
        }
        for (topic, partition), start in starts.items():
            if (wanted := offsets[topic, partition]) not in (start, OFFSET_BEGINNING):
                log.error(
                    "Partition %d of %s no longer holds offset %d, so reading goes on from %d; "
                    "raise the topic's retention.ms.", partition, topic, wanted, start,
                )  # fmt: skip
        self._reader.incremental_assign(as_list(starts))
        self.positions |= starts
        return starts

    def stop_reading(self, partitions: Iterable[Partition]) -> None:
        if stopped := {key: self.positions.pop(key) for key in list(partitions) if key in self.positions}:
            self._reader.incremental_unassign(as_list(stopped))

    def read(self, limit: int, timeout_s: float) -> Batch:
        messages, offsets = read_batch(self._reader, limit, timeout_s)
        moved = {key: offset for key, offset in offsets.items() if offset > self.positions.get(key, offset)}
        self.positions |= moved
        return Batch(messages, moved)

    def lag(self) -> int:
        marks = (self._reader.get_watermark_offsets(each, cached=True) for each in as_list(self.positions))
        return sum(max(0, end - at) for (_, end), at in zip(marks, self.positions.values(), strict=True))

    def ends(self, partitions: Iterable[Partition]) -> Offsets:
        return self._limits(partitions, OFFSET_END)

    def partitions(self, topic: str) -> list[Partition]:
        found = self._member.list_topics(topic, timeout=TIMEOUT_S).topics[topic]
        if found.error:
            raise KafkaException(found.error)
        return [(topic, partition) for partition in found.partitions]

    def committed(self, partitions: Iterable[Partition]) -> Offsets:
        """The group's offsets, where it has any. It waits for open transactions that hold one."""
        found = _as_offsets(self._member.committed(as_list(dict.fromkeys(partitions, 0)), timeout=TIMEOUT_S))
        return {key: offset for key, offset in found.items() if offset >= 0}

    def commit(self, offsets: Offsets) -> None:
        """Publish progress outside any transaction, without waiting."""
        self._member.commit(offsets=as_list(offsets), asynchronous=True)

    def group_metadata(self) -> Any:
        return self._member.consumer_group_metadata()

    def _limits(self, partitions: Iterable[Partition], limit: int) -> Offsets:
        # Asked of the member, because a request would queue behind the reader's waiting fetch.
        return find_offsets(self._member, dict.fromkeys(partitions, limit))

    def _assign(self, member: Consumer, partitions: list[TopicPartition]) -> None:
        parked = [TopicPartition(each.topic, each.partition, OFFSET_END) for each in partitions]
        member.incremental_assign(parked)
        member.pause(parked)
        self.owned.update((each.topic, each.partition) for each in partitions)
        self.joined = True

    def _revoke(self, member: Consumer, partitions: list[TopicPartition]) -> None:
        gone = {(each.topic, each.partition) for each in partitions}
        self.owned -= gone
        self._revoked |= gone


def open_reader(kafka: KafkaSettings, reset: str = "error") -> Consumer:
    return Consumer(consumer_config(kafka, own={"enable.partition.eof": True, "auto.offset.reset": reset}))


def read_batch(reader: Consumer, limit: int, timeout_s: float) -> Batch:
    """Up to `limit` messages. Offsets come from the messages, since `position` can outlive an assignment."""
    messages = reader.consume(limit, timeout_s)
    places = messages
    if any(errors := list(map(Message.error, messages))):
        for error in filter(None, errors):
            _check(error)
        pairs = list(zip(messages, errors, strict=True))
        places = [
            message for message, error in pairs if not error or error.code() == KafkaError._PARTITION_EOF
        ]
        messages = [message for message, error in pairs if not error]
    keys: Iterable[Any] = zip(map(Message.topic, places), map(Message.partition, places), strict=True)
    lasts: dict[Partition, Any] = dict(zip(keys, places, strict=True))
    # An end-of-partition event carries the next offset already.
    return Batch(messages, {key: last.offset() + (last.error() is None) for key, last in lasts.items()})


def find_offsets(consumer: Consumer, times: Mapping[Partition, int]) -> Offsets:
    """The first offset at or after each time (or OFFSET_BEGINNING or OFFSET_END); negative if none."""
    return _as_offsets(consumer.offsets_for_times(as_list(times), timeout=TIMEOUT_S)) if times else {}


def as_list(offsets: Mapping[Partition, int]) -> list[TopicPartition]:
    return [TopicPartition(topic, partition, offset) for (topic, partition), offset in offsets.items()]


def _as_offsets(found: list[TopicPartition]) -> Offsets:
    for each in found:
        if each.error:
            raise KafkaException(each.error)
    return {(each.topic, each.partition): each.offset for each in found}


def _check(error: KafkaError) -> None:
    """Raise what reading cannot go past; librdkafka recovers from the rest by itself."""
    if error.fatal() or error.code() == KafkaError._FATAL or "AUTHORIZATION" in error.name():
        raise explain("read from Kafka", error)
    if error.code() == KafkaError._AUTO_OFFSET_RESET:
        raise KafkaException(error)
    if error.code() != KafkaError._PARTITION_EOF:
        log.warning("Kafka: %s", error.str())
