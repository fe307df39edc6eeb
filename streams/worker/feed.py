"""The requests topic, read in a group. An offset is stored, in order, only once its result is delivered.

Every shard reads all of it and passes over the others' requests, so none takes a second trip through Kafka.
"""

import logging
import math
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaException, Message, TopicPartition

from adloom.schemas.errors import AdloomError
from adloom.schemas.requests import parse_request, user_of
from adloom.schemas.settings import Settings
from adloom.schemas.shards import WHOLE, Shard
from adloom.storage.clock import now_ms
from adloom.streams.http import url
from adloom.streams.kafka.reader import Partition, Reader, place
from adloom.streams.kafka.shard_groups import client_id, group_of
from adloom.streams.kafka.topics import Topics
from adloom.streams.worker import metrics
from adloom.streams.worker.job import Job, Receipt

_HANDOVER_S = 2
_DRAIN_S = 10
_NAP_S, _GATHER_S = 0.005, 0.01
_PAUSE_AFTER_S = 0.5  # a pause drops what was fetched ahead, so a short wait does without
_MOST_TAKEN = 64  # before they are handed to the owner
# Of a place. If refusals on their way to Kafka filled the room, fresh requests would grow old behind them.
_REFUSED_SHARE = 1 / 8
_PASSED_OVER = Receipt(delivered=True)

log = logging.getLogger(__name__)


class RequestFeed:
    """The requests of the worker's shard or, as a fallback, those of the one that it is `covering`."""

    def __init__(
        self, settings: Settings, submit: Callable[[list[Job]], object], covering: Shard | None = None
    ) -> None:
        self._settings, self._is_fallback = settings, covering is not None
        self._shard = shard = covering or settings.worker.own_shard
        # All fallbacks together leave HTTP some of its room.
        self._places = math.ceil(settings.worker.max_pending / (2 * shard.of if covering else 1))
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
            # With so many of its own at hand, the next fetch waits a little and brings more.
            "queued.min.messages": 8 * self._shard.of,
            **self._identity(),
        }
        with Reader(self._settings.kafka, own, group=group_of(self._shard), service=True) as self._reader:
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

    def _identity(self) -> dict[str, str | None]:
        settings = self._settings
        if self._is_fallback:  # a static member would keep its partitions after it left
            return {"client.id": client_id(settings.kafka, None), "group.instance.id": None}
        address = settings.worker.peer_url or url(settings.http)
        return {} if self._shard == WHOLE else {"client.id": client_id(settings.kafka, address)}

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
        messages, jobs = self._reader.poll(min(room, _MOST_TAKEN), timeout_s).messages, []
        for message in messages:
            receipt = _PASSED_OVER
            if self._is_own(message):
                jobs.append(self._job(message))
                self._undelivered.append(receipt := jobs[-1].receipt)
            # A rebalance within the read may have revoked a partition. Its next owner reads these again.
            if place(message) in self._reader.positions:
                queue = self._pending[message.partition() or 0]
                if queue and queue[-1][1] is _PASSED_OVER is receipt:
                    queue.pop()
                queue.append((message.offset() or 0, receipt))
        if jobs:
            self._submit(jobs)
        # While the owner has enough to do, requests gather: a read costs as much as several of them.
        if len(messages) < _MOST_TAKEN and len(self._undelivered) > _MOST_TAKEN:
            time.sleep(_GATHER_S)

    def _is_own(self, message: Message) -> bool:
        """Any shard can answer a request with no user, so it goes by lot."""
        if (shard := self._shard).of == 1:
            return True
        if (user_id := user_of(message.value())) is not None:
            return shard.holds(user_id)
        return zlib.crc32(b"%d" % (message.offset() or 0)) % shard.of == shard.number

    def _room(self) -> int:
        """One slow request holds back its partition's offset, but not the requests after it."""
        self._undelivered = [receipt for receipt in self._undelivered if not receipt.delivered]
        taken = sum(
            receipt.places * (_REFUSED_SHARE if receipt.is_refused else 1)
            for receipt in self._undelivered
            if not receipt.is_aside
        )
        return max(self._places - math.ceil(taken), 0)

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
        if not self._is_fallback and (now := time.monotonic()) - self._reported_at >= 1:
            self._reported_at = now
            with suppress(KafkaException, AdloomError):  # a paused reader fetches nothing to learn it from
                metrics.request_lag.set(self._reader.lag(ask=bool(self._paused)))
