"""A shard's reading of the log: its users' partitions whole, and of the others just the digests."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator

import pyarrow as pa
from confluent_kafka import KafkaException, Message

from adloom.operators.digests import Digest, decode_digests, joined
from adloom.schemas.codecs.log import LogBatch
from adloom.schemas.messages import Positions
from adloom.schemas.settings import Settings
from adloom.storage.history import History
from adloom.streams.kafka.digest_spans import span_of
from adloom.streams.kafka.reader import MessageBatch, Partition
from adloom.streams.worker.log import LogReader, Merged

_SILENCE_S = 2.0  # of a partition's digests, after which its records are read, in case those have none
_RETRY_S, _BACK_OFF_S = 5.0, 60.0  # between looks for a partition's digests, and after one that failed
_BEHIND_MS = 1000  # a look starts so long before a record, whose own digest may still be on its way
_LONGEST_POLL_S = 0.1  # any more was spent folding or frozen, which says nothing of intake
_MERGED_ROWS = 65_536  # much of their cost is for each ad and campaign, of which more events bring few more

log = logging.getLogger(__name__)

Columns = Callable[[], Collection[str] | None]


def open_log(settings: Settings, history: History, start: Positions, columns: Columns) -> LogReader:
    """The reader for a worker's own state. `columns` says what it needs of a digest, or None for records."""
    if not (others := settings.worker.own_shard.foreign(len(start.events))):
        return LogReader(settings.kafka, history, start)
    return ShardReader(settings, history, start, others, columns)


class ShardReader(LogReader):
    """Each of the `others` is read in one of two ways at a time, and both advance the same position.

    It starts with the records. One of those leads to the digests, by its timestamp. A digest that does not
    fit, or a silence, leads back. So the state is that of the log, whatever has become of the digests.
    """

    def __init__(
        self, settings: Settings, history: History, start: Positions, others: set[int], columns: Columns
    ) -> None:
        super().__init__(settings.kafka, history, start)
        self._others, self._columns = others, columns
        self._silences: dict[int, float] = {}  # of the partitions whose digests are being read
        self._next_looks = dict.fromkeys(others, -math.inf)
        self._polled_at = time.monotonic()

    @property
    def caught_up(self) -> bool:
        """The end of the digests may not be the end of the log."""
        return super().caught_up and all(
            self._next[each] >= self._first_ends[each] for each in self._silences
        )

    def _assign(self) -> Iterator[LogBatch]:
        self._silences.clear()
        return super()._assign()

    def _take(self, batch: MessageBatch) -> Iterator[Merged]:
        topic, columns = self._topics.log_digests, self._columns()
        records = [message for message in batch.messages if message.topic() != topic]
        offsets = {key: offset for key, offset in batch.offsets.items() if key[0] != topic}
        yield from super()._take(MessageBatch(records, offsets))
        self._count_silence()
        if columns is not None:
            wanted = pa.schema(field for field in self._history.schemas["events"] if field.name in columns)
            digests = [message for message in batch.messages if message.topic() == topic]
            yield from _merged(self._following(digests, wanted), wanted.names)
            self._look_for_digests(records)
        for partition, silence_s in list(self._silences.items()):
            if silence_s > _SILENCE_S or columns is None:
                del self._silences[partition]
                self._switch((topic, partition), self._key(partition), self._next[partition])

    def _count_silence(self) -> None:
        before, self._polled_at = self._polled_at, time.monotonic()
        for partition in self._silences:
            self._silences[partition] += min(self._polled_at - before, _LONGEST_POLL_S)

    def _following(self, messages: list[Message], wanted: pa.Schema) -> Iterator[tuple[int, int, Digest]]:
        """The digests that carry on from the positions, each with its partition and its end."""
        digests = decode_digests((message.value() or b"" for message in messages), wanted)
        for message, digest in zip(messages, digests, strict=True):
            partition, (start, end) = message.partition() or 0, span_of(message.key())
            if partition not in self._silences or 0 < end <= self._next[partition]:
                continue
            if digest and start <= self._next[partition] < end:
                self._next[partition], self._silences[partition] = end, 0
                yield partition, end, digest
            elif self._silences[partition] < math.inf:
                log.info("A digest of partition %d is missing or lacks a column; reading records.", partition)
                self._silences[partition] = math.inf

    def _look_for_digests(self, records: list[Message]) -> None:
        logged = self._topics.log_events
        for partition, last in {
            each.partition() or 0: each for each in records if each.topic() == logged
        }.items():
            if partition not in self._others or time.monotonic() < self._next_looks[partition]:
                continue
            digests = self._topics.log_digests, partition
            try:
                offset = self._reader.offsets_at([digests], max(last.timestamp()[1] - _BEHIND_MS, 0))[digests]
            except KafkaException:  # after a wait that held up every fold
                self._next_looks = dict.fromkeys(self._others, time.monotonic() + _BACK_OFF_S)
                continue
            self._next_looks[partition] = time.monotonic() + (_RETRY_S if offset >= 0 else _RETRY_S / 5)
            if offset >= 0:
                self._silences[partition] = 0
                self._switch(self._key(partition), digests, offset)

    def _switch(self, old: Partition, new: Partition, offset: int) -> None:
        self._reader.unassign([old])
        self._reader.assign({new: offset})


def _merged(digests: Iterator[tuple[int, int, Digest]], columns: list[str]) -> Iterator[Merged]:
    run: list[Digest] = []
    ends, rows = dict[int, int](), 0
    for partition, end, digest in digests:
        if run and rows + digest.count > _MERGED_ROWS:
            yield _joined(run, ends, columns)
            run, ends, rows = [], {}, 0
        run.append(digest)
        ends[partition], rows = end, rows + digest.count
    if run:
        yield _joined(run, ends, columns)


def _joined(run: list[Digest], ends: dict[int, int], columns: list[str]) -> Merged:
    events, sales = joined(run, columns)
    return Merged("events", events, ends, sales)
