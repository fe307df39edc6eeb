"""Writing a replica's snapshots while it serves."""

import asyncio
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.errors import AdloomError
from adloom.schemas.shards import WHOLE, Shard
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import Header, write_snapshot
from adloom.streams.worker import metrics
from adloom.streams.worker.owner import Owner
from adloom.streams.worker.replica import Replica

log = logging.getLogger(__name__)


class Snapshotter:
    def __init__(self, storage: Storage, identity: LogIdentity, shard: Shard = WHOLE) -> None:
        self._storage, self._identity, self._shard = storage, identity, shard
        self._writer = ThreadPoolExecutor(1, "snapshot", _yield_to_requests)
        self._saved: object = None

    async def write(self, replica: Replica, owner: Owner) -> None:
        """Write one, if it would be new and right. Folds wait while it is copied, and requests do not."""
        releases, clean_of = replica.releases, replica.clean_of
        if self._saved == (replica.positions, releases, clean_of) or replica.is_ahead or not replica.is_clean:
            return
        try:
            positions, arrays = await owner.start(replica.snapshot(), alone=True)
            header = Header(
                log_uuid=self._identity.uuid, positions=positions, timestamp=now_ms(), erasures=clean_of
            )
            await asyncio.wrap_future(self._writer.submit(self._store, header, arrays))
        except (AdloomError, OSError, MemoryError) as error:
            metrics.snapshot_failures.inc()
            log.error("No snapshot was written, so the next start takes longer: %r", error)
            return
        self._saved = positions, releases, clean_of
        metrics.snapshot_time.set_to_current_time()

    def _store(self, header: Header, arrays: dict[str, NDArray[Any]]) -> None:
        try:
            write_snapshot(self._storage, header, arrays, self._shard)
        finally:
            while arrays:  # freeing holds the interpreter, so requests get their turns between the arrays
                arrays.popitem()


def _yield_to_requests() -> None:
    """Lower this thread's priority, for good. Only Linux has one for each thread."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(10)
