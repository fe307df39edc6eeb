"""Step 2: staged events lose their repeats and enter the log."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from adloom.operators.intake import rank_requests, stamp
from adloom.operators.tables.deduplicator import Deduplicator
from adloom.schemas.codecs.log import FULL_RECORD_BYTES, decode_batch, encode_records, restamped
from adloom.schemas.messages import LogPlace, Request
from adloom.schemas.settings import Settings
from adloom.schemas.tables import IDENTITY
from adloom.schemas.times import parse_duration
from adloom.storage.archive.archive import regroup
from adloom.streams.intake import metrics
from adloom.streams.intake.digester import Digester, Logged
from adloom.streams.intake.log_clock import LogClock
from adloom.streams.intake.step import Interrupted, Step
from adloom.streams.intake.writer import Writer
from adloom.streams.kafka.reader import MessageBatch, Partition, Reader
from adloom.streams.kafka.topics import Topics

_READ_LIMIT = 64  # records of up to 900 kB
_COMMIT_THREADS = 16


@dataclass
class _PartitionOwner:
    writer: Writer
    seen: Deduplicator
    logged_at: int = 0
    end: int = 0  # of the log, or of its last record


class LogStep(Step[_PartitionOwner]):
    """The step from staged partition N to log partition N, each under a transactional id of its own."""

    name = "log"

    def __init__(self, settings: Settings, stop: threading.Event, digester: Digester | None = None) -> None:
        super().__init__(settings, stop, [Topics.of(settings.kafka).log_staged])
        self.read_limit = _READ_LIMIT
        self.linger_s /= 4  # the step before has gathered the events already
        self._horizon_ms = parse_duration(settings.intake.dedupe_horizon)
        self._deadline_ms = parse_duration(settings.worker.deadline)
        self._clock, self._digester = LogClock(), digester
        self._commits = ThreadPoolExecutor(_COMMIT_THREADS, "adloom-commit")

    def take_over(self, partition: Partition) -> _PartitionOwner:
        # The fence comes first: only then is the log's tail final.
        writer = Writer(self.settings.kafka, f"{self.name}-{partition[1]}")
        owner = _PartitionOwner(writer, Deduplicator(self._horizon_ms))
        self._read_tail((self.topics.log_events, partition[1]), owner)
        return owner

    def start_reading(self, partition: Partition, state: _PartitionOwner) -> None:
        self.resume(partition, self.topics.log_events)

    def process(self, batch: MessageBatch) -> None:
        if not batch.offsets:
            return
        staged: dict[int | None, list[bytes]] = {partition: [] for _, partition in batch.offsets}
        for message in batch.messages:
            staged[message.partition()].append(message.value() or b"")
        group = self.assignment.as_sole_writer()
        # A commit is mostly waiting, so the partitions wait together.
        commits = [
            self._commits.submit(self._append, partition, staged[partition[1]], offset, group)
            for partition, offset in batch.offsets.items()
        ]
        logged = [record for commit in wait(commits).done for record in commit.result()]
        if self._digester:
            self._digester.send(logged)
        metrics.DEDUPE_BYTES.set(sum(owner.seen.nbytes for owner in self.states.values()))

    def finish(self) -> None:
        self._commits.shutdown()

    def _append(self, partition: Partition, staged: list[bytes], offset: int, group: Any) -> list[Logged]:
        owner = self.states[partition]
        gathered, last = list(_gathered(staged)), owner.logged_at
        logged_at = self._clock.after(last, [events for events, _ in gathered])
        if logged_at < last:  # by the fast clock, ids were forgotten too soon
            owner.seen = Deduplicator(self._horizon_ms)
            self._read_tail((self.topics.log_events, partition[1]), owner)
        owner.logged_at, repeats, logged = logged_at, 0, []
        for events, record in gathered:
            fresh = owner.seen.fresh(stamp(events, owner.logged_at))
            repeats += len(events) - len(fresh)
            if record and len(fresh) == len(events):
                logged.append((fresh, restamped(record, events, owner.logged_at)))
            elif len(fresh):
                logged += encode_records("events", fresh)
        with owner.writer.transaction({partition: offset}, group):
            placed = self._send(owner, partition[1], logged)
        metrics.REPEATS.inc(repeats)
        for events, _ in logged:
            _count(events, owner.logged_at)
        return placed

    def _send(
        self, owner: _PartitionOwner, partition: int, logged: list[tuple[pa.Table, bytes]]
    ) -> list[Logged]:
        """It waits for the records' offsets, and gives those, only where digests or requests need them."""
        writer, records = owner.writer, [record for _, record in logged]
        options = {"partition": partition, "timestamp": owner.logged_at}
        requests = [rank_requests(events, self.settings.rank_on) for events, _ in logged]
        if not self._digester and not any(requests):
            for record in records:
                writer.send(self.topics.log_events, record, **options)
            return []
        offsets, placed = writer.send_and_wait(self.topics.log_events, records, **options), []
        for (events, _), asked, offset in zip(logged, requests, offsets, strict=True):
            placed.append(Logged(partition, owner.end, offset + 1, owner.logged_at, events))
            owner.end = offset + 1
            if asked:
                self._ask(owner, asked, events, LogPlace(partition, offset))
        return placed

    def _ask(
        self, owner: _PartitionOwner, requests: list[Request], events: pa.Table, place: LogPlace
    ) -> None:
        # The requests of a backlog are sent as overdue, so that workers do not score them ahead of live ones.
        overdue_at = owner.logged_at - self._deadline_ms - 1
        is_backlog = pc.max(events["received_at"]).as_py() <= overdue_at
        for request in requests:
            request.after = place
            owner.writer.send(
                self.topics.requests,
                msgspec.json.encode(request),
                key=str(request.user_id),
                timestamp=overdue_at if is_backlog else owner.logged_at,
            )

    def _read_tail(self, logged: Partition, owner: _PartitionOwner) -> None:
        """Remember the ids within the horizon. A record's Kafka timestamp is its `logged_at`."""
        with Reader(self.settings.kafka, service=True) as reader:
            owner.end = (ends := reader.ends([logged]))[logged]
            starts = reader.offsets_at([logged], max(0, self._clock.now() - self._horizon_ms))
            if starts[logged] >= 0:
                reader.assign(starts)
            for messages in reader.read_until(ends, _READ_LIMIT):
                if self.stop.is_set():
                    raise Interrupted
                tables = (decode_batch(message.value() or b"")[1] for message in messages)
                for events in regroup(table.select([*IDENTITY, "logged_at"]) for table in tables):
                    owner.seen.remember(self._clock.believed(events))
                    owner.logged_at = events["logged_at"][-1].as_py()


def _gathered(records: list[bytes]) -> Iterator[tuple[pa.Table, bytes | None]]:
    """The events, with small records joined. One that stays as it is comes with its bytes."""
    for small, neighbours in groupby(records, lambda record: len(record) < FULL_RECORD_BYTES // 4):
        run = list(neighbours)
        tables = [decode_batch(record)[1] for record in run]
        if small and len(run) > 1:
            yield from ((events, None) for events in regroup(tables))
        else:
            yield from zip(tables, run, strict=True)


def _count(events: pa.Table, logged_at: int) -> None:
    metrics.EVENTS.inc(len(events))
    metrics.UNKNOWN_ADS.inc(len(events) - events["ad_id"].null_count - pc.sum(events["known_ad"]).as_py())
    metrics.DELAY_SECONDS.observe(max(0, logged_at - pc.min(events["received_at"]).as_py()) / 1000)
    if events["decision_status"].null_count < len(events):
        for verdict in pc.value_counts(events["decision_status"].drop_null()).to_pylist():
            metrics.DECISIONS.labels(verdict["values"]).inc(verdict["counts"])
