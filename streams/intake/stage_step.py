"""Step 1: events are decoded, checked, joined to their ads and staged by user."""

import threading
from dataclasses import replace

import numpy as np
from confluent_kafka import Message

from adloom.operators.cutover import Cutover
from adloom.operators.intake import by_partition, in_partition_order, join_ads, verified
from adloom.schemas.codecs.decoder import Decoded, Decoder, Refusal
from adloom.schemas.codecs.log import encode_records
from adloom.schemas.decisions import Signer
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments
from adloom.storage.watch import Refreshed
from adloom.streams.intake.catalog_copy import CatalogCopy
from adloom.streams.intake.inputs import count_input, decode_messages, send_dead_letters
from adloom.streams.intake.step import Step
from adloom.streams.intake.writer import Writer
from adloom.streams.kafka.reader import MessageBatch, Partition
from adloom.streams.kafka.topic_ids import TopicWatch
from adloom.streams.kafka.topics import Topics

# Every event gets a copy of its ad. These bound the copies of one transaction, and of one message.
_COPIED_BYTES, _MAX_COPIED_BYTES = 64 << 20, 256 << 20
_CUTOVER_AGE_S = 1.0


class _CutoverReader:
    """The cut-over of the live imports, whose events are read again only when those change."""

    def __init__(self, settings: Settings) -> None:
        self._segments = Segments(Storage(settings))
        self._horizon_ms = parse_duration(settings.intake.dedupe_horizon)
        self._imports: tuple[int, ...] = ()
        self._cutover: Cutover | None = None

    def __call__(self) -> Cutover | None:
        if (imports := self._segments.live()) != self._imports:
            self._cutover, self._imports = self._read(imports), imports
        return self._cutover

    def _read(self, imports: tuple[int, ...]) -> Cutover | None:
        if (end := self._segments.cutover(imports)) is None:
            return None
        return Cutover(end, self._horizon_ms, self._segments.identities(end - self._horizon_ms, imports))


class StageStep(Step[Writer]):
    """The step from the events topic to the staged topic.

    Each input partition has a transactional id, so a new owner fences whichever one the old owner used.
    """

    name = "intake"

    def __init__(
        self, settings: Settings, stop: threading.Event, copy: CatalogCopy, watch: TopicWatch, partitions: int
    ) -> None:
        self._decoder = Decoder(settings.attributes, settings.intake)
        self._signer = Signer.from_settings(settings)
        self._cutover = Refreshed("new imports", _CutoverReader(settings), _CUTOVER_AGE_S)
        self._copy, self._watch = copy, watch
        self._partitions = partitions
        self._ad_partitions: set[Partition] = set()
        super().__init__(settings, stop, [Topics.of(settings.kafka).events])

    def take_over(self, partition: Partition) -> Writer:
        writer = Writer(self.settings.kafka, f"{self.name}-{partition[1]}")
        self._copy.catch_up()
        return writer

    def start_reading(self, partition: Partition, state: Writer) -> None:
        self._watch.confirm([self.topics.events])
        reset = self.settings.kafka.resolved_client().get("auto.offset.reset")
        self.resume(partition, self.topics.log_staged, at_end=reset in ("latest", "largest", "end"))

    def process(self, batch: MessageBatch) -> None:
        self._copy.advance()
        if batch.offsets:
            self._watch.confirm([self.topics.events])
            self.in_parts(batch, self._stage)

    def _stage(self, batch: MessageBatch) -> MessageBatch:
        decoded = self._decoded(batch.messages)
        offsets, rest = batch.parted(batch.messages[: decoded.count], batch.messages[decoded.count :])
        events = in_partition_order(decoded.table, self._partitions)
        with self._copy.lock:
            events = join_ads(events, self._copy.catalog, self._copy.offset)
        writer = self.states[min(self.states)]
        with writer.transaction(offsets, self.assignment.as_member()):
            for partition, table in by_partition(events, self._partitions):
                for _, record in encode_records("events", table):
                    writer.send(self.topics.log_staged, record, partition=partition)
            send_dead_letters(writer, self.topics.dead_letters, batch.messages, decoded.refusals)
        count_input("events", decoded.count, decoded.refusals)
        return rest

    def _decoded(self, messages: list[Message]) -> Decoded:
        """As many of the messages as one transaction can take, once the catalogue has their ads."""
        decoded = decode_messages(self._decoder, "events", messages)
        if cutover := self._cutover.get():
            decoded = cutover.refuse_imported(decoded)
        decoded = verified(decoded, self._signer)
        if len(decoded.table):
            self._catch_up_on_ads()
        if len(decoded.table) * self._copy.widest_ad <= _COPIED_BYTES:
            return decoded
        sizes = np.bincount(decoded.sources, self._copy.copied_bytes(decoded.table["ad_id"]), decoded.count)
        if sizes[0] <= _MAX_COPIED_BYTES:
            return decoded.first(max(1, int(sizes.cumsum().searchsorted(_COPIED_BYTES, "right"))))
        reason = (
            f"its events and their ads have over {_MAX_COPIED_BYTES >> 20} MiB; send fewer rows a message."
        )
        return replace(decoded.first(0), refusals=[Refusal(0, "size", reason, messages[0].value())], count=1)

    def _catch_up_on_ads(self) -> None:
        """Wait for the ads sent so far, so that an event is joined to any ad that was sent before it."""
        self._ad_partitions = self._ad_partitions or set(self.assignment.partitions(self.topics.ads))
        self._ad_partitions.update(
            key for key, at in self._copy.inputs.items() if key[0] == self.topics.ads and at
        )
        self._copy.wait_for(self.assignment.ends(self._ad_partitions))
