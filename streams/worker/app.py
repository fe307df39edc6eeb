"""A worker's life: restore, catch up, serve, then drain and write a snapshot."""

import asyncio
import gc
import logging
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import faust

from adloom.operators.index import resolve_device
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.allocator import keep_freed_memory
from adloom.storage.data_dir import Storage
from adloom.streams.http import Probes, add_common_routes, listen, url
from adloom.streams.worker import metrics
from adloom.streams.worker.backfill import Backfill
from adloom.streams.worker.handover import take_over
from adloom.streams.worker.input_routes import InputRoutes
from adloom.streams.worker.log import Stopped
from adloom.streams.worker.owner import Message
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.replica import Replica
from adloom.streams.worker.restore import restore
from adloom.streams.worker.routes import worker_routes
from adloom.streams.worker.server import DRAIN_S, Server
from adloom.streams.worker.shard_log import open_log
from adloom.streams.worker.snapshots import Snapshotter
from adloom.streams.worker.tracking import TrackingRoutes

_TIDY_S = 10
_THREADS = 12  # one for each kind of work that may be handed off at once, and some to spare
# How long another thread may keep the interpreter from the owner. Python's own 5 ms is several requests.
_SWITCH_INTERVAL_S = 0.0005
# Under Python's own 700, the collector would walk the objects of waiting requests again and again.
_YOUNG_OBJECTS = 20_000
_KEPT_MIB = 32  # of freed memory: room for what is fetched of the log at once

log = logging.getLogger(__name__)


class _App(faust.App):
    """Hosts the owner as its agent, HTTP and timers. Faust's consumer can skip messages, so Kafka is off."""

    logger = logging.getLogger("faust")  # and not adloom's, which is where a subclass would log

    class BootStrategy(faust.app.base.BootStrategy):
        enable_kafka = False

    async def _wait_for_table_recovery_completed(self) -> bool:
        return False  # there are no tables, and with no consumer the wait would never end


class Worker:
    def __init__(self, settings: Settings, identity: LogIdentity, stop: threading.Event) -> None:
        self._settings = settings
        self._identity = identity
        self._stop = stop
        self._storage = Storage(settings)
        self._backfill = Backfill(settings, self._storage, stop)
        self._snapshots = Snapshotter(self._storage, identity, settings.worker.own_shard)
        self._server: Server | None = None
        self._tracking = TrackingRoutes(settings, self._catalog)

    def is_ready(self) -> bool:
        server = self._ready_server()
        return server is not None and (server.peers is None or server.peers.is_known)

    async def run(self, probes: Probes) -> None:
        """Serve until `stop` is set, or until any part fails."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "worker"))
        with tempfile.TemporaryDirectory(prefix="adloom-faust-") as scratch:
            queue: asyncio.Future[asyncio.Queue[Message]] = asyncio.Future()
            app = self._build_app(scratch, queue)
            settings, web_app = self._settings, app.web.web_app  # type: ignore[attr-defined]
            add_common_routes(web_app, settings.http, probes)
            web_app.add_routes(worker_routes(settings, self._ready_server))
            web_app.add_routes([*InputRoutes(settings).routes, *self._tracking.routes])
            metrics.ready.set_function(self.is_ready)
            await app.start()
            serving = asyncio.create_task(self._serve(await queue))
            try:
                while not serving.done():
                    await asyncio.wait([serving], timeout=0.1)
                    if app.crash_reason:
                        raise app.crash_reason
                    if self._server and self._server.failure:
                        self._stop.set()
                with suppress(Stopped):
                    serving.result()
                if self._server and self._server.failure:
                    raise self._server.failure
            finally:
                self._stop.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(app.stop(), DRAIN_S)
                await self._tracking.close(DRAIN_S)

    def _catalog(self) -> Catalog | None:
        """Also while the worker is not ready, as when Kafka is down."""
        return self._server.replica.state.catalog if self._server else None

    def _ready_server(self) -> Server | None:
        server = self._server
        return server if server and server.joined.is_set() and not self._stop.is_set() else None

    def _build_app(self, scratch: str, queue: asyncio.Future[asyncio.Queue[Message]]) -> faust.App:
        settings = self._settings
        app = _App(
            f"{settings.kafka.prefix}worker",
            datadir=scratch,
            web_bind=settings.http.host,
            web_port=settings.http.port,
            web_in_thread=False,
            web_router_enabled=False,
            web_tables_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            loop=asyncio.get_running_loop(),
        )
        web: Any = app.web
        web.start_server = partial(listen, web._runner, settings.http)
        app.flow_control.resume()  # otherwise left to the consumer's first assignment
        channel = app.channel(maxsize=sys.maxsize)  # `worker.max_pending` is what bounds it

        @app.agent(channel, name="owner")
        async def own(stream: Any) -> None:
            queue.set_result(stream.channel.queue)  # a stream reads a copy of the channel, with its own queue
            try:
                async for message in stream:
                    assert self._server
                    await self._server.owner.work(message)
            except Exception as error:  # faust would start the agent again, without the jobs that it held
                await app.crash(error)

        @app.timer(_TIDY_S, name="tidy")  # type: ignore[untyped-decorator]
        async def tidy() -> None:
            if server := self._ready_server():
                await server.owner.start(server.replica.tidy())

        every_s = parse_duration(settings.worker.snapshot_every) / 1000

        @app.timer(every_s, name="snapshot", max_drift_correction=0)  # type: ignore[untyped-decorator]
        async def snapshot() -> None:
            if server := self._ready_server():
                await self._snapshots.write(server.replica, server.owner)

        return app

    async def _serve(self, queue: asyncio.Queue[Message]) -> None:
        settings = self._settings
        loader = ReleaseLoader(settings, self._storage, resolve_device(settings.device))
        replica = await asyncio.to_thread(restore, self._backfill, loader, self._identity)
        keep_freed_memory(_KEPT_MIB)
        metrics.log_lag.set_function(lambda: replica.lag)
        with suppress(Stopped):  # what was folded until then is still worth a snapshot
            await asyncio.to_thread(self._catch_up, replica)
            keep_up = partial(self._keep_up, replica)
            await asyncio.to_thread(take_over, settings, self._storage, self._stop, keep_up)
        server = self._server = Server(settings, replica, queue)
        metrics.pending.set_function(lambda: server.pending)
        if not self._stop.is_set():
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
            gc.set_threshold(_YOUNG_OBJECTS)
            await server.run(self._backfill, loader, self._stop)
        await self._snapshots.write(replica, server.owner)
        log.info("Worker stopped.")

    def _fold_log(self, replica: Replica) -> None:
        history = self._backfill.history
        with open_log(self._settings, history, replica.positions, replica.digest_columns) as reader:
            for batch in reader.read_all(self._stop):
                replica.fold(batch, live=False)
                replica.lag = reader.lag()
                if self._stop.is_set():
                    raise Stopped

    def _keep_up(self, replica: Replica) -> None:
        self._fold_log(replica)
        run_now(replica.tidy())

    def _catch_up(self, replica: Replica) -> None:
        """Fold the log and load every kernel. It can take minutes, so it is done before the owner starts."""
        self._fold_log(replica)
        replica.warm()
        run_now(replica.tidy())
        # A full collection over the libraries' objects would stall requests for a quarter of a second.
        gc.collect()
        gc.freeze()
        state = replica.state
        log.info(
            "Worker caught up: %d ads, %d features, model %s, kernel %s, on %s.",
            len(state.catalog),
            len(state.graphs),
            state.model.version,
            state.index.kernel,
            url(self._settings.http),
        )
