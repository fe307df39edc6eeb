"""This process's share of some topics' partitions, as handed out by a Kafka consumer group."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import not_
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
from adloom.streams.kafka.config import consumer_config
from adloom.streams.kafka.errors import explain

log = logging.getLogger(__name__)

TIMEOUT_S = 5.0
# How each group's reader fetches, unless the user says otherwise. Waiting for more bytes spares the broker
# a fetch for every message. Events that are fetched far ahead have left the CPU's cache when they are read.
_FETCHING = {
    "intake": {
        "fetch.min.bytes": 1 << 16,
        "fetch.wait.max.ms": 30,
        "max.partition.fetch.bytes": 1 << 17,
        "queued.min.messages": 10_000,
    },
    "archive": {"fetch.min.bytes": 1 << 19},
}

Partition = tuple[str, int]
Offsets = dict[Partition, int]


class MessageBatch(NamedTuple):
    messages: list[Message]
    offsets: Offsets
    """The next offset of each partition that moved, past any transaction markers at its end."""

    def split(self, max_bytes: int) -> Iterator["MessageBatch"]:
        """Consecutive batches of about that many bytes at most."""
        start = size = 0
        if sum(map(len, self.messages)) > max_bytes:
            for end, message in enumerate(self.messages[:-1], 1):
                if (size := size + len(message)) >= max_bytes:
                    yield MessageBatch(self.messages[start:end], _next_offsets(self.messages[start:end]))
                    start, size = end, 0
        yield MessageBatch(self.messages[start:], self.offsets)


class Assignment:
    """A group member that reads nothing, beside a reader that is in no group.

    A new owner must fence the old one, or look at the archive, before it knows where to start. Keeping
    the two apart lets it take as long as it needs while it still answers the group.
    """

    def __init__(self, kafka: KafkaSettings, group: str, topics: Sequence[str]) -> None:
        self.owned: set[Partition] = set()
        self.joined = False
        self.positions: Offsets = {}
        self.group_id = kafka.prefix + group
        self._revoked: set[Partition] = set()
        fetching = {
            name: value for name, value in _FETCHING.get(group, {}).items() if name not in kafka.client
        }
        self._reader = open_reader(kafka, {"group.id": self.group_id, **fetching})  # which it never joins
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

    def read(self, limit: int, timeout_s: float) -> MessageBatch:
        one_topic = len({topic for topic, _ in self.positions}) == 1
        messages, offsets = read_batch(self._reader, limit, timeout_s, one_topic)
        moved = {key: offset for key, offset in offsets.items() if offset > self.positions.get(key, offset)}
        self.positions |= moved
        return MessageBatch(messages, moved)

    def lag(self) -> int:
        marks = (self._reader.get_watermark_offsets(each, cached=True) for each in as_list(self.positions))
        return sum(max(0, end - at) for (_, end), at in zip(marks, self.positions.values(), strict=True))

    def ends(self, partitions: Iterable[Partition]) -> Offsets:
        return self._limits(partitions, OFFSET_END)

    def holds_any(self, topic: str) -> bool:
        partitions = self.partitions(topic)
        return self._limits(partitions, OFFSET_BEGINNING) != self.ends(partitions)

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

    def commit_and_wait(self, offsets: Offsets) -> None:
        """Raises unless this member still belongs to the group."""
        _as_offsets(self._member.commit(offsets=as_list(offsets), asynchronous=False))

    def as_member(self) -> Any:
        """Group metadata under which a commit fails once the group has rebalanced."""
        return self._member.consumer_group_metadata()

    def as_sole_writer(self) -> Any:
        """Group metadata under which a commit outlives a rebalance.

        It is for offsets that only one transactional id ever commits, since that id fences by itself.
        """
        return self._reader.consumer_group_metadata()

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


def open_reader(kafka: KafkaSettings, own: Mapping[str, Any] | None = None) -> Consumer:
    own = {"enable.partition.eof": True, "group.protocol": "classic", **(own or {})}
    return Consumer(consumer_config(kafka, own=own))


def read_batch(reader: Consumer, limit: int, timeout_s: float, one_topic: bool = False) -> MessageBatch:
    """Up to `limit` messages. Offsets come from the messages, since `position` can outlive an assignment."""
    messages = reader.consume(limit, timeout_s)
    errors = list(map(Message.error, messages))
    ends: Offsets = {}
    for event, error in zip(compress(messages, errors), filter(None, errors), strict=True):
        _check(error)
        if error.code() == KafkaError._PARTITION_EOF:
            ends[place(event)] = event.offset() or 0
    if any(errors):
        messages = list(compress(messages, map(not_, errors)))
    for key, offset in _next_offsets(messages, one_topic).items():
        ends[key] = max(ends.get(key, 0), offset)
    return MessageBatch(messages, ends)


def _next_offsets(messages: list[Message], one_topic: bool = False) -> Offsets:
    keys = map(Message.partition, messages) if one_topic else map(place, messages)
    lasts = dict(zip(keys, messages, strict=True)).values()
    return {place(last): (last.offset() or 0) + 1 for last in lasts}


def place(message: Message) -> Partition:
    return message.topic() or "", message.partition() or 0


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
