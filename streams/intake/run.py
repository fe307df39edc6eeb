"""Running intake's steps side by side until told to stop."""

import gc
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import Any

from adloom.schemas.settings import Settings
from adloom.streams.archive import Archive
from adloom.streams.intake.archive_step import ArchiveStep
from adloom.streams.intake.catalog_copy import CatalogCopy
from adloom.streams.intake.catalog_step import CatalogStep
from adloom.streams.intake.keeper import Keeper
from adloom.streams.intake.log_step import LogStep
from adloom.streams.intake.stage_step import StageStep
from adloom.streams.intake.step import Step
from adloom.streams.storage import Storage
from adloom.streams.topics import ensure_topics

_WATCH_S = 0.1
_OBJECTS_PER_MESSAGE = 10


@contextmanager
def rare_collections(batch_size: int) -> Iterator[None]:
    """A batch's objects hold no cycles and die together, so collecting in mid-batch is all waste."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _OBJECTS_PER_MESSAGE * batch_size))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def run_intake(settings: Settings, stop: threading.Event, ready: threading.Event | None = None) -> None:
    """Block until `stop` is set, or raise when a step cannot go on.

    `ready` is set once every step has joined its group and taken over its partitions.
    """
    identity = ensure_topics(settings)
    archive = Archive(Storage(settings))
    archive.adopt(identity)
    # The archive stops last, so that it holds all that the other steps logged.
    stop_log, stop_archive = threading.Event(), threading.Event()
    with (
        rare_collections(settings.intake.batch_size),
        closing(CatalogCopy(settings, stop_log)) as copy,
        ThreadPoolExecutor(5, "adloom-intake") as pool,
    ):
        steps: list[Step[Any]] = [
            StageStep(settings, stop_log, copy, identity.partitions),
            CatalogStep(settings, stop_log, copy),
            LogStep(settings, stop_log),
        ]
        archiver = ArchiveStep(settings, stop_archive, archive)
        keeper = Keeper(archive, settings.intake.archive, archiver.owned)
        logging = [pool.submit(step.run) for step in steps]
        running: list[Future[None]] = [
            *logging,
            pool.submit(archiver.run),
            pool.submit(keeper.run, stop_archive),
        ]
        try:
            while not stop.wait(_WATCH_S) and not any(future.done() for future in running):
                if ready is not None and archiver.ready and all(step.ready for step in steps):
                    ready.set()
        finally:
            stop_log.set()
            wait(logging)
            stop_archive.set()
    for future in running:
        future.result()
