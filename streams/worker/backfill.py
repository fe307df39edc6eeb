"""Folding history into new state, and handing it over to the live log by offset."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

import pyarrow.parquet as pq
from msgspec.structs import replace

from adloom.operators.features.engine import FeatureEngine
from adloom.schemas.messages import Positions
from adloom.schemas.settings import Settings
from adloom.schemas.tables import IMPORTED
from adloom.storage.archive import Archive
from adloom.storage.archive.files import ArchiveFile
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments
from adloom.storage.snapshots import has_base
from adloom.streams.worker.log import LogBatch, LogReader, Stopped
from adloom.streams.worker.state import ServingState

# Once a pass over the log is this short, the live batches that arrive during one more fit in memory.
_SHORT_PASS_S = 2.0

log = logging.getLogger(__name__)

Fold = Callable[[LogBatch], None]


def into_features(features: FeatureEngine) -> Fold:
    def fold(batch: LogBatch) -> None:
        if batch.kind == "events":
            features.fold(batch.table)

    return fold


class Backfill:
    """Imports, then the log, whether that is now in the archive or in Kafka."""

    def __init__(self, settings: Settings, storage: Storage, stop: threading.Event) -> None:
        self.settings = settings
        self.storage = storage
        self.archive = Archive(storage)
        self.segments = Segments(storage)
        self._stop = stop

    def fold_imports(self, numbers: Sequence[int], fold: Fold, since: int | None = None) -> None:
        for table in self.segments.events(self.settings.attributes, numbers, since):
            if self._stop.is_set():
                raise Stopped
            fold(LogBatch("events", IMPORTED, 0, table))

    def fold_log(self, start: Positions, end: Positions, fold: Fold) -> None:
        with LogReader(self.settings, self.archive, start, end) as reader:
            for batch in reader.read_all(self._stop):
                fold(batch)

    def start_for_features(self, positions: Positions, since: int | None = None) -> Positions:
        """Where features that want the events from `since` on begin. They need no catalogue."""
        starts, cut_short = [], False
        may_have_expired, archived = has_base(self.storage), self.archive.files("events")
        for partition, end in enumerate(positions.events):
            files = [file for file in archived if file.partition == partition]
            start = files[0].start if files and may_have_expired else 0
            too_old = list(takewhile(lambda file: self._ends_before(file, since), files))
            cut_short |= start > 0 and not too_old
            starts.append(min(too_old[-1].end if too_old else start, end))
        if cut_short:
            log.warning(
                "Old events have expired from the archive, so new features count only those that remain."
            )
        return replace(positions, events=tuple(starts))

    def _ends_before(self, file: ArchiveFile, time: int | None) -> bool:
        """By the events' own times. A file's date is that of their arrival, which does not bound them."""
        if time is None:
            return False
        try:
            with self.storage.open(file.path) as source:
                footer = pq.read_metadata(source)
        except FileNotFoundError:  # merged into another since the listing
            return False
        column = [footer.schema.column(i).path for i in range(footer.num_columns)].index("timestamp")
        groups = (footer.row_group(i) for i in range(footer.num_row_groups))
        ranges = [group.column(column).statistics for group in groups if group.num_rows]
        return all(each is not None and each.has_min_max and each.max < time for each in ranges)

    @contextmanager
    def catch_up(self, state: ServingState, start: Positions, fold: Fold) -> Iterator[None]:
        """Fold the log from `start`. The body runs under the lock, with both at the same positions."""
        while True:
            began, end = time.monotonic(), state.positions
            self.fold_log(start, end, fold)
            start = end
            if time.monotonic() - began < _SHORT_PASS_S:
                break
        with state.tap() as (end, live):
            self.fold_log(start, end, fold)
            while live:
                fold(live.popleft())
            with state.lock:
                while live:
                    fold(live.popleft())
                yield
