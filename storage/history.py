"""The one reader of stored history: the imports, then each partition of the archived log."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.log import CATALOG, IMPORTED, LogBatch, log_schemas
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.schemas.tables import conform
from adloom.storage.archive import Archive, ArchiveFile
from adloom.storage.archive.archive import statistics_of
from adloom.storage.cursors import Cursor
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList
from adloom.storage.imports import Segments
from adloom.storage.positions import is_within
from adloom.storage.snapshots import has_base

log = logging.getLogger(__name__)


class History:
    """All that has been stored, under the attributes declared today and without erased users.

    `imports` is always a set of segments as `Positions` holds it; None means those that are live now.
    """

    def __init__(self, storage: Storage, attributes: Attributes, erasures: ErasureList | None = None) -> None:
        self.storage, self.attributes = storage, attributes
        self.erasures = erasures or ErasureList(storage)
        self.archive, self.segments = Archive(storage, self.erasures), Segments(storage, self.erasures)
        self.schemas = log_schemas(attributes)
        self._archived = Positions()

    def imported(self, imports: Sequence[int] | None = None, since: int | None = None) -> Iterator[LogBatch]:
        """The imported events in time order, less the files that end before `since`."""
        for table in self.segments.events(self.attributes, imports, since):
            yield LogBatch("events", IMPORTED, 0, table)

    def read(self, partition: int, start: int | None = None, end: int | None = None) -> Iterator[LogBatch]:
        """The records of CATALOG or of a partition of events: by default, all that the archive holds."""
        for kind, table in self._archived_rows(partition, start, end):
            yield LogBatch(
                kind, partition, table["offset"][-1].as_py() + 1, conform(table, self.schemas[kind])
            )

    def between(self, start: Positions, end: Positions) -> Iterator[LogBatch]:
        """The log from one set of positions up to another, the catalogue first."""
        firsts = by_partition(start)
        for partition, stop in by_partition(end).items():
            if (first := firsts.get(partition, 0)) < stop:
                yield from self.read(partition, first, stop)

    def events(self, imports: Sequence[int] | None = None, since: int | None = None) -> Iterator[LogBatch]:
        """Every stored event: imported, then a partition at a time. Files before `since` are skipped."""
        yield from self.imported(imports, since)
        for partition, start in self.archive.starts_since("events", since).items():
            yield from self.read(partition, start)

    def event_cursors(self, imports: Sequence[int], clock: str) -> dict[int, Cursor]:
        """A cursor on each partition, going by `offset` or `logged_at`, and on IMPORTED, going by time."""
        cursors: dict[int, Cursor] = {}
        self.extend_cursors(cursors, clock)
        imported = (batch.table for batch in self.imported(imports))
        return cursors | {IMPORTED: Cursor(imported, "timestamp", self.schemas["events"])}

    def extend_cursors(self, cursors: dict[int, Cursor], clock: str) -> None:
        """Give each partition's cursor the events that have been archived since it was given any."""
        for partition, end in sorted(self.archive.ends("events").items()):
            cursor = cursors.setdefault(partition, Cursor((), clock, self.schemas["events"]))
            if end > cursor.end:
                cursor.extend(self._in_order(partition, "events", cursor.end or None, end), end)

    def newest_time(self) -> int:
        """When the newest stored event was logged, or 0."""
        files = {file.partition: file for file in self.archive.files("events")}.values()
        tables = (
            self.archive.read("events", file.partition, file.start, None, ["logged_at"]) for file in files
        )
        times = (pc.max(table["logged_at"]).as_py() or 0 for each in tables for table in each)
        return max([*times, self.segments.cutover() or 0])

    def ad_cursor(self, clock: str) -> Cursor:
        """A cursor on the catalogue's ads, going by `offset` or `logged_at`."""
        return Cursor(self._in_order(CATALOG, "ads"), clock, self.schemas["ads"])

    def require(self, positions: Positions) -> None:
        """Raise unless the archive reaches as far as a result saw."""
        if not is_within(positions, self._archived):
            self._archived = self.archive.positions()
        if not is_within(positions, archived := self._archived):
            raise AdloomError(
                f"a result saw the log up to catalogue offset {positions.catalog} and event offsets "
                f"{list(positions.events)}, and the archive ends at {archived.catalog} and "
                f"{list(archived.events)}; let intake run until it has archived them."
            )

    def require_importable(self) -> None:
        """Raise unless workers can take in a new import, for which they fold the log from its beginning."""
        if has_base(self.storage) and self.archive.has_expired("events"):
            raise AdloomError(
                "nothing was imported: old events have expired under intake.archive.event_retention, and an "
                "import takes effect by folding all events again; use a new data_dir and kafka.prefix."
            )

    def time_reached(self) -> int:
        """A time that stored events show to have come, within a day of the newest. It needs no clock."""
        last_days = {file.partition: file.date for file in self.archive.files("events")}
        day = np.datetime64(min(last_days.values(), default="1970-01-01"), "ms")
        return max(int(day.astype(np.int64)), self.segments.cutover() or 0)

    def retained_since(self) -> int | None:
        """The time from which no event has expired. None if none has."""
        oldest = {file.partition: file for file in reversed(self.archive.files("events"))}
        date = max((file.date for file in oldest.values() if file.start), default=None)
        return None if date is None else int(np.datetime64(date, "ms").astype(np.int64))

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

    def _archived_rows(
        self, partition: int, start: int | None = None, end: int | None = None
    ) -> Iterator[tuple[str, pa.Table]]:
        if partition == CATALOG:
            return self.archive.catalog(start, end)
        tables = _whole_records(self.archive.read("events", partition, start, end))
        return (("events", table) for table in tables)

    def _in_order(
        self, partition: int, kind: str, start: int | None = None, end: int | None = None
    ) -> Iterator[pa.Table]:
        """A partition's rows of one kind, whose `logged_at` never decreases.

        Rows in a file that is dated after a later one were stamped by a fast clock, and go by their arrival.
        """
        files = self.archive.files(kind, 0 if partition == CATALOG else partition)
        ends, days = [file.end for file in files], np.array([file.date for file in files], "datetime64[D]")
        # One day proves nothing: an empty file has the date of the clock that wrote it.
        is_ahead = np.append(days > np.minimum.accumulate(days[::-1])[::-1] + 1, False)
        latest = 0
        for table in (table for each, table in self._archived_rows(partition, start, end) if each == kind):
            times = logged = table["logged_at"].to_numpy()
            if is_ahead.any():
                ahead = is_ahead[np.searchsorted(ends, table["offset"].to_numpy(), "right")]
                times = np.where(ahead, np.minimum(times, table["received_at"].to_numpy()), times)
            times = np.maximum.accumulate(np.maximum(times, latest))
            latest, at = times[-1], table.schema.get_field_index("logged_at")
            yield table if (times == logged).all() else table.set_column(at, "logged_at", pa.array(times))

    def _ends_before(self, file: ArchiveFile, time: int | None) -> bool:
        """Whether all of a file's events are earlier. Its date is of their arrival, which does not say."""
        if time is None:
            return False
        try:
            with self.storage.open(file.path) as source:
                footer = pq.read_metadata(source)
        except FileNotFoundError:  # merged into another since the listing
            return False
        ranges = statistics_of(footer, "timestamp").values()
        return all(each is not None and each.has_min_max and each.max < time for each in ranges)


def by_partition(positions: Positions) -> dict[int, int]:
    return {CATALOG: positions.catalog, **dict(enumerate(positions.events))}


def _whole_records(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, regrouped so that no record is split: a position cannot name half of one."""
    held = None
    for table in tables:
        if held is not None:
            if rest := np.searchsorted(table["offset"].to_numpy(), held["offset"][-1].as_py(), "right"):
                held, table = pa.concat_tables([held, table[:rest]]), table[rest:]
            if not len(table):
                continue
            yield held
        held = table
    if held is not None:
        yield held
