"""Step 3: the log and the pipeline's outputs are copied to Parquet."""

import logging
import threading
import time
from collections import defaultdict
from contextlib import suppress

from confluent_kafka import OFFSET_BEGINNING, Message

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.archive import Archive
from adloom.storage.archive.archive import DATASETS, empty_rows
from adloom.storage.archive.gaps import EXTENTS
from adloom.storage.archive.pending import Pending
from adloom.storage.clock import now_ms
from adloom.streams.intake import metrics
from adloom.streams.intake.step import Step
from adloom.streams.kafka.archive_rows import datasets_by_topic, record_rows
from adloom.streams.kafka.reader import MessageBatch, Partition, place
from adloom.streams.kafka.topics import Topics

log = logging.getLogger(__name__)

_READ_LIMIT = 256
_FLUSH_BYTES = 128 << 20
_RETRY_S = 1.0
_DRAIN_S = 3.0


class ArchiveStep(Step[dict[str, Pending]]):
    """The step from Kafka to Parquet files.

    The files' names say where to go on from. The group's offsets are committed only to show lag.
    """

    name = "archive"

    def __init__(self, settings: Settings, stop: threading.Event, archive: Archive) -> None:
        self._archive = archive
        self._datasets = datasets_by_topic(Topics.of(settings.kafka))
        self._interval_s = parse_duration(settings.intake.archive.flush_interval) / 1000
        self._waiting_since: float | None = None
        self._failing = False
        super().__init__(settings, stop, list(self._datasets))
        self.read_limit = _READ_LIMIT

    def owned(self) -> list[tuple[str, int]]:
        """Each (dataset, partition) that this process writes."""
        return [(dataset, key[1]) for key in list(self.states) for dataset in self._datasets[key[0]]]

    def take_over(self, partition: Partition) -> dict[str, Pending]:
        topic, number = partition
        return {
            dataset: Pending(
                dataset,
                number,
                self._archive.ends(dataset).get(number, 0),
                empty_rows(dataset, self.settings.attributes),
            )
            for dataset in self._datasets[topic]
        }

    def start_reading(self, partition: Partition, state: dict[str, Pending]) -> None:
        archived = min(pending.start for pending in state.values())
        if archived and archived > self.assignment.ends([partition])[partition]:
            raise AdloomError(
                f"The archive reaches offset {archived} of {partition[0]}, partition {partition[1]}, "
                "which is past the topic's end; if the topic was made anew, "
                f"move archive/{min(state)} and {EXTENTS}/{min(state)} out of data_dir."
            )
        first = self.assignment.read_from({partition: archived or OFFSET_BEGINNING})[partition]
        for pending in state.values():
            pending.start = max(pending.start, first)  # what Kafka lost stays a gap, which readers refuse

    def turn(self) -> bool:
        if not self._failing:
            return super().turn()
        # Nothing more is read until data_dir takes writes again: Kafka holds the backlog.
        self.stop.wait(_RETRY_S)
        self.follow_group()
        self._flush()
        return False

    def process(self, batch: MessageBatch) -> None:
        by_partition: dict[Partition, list[Message]] = defaultdict(list)
        for message in batch.messages:
            by_partition[place(message)].append(message)
        for partition in batch.offsets:
            for dataset, table in record_rows(self._datasets[partition[0]], by_partition[partition]):
                self.states[partition][dataset].add(table)
        if batch.offsets and self._waiting_since is None:
            self._waiting_since = time.monotonic()
        if self._waiting_since is not None:
            size = sum(pending.nbytes for state in self.states.values() for pending in state.values())
            if size >= _FLUSH_BYTES or time.monotonic() - self._waiting_since >= self._interval_s:
                self._flush()

    def finish(self) -> None:
        """Take in what is already in Kafka, for a moment at most, and write it."""
        deadline = time.monotonic() + _DRAIN_S
        quiet_turns = 0
        while self.states and not self._failing and quiet_turns < 3 and time.monotonic() < deadline:
            batch = self.assignment.read(self.read_limit, 0.1)
            self.process(batch)
            quiet_turns = 0 if batch.offsets else quiet_turns + 1
        self._flush()
        with suppress(OSError):
            for dataset in DATASETS:
                self._archive.note_extent(self._archive.listing(dataset, has_tail=True))

    def _flush(self) -> None:
        try:
            for partition, state in self.states.items():
                self._flush_partition(partition, state)
        except OSError as error:
            metrics.ARCHIVE_FAILURES.inc()
            metrics.ARCHIVE_DELAY.set(time.monotonic() - (self._waiting_since or time.monotonic()))
            if not self._failing:
                log.error(
                    "The archive waits until data_dir can be written (%s); Kafka holds the rows.", error
                )
            self._failing = True
        else:
            if self._failing:
                log.info("data_dir can be written again, and the archive is catching up.")
            self._failing, self._waiting_since = False, None
            metrics.ARCHIVE_DELAY.set(0)

    def _flush_partition(self, partition: Partition, state: dict[str, Pending]) -> None:
        end = self.assignment.positions[partition]
        if any(pending.start < end for pending in state.values()):
            for pending in state.values():
                for rows in pending.flush(self._archive, end, now_ms()):
                    metrics.ARCHIVED.labels(pending.dataset).inc(rows)
            self.assignment.commit({partition: end})
