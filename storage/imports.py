"""Imported history: numbered, immutable segments of events or ads, folded before the log.

A segment is Parquet files under `imports/KIND/date=.../` and a manifest that names them. The manifest is
written last, so an import that stops halfway leaves nothing that a reader sees. An empty receipt follows
it, so that a lost manifest is not taken for such an import. Only erasure replaces a file.
"""

import itertools
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.tables import IDENTITY, ad_schema, conform, event_schema
from adloom.schemas.times import DAY_MS, format_time
from adloom.storage.ad_history import AdHistory
from adloom.storage.archive.checksums import CheckedFile, damaged, with_checksums
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList, scrubbed
from adloom.storage.records import NumberedRecords

if TYPE_CHECKING:
    from adloom.schemas.erasure.users import ErasedUsers

FORMAT = 1
BATCH_ROWS = 65_536
FILE_BYTES = 64 << 20

SegmentKind = Literal["events", "ads"]
_TIMES = dict.fromkeys(["timestamp", "received_at", "logged_at"], "DELTA_BINARY_PACKED")
_DISTINCT = ("event_id", "user_id", "ad_id", "decision_id", *_TIMES)
_MANIFESTS, _RECEIPTS = "imports/segments", "imports/receipts"
_FIRST_SIZE = b"adloom.first_size"  # in a file that erasure has replaced: the size that its manifest has
_EVENT_ORDER = [("timestamp", "ascending"), ("event_id", "ascending")]


class Source(Struct, frozen=True):
    """An imported file: digests of its bytes and of how it was read. Rows name it in `source`."""

    name: str
    digest: str
    mapping: str


class Part(Struct, frozen=True, omit_defaults=True):
    """One Parquet file, within one UTC day, and its first and last timestamps. With no size, no checksums."""

    path: str
    rows: int
    start: int
    end: int
    size: int | None = None


class Segment(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One import's manifest. Parts are in time order; events are sorted by (timestamp, event_id)."""

    format: int
    number: int
    kind: SegmentKind
    imported_at: int
    sources: list[Source]
    parts: list[Part]
    supersedes: list[int]
    checksum: int | None = None

    def sealed(self) -> "Segment":
        """The manifest with the checksum of its other fields."""
        fields = msgspec.json.encode(msgspec.structs.replace(self, checksum=None))
        return msgspec.structs.replace(self, checksum=zlib.crc32(fields))


def stored_schema(kind: SegmentKind, attributes: Attributes) -> pa.Schema:
    """A segment's columns. Events are joined to their ads when read, so they have no ad columns."""
    if kind == "ads":
        fields = list(ad_schema(attributes))
    else:
        own = ["event_id", "type", "user_id", "ad_id", "position", "value", "decision_id", "context_extra"]
        own += ["query", "product_id"]
        fields = [
            event_schema(attributes).field(name) for name in (*own, "timestamp", "received_at", "logged_at")
        ]
        fields += attributes.context_fields()
    return pa.schema([*fields, ("source", pa.string())])


class Segments:
    """The imported segments. `numbers` is a set of them as `live` once gave it, or None for those now."""

    def __init__(self, storage: Storage, erasures: ErasureList | None = None) -> None:
        self._storage, self.erasures = storage, erasures or ErasureList(storage)
        self._manifests = NumberedRecords(storage, _MANIFESTS, Segment, FORMAT)
        self._checked = 0  # how many manifests

    def history(self) -> list[Segment]:
        """Every segment, superseded ones too."""
        segments = self._manifests.all()
        for number, segment in enumerate(segments[self._checked :], self._checked + 1):
            if segment.checksum is not None and segment != segment.sealed():
                raise damaged(f"{_MANIFESTS}/{number:08d}.json", "it fails its checksum")
        self._checked = len(segments)
        return segments

    def require_whole(self) -> None:
        """Raise if a manifest is damaged or lost. Parts are checked as they are read."""
        # Listed first, so that an import that finishes meanwhile is not taken for a lost one.
        paths = self._storage.list(_MANIFESTS) + self._storage.list(_RECEIPTS)
        names = (path.rpartition("/")[2].removesuffix(".json") for path in paths)
        if max(map(int, filter(str.isdecimal, names)), default=0) > (found := len(self.history())):
            raise AdloomError(
                f"{_MANIFESTS}/{found + 1:08d}.json is missing from data_dir; restore it from a backup, "
                "or delete imports/ and import everything again."
            )

    def live(self) -> tuple[int, ...]:
        segments = self.history()
        superseded = {number for segment in segments for number in segment.supersedes}
        return tuple(segment.number for segment in segments if segment.number not in superseded)

    def select(self, kind: SegmentKind, numbers: Sequence[int] | None = None) -> list[Segment]:
        segments = map(self._manifests.get, sorted(self.live() if numbers is None else numbers))
        return [segment for segment in segments if segment.kind == kind]

    def cutover(self, numbers: Sequence[int] | None = None) -> int | None:
        """The newest imported event's time."""
        return max((part.end for each in self.select("events", numbers) for part in each.parts), default=None)

    def identities(self, since: int, numbers: Sequence[int] | None = None) -> Iterator[pa.Table]:
        """What tells events apart, and their times, from the files that do not end before `since`."""
        parts = [part for each in self.select("events", numbers) for part in each.parts if part.end >= since]
        return self.read(parts, [*IDENTITY, "timestamp"])

    def events(
        self, attributes: Attributes, numbers: Sequence[int] | None = None, since: int | None = None
    ) -> Iterator[pa.Table]:
        """`event_schema` tables in (timestamp, event_id) order, each event with its ad as of then.

        Files that end before `since` are skipped, so only some earlier events are given.
        """
        self.require_whole()
        numbers = self.live() if numbers is None else numbers
        segments = self.select("events", numbers)
        if not segments:
            return
        ads, schema = self.ad_history(attributes, numbers), event_schema(attributes)
        erased = self.erasures.recent()
        for table in _rebatched(self._merged(segments, schema, since or 0)):
            yield ads.join(scrubbed("events", table, erased).combine_chunks())

    def ads(self, attributes: Attributes, numbers: Sequence[int] | None = None) -> pa.Table:
        """Every imported version of every ad, oldest first; on equal times the later import is later."""
        self.require_whole()
        schema = ad_schema(attributes)
        parts = [part for segment in self.select("ads", numbers) for part in segment.parts]
        tables = [conform(table, schema) for table in self.read(parts)]
        return pa.concat_tables([schema.empty_table(), *tables]).sort_by("timestamp")

    def ad_history(self, attributes: Attributes, numbers: Sequence[int] | None = None) -> AdHistory:
        """The imported ads, to be looked up as of given times."""
        return AdHistory(self.ads(attributes, numbers))

    def read(self, parts: Iterable[Part], columns: list[str] | None = None) -> Iterator[pa.Table]:
        """The parts' rows as stored: not joined, and with the attributes declared when they were imported."""
        for part in parts:
            with self._open(part, in_memory=True) as (file, checked):
                if checked.has_checksums:
                    checked.check_all()
                for batch in pq.ParquetFile(file).iter_batches(BATCH_ROWS, columns=columns):
                    yield pa.Table.from_batches([batch]).replace_schema_metadata(None)

    def event_files(self) -> list[str]:
        """Those of superseded segments too, and of imports that are under way or were killed."""
        return self._storage.list("imports/events")

    def scrub(self, path: str) -> bool:
        """Replace a file of events that has erased users by one with the same rows. Says whether it had."""

        def rewrite(erased: "ErasedUsers") -> bool:
            with self._open(Part(path, 0, 0, 0), in_memory=True) as (file, checked):
                checked.check_all()
                rows, size = pq.ParquetFile(file).read().replace_schema_metadata(None), _first_size(file)
            if (events := scrubbed("events", rows, erased)) is rows:
                return False
            events = events.sort_by(_EVENT_ORDER).replace_schema_metadata({_FIRST_SIZE: str(size)})
            self._storage.write(path, *_as_parquet(events.schema, [events]))
            return True

        return self.erasures.scrub(rewrite)

    def check(self, part: Part, every_byte: bool = True) -> None:
        """Raise if the part is missing or damaged. Without `every_byte`, only its end is read."""
        with self._open(part) as (_, checked):
            if every_byte:
                checked.check_all()

    @contextmanager
    def _open(self, part: Part, in_memory: bool = False) -> Iterator[tuple[pa.NativeFile, CheckedFile]]:
        cure = "restore it from a backup, or import that kind's files again with --replace"
        try:
            file = (
                pa.BufferReader(self._storage.read(part.path)) if in_memory else self._storage.open(part.path)
            )
            with file, closing(CheckedFile(file, part.path)) as checked:
                if part.size is not None and not (
                    checked.has_checksums and (checked.size() == part.size or _first_size(file) == part.size)
                ):
                    raise damaged(part.path, "it is not the file that was imported")
                yield file, checked
        except FileNotFoundError:
            raise AdloomError(f"{part.path} is missing from data_dir; {cure}.") from None
        except (OSError, pa.ArrowInvalid) as error:
            raise AdloomError(f"{part.path} in data_dir cannot be read ({error}); {cure}.") from None

    def add(
        self,
        number: int,
        kind: SegmentKind,
        tables: Iterable[pa.Table],
        sources: Sequence[Source],
        supersedes: Sequence[int] = (),
    ) -> Segment:
        """Store sorted tables as segment `number`, or nothing if another import has taken that number."""
        parts: list[Part] = []
        try:
            for _, rows in itertools.groupby(_by_file(tables), lambda numbered: numbered[0]):
                parts.append(self._write(kind, number, (table for _, table in rows)))
            for part in parts if kind == "events" and self.erasures.read() else ():
                self.scrub(part.path)
            segment = Segment(FORMAT, number, kind, now_ms(), list(sources), parts, list(supersedes))
            if not self._manifests.create(number, segment := segment.sealed()):
                raise AdloomError("another import finished first, so nothing was imported; run it again.")
        except BaseException:
            # An interrupt may come just after the manifest is written, and its files must then stay.
            named = {part.path for held in self.history() for part in held.parts}
            for path in {part.path for part in parts} - named:
                self._storage.delete(path)
            raise
        self._storage.write(f"{_RECEIPTS}/{number:08d}", b"")
        return segment

    def _write(self, kind: SegmentKind, number: int, tables: Iterator[pa.Table]) -> Part:
        first, spans = next(tables), list[tuple[int, int]]()

        def counted(table: pa.Table) -> pa.Table:
            spans.append((len(table), table["timestamp"][-1].as_py()))
            return table

        pieces = _as_parquet(first.schema, map(counted, _rebatched(itertools.chain([first], tables))))
        start = first["timestamp"][0].as_py()
        path = f"imports/{kind}/date={format_time(start)[:10]}/{number:08d}-{uuid.uuid4().hex[:12]}.parquet"
        self._storage.write(path, *pieces)
        return Part(path, sum(rows for rows, _ in spans), start, spans[-1][1], sum(map(len, pieces)))

    def _merged(self, segments: list[Segment], schema: pa.Schema, since: int) -> Iterator[pa.Table]:
        # Day by day, so that only the segments that share a day are open together.
        days: dict[int, dict[int, list[Part]]] = {}
        for segment in segments:
            for part in (part for part in segment.parts if part.end >= since):
                days.setdefault(part.start // DAY_MS, {}).setdefault(segment.number, []).append(part)
        for day in sorted(days):
            yield from _merge([(conform(t, schema) for t in self.read(run)) for run in days[day].values()])


def _as_parquet(schema: pa.Schema, tables: Iterable[pa.Table]) -> list[bytes | memoryview]:
    # A dictionary of values that hardly repeat is built only to be given up.
    repeating, sink = [name for name in schema.names if name not in _DISTINCT], pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, schema, compression="zstd", use_dictionary=repeating, column_encoding=_TIMES
    ) as writer:
        for table in tables:
            writer.write_table(table, 2 * BATCH_ROWS)
    return with_checksums(sink.getvalue(), "")


def _first_size(file: pa.NativeFile) -> int:
    return int((pq.read_schema(file).metadata or {}).get(_FIRST_SIZE, file.size()))


def _merge(runs: list[Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Merge sorted runs, holding one table of each."""
    heads = {run: table for run in runs if (table := next(run, None)) is not None}
    while len(heads) > 1:
        # No run can still bring a row that sorts before the smallest of the heads' last rows.
        last_time, event_id = min(
            (t["timestamp"][-1].as_py(), t["event_id"][-1].as_py()) for t in heads.values()
        )
        at, named = pc.field("timestamp"), pc.field("event_id")
        is_ready = (at < last_time) | ((at == last_time) & (named <= event_id))
        ready = {run: table.filter(is_ready) for run, table in heads.items()}
        yield pa.concat_tables(ready.values()).sort_by(_EVENT_ORDER)
        for run, taken in ready.items():
            rest = heads.pop(run).slice(len(taken)) or next(run, None)
            if rest is not None:
                heads[run] = rest
    for run, table in heads.items():
        yield table
        yield from run


def _rebatched(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small tables, so that sparse history does not cost a batch for each day."""
    held: list[pa.Table] = []
    rows = 0
    for table in tables:
        held.append(table)
        rows += len(table)
        if rows >= BATCH_ROWS:
            yield pa.concat_tables(held)
            held, rows = [], 0
    if rows:
        yield pa.concat_tables(held)


def _by_file(tables: Iterable[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
    """Rows in time order with the number of their file, which lies within a day and is of a bounded size."""
    file, day, size = 0, None, 0
    for table in filter(len, tables):
        days = table["timestamp"].to_numpy() // DAY_MS
        for start, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(days)) + 1), len(table)]):
            if days[start] != day or size >= FILE_BYTES:
                file, day, size = file + 1, days[start], 0
            yield file, (rows := table.slice(start, end - start))
            size += rows.nbytes
