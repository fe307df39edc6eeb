"""Reading the log from given positions: from Kafka, and from the archive where Kafka's copy has expired."""

import logging
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple, Self

import pyarrow as pa
from confluent_kafka import KafkaException, Message
from msgspec.structs import replace

from adloom.operators.market.sales import Sales
from adloom.schemas.codecs.log import CATALOG, MAX_CATALOG_BYTES, LogBatch, decode_batch
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.schemas.tables import conform
from adloom.storage.history import History, by_partition
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S
from adloom.streams.kafka.errors import await_leaders
from adloom.streams.kafka.reader import MessageBatch, Partition, Reader, as_list, is_out_of_range, place
from adloom.streams.kafka.topics import Topics

# Requests wait for a fold, so records are merged only up to so many rows.
_MERGED_ROWS = {"events": 4096, "ads": 64, "campaigns": 1024}
_MAX_RECORDS = 512  # in a poll
# What is fetched ahead is held several times over, and the allocator keeps its most: 64 MiB would cost 300.
_FETCHING = {"fetch.wait.max.ms": 50, "queued.max.messages.kbytes": 8192}

log = logging.getLogger(__name__)


class Stopped(Exception):
    """The worker is shutting down, so a long read ended early."""


class Merged(NamedTuple):
    """Records of one kind as one table, since much of a fold's cost is the same for any number of rows."""

    kind: str
    table: pa.Table
    ends: dict[int, int]  # each partition's next offset
    sales: Sales | None = None  # with them it is of digests, and the table has just a few columns

    def advance(self, positions: Positions) -> Positions:
        events = tuple(self.ends.get(*each) for each in enumerate(positions.events))
        return replace(positions, catalog=self.ends.get(CATALOG, positions.catalog), events=events)


class LogReader:
    """The log from `start`, for ever unless `end` is given. It joins no group and commits nothing."""

    def __init__(
        self, kafka: KafkaSettings, history: History, start: Positions, end: Positions | None = None
    ) -> None:
        self._history = history
        self._topics = Topics.of(kafka)
        self._next = by_partition(start)
        self._end = None if end is None else by_partition(end)
        self._assigned = False
        self._first_ends: dict[int, int] = {}  # of the partitions, as they were assigned
        self._reader = Reader(kafka, _FETCHING, service=True)

    @property
    def caught_up(self) -> bool:
        """Whether each partition has been read to `end`, or else to its own end at least once."""
        if self._end is None:
            return self._assigned and not self._reader.behind
        return not any(map(self._wanted, self._next))

    def poll(self, timeout_s: float) -> Iterator[Merged]:
        """What has arrived, waiting up to `timeout_s` for the first of it."""
        if not self._assigned:
            yield from _merged(self._assign())
        try:
            batch = self._reader.poll(_MAX_RECORDS, timeout_s)
        except KafkaException as error:
            if not is_out_of_range(error.args[0]):
                raise
            self._assigned = False  # retention has overtaken this reader
            return
        yield from self._take(batch)

    def rewind(self, start: Positions) -> None:
        """Read again from there. What is left of the last `poll` must be dropped."""
        self._next, self._assigned = by_partition(start), False

    def read_all(self, stop: threading.Event) -> Iterator[Merged]:
        """Everything until the reader has caught up."""
        while not self.caught_up:
            if stop.is_set():
                raise Stopped
            yield from self.poll(0.1)

    def lag(self) -> int:
        return self._reader.lag()

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _assign(self) -> Iterator[LogBatch]:
        for partition in filter(self._wanted, self._next):
            (held,), start = as_list({self._key(partition): 0}), self._next[partition]
            low, high = await_leaders(
                f"find the ends of {held.topic}",
                partial(self._reader.consumer.get_watermark_offsets, held, timeout=REQUEST_TIMEOUT_S),
            )
            self._first_ends[partition] = high
            if start > high:
                raise AdloomError(
                    f"Partition {held.partition} of {held.topic} ends at {high}, but state was built up "
                    f"to {start}, so Kafka has lost records: restore them, or delete the snapshots."
                )
            if start < low:
                end = low if self._end is None else min(low, self._end[partition])
                log.info(
                    "Kafka no longer holds offsets %d to %d of the log; reading the archive.", start, end
                )
                yield from self._history.read(partition, start, end)
                self._next[partition] = end
        self._reader.unassign(self._reader.positions)
        self._reader.assign({self._key(each): self._next[each] for each in filter(self._wanted, self._next)})
        self._assigned = True

    def _take(self, batch: MessageBatch) -> Iterator[Merged]:
        batches = [read for message in batch.messages if (read := self._read(message))]
        for key, offset in batch.offsets.items():
            self._next[self._number(key)] = offset
        return _merged(sorted(batches, key=lambda each: each.partition != CATALOG))

    def _read(self, message: Message) -> LogBatch | None:
        partition, offset = self._number(place(message)), message.offset() or 0
        if offset < self._next[partition] or (self._end is not None and offset >= self._end[partition]):
            return None
        kind, table = decode_batch(message.value() or b"")
        return LogBatch(kind, partition, offset + 1, conform(table, self._history.schemas[kind]))

    def _wanted(self, partition: int) -> bool:
        return self._end is None or self._next[partition] < self._end[partition]

    def _key(self, partition: int) -> Partition:
        return (self._topics.log_catalog, 0) if partition == CATALOG else (self._topics.log_events, partition)

    def _number(self, key: Partition) -> int:
        return CATALOG if key[0] == self._topics.log_catalog else key[1]


def _merged(batches: Iterable[LogBatch]) -> Iterator[Merged]:
    run: list[LogBatch] = []
    rows = size = 0
    for batch in batches:
        own_size = batch.table.nbytes if batch.kind == "ads" else 0  # targeting costs by its length
        is_full = rows + len(batch.table) > _MERGED_ROWS[batch.kind] or size + own_size > MAX_CATALOG_BYTES
        if run and (batch.kind != run[0].kind or is_full):
            yield _joined(run)
            run, rows, size = [], 0, 0
        run.append(batch)
        rows, size = rows + len(batch.table), size + own_size
    if run:
        yield _joined(run)


def _joined(run: list[LogBatch]) -> Merged:
    table = pa.concat_tables(batch.table for batch in run).combine_chunks()
    return Merged(run[0].kind, table, {batch.partition: batch.end for batch in run})
