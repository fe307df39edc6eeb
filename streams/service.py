"""One process of the pipeline, from start to signal. `python -m` runs it with settings from stdin."""

import asyncio
import faulthandler
import logging
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

import uvloop
from aiohttp import web

from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings import Settings
from adloom.streams.compile_notice import announce_compiling
from adloom.streams.http import Probes, add_common_routes, choose_address, listen, url
from adloom.streams.kafka.shard_groups import require_groups
from adloom.streams.kafka.topics import TopicAdmin
from adloom.streams.local.pipeline import Pipeline, Role
from adloom.streams.settings_warnings import settings_warnings
from adloom.streams.startup import join_log

_INTAKE_STOP_S = 45

log = logging.getLogger("adloom.streams.service")


def serve(settings: Settings, role: Role, announce: bool = True) -> None:
    """Run until SIGTERM or SIGINT, then drain. A second signal ends the process at once."""
    settings = settings.model_copy(update={"http": choose_address(settings.http)})
    _timestamp_logs(role)
    if announce:
        announce_compiling()
    stop = threading.Event()

    def request_stop(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)
        if role == "intake":  # a Kafka call may never return, and ending in the midst of one loses nothing
            faulthandler.dump_traceback_later(_INTAKE_STOP_S, exit=True)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, request_stop)
    if role == "intake":
        asyncio.run(_run_intake(settings, stop, announce))
    else:
        _run_worker(settings, stop, announce, with_intake=role == "all")


async def _run_intake(settings: Settings, stop: threading.Event, announce: bool) -> None:
    from adloom.streams.intake import run_intake

    ready = threading.Event()
    app = web.Application()
    add_common_routes(app, settings.http, Probes(lambda: ready.is_set() and not stop.is_set()))
    runner = web.AppRunner(app, access_log=None)
    try:
        await listen(runner, settings.http)
        if announce:
            _announce(ready.is_set, settings, stop)
        await asyncio.to_thread(run_intake, settings, stop, ready)
    finally:
        await runner.cleanup()


def _run_worker(settings: Settings, stop: threading.Event, announce: bool, with_intake: bool) -> None:
    from adloom.streams.worker.tracking import check_tracking

    check_tracking(settings)
    if (shards := settings.worker.shards) > 1:
        if settings.worker.shard is None:
            raise UsageError(
                f"worker.shards is {shards}, so give this worker a --shard from 0 to {shards - 1}."
            )
        require_groups(TopicAdmin(settings.kafka))
    identity = join_log(settings)
    for warning in settings_warnings(settings):
        log.warning("%s", warning)
    with ExitStack() as stack:
        intake = None
        if with_intake:
            # In a process of its own: parsing JSON would hold the interpreter lock that requests need.
            intake = Pipeline(settings, "intake")
            intake.start(wait=False)
            stack.callback(intake.stop)
            threading.Thread(target=_stop_with, args=(intake, stop), daemon=True).start()

        from adloom.streams.worker.app import Worker

        worker = Worker(settings, identity, stop)

        def is_ready() -> bool:
            return worker.is_ready() and (intake is None or intake.is_ready())

        if announce:
            _announce(is_ready, settings, stop)
        uvloop.run(worker.run(Probes(worker.is_ready, intake.url if intake else None)))
        if intake and intake.process.poll() not in (None, 0):
            raise AdloomError("Intake stopped, so the worker did too; its own message is above.")


def _announce(is_ready: Callable[[], bool], settings: Settings, stop: threading.Event) -> None:
    def watch() -> None:
        while not stop.wait(0.1):
            if is_ready():
                log.info("Ready on %s", url(settings.http))
                return

    threading.Thread(target=watch, daemon=True).start()


def _stop_with(child: Pipeline, stop: threading.Event) -> None:
    child.process.wait()
    stop.set()


def _timestamp_logs(role: Role) -> None:
    name = "intake" if role == "intake" else "worker"
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {name}: %(message)s", force=True)
    for chatty in ("faust", "mode"):  # which warn whenever a timer is late
        logging.getLogger(chatty).setLevel(logging.ERROR)


def _main(role: Role, level: int) -> None:
    logging.getLogger("adloom").setLevel(level)
    try:
        serve(
            Settings.model_validate_json(sys.stdin.buffer.read()), role, announce=False
        )  # the port is private
    except (AdloomError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))  # type: ignore[arg-type]
