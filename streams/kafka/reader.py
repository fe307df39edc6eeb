"""The one Kafka read loop: messages in batches, each partition's position, and what each error means."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import compress
from operator import not_
from typing import Any, NamedTuple, Self

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    OFFSET_STORED,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S, consumer_config
from adloom.streams.kafka.connection import check_connection
from adloom.streams.kafka.errors import await_leaders, explain, kafka_errors, plain_text
from adloom.streams.kafka.stranded import BrokerWatch

log = logging.getLogger(__name__)

Partition = tuple[str, int]
Offsets = dict[Partition, int]

SERVICE_TIMEOUT_S = 5.0  # short, since a service tries again
_LIMIT = 1000
_POLL_S = 0.1  # short waits let Ctrl-C and a stop through
_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)


class MessageBatch(NamedTuple):
    """Messages that were read together."""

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

    def parted(self, done: list[Message], left: list[Message]) -> tuple[Offsets, "MessageBatch"]:
        """The offsets to commit with some messages, and a batch of the others: with no offsets if empty."""
        if not left:
            return self.offsets, MessageBatch([], {})
        return _next_offsets(done), MessageBatch(left, self.offsets)


class Reader:
    """A consumer of committed messages, from chosen offsets or as a member of `group`.

    A command's reader starts at the first offset left where its own has expired, and turns any failure
    into an AdloomError. A `service`'s waits out an outage, and raises KafkaException where its caller
    must choose a new position or try again. `own` holds librdkafka settings that beat the user's.
    """

    def __init__(
        self,
        kafka: KafkaSettings,
        own: Mapping[str, Any] | None = None,
        *,
        group: str | None = None,
        service: bool = False,
    ) -> None:
        self.positions: Offsets = {}  # of the partitions being read; negative until one is known
        self.behind: set[Partition] = set()  # those whose end has not been reached yet
        self._kafka, self._service, self._lost_brokers = kafka, service, False
        settings: dict[str, Any] = {} if group else {"enable.partition.eof": True}
        if not service:
            settings |= {"auto.offset.reset": "earliest", "error_cb": self._note_error}
        self._config = consumer_config(kafka, group, settings | dict(own or {}))
        self._subscribe: Callable[[], None] | None = None
        self._connect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.consumer.close()

    # Asking the cluster

    def partitions(self, topic: str) -> list[Partition]:
        with nullcontext() if self._service else kafka_errors(f"read {topic}"):
            found = self.consumer.list_topics(topic, timeout=self._timeout_s).topics[topic]
            if found.error:
                raise KafkaException(found.error)
        return [(topic, partition) for partition in sorted(found.partitions)]

    def offsets_at(self, partitions: Iterable[Partition], time_ms: int) -> Offsets:
        """Each partition's first offset at or after a time, which is negative where it has none."""
        if not (asked := as_list(dict.fromkeys(partitions, time_ms))):
            return {}

        def ask() -> Offsets:
            return as_offsets(self.consumer.offsets_for_times(asked, timeout=self._timeout_s))

        return ask() if self._service else await_leaders(f"find the offsets of {asked[0].topic}", ask)

    def starts(self, partitions: Iterable[Partition]) -> Offsets:
        return self.offsets_at(partitions, OFFSET_BEGINNING)

    def ends(self, partitions: Iterable[Partition]) -> Offsets:
        return self.offsets_at(partitions, OFFSET_END)

    def lag(self, ask: bool = False) -> int:
        """How many offsets are yet to be read, as of the last fetch, or now if it may `ask` the brokers."""
        known = {key: at for key, at in self.positions.items() if at >= 0}
        if ask and known:
            return sum(max(0, end - known[key]) for key, end in self.ends(known).items())
        return sum(
            max(0, self.consumer.get_watermark_offsets(at, cached=True)[1] - at.offset)
            for at in as_list(known)
        )

    # Choosing what to read

    def assign(self, offsets: Mapping[Partition, int]) -> None:
        """Read these partitions from these offsets, and any others as before."""
        self.unassign(offsets)
        self.consumer.incremental_assign(as_list(offsets))
        self.positions |= offsets
        self.behind |= offsets.keys()

    def assign_topic(self, topic: str, offsets: Mapping[Partition, int] | None = None) -> None:
        """Read a whole topic: from `offsets`, and a partition that has none there from its beginning."""
        self.assign(dict.fromkeys(self.partitions(topic), OFFSET_BEGINNING) | dict(offsets or {}))

    def unassign(self, partitions: Iterable[Partition]) -> None:
        if held := {key: self.positions.pop(key) for key in list(partitions) if key in self.positions}:
            self.consumer.incremental_unassign(as_list(held))
            self.behind -= held.keys()

    def subscribe(
        self,
        topics: Sequence[str],
        assigned: Callable[[list[Partition]], object],
        revoked: Callable[[list[Partition], bool], object],
    ) -> None:
        """Join the group. `revoked` also hears whether the partitions were lost, and so have a new owner."""

        def assign(_: Consumer, places: list[TopicPartition]) -> None:
            partitions = [(each.topic, each.partition) for each in places]
            self.positions |= dict.fromkeys(partitions, OFFSET_STORED)
            assigned(partitions)

        def revoke(places: list[TopicPartition], lost: bool) -> None:
            partitions = [(each.topic, each.partition) for each in places]
            self.positions = {key: at for key, at in self.positions.items() if key not in partitions}
            revoked(partitions, lost)

        self._subscribe = lambda: self.consumer.subscribe(
            list(topics),
            on_assign=assign,
            on_revoke=lambda _, places: revoke(places, False),
            on_lost=lambda _, places: revoke(places, True),
        )
        self._subscribe()

    # Reading

    def read(self, limit: int, linger_s: float) -> MessageBatch:
        """Up to `limit` messages, waiting up to `linger_s` for them all."""
        return self._batch(self.consumer.consume(limit, linger_s))

    def poll(self, limit: int, timeout_s: float) -> MessageBatch:
        """Up to `limit` messages, waiting up to `timeout_s` for the first alone."""
        if (first := self.consumer.poll(timeout_s)) is None:
            return self._batch([])
        return self._batch([first, *self.consumer.consume(limit - 1, 0)] if limit > 1 else [first])

    def wait(self, timeout_s: float | None) -> list[Message]:
        """The next messages, or none in time. Those already in Kafka are waited for, whatever the timeout."""
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        while True:
            left_s = deadline + (REQUEST_TIMEOUT_S if self.behind else 0) - time.monotonic()
            batch = self.poll(_LIMIT, min(_POLL_S, max(0, left_s)))
            if batch.messages or left_s <= 0:
                return batch.messages

    def read_until(self, ends: Mapping[Partition, int], limit: int = _LIMIT) -> Iterator[list[Message]]:
        """The messages before `ends`, in batches that may be empty. A partition is let go at its end."""
        heard = time.monotonic()
        while True:
            self.unassign(key for key, end in ends.items() if max(0, self.positions.get(key, end)) >= end)
            if not (left := ends.keys() & self.positions.keys()):
                return
            messages, offsets = self.poll(limit, _POLL_S)
            yield [message for message in messages if (message.offset() or 0) < ends[place(message)]]
            if offsets:
                heard = time.monotonic()
            elif not self._service and time.monotonic() - heard > 2 * REQUEST_TIMEOUT_S:
                raise AdloomError(f"Kafka sends nothing of {min(left)[0]}; check it with `adloom status`.")

    @property
    def _timeout_s(self) -> float:
        return SERVICE_TIMEOUT_S if self._service else REQUEST_TIMEOUT_S

    def _connect(self) -> None:
        self._watch = BrokerWatch()
        self.consumer = Consumer(self._config | (self._watch.config if self._service else {}))

    def _reconnect(self) -> None:
        log.warning("A Kafka consumer has forgotten every broker, so a new one takes its place.")
        self.consumer.close()  # which revokes a member's partitions
        self._connect()
        if self._subscribe:
            self._subscribe()
        elif self.positions:
            self.consumer.incremental_assign(as_list(self.positions))

    def _batch(self, messages: list[Message]) -> MessageBatch:
        """Offsets come from the messages, since librdkafka's own position can outlive an assignment."""
        if not messages:
            if self._watch.is_stranded:
                self._reconnect()
            if self._lost_brokers:
                self._lost_brokers = False
                check_connection(self._kafka)
            return MessageBatch([], {})
        errors, ends = list(map(Message.error, messages)), Offsets()
        if any(errors):
            for event, error in zip(compress(messages, errors), filter(None, errors), strict=True):
                if error.code() == KafkaError._PARTITION_EOF:
                    ends[place(event)] = event.offset() or 0
                else:
                    self._check(error, event.topic() or "from Kafka")
            messages = list(compress(messages, map(not_, errors)))
            self.behind -= ends.keys()
        for key, offset in _next_offsets(messages, self.positions).items():
            ends[key] = max(ends.get(key, 0), offset)
        moved = {key: offset for key, offset in ends.items() if offset > self.positions.get(key, offset)}
        self.positions |= moved
        return MessageBatch(messages, moved)

    def _check(self, error: KafkaError, topic: str) -> None:
        """Raise what reading cannot go past; librdkafka recovers from the rest by itself."""
        is_final = error.fatal() or error.code() == KafkaError._FATAL or "AUTHORIZATION" in error.name()
        if is_final or not self._service:
            raise explain(f"read {topic}", error)
        if "log truncation" in error.str():  # the partition may have grown past the position again
            raise AdloomError(
                f"Kafka has lost records of {topic} that were already read ({plain_text(error)}), and as "
                "many new ones may be passed over: give the topic more replicas, and start adloom again."
            )
        if is_out_of_range(error):
            raise KafkaException(error)
        log.warning("Reading %s: %s", topic, error.str())

    def _note_error(self, error: KafkaError) -> None:
        self._lost_brokers |= error.code() == KafkaError._ALL_BROKERS_DOWN


def is_out_of_range(error: KafkaError) -> bool:
    """Whether the offset that was being read is not in its partition."""
    return error.code() in _OUT_OF_RANGE


def place(message: Message) -> Partition:
    return message.topic() or "", message.partition() or 0


def as_list(offsets: Mapping[Partition, int]) -> list[TopicPartition]:
    return [TopicPartition(topic, partition, offset) for (topic, partition), offset in offsets.items()]


def as_offsets(found: list[TopicPartition]) -> Offsets:
    for each in found:
        if each.error:
            raise KafkaException(each.error)
    return {(each.topic, each.partition): each.offset for each in found}


def _next_offsets(messages: list[Message], partitions: Collection[Partition] = ()) -> Offsets:
    """It looks back from the end, and no further than to the last message of each of `partitions`."""
    found: Offsets = {}
    key_of = Message.partition if len({topic for topic, _ in partitions}) == 1 else place
    for end in range(len(messages), 0, -_LIMIT):
        part = messages[max(0, end - _LIMIT) : end]
        for last in dict(zip(map(key_of, part), part, strict=True)).values():
            found.setdefault(place(last), (last.offset() or 0) + 1)
        if partitions and found.keys() >= set(partitions):
            break
    return found
