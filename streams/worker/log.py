"""Reading the log from given positions: from Kafka, and from the archive where Kafka's copy has expired."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition
from msgspec.structs import replace

from adloom.schemas.codecs.log import decode_batch
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.schemas.settings import Settings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, ad_schema, conform, event_schema
from adloom.storage.archive import Archive
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S, consumer_config, unread
from adloom.streams.kafka.errors import await_leaders, explain
from adloom.streams.kafka.topics import Topics

# Stands for the catalogue's one partition among the partitions of events.
CATALOG = -1
# A fold holds the lock that requests wait for, so small batches are merged only up to this.
_MAX_MERGED_EVENTS, _MAX_MERGED_ADS = 16_384, 256
# Each fold of a busy worker waits its turn for the lock, so one poll must take in all that came meanwhile.
_MAX_RECORDS = 512

log = logging.getLogger(__name__)


class LogBatch(NamedTuple):
    """Whole records of one partition, up to the offset `end` (exclusive)."""

    kind: str
    partition: int
    end: int
    table: pa.Table


class Stopped(Exception):
    """The worker is shutting down, so a long read ended early."""


def advanced(positions: Positions, batch: LogBatch) -> Positions:
    if batch.partition == CATALOG:
        return replace(positions, catalog=batch.end)
    events = list(positions.events)
    events[batch.partition] = batch.end
    return replace(positions, events=tuple(events))


class LogReader:
    """Reads from `start`, and for ever unless `end` is given. It joins no group and commits nothing."""

    def __init__(
        self, settings: Settings, archive: Archive, start: Positions, end: Positions | None = None
    ) -> None:
        self._archive = archive
        self._topics = Topics.of(settings.kafka)
        self._schemas = {
            "events": event_schema(settings.attributes),
            "ads": ad_schema(settings.attributes),
            "campaigns": CAMPAIGN_SCHEMA,
        }
        self._next = _by_partition(start)
        self._end = None if end is None else _by_partition(end)
        if self._end is not None:
            self._next = {partition: at for partition, at in self._next.items() if at < self._end[partition]}
        self._behind = set(self._next)
        self._assigned = False
        own = {"enable.partition.eof": True, "fetch.wait.max.ms": 50}
        self._consumer = Consumer(consumer_config(settings.kafka, own=own))

    @property
    def caught_up(self) -> bool:
        """Whether each partition has been read to its end, or to `end`, at least once."""
        return not self._behind

    def poll(self, timeout_s: float) -> Iterator[LogBatch]:
        """What has arrived, waiting up to `timeout_s` for the first of it."""
        if not self._assigned:
            yield from self._assign()
        first = self._consumer.poll(timeout_s)
        if first is None:
            return
        waiting: defaultdict[int, list[LogBatch]] = defaultdict(list)
        for message in [first, *self._consumer.consume(_MAX_RECORDS, 0)]:
            if batch := self._read(message):
                waiting[batch.partition].append(batch)
        for _, batches_of_kind in groupby(waiting.pop(CATALOG, ()), attrgetter("kind")):
            yield from _merged(list(batches_of_kind), _MAX_MERGED_ADS)
        for batches in waiting.values():
            yield from _merged(batches, _MAX_MERGED_EVENTS)

    def read_all(self, stop: threading.Event) -> Iterator[LogBatch]:
        """Everything until the reader has caught up."""
        while not self.caught_up:
            if stop.is_set():
                raise Stopped
            yield from self.poll(0.1)

    def lag(self) -> int:
        """Offsets not yet read, as of the last fetch."""
        return unread(self._consumer, [self._place(partition) for partition in self._next])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close()

    def _assign(self) -> Iterator[LogBatch]:
        for partition in self._next:
            place = self._place(partition)
            low, high = await_leaders(
                f"find the ends of {place.topic}",
                partial(self._consumer.get_watermark_offsets, place, timeout=REQUEST_TIMEOUT_S),
            )
            if place.offset > high:
                raise AdloomError(
                    f"Partition {place.partition} of {place.topic} ends at {high}, but state was built up "
                    f"to {place.offset}, so Kafka has lost records: restore them, or delete the snapshots."
                )
            if place.offset < low:
                yield from self._from_archive(
                    partition, low if self._end is None else min(low, self._end[partition])
                )
        self._consumer.assign([self._place(partition) for partition in self._next if self._wanted(partition)])
        self._assigned = True

    def _from_archive(self, partition: int, end: int) -> Iterator[LogBatch]:
        start = self._next[partition]
        log.info(
            "Kafka no longer holds offsets %d to %d of the log; reading them from the archive.", start, end
        )
        if partition == CATALOG:
            tables = self._archive.catalog(start, end)
        else:
            tables = (
                ("events", table)
                for table in _whole_records(self._archive.read("events", partition, start, end))
            )
        for kind, table in tables:
            if len(table):
                yield LogBatch(
                    kind, partition, table["offset"][-1].as_py() + 1, conform(table, self._schemas[kind])
                )
        self._move(partition, end)

    def _read(self, message: Message) -> LogBatch | None:
        partition = CATALOG if message.topic() == self._topics.log_catalog else message.partition() or 0
        if error := message.error():
            self._handle(error, partition)
            return None
        offset = message.offset() or 0
        if offset < self._next[partition]:
            return None  # fetched before the reader was assigned again
        if self._end is not None and offset >= self._end[partition]:
            self._move(partition, self._end[partition])
            return None
        kind, table = decode_batch(message.value() or b"")
        if kind not in self._schemas:
            raise AdloomError(f"The log holds a record of the unknown kind {kind!r}; upgrade adloom.")
        self._move(partition, offset + 1)
        return LogBatch(kind, partition, offset + 1, conform(table, self._schemas[kind]))

    def _handle(self, error: KafkaError, partition: int) -> None:
        if error.code() == KafkaError._PARTITION_EOF:
            if self._end is None:
                self._behind.discard(partition)
        elif error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
            self._assigned = False
        elif error.fatal() or "AUTHORIZATION" in error.name():
            raise explain("read the log", error)
        else:
            log.warning("Reading the log: %s", error.str())

    def _move(self, partition: int, offset: int) -> None:
        self._next[partition] = offset
        if not self._wanted(partition):
            self._behind.discard(partition)

    def _wanted(self, partition: int) -> bool:
        return self._end is None or self._next[partition] < self._end[partition]

    def _place(self, partition: int) -> TopicPartition:
        if partition == CATALOG:
            return TopicPartition(self._topics.log_catalog, 0, self._next[partition])
        return TopicPartition(self._topics.log_events, partition, self._next[partition])


def _by_partition(positions: Positions) -> dict[int, int]:
    return {CATALOG: positions.catalog, **dict(enumerate(positions.events))}


def _merged(batches: list[LogBatch], rows: int) -> Iterator[LogBatch]:
    tables: list[pa.Table] = []
    for batch in batches:
        tables.append(batch.table)
        if batch is batches[-1] or sum(map(len, tables)) >= rows:
            yield batch._replace(table=pa.concat_tables(tables).combine_chunks())
            tables = []


def _whole_records(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, regrouped so that no record is split: a position cannot name half of one."""
    held = None
    for table in tables:
        rows = table if held is None else pa.concat_tables([held, table], promote_options="permissive")
        cut = pc.index(rows["offset"], rows["offset"][-1]).as_py()
        yield rows.slice(0, cut)
        held = rows.slice(cut)
    if held is not None:
        yield held
