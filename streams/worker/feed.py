"""The requests topic, read in a group. An offset is stored, in order, only once its result is delivered."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaException, Message, TopicPartition

from adloom.schemas.errors import AdloomError
from adloom.schemas.requests import parse_request
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.reader import Partition, Reader, place
from adloom.streams.kafka.topics import Topics
from adloom.streams.worker import metrics
from adloom.streams.worker.job import Job, Receipt

GROUP = "workers"
_HANDOVER_S = 2
_DRAIN_S = 10
_NAP_S, _GATHER_S = 0.005, 0.01
_PAUSE_AFTER_S = 0.5  # a pause drops what was fetched ahead, so a short wait does without
_MOST_TAKEN = 64  # before they are handed to the owner
# Of a place. If refusals on their way to Kafka filled the room, fresh requests would grow old behind them.
_REFUSED_SHARE = 1 / 8

log = logging.getLogger(__name__)


class RequestFeed:
    def __init__(self, settings: Settings, submit: Callable[[list[Job]], object]) -> None:
        self._settings = settings
        self._submit = submit
        self._topic = Topics.of(settings.kafka).requests
        # Each partition's offsets from its first undelivered one on, with their jobs' receipts.
        self._pending: defaultdict[int, deque[tuple[int, Receipt]]] = defaultdict(deque)
        self._undelivered: list[Receipt] = []
        self._reported_at = self._had_room_at = 0.0
        self._paused: set[Partition] = set()

    def run(self, stop: threading.Event, joined: threading.Event) -> None:
        """Feed requests until `stop`, then wait for those that were taken in."""
        own = {
            "enable.auto.commit": True,
            "auto.commit.interval.ms": 500,
            "queued.max.messages.kbytes": 8192,
            "queued.min.messages": 8,  # with so many at hand, the next fetch waits a little and brings more
        }
        with Reader(self._settings.kafka, own, group=GROUP, service=True) as self._reader:
            self._reader.subscribe([self._topic], lambda _: joined.set(), self._hand_over)
            while not stop.is_set():
                self._store_delivered()
                self._report_lag()
                if room := self._room():
                    self._resume()
                    self._take_waiting(room)
                else:
                    self._wait_for_room()
            self._let_go(list(self._pending), _DRAIN_S)

    def _wait_for_room(self) -> None:
        """The backlog waits in Kafka, not in memory. A member that stopped polling would stall its group."""
        if time.monotonic() - self._had_room_at < _PAUSE_AFTER_S:
            time.sleep(_NAP_S)
            return
        if unpaused := self._reader.positions.keys() - self._paused:
            self._reader.consumer.pause([TopicPartition(*each) for each in unpaused])
            self._paused |= unpaused
        self._take_waiting(1, _NAP_S)  # only a partition that has just been assigned can give one

    def _resume(self) -> None:
        """Revoked partitions too, which would otherwise still be paused when they came back."""
        self._had_room_at = time.monotonic()
        if self._paused:
            self._reader.consumer.resume([TopicPartition(*each) for each in self._paused])
            self._paused.clear()

    def _take_waiting(self, room: int, timeout_s: float = 0.1) -> None:
        messages = self._reader.poll(min(room, _MOST_TAKEN), timeout_s).messages
        jobs = list(map(self._job, messages))
        for message, job in zip(messages, jobs, strict=True):
            self._undelivered.append(job.receipt)
            # A rebalance within the read may have revoked a partition. Its next owner reads these again.
            if place(message) in self._reader.positions:
                self._pending[message.partition() or 0].append((message.offset() or 0, job.receipt))
        if jobs:
            self._submit(jobs)
        # While the owner has enough to do, requests gather: a read costs as much as several of them.
        if len(jobs) < _MOST_TAKEN and len(self._undelivered) > _MOST_TAKEN:
            time.sleep(_GATHER_S)

    def _room(self) -> int:
        """One slow request holds back its partition's offset, but not the requests after it."""
        self._undelivered = [receipt for receipt in self._undelivered if not receipt.delivered]
        taken = sum(
            receipt.places * (_REFUSED_SHARE if receipt.is_refused else 1)
            for receipt in self._undelivered
            if not receipt.is_aside
        )
        return max(self._settings.worker.max_pending - math.ceil(taken), 0)

    def _job(self, message: Message) -> Job:
        settings, default_id = self._settings, f"request-{message.partition()}-{message.offset()}"
        request = parse_request(message.value(), default_id, settings.attributes, settings.retrieval.k)
        now, (_, stamped) = now_ms(), message.timestamp()
        return Job(request, min(stamped, now) if stamped > 0 else now, Receipt(len(message)))

    def _store_delivered(self) -> None:
        offsets = {}
        for partition, queue in self._pending.items():
            while queue and queue[0][1].delivered:
                offsets[partition] = queue.popleft()[0] + 1
        if offsets:
            # A partition that was just lost refuses; its next owner answers those requests again.
            with suppress(KafkaException):
                self._reader.consumer.store_offsets(
                    offsets=[TopicPartition(self._topic, *each) for each in offsets.items()]
                )

    def _let_go(self, partitions: list[int], timeout_s: float) -> None:
        """Give these partitions' requests a moment to finish. Their next owner answers the rest again."""
        deadline = time.monotonic() + timeout_s
        for partition in partitions:
            for _, receipt in self._pending[partition]:
                while not receipt.delivered and time.monotonic() < deadline:
                    time.sleep(_NAP_S)
        self._store_delivered()
        for partition in partitions:
            del self._pending[partition]

    def _hand_over(self, revoked: list[Partition], lost: bool) -> None:
        if lost:
            self._pending.clear()
        else:  # a cooperative rebalance takes only some partitions, and the others keep their order
            self._let_go([partition for _, partition in revoked], _HANDOVER_S)

    def _report_lag(self) -> None:
        if (now := time.monotonic()) - self._reported_at >= 1:
            self._reported_at = now
            with suppress(KafkaException, AdloomError):  # a paused reader fetches nothing to learn it from
                metrics.request_lag.set(self._reader.lag(ask=bool(self._paused)))
