"""Running intake's steps side by side until told to stop."""

import gc
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from adloom.operators.intake import by_partition, join_ads
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.deduplicator import Deduplicator
from adloom.operators.tables.keys import KeyTable
from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.codecs.plain.events import PlainEvents
from adloom.schemas.decisions import Decision, Signer
from adloom.schemas.settings import Settings
from adloom.storage.allocator import keep_freed_memory
from adloom.storage.archive import Archive
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList
from adloom.streams.intake.archive_step import ArchiveStep
from adloom.streams.intake.catalog_copy import CatalogCopy
from adloom.streams.intake.catalog_step import CatalogStep
from adloom.streams.intake.checkpoints import CatalogCheckpoints
from adloom.streams.intake.compactor import Compactor
from adloom.streams.intake.digester import Digester
from adloom.streams.intake.followed_topics import follow_topics
from adloom.streams.intake.log_step import LogStep
from adloom.streams.intake.refill import refill
from adloom.streams.intake.stage_step import StageStep
from adloom.streams.intake.step import Step
from adloom.streams.startup import join_log

_WATCH_S = 0.1
_OBJECTS_PER_MESSAGE = 10


@contextmanager
def rare_collections(batch_size: int) -> Iterator[None]:
    """Collect garbage less often than once a batch, whose objects hold no cycles and die together."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _OBJECTS_PER_MESSAGE * batch_size))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _load_kernels(attributes: Attributes) -> None:
    """Take one made-up event through the steps, so that no partition is held while Numba compiles."""
    KeyTable.warm()
    decoder, catalog = Decoder(attributes), Catalog(attributes)
    catalog.apply(decoder.decode("ads", [b'{"ad_id":"a"}'], now_ms()).table)
    PlainEvents.warm()
    signed = Signer().sign(Decision(0, "r", "u", "a", None, 1, "cpc", 0))
    event = {"type": "click", "user_id": "u", "ad_id": "a", "decision_id": signed}
    events = Signer().verify(decoder.decode("events", [event], now_ms()).table)
    for _, table in by_partition(join_ads(events, catalog, 0), 1):
        Deduplicator(1).fresh(table.take([0] * 5_000))  # enough to make its table grow


def run_intake(settings: Settings, stop: threading.Event, ready: threading.Event | None = None) -> None:
    """Block until `stop` is set, or raise when a step cannot go on.

    `ready` is set once every step has joined its group and taken over its partitions.
    """
    identity = join_log(settings)
    keep_freed_memory()
    _load_kernels(settings.attributes)
    digester = Digester(settings) if settings.worker.own_shard.foreign(identity.partitions) else None
    storage = Storage(settings)
    archive = Archive(storage, ErasureList(storage, Signer.from_settings(settings)))
    # The archive stops last, so that it holds all that the other steps logged.
    stop_log, stop_archive = threading.Event(), threading.Event()
    with (
        rare_collections(settings.intake.batch_size),
        closing(CatalogCopy(settings, stop_log)) as copy,
        CatalogCheckpoints(archive.storage, identity, copy),
        ThreadPoolExecutor(5, "adloom-intake") as pool,
    ):
        watch = follow_topics(settings, copy)
        steps: list[Step[Any]] = [
            StageStep(settings, stop_log, copy, watch, identity.partitions),
            CatalogStep(settings, stop_log, copy, watch),
            LogStep(settings, stop_log, digester),
        ]
        archiver = ArchiveStep(settings, stop_archive, archive)
        compactor = Compactor(
            archive, settings.intake.archive, archiver.owned, partial(refill, settings, archive)
        )
        logging = [pool.submit(step.run) for step in steps]
        running: list[Future[None]] = [
            *logging,
            pool.submit(archiver.run),
            pool.submit(compactor.run, stop_archive),
        ]
        try:
            while not stop.wait(_WATCH_S) and not any(future.done() for future in running):
                watch.poll()
                if ready is not None and archiver.ready and all(step.ready for step in steps):
                    ready.set()
        finally:
            stop_log.set()
            wait(logging)
            stop_archive.set()
    for future in running:
        future.result()
