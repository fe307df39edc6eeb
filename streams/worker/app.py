"""A worker's life: restore, catch up, serve, then drain and write a snapshot."""

import asyncio
import gc
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import faust

from adloom.operators.index import resolve_device
from adloom.operators.market.ledger import Ledger
from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.errors import AdloomError
from adloom.schemas.requests import check_request
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import Header, write_snapshot
from adloom.streams.http import Probes, add_common_routes, url
from adloom.streams.kafka.config import faust_options
from adloom.streams.worker import metrics
from adloom.streams.worker.agent import RequestAgent
from adloom.streams.worker.backfill import Backfill
from adloom.streams.worker.feed import RequestFeed
from adloom.streams.worker.log import LogReader, Stopped
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.restore import restore
from adloom.streams.worker.routes import worker_routes
from adloom.streams.worker.state import ServingState
from adloom.streams.worker.updates import POLL_S, Updater

_TIDY_S = 10
_DRAIN_S = 10

log = logging.getLogger(__name__)


def _yield_to_requests() -> None:
    """Lower this thread's priority, for good. Only Linux has one for each thread."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(10)


class _App(faust.App):
    """Hosts the agent, the producer, HTTP and timers. Faust's consumer can skip messages, so it is off."""

    logger = logging.getLogger("faust")  # and not adloom's, which is where a subclass would log

    class BootStrategy(faust.app.base.BootStrategy):
        enable_kafka_consumer = False

    async def _wait_for_table_recovery_completed(self) -> bool:
        return False  # there are no tables, and with no consumer the wait would never end


class Worker:
    def __init__(self, settings: Settings, identity: LogIdentity, stop: threading.Event) -> None:
        self._settings = settings
        self._identity = identity
        self._stop = stop
        self._storage = Storage(settings)
        self._backfill = Backfill(settings, self._storage, stop)
        self._state: ServingState | None = None
        self._caught_up, self._joined, self._drained = threading.Event(), threading.Event(), threading.Event()
        self._saved: object = None

    def is_ready(self) -> bool:
        return self._joined.is_set() and not self._stop.is_set()

    async def run(self, probes: Probes) -> None:
        """Serve until `stop` is set, or until any part fails."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8, "worker"))
        with tempfile.TemporaryDirectory(prefix="adloom-faust-") as scratch:
            app = self._build_app(scratch)
            agent = RequestAgent(app, self._settings)
            add_common_routes(app.web.web_app, self._settings.http, probes)  # type: ignore[attr-defined]
            app.web.web_app.add_routes(worker_routes(self._settings, agent, self.is_ready))  # type: ignore[attr-defined]
            metrics.ready.set_function(self.is_ready)
            await app.start()
            watching = asyncio.create_task(self._stop_on_failure(app, agent))
            try:
                with suppress(Stopped):
                    await self._serve(agent)
                if watching.done():
                    raise watching.result()
            finally:
                watching.cancel()
                self._stop.set()
                with suppress(TimeoutError):  # with no broker, the producer's last flush never ends
                    await asyncio.wait_for(app.stop(), _DRAIN_S)

    async def _stop_on_failure(self, app: faust.App, agent: RequestAgent) -> BaseException:
        while not (failure := agent.failure or app.crash_reason):
            await asyncio.sleep(0.1)
        self._stop.set()
        return failure

    def _build_app(self, scratch: str) -> faust.App:
        settings = self._settings
        app = _App(
            f"{settings.kafka.prefix}worker",
            datadir=scratch,
            web_bind=settings.http.host,
            web_port=settings.http.port,
            web_in_thread=False,
            web_router_enabled=False,
            web_tables_enabled=False,
            producer_linger=0,
            loop=asyncio.get_running_loop(),
            **faust_options(settings.kafka),
        )
        app.flow_control.resume()  # otherwise left to the consumer's first assignment

        @app.timer(_TIDY_S, name="tidy")  # type: ignore[untyped-decorator]
        async def tidy() -> None:
            if self._state and self.is_ready():
                await asyncio.to_thread(self._state.tidy)

        every_s = parse_duration(settings.worker.snapshot_every) / 1000

        @app.timer(every_s, name="snapshot", max_drift_correction=0)  # type: ignore[untyped-decorator]
        async def snapshot() -> None:
            if self._state and self.is_ready():
                await asyncio.to_thread(self._snapshot, self._state)

        return app

    async def _serve(self, agent: RequestAgent) -> None:
        loop, settings = asyncio.get_running_loop(), self._settings
        loader = ReleaseLoader(settings, self._storage, resolve_device(settings.device))
        state = await asyncio.to_thread(restore, self._backfill, loader, self._identity)
        self._state = agent.state = state
        metrics.log_lag.set_function(lambda: state.lag)
        feed = RequestFeed(settings, lambda job: loop.call_soon_threadsafe(agent.submit, job))

        following = self._in_thread(lambda: self._follow_log(state))
        updating = self._in_thread(lambda: self._follow_releases(Updater(state, self._backfill, loader)))
        try:
            await self._in_thread(lambda: self._take_requests(feed))
            await agent.drain(_DRAIN_S)
        finally:
            self._drained.set()
            await asyncio.gather(following, updating)
        await asyncio.to_thread(self._snapshot, state)
        log.info("Worker stopped.")

    def _in_thread(self, work: Callable[[], None]) -> asyncio.Future[None]:
        """Run a part of the worker. When one ends, for whatever reason, the others end too."""
        future = asyncio.get_running_loop().run_in_executor(None, work)
        future.add_done_callback(lambda _: self._stop.set())
        return future

    def _follow_log(self, state: ServingState) -> None:
        with suppress(Stopped):
            with LogReader(self._settings.kafka, self._backfill.history, state.positions) as reader:
                while not reader.caught_up:
                    self._fold_some(state, reader)
            self._warm_up(state)
            # Compiling can take a minute, so the worker catches up once more before it takes requests.
            with LogReader(self._settings.kafka, self._backfill.history, state.positions) as reader:
                while not reader.caught_up:
                    self._fold_some(state, reader)
                self._caught_up.set()
                while True:
                    self._fold_some(state, reader)

    def _fold_some(self, state: ServingState, reader: LogReader) -> None:
        # This outlasts `stop`, because a request that is draining may wait for its place in the log.
        for batch in reader.poll(0.1):
            state.fold(batch, live=self._caught_up.is_set())
            if self._drained.is_set():
                break
        if self._drained.is_set():
            raise Stopped
        state.lag = reader.lag()

    def _follow_releases(self, updater: Updater) -> None:
        try:
            while not self._stop.wait(POLL_S):
                updater.step()
        finally:
            updater.close()

    def _take_requests(self, feed: RequestFeed) -> None:
        while not self._caught_up.wait(0.1):
            if self._stop.is_set():
                return
        feed.run(self._stop, self._joined)

    def _warm_up(self, state: ServingState) -> None:
        """Load or compile every kernel now, so that no request waits for that."""
        settings = self._settings
        request = check_request(
            {"user_id": "warm-up", "debug": True}, "warm-up", settings.attributes, settings.retrieval.k
        )
        with state.lock:
            engine = state.engine
            engine.features.warm()
            engine.index.warm()
            Ledger.warm()
            engine.answer([request], now_ms())
        state.tidy()
        # A full collection over the libraries' objects would stall requests for a quarter of a second.
        gc.collect()
        gc.freeze()
        log.info(
            "Worker caught up: %d ads, %d features, model %s, kernel %s, on %s.",
            len(engine.catalog),
            len(engine.graphs),
            engine.model.version,
            engine.index.kernel,
            url(settings.http),
        )

    def _snapshot(self, state: ServingState) -> None:
        if self._saved == (state.positions, state.releases):
            return
        releases = state.releases
        try:
            positions, arrays = state.snapshot()
            header = Header(log_uuid=self._identity.uuid, positions=positions, timestamp=now_ms())
            with ThreadPoolExecutor(1, "snapshot", _yield_to_requests) as writer:
                writer.submit(write_snapshot, self._storage, header, arrays).result()
        except (AdloomError, OSError, MemoryError) as error:
            metrics.snapshot_failures.inc()
            log.error("No snapshot was written, so the next start takes longer: %r", error)
            return
        self._saved = positions, releases
        metrics.snapshot_time.set_to_current_time()
