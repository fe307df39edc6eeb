"""Checkpoints of intake's catalogue, so that a start reads only the log's tail. They are a cache."""

import io
import logging
import threading
import time

import numpy as np

from adloom.schemas.codecs.log import LogIdentity
from adloom.storage.data_dir import Storage
from adloom.streams.intake.catalog_copy import CatalogCopy

log = logging.getLogger(__name__)

_LOOK_S = 1.0
_RETRY_S = 60.0
_LAST_WRITE_S = 5.0
_KEEP = 2
# One is due when the log after the last would take this many rows' time to fold, or a share of the ads'.
_LEAST_ROWS, _SHARE = 5_000, 0.25


class CatalogCheckpoints:
    """The checkpoints of one log's catalogue, each named by the offset that it covers.

    Entering restores the copy. They are then written as due, in a thread that a hung store can keep.
    """

    def __init__(self, storage: Storage, identity: LogIdentity, copy: CatalogCopy) -> None:
        self._storage, self._copy = storage, copy
        self._folder = f"snapshots/catalog/{identity.uuid}"
        self._saved = 0  # the copy's `work` at the last one
        self._stop = threading.Event()
        self._writer = threading.Thread(target=self._run, name="adloom-checkpoints", daemon=True)

    def __enter__(self) -> None:
        self._restore()
        self._writer.start()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._writer.join(_LAST_WRITE_S)

    def _restore(self) -> None:
        """Fill the copy from the newest that is whole and fits."""
        for path in reversed(self._storage.list(self._folder)):
            try:
                # The zip format checks each array's CRC as it is read.
                with self._storage.open(path) as file, np.load(file, allow_pickle=False) as arrays:
                    self._copy.restore(dict(arrays))
                return
            except Exception as error:  # whatever the damage, the log gives the same catalogue
                log.warning("The checkpoint %s is passed over: %s", path, error)

    def _run(self) -> None:
        wait_s, is_last = _LOOK_S, False
        while not is_last:
            is_last, started = self._stop.wait(wait_s), time.monotonic()
            try:
                if self._copy.work - self._saved >= max(_LEAST_ROWS, _SHARE * len(self._copy.catalog)):
                    self._write()
                wait_s = _LOOK_S + 10 * (time.monotonic() - started)
            except (OSError, MemoryError) as error:
                log.warning("No checkpoint of the catalogue was written, so a start takes longer: %r", error)
                wait_s = _RETRY_S

    def _write(self) -> None:
        with self._copy.lock:
            work, offset, arrays = self._copy.work, self._copy.offset, self._copy.snapshot()
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        self._storage.write(f"{self._folder}/{offset:020d}.npz", file.getbuffer())
        self._saved = work
        for old in self._storage.list(self._folder)[:-_KEEP]:
            self._storage.delete(old)
