"""A replica in service: its owner, and all that feeds the owner's queue."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from adloom.operators.answers import Answer
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.schemas.times import parse_duration
from adloom.storage.data_dir import Storage
from adloom.storage.shadow_scores import ScoreWriter
from adloom.streams.worker.backfill import Backfill
from adloom.streams.worker.feed import RequestFeed
from adloom.streams.worker.job import Job
from adloom.streams.worker.log import LogReader, Merged
from adloom.streams.worker.owner import Message, Owner
from adloom.streams.worker.peers import Peers
from adloom.streams.worker.publisher import Publisher
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.replica import Replica
from adloom.streams.worker.scheduler import Scheduler
from adloom.streams.worker.shadowing import ShadowQueue
from adloom.streams.worker.shard_log import open_log
from adloom.streams.worker.updates import POLL_S, Updater

DRAIN_S = 10
_POLL_LOG_S = 0.1
_QUIET_S = 0.005  # with no request, before the shadow runs. A caller's next one often follows at once
_READ_AHEAD = 8  # batches


class Server:
    """From its start, only the event loop's thread touches the replica."""

    def __init__(self, settings: Settings, replica: Replica, queue: asyncio.Queue[Message]) -> None:
        self.replica = replica
        self.publisher = Publisher(settings.kafka)
        self._settings = settings
        self._shadowed = ShadowQueue(replica, ScoreWriter(Storage(settings)))
        self._scheduler = Scheduler(settings.worker, replica, self.publisher, self._answered)
        self.owner = Owner(queue, self._scheduler, self._spare_step)
        self.joined = threading.Event()  # the group that shares the requests topic
        self.peers = Peers(settings, self.joined) if settings.worker.shards > 1 else None
        self._caught_up = self._drained = False
        self._until_quiet: asyncio.TimerHandle | None = None

    @property
    def pending(self) -> int:
        """The places of the requests that were taken in, and whose results Kafka does not have yet."""
        return self.owner.submitted - self.publisher.delivered

    @property
    def failure(self) -> AdloomError | None:
        """Why the worker has to stop, though no part has ended."""
        return self.publisher.failure or self.replica.failure

    @property
    def is_full(self) -> bool:
        """HTTP has room beyond what the requests topic can take."""
        return self.pending - self._scheduler.aside >= 2 * self._settings.worker.max_pending

    def refusal(self, job: Job) -> Answer | None:
        """The answer to a valid request that it is no use to submit."""
        return None if job.request.error else self._scheduler.refusal(job, self.owner.queued)

    async def run(self, backfill: Backfill, loader: ReleaseLoader, stop: threading.Event) -> None:
        """Serve until `stop` is set or a part fails, then finish the requests that were taken in."""
        updater = Updater(self.replica, backfill, loader, self.owner.start)
        following = self.owner.start(self._follow_log(backfill))
        upkeep = list(
            map(asyncio.create_task, (self._update(updater), self._maintain_index(), self._log_shadow()))
        )
        for part in (following, *upkeep):
            part.add_done_callback(lambda _: stop.set())
        try:
            await self._take_requests(stop)
            until = asyncio.get_running_loop().time() + DRAIN_S
            while self.pending and not self.publisher.failure and asyncio.get_running_loop().time() < until:
                await asyncio.sleep(0.01)
        finally:
            # The log is followed until now, because a request that is draining may wait for its place in it.
            self._drained = True
            self.publisher.close()
            for part in upkeep:
                if not part.cancel():
                    part.result()
            await following
            await self._shadowed.flush()
            if self.peers:
                await self.peers.close()

    def _answered(self, jobs: Sequence[Job], answers: Sequence[Answer]) -> None:
        self._shadowed.add(jobs, answers)
        if self._shadowed:
            if self._until_quiet:
                self._until_quiet.cancel()
            self._until_quiet = asyncio.get_running_loop().call_later(_QUIET_S, self._on_quiet)

    def _on_quiet(self) -> None:
        self._until_quiet = None
        self.owner.wake()

    def _spare_step(self) -> Callable[[], None] | None:
        """Folds wait for it, so there is none while a request waits for a fold."""
        is_free = self._shadowed and not self._until_quiet and not self._scheduler.awaits_log
        return self._shadowed.score_next if is_free else None

    async def _take_requests(self, stop: threading.Event) -> None:
        while not self._caught_up:
            if stop.is_set():
                return
            await asyncio.sleep(0.01)
        loop, settings = asyncio.get_running_loop(), self._settings

        def feed(covering: Shard | None, until: threading.Event) -> None:
            requests = RequestFeed(
                settings, lambda jobs: loop.call_soon_threadsafe(self.owner.submit, *jobs), covering
            )
            requests.run(until, threading.Event() if covering else self.joined)

        parts = [asyncio.create_task(asyncio.to_thread(feed, None, stop))]
        if self.peers:
            parts.append(asyncio.create_task(self.peers.watch(feed, stop)))
        for part in parts:
            part.add_done_callback(lambda _: stop.set())
        await asyncio.wait(parts)
        for part in parts:
            part.result()

    def _follow_log(self, backfill: Backfill) -> Task[None]:
        replica = self.replica
        reader = yield from elsewhere(
            open_log, self._settings, backfill.history, replica.positions, replica.digest_columns
        )
        try:
            while not self._drained:
                yield from self._fold_next(reader)
                self._caught_up |= reader.caught_up
        finally:
            reader.close()

    def _fold_next(self, reader: LogReader) -> Task[None]:
        replica, polled, has_more = self.replica, reader.poll(_POLL_LOG_S), True
        while has_more and not self._drained:
            batches, replica.lag = yield from elsewhere(_read_ahead, reader, polled)
            has_more = len(batches) == _READ_AHEAD
            for place, batch in enumerate(batches):
                if place:
                    yield None
                if not replica.can_fold(batch):
                    reader.rewind(replica.positions)
                    has_more = False
                    break
                replica.fold(batch, live=self._caught_up)
            self._scheduler.release_held()

    async def _update(self, updater: Updater) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            await self.owner.start(updater.step())

    async def _maintain_index(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            await self.owner.start(self.replica.maintain())

    async def _log_shadow(self) -> None:
        every_s = max(parse_duration(self._settings.intake.archive.flush_interval) / 1000, POLL_S)
        while True:
            await asyncio.sleep(every_s)
            await asyncio.shield(self._shadowed.flush())


def _read_ahead(reader: LogReader, polled: Iterator[Merged]) -> tuple[list[Merged], int]:
    return list(islice(polled, _READ_AHEAD)), reader.lag()
