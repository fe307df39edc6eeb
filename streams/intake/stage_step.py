"""Step 1: events are decoded, checked, joined to their ads and staged by user."""

import logging
import threading
import time
from collections.abc import Iterator

import pyarrow as pa

from adloom.operators.intake import by_partition, in_partition_order, join_ads, refuse_imported
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.codecs.log import encode_records
from adloom.schemas.decisions import Signer
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments
from adloom.streams.intake.catalog_copy import CatalogCopy
from adloom.streams.intake.inputs import BATCH_BYTES, count_input, decode_messages, send_dead_letters
from adloom.streams.intake.step import Step
from adloom.streams.intake.writer import Writer
from adloom.streams.kafka.reader import MessageBatch, Partition
from adloom.streams.kafka.topics import Topics

log = logging.getLogger(__name__)

_JOIN_BYTES = 64 << 20
_CUTOVER_AGE_S = 1.0


class StageStep(Step[Writer]):
    """The step from the events topic to the staged topic.

    Each input partition has a transactional id, so a new owner fences whichever one the old owner used.
    """

    name = "intake"

    def __init__(self, settings: Settings, stop: threading.Event, copy: CatalogCopy, partitions: int) -> None:
        self._decoder = Decoder(settings.attributes, settings.intake)
        self._signer = Signer.from_settings(settings)
        self._segments = Segments(Storage(settings))
        self._cutover, self._cutover_at = self._segments.cutover(), time.monotonic()
        self._copy = copy
        self._partitions = partitions
        self._ad_partitions: set[Partition] = set()
        super().__init__(settings, stop, [Topics.of(settings.kafka).events])

    def take_over(self, partition: Partition) -> Writer:
        writer = Writer(self.settings.kafka, f"{self.name}-{partition[1]}")
        self._copy.catch_up()
        return writer

    def start_reading(self, partition: Partition, state: Writer) -> None:
        reset = self.settings.kafka.resolved_client().get("auto.offset.reset")
        self.resume(partition, self.topics.log_staged, at_end=reset in ("latest", "largest", "end"))

    def process(self, batch: MessageBatch) -> None:
        self._copy.advance()
        for part in batch.split(BATCH_BYTES) if batch.offsets else ():
            self._stage(part)

    def _stage(self, batch: MessageBatch) -> None:
        decoded = decode_messages(self._decoder, "events", batch.messages)
        decoded = refuse_imported(decoded, self._current_cutover())
        events = self._signer.verify(decoded.table)
        if len(events):
            self._catch_up_on_ads()
        writer = self.states[min(self.states)]
        with writer.transaction(batch.offsets, self.assignment.as_member()):
            for joined in self._joined(in_partition_order(events, self._partitions)):
                for partition, table in by_partition(joined, self._partitions):
                    for _, record in encode_records("events", table):
                        writer.send(self.topics.log_staged, record, partition=partition)
            send_dead_letters(writer, self.topics.dead_letters, batch.messages, decoded.refusals)
        count_input("events", len(batch.messages), decoded.refusals)

    def _catch_up_on_ads(self) -> None:
        """Wait for the ads sent so far, so that an event is joined to any ad that was sent before it."""
        self._ad_partitions = self._ad_partitions or set(self.assignment.partitions(self.topics.ads))
        self._ad_partitions.update(each for each in self._copy.inputs if each[0] == self.topics.ads)
        self._copy.wait_for(self.assignment.ends(self._ad_partitions))

    def _joined(self, events: pa.Table) -> Iterator[pa.Table]:
        # Every row gets a copy of its ad, so a very wide ad means fewer rows at a time.
        rows = max(1, _JOIN_BYTES // self._copy.widest_ad)
        for start in range(0, len(events), rows):
            with self._copy.lock:
                joined = join_ads(events.slice(start, rows), self._copy.catalog, self._copy.offset)
            yield joined

    def _current_cutover(self) -> int | None:
        if time.monotonic() - self._cutover_at > _CUTOVER_AGE_S:
            try:
                self._cutover = self._segments.cutover()
            except OSError as error:
                log.warning("Could not look for new imports in data_dir: %s", error)
            self._cutover_at = time.monotonic()
        return self._cutover
