"""Ads and campaigns to the catalogue log, which has one partition and one writer."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from confluent_kafka import OFFSET_BEGINNING

from adloom.operators.intake import stamp
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.codecs.log import encode_records
from adloom.schemas.messages import InputKind
from adloom.schemas.settings import Settings
from adloom.schemas.tables import ad_schema
from adloom.streams.intake.catalog_copy import CatalogCopy, inputs_header
from adloom.streams.intake.inputs import count_input, decode_messages, send_dead_letters
from adloom.streams.intake.log_clock import LogClock
from adloom.streams.intake.step import Step
from adloom.streams.intake.writer import Writer
from adloom.streams.kafka.reader import MessageBatch, Offsets, Partition
from adloom.streams.kafka.topic_ids import TopicWatch
from adloom.streams.kafka.topics import Topics

_LOOK_FOR_PARTITIONS_S = 30


@dataclass
class _Lease:
    writer: Writer
    logged_at: int
    inputs: Offsets


class CatalogStep(Step[_Lease | None]):
    """The step from the ads and campaigns topics to the catalogue log.

    The group shares out the catalogue log itself: whoever holds it reads all ads and campaigns.
    """

    name = "catalog"

    def __init__(
        self, settings: Settings, stop: threading.Event, copy: CatalogCopy, watch: TopicWatch
    ) -> None:
        self._watch = watch
        self._decoder = Decoder(settings.attributes, settings.intake)
        self._copy = copy
        self._clock = LogClock()
        self._log = (Topics.of(settings.kafka).log_catalog, 0)
        self._looked_at = 0.0
        super().__init__(settings, stop, [self._log[0]])
        self._kinds: dict[str, InputKind] = {self.topics.campaigns: "campaigns", self.topics.ads: "ads"}

    def take_over(self, partition: Partition) -> _Lease | None:
        if partition != self._log:  # the in-memory cluster gives every topic four
            return None
        writer = Writer(self.settings.kafka, self.name)
        self._copy.catch_up()
        return _Lease(writer, self._copy.logged_at, self._copy.inputs)

    def start_reading(self, partition: Partition, state: _Lease | None) -> None:
        if state is None:
            return
        self._watch.confirm(self._kinds)
        self._looked_at = time.monotonic()
        known = [each for topic in self._kinds for each in self.assignment.partitions(topic)]
        if new := [each for each in known if each not in self.assignment.positions]:
            # Kafka expires the offsets of topics that a group does not subscribe to; the log's own stay.
            unnamed, committed = 0 if state.inputs else OFFSET_BEGINNING, self.assignment.committed(new)
            logged = {each: state.inputs.get(each, unnamed) for each in new}
            starts = self.assignment.resume_from(logged | committed, self.settings.intake.skip_lost_input)
            if skipped := {each: at for each, at in starts.items() if at != state.inputs.get(each, 0)}:
                self._write(state, MessageBatch([], skipped))
            if uncommitted := {each: at for each, at in starts.items() if at != committed.get(each)}:
                self.assignment.commit_and_wait(uncommitted)

    def release(self, partitions: Iterable[Partition]) -> None:
        partitions = list(partitions)
        super().release([*partitions, *self.assignment.positions] if self._log in partitions else partitions)

    def process(self, batch: MessageBatch) -> None:
        if lease := self.states.get(self._log):
            if batch.offsets:
                self._watch.confirm(self._kinds)
                self.in_parts(batch, partial(self._write, lease))
            if time.monotonic() - self._looked_at > _LOOK_FOR_PARTITIONS_S:
                self.start_reading(self._log, lease)

    def _write(self, lease: _Lease, batch: MessageBatch) -> MessageBatch:
        inputs = [
            (kind, messages, decode_messages(self._decoder, kind, messages))
            for topic, kind in self._kinds.items()
            if (messages := [message for message in batch.messages if message.topic() == topic])
        ]
        lease.logged_at = self._clock.after(lease.logged_at, [each.table for _, _, each in inputs])
        offsets, rest = batch.parted(
            [message for _, messages, each in inputs for message in messages[: each.count]],
            [message for _, messages, each in inputs for message in messages[each.count :]],
        )
        with self._copy.lock:
            amend = self._copy.early_stamps.amend
            tables = [(kind, amend(kind, each.table)) for kind, _, each in inputs if len(each.table)]
        # Events wait for the header, so it is written even when every message was refused.
        tables = tables or [("ads", ad_schema(self.settings.attributes).empty_table())]
        records = [
            data for kind, table in tables for _, data in encode_records(kind, stamp(table, lease.logged_at))
        ]
        with lease.writer.transaction(offsets, self.assignment.as_sole_writer()):
            for data in records:
                headers = inputs_header(offsets) if data is records[-1] else []
                lease.writer.send(self._log[0], data, partition=0, timestamp=lease.logged_at, headers=headers)
            for _, messages, decoded in inputs:
                send_dead_letters(lease.writer, self.topics.dead_letters, messages, decoded.refusals)
        for kind, _, decoded in inputs:
            count_input(kind, decoded.count, decoded.refusals)
        return rest
