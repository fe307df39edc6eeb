"""An import from start to end: stage, drop repeats, and publish one segment or nothing."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from adloom.offline.duck import open_duckdb, sql_text
from adloom.offline.importing.files.mapped import MappedFile
from adloom.offline.importing.files.messages import mapped_files
from adloom.offline.importing.files.sources import Paths
from adloom.offline.importing.merging import (
    HELD_EVENT_COLUMNS,
    count_events,
    drop_repeats,
    hold_latest_ads,
    sorted_rows,
)
from adloom.offline.importing.report import ImportReport
from adloom.offline.importing.staging import Stager, read_ahead, source_of
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.mapping import MappingLike
from adloom.schemas.tables import conform
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.history import History
from adloom.storage.imports import Segment, SegmentKind, Segments, Source, stored_schema

# DuckDB spills to the scratch folder beyond this. Each of its threads needs a share, hence their limit.
SORT_MEMORY = "512MB"
SORT_THREADS = 2


def import_files(
    settings: Settings,
    kind: SegmentKind,
    paths: Paths,
    mapping: MappingLike = None,
    *,
    strict: bool = False,
    replace: bool = False,
    progress: Callable[[int], None] = lambda rows_read: None,
) -> ImportReport:
    """Add the files' rows to the archive, all at once or not at all.

    Refused rows are saved with their reasons. They fail the import if no row is good, or if it is `strict`.
    With `replace`, the files take the place of all earlier imports of their kind.
    """
    History(Storage(settings), settings.attributes).require_importable()
    with tempfile.TemporaryDirectory(prefix="adloom-import-") as scratch:
        database = open_duckdb(memory_limit=SORT_MEMORY, threads=SORT_THREADS, temp_directory=scratch)
        job = _Import(settings, kind, Path(scratch), database)
        with database, closing(mapped_files(paths, kind, settings.attributes, mapping)) as files:
            job.stage(files, progress)
            job.check_refusals(strict)
            try:
                job.publish(replace)
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                reason = str(error).splitlines()[0]
                raise AdloomError(
                    f"nothing was imported ({reason}); point TMPDIR at a larger disk."
                ) from None
        return job.report


class _Import:
    """One import in progress."""

    def __init__(
        self, settings: Settings, kind: SegmentKind, scratch: Path, database: duckdb.DuckDBPyConnection
    ):
        self._settings, self._kind, self._scratch, self._database = settings, kind, scratch, database
        self._storage = Storage(settings)
        self._segments = Segments(self._storage)
        self._schema = stored_schema(kind, settings.attributes)
        self._sources: dict[str, Source] = {}
        self._refused = scratch / "refused.jsonl"
        self.report = ImportReport(kind)

    def stage(self, files: Iterable[MappedFile], progress: Callable[[int], None]) -> None:
        def tables(stager: Stager) -> Iterator[pa.Table]:
            for file in files:
                source = source_of(file)
                self.report.files.append(file.file.name)
                is_copy = self._sources.setdefault(source.digest, source) is not source
                for table in stager.stage(file, source):
                    if not is_copy:
                        yield table
                    progress(self.report.rows_read)

        with self._refused.open("wb") as refused:
            stager = Stager(self._settings, self._kind, self.report, refused)
            self._spool("staged", stager.schema, tables(stager))

    def check_refusals(self, strict: bool) -> None:
        report = self.report
        if not report.rows_refused:
            return
        report.refused_file = self._save_refused()
        if strict or report.rows_refused == report.rows_read:
            raise AdloomError(
                f"{report.first_refusals[0]} Nothing was imported: {report.rows_refused:,} of "
                f"{report.rows_read:,} rows were refused, and are listed in {report.refused_file}."
            )

    def publish(self, replace: bool) -> None:
        report = self.report
        if replace and not report.rows_read:
            raise AdloomError("the files have no rows, so nothing was replaced; check the export.")
        # Taken before anything is read, so that an import that finishes meanwhile makes this one fail.
        number = len(self._segments.history()) + 1
        live = self._segments.select(self._kind)
        replaced = {s.digest for segment in live for s in segment.sources if replace or self._is_remapped(s)}
        stale = [segment for segment in live if replaced & {source.digest for source in segment.sources}]
        self._spool_held(live, stale, replaced)

        report.rows_imported = drop_repeats(self._database, self._kind, self._schema)
        report.rows_repeated = report.rows_read - report.rows_refused - report.rows_imported
        if self._kind == "events":
            count_events(
                self._database, self._segments.ads(Attributes()).select(["ad_id", "timestamp"]), report
            )
        if not (report.rows_imported or report.types or stale):
            return
        kept = (source for segment in stale for source in segment.sources if source.digest not in replaced)
        sources = {source.digest: source for source in kept} | self._sources
        report.segment, report.superseded = number, [segment.number for segment in stale]
        with closing(read_ahead(sorted_rows(self._database, self._kind, self._schema))) as rows:
            self._segments.add(number, self._kind, rows, list(sources.values()), report.superseded)

    def _is_remapped(self, source: Source) -> bool:
        return self._sources.get(source.digest, source).mapping != source.mapping

    def _spool_held(self, live: list[Segment], stale: list[Segment], replaced: set[str]) -> None:
        def rows(segments: list[Segment], schema: pa.Schema) -> Iterator[pa.Table]:
            parts = [part for segment in segments for part in segment.parts]
            for table in self._segments.read(parts, None if schema is self._schema else schema.names):
                gone = pc.is_in(table["source"], pa.array(replaced, pa.string()))
                yield conform(table.filter(pc.invert(gone)), schema)

        if self._kind == "events":
            self._spool("carried", self._schema, rows(stale, self._schema))
            narrow = pa.schema([self._schema.field(name) for name in HELD_EVENT_COLUMNS])
            self._spool("held", narrow, rows(live, narrow))
        else:
            schema = self._schema.append(pa.field("segment", pa.int64()))
            numbered = (
                table.append_column("segment", pa.repeat(segment.number, len(table)))
                for segment in live
                for table in rows([segment], self._schema)
            )
            self._spool("versions", schema, numbered)
            hold_latest_ads(self._database, [segment.number for segment in stale])

    def _spool(self, view: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        path = self._scratch / f"{view}.parquet"
        with pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as writer:
            for table in tables:
                writer.write_table(table)
        self._database.execute(f"CREATE VIEW {view} AS FROM read_parquet({sql_text(str(path))})")

    def _save_refused(self) -> str:
        folder = self._storage.locate("imports/refused")
        path = f"{folder}/{self._kind}-{now_ms()}.jsonl"
        if self._storage.is_local:
            self._storage.fs.create_dir(folder)
        with self._refused.open("rb") as rows, self._storage.fs.open_output_stream(path) as saved:
            shutil.copyfileobj(rows, saved)
        return path
