"""One side of `stalls`, run by path with that side's `adloom`: a worker's own parts, and one tireless caller.

Commands come on stdin. Each is answered with the times at which the caller got its results meanwhile.
"""

import asyncio
import gc
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from typing import Any

import pyarrow as pa

from adloom.schemas.requests import parse_request
from adloom.schemas.settings import Settings, load_settings
from adloom.streams.worker import log
from adloom.streams.worker.restore import restore
from adloom.streams.worker.updates import POLL_S, Updater


class Caller:
    """Sends its next request as soon as it has a result."""

    def __init__(self, settings: Settings, bodies: list[bytes], answer: Callable[[list[Any]], Any]) -> None:
        requests = [parse_request(body, "", settings.attributes, settings.retrieval.k) for body in bodies]
        self._requests, self._answer = cycle(requests), answer
        self.times: list[float] = []

    def call(self) -> None:
        (answered,) = self._answer([next(self._requests)])
        if answered.result.status != "ok":
            raise AssertionError(answered.result)
        self.times.append(time.perf_counter())


class Released:
    """Slow work has a thread of its own, and shares locks with the requests."""

    def __init__(self, settings: Settings, bodies: list[bytes]) -> None:
        from adloom.streams.storage import Storage
        from adloom.streams.topics import LogIdentity
        from adloom.streams.worker.backfill import History
        from adloom.streams.worker.published import Published

        storage = self._storage = Storage(settings)
        history, published = (
            History(settings, storage, threading.Event()),
            Published(settings, storage, "cpu"),
        )
        self.replica = restore(history, published, LogIdentity("stalls", 1))
        self._updater = Updater(self.replica, history, published)
        self.caller = Caller(settings, bodies, self.replica.answer)

    def batches(self, kind: str, table: pa.Table) -> list[Any]:
        """The table as intake cuts it into records, and as a worker that is behind merges those."""
        from adloom.schemas.log import encode_records

        records = [log.Batch(kind, 0, 0, piece) for piece, _ in encode_records(kind, table)]
        return list(log._merged(records, log._MAX_MERGED_EVENTS if kind == "events" else log._MAX_MERGED_ADS))

    def load(self, kind: str, table: pa.Table) -> None:
        self.replica.fold(log.Batch(kind, 0, 0, table), live=False)

    def warm(self) -> None:
        from adloom.operators.tables.sorted_runs import SortedRuns

        for part in (self.replica.engine.features, self.replica.engine.index, SortedRuns):
            part.warm()

    def beside_requests(self, name: str, argument: Any) -> None:
        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(getattr(self, name), argument)
            while not work.done():
                self.caller.call()
                time.sleep(0.0005)  # as while a result is sent, or the work would never get the lock
            work.result()

    def fold(self, batches: list[Any]) -> None:
        for batch in batches:
            self.replica.fold(batch, live=True)
            time.sleep(0.001)  # as while the log is read, or requests would never get the lock

    def evict(self, now: int) -> None:
        self.replica._now = now
        self.replica.tidy()

    def snapshot(self, _: None) -> None:
        from adloom.streams.snapshots import Header, write_snapshot

        positions, arrays = self.replica.snapshot()
        write_snapshot(self._storage, Header(log_uuid="stalls", positions=positions, timestamp=0), arrays)

    def take_release(self, release: tuple[str, int]) -> None:
        while _awaits(self.replica, self._updater, *release):
            self._updater.step()
            time.sleep(POLL_S)


class Current:
    """Slow work is a task of the owner, to which this is a queue of requests that never empties."""

    def __init__(self, settings: Settings, bodies: list[bytes]) -> None:
        from adloom.schemas.codecs.log import LogIdentity
        from adloom.storage.data_dir import Storage
        from adloom.streams.worker.backfill import Backfill
        from adloom.streams.worker.release_loader import ReleaseLoader
        from adloom.streams.worker.snapshots import Snapshotter

        storage = Storage(settings)
        backfill, loader = (
            Backfill(settings, storage, threading.Event()),
            ReleaseLoader(settings, storage, "cpu"),
        )
        self.replica = restore(backfill, loader, LogIdentity("stalls", 1))
        self._snapshots = Snapshotter(storage, LogIdentity("stalls", 1))
        self._updater = Updater(self.replica, backfill, loader, lambda task: self._owner.start(task))
        self.caller = Caller(settings, bodies, self.replica.answer)
        self.answer_batch, self._loop = self.caller.call, asyncio.new_event_loop()

    def __len__(self) -> int:
        return int(not self._work.done())

    def batches(self, kind: str, table: pa.Table) -> list[Any]:
        from adloom.schemas.codecs.log import LogBatch, encode_records

        return list(log._merged(LogBatch(kind, 0, 0, piece) for piece, _ in encode_records(kind, table)))

    def load(self, kind: str, table: pa.Table) -> None:
        self.replica.fold(log.Merged(kind, table, {}), live=False)

    def warm(self) -> None:
        from adloom.operators.tasks import run_now
        from adloom.streams.worker.app import _SWITCH_INTERVAL_S

        self.replica.warm()
        run_now(self.replica.maintain())
        sys.setswitchinterval(_SWITCH_INTERVAL_S)

    def beside_requests(self, name: str, argument: Any) -> None:
        from adloom.streams.worker.owner import Owner

        async def work() -> None:
            await getattr(self, name)(argument)
            await self._owner.start(self.replica.maintain())  # the clustering that it has made due

        async def run() -> None:
            queue: asyncio.Queue[Any] = asyncio.Queue()
            self._owner, self._work = Owner(queue, self), asyncio.create_task(work())
            await self._owner.work(await queue.get())
            await self._work

        self._loop.run_until_complete(run())

    async def fold(self, batches: list[Any]) -> None:
        def steps() -> Iterator[None]:
            for batch in batches:
                self.replica.fold(batch, live=True)
                yield None

        await self._owner.start(steps())

    async def evict(self, now: int) -> None:
        self.replica._clock, self.replica._log_time = lambda: now, now
        await self._owner.start(self.replica.tidy())

    async def snapshot(self, _: None) -> None:
        await self._snapshots.write(self.replica, self._owner)

    async def take_release(self, release: tuple[str, int]) -> None:
        while _awaits(self.replica, self._updater, *release):
            await self._owner.start(self._updater.step())
            await asyncio.sleep(POLL_S)


def _awaits(replica: Any, updater: Updater, kind: str, number: int) -> bool:
    if updater._failed:
        raise AssertionError(f"A release failed: {updater._failed}")
    return getattr(replica.releases, kind) < number


def main(name: str, root: str, brokers: str) -> None:
    settings = load_settings(root, {"retrieval.threads": 1, "device": "cpu", "kafka.brokers": brokers})
    side = {"released": Released, "current": Current}[name](settings, pickle.load(sys.stdin.buffer))
    while True:
        command, argument = pickle.load(sys.stdin.buffer)
        if command == "load":
            side.load(*argument)
            continue
        if command == "fold":
            argument = side.batches(*argument)
        if not side.caller.times:
            side.warm()
            side.caller.call()
            gc.collect()
            gc.freeze()  # as a worker does
        side.caller.times = []
        side.caller.call()
        side.beside_requests(command, argument)
        side.caller.call()
        pickle.dump(side.caller.times, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    with suppress(EOFError):
        main(*sys.argv[1:])
