"""The requests topic, read in a group. An offset is stored, in order, only once its result is delivered."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaException, Message, TopicPartition

from adloom.schemas.requests import parse_request
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.reader import (
    Partition,
    Reader,
)
from adloom.streams.kafka.topics import Topics
from adloom.streams.worker import metrics
from adloom.streams.worker.job import Job

GROUP = "workers"
_HANDOVER_S = 2
_DRAIN_S = 10
_MOST_TAKEN = 64  # before they are handed to the owner

log = logging.getLogger(__name__)


class RequestFeed:
    def __init__(self, settings: Settings, submit: Callable[[list[Job]], object]) -> None:
        self._settings = settings
        self._submit = submit
        self._topic = Topics.of(settings.kafka).requests
        # Each partition's offsets from its first undelivered one on, with their jobs' `delivered`.
        self._pending: defaultdict[int, deque[tuple[int, threading.Event]]] = defaultdict(deque)
        self._undelivered: list[threading.Event] = []
        self._taken: list[Job] = []
        self._reported_at = 0.0

    def run(self, stop: threading.Event, joined: threading.Event) -> None:
        """Feed requests until `stop`, then wait for those that were taken in."""
        own = {
            "enable.auto.commit": True,
            "auto.commit.interval.ms": 500,
            "queued.max.messages.kbytes": 8192,
        }
        with Reader(self._settings.kafka, own, group=GROUP, service=True) as self._reader:
            self._reader.subscribe([self._topic], lambda _: joined.set(), self._hand_over)
            while not stop.is_set():
                self._store_delivered()
                self._report_lag()
                if self._is_full():
                    time.sleep(0.005)  # the backlog waits in Kafka, not in memory
                    continue
                self._take_waiting()
            self._let_go(list(self._pending), _DRAIN_S)

    def _take_waiting(self) -> None:
        # One at a time, since a rebalance within a batch would revoke what was read before it.
        while messages := self._reader.poll(1, 0 if self._taken else 0.1).messages:
            self._take(messages[0])
            if len(self._taken) == _MOST_TAKEN or self._is_full():
                break
        self._submit_taken()

    def _submit_taken(self) -> None:
        if self._taken:
            taken, self._taken = self._taken, []
            self._submit(taken)

    def _is_full(self) -> bool:
        """One slow request holds back its partition's offset, but not the requests after it."""
        limit = self._settings.worker.max_pending
        if len(self._undelivered) >= limit:
            self._undelivered = [delivered for delivered in self._undelivered if not delivered.is_set()]
        return len(self._undelivered) >= limit

    def _take(self, message: Message) -> None:
        settings, partition, offset = self._settings, message.partition() or 0, message.offset() or 0
        default_id = f"request-{partition}-{offset}"
        request = parse_request(message.value(), default_id, settings.attributes, settings.retrieval.k)
        _, stamped = message.timestamp()
        job = Job(request, min(stamped, now_ms()) if stamped > 0 else now_ms())
        self._pending[partition].append((offset, job.delivered))
        self._undelivered.append(job.delivered)
        self._taken.append(job)

    def _store_delivered(self) -> None:
        offsets = {}
        for partition, queue in self._pending.items():
            while queue and queue[0][1].is_set():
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
            for _, delivered in self._pending[partition]:
                delivered.wait(max(0, deadline - time.monotonic()))
        self._store_delivered()
        for partition in partitions:
            del self._pending[partition]

    def _hand_over(self, revoked: list[Partition], lost: bool) -> None:
        self._submit_taken()
        if lost:
            self._pending.clear()
        else:  # a cooperative rebalance takes only some partitions, and the others keep their order
            self._let_go([partition for _, partition in revoked], _HANDOVER_S)

    def _report_lag(self) -> None:
        if (now := time.monotonic()) - self._reported_at >= 1:
            self._reported_at = now
            metrics.request_lag.set(self._reader.lag())
