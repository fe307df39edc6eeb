"""An import from start to end: stage, drop repeats, and publish one segment or nothing."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.importing.counting import count_events
from adloom.offline.importing.files.mapped import MappedFile
from adloom.offline.importing.files.messages import mapped_files
from adloom.offline.importing.files.sources import Paths
from adloom.offline.importing.merging import HELD_EVENT_COLUMNS, hold_latest_ads
from adloom.offline.importing.new_rows import NewRows
from adloom.offline.importing.refused import REFUSED, scrub_refused
from adloom.offline.importing.report import ImportReport
from adloom.offline.importing.scratch import ScratchViews
from adloom.offline.importing.staging import Stager, read_ahead, source_of
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.mapping import MappingLike
from adloom.schemas.tables import conform
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import scrubbed
from adloom.storage.history import History
from adloom.storage.imports import Segment, SegmentKind, Segments, Source, stored_schema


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
    with ExitStack() as stack:
        job = _Import(settings, kind, stack)
        try:
            job.stage(
                stack.enter_context(closing(mapped_files(paths, kind, settings.attributes, mapping))),
                progress,
            )
            job.check_refusals(strict)
            job.publish(replace)
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            reason = str(error).splitlines()[0]
            raise AdloomError(f"nothing was imported ({reason}); point TMPDIR at a larger disk.") from None
        return job.report


class _Import:
    """One import in progress. What it opens is closed with `stack`."""

    def __init__(self, settings: Settings, kind: SegmentKind, stack: ExitStack) -> None:
        self._settings, self._kind = settings, kind
        self._storage = Storage(settings)
        self._segments = Segments(self._storage)
        self._schema = stored_schema(kind, settings.attributes)
        self._sources: dict[str, Source] = {}
        self._mappings: dict[str, str] = {}  # by a source's digest
        self.report = ImportReport(kind)

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adloom-import-")))
        self._scratch = stack.enter_context(closing(ScratchViews(folder)))
        self._refused = stack.enter_context((folder / "refused.jsonl").open("w+b"))
        self._stager = Stager(settings, kind, self.report, self._refused, self._scratch.database)
        self._rows = stack.enter_context(
            closing(NewRows(kind, self._stager.schema, self._schema, self._scratch))
        )

    def stage(self, files: Iterable[MappedFile], progress: Callable[[int], None]) -> None:
        def tables() -> Iterator[pa.Table]:
            places: dict[str, int] = {}
            for file in files:
                source, content = source_of(file)
                self.report.files.append(file.file.name)
                is_copy = self._sources.setdefault(source.digest, source) is not source
                # Earlier releases knew a file by its content alone, whatever its folders.
                self._mappings |= dict.fromkeys((source.digest, content), source.mapping)
                for table in self._stager.stage(file, places.setdefault(source.digest, len(places))):
                    if not is_copy:
                        yield table
                    progress(self.report.rows_read)

        self._rows.add(tables())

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
        self._segments.require_whole()
        number = len(self._segments.history()) + 1
        live = self._segments.select(self._kind)
        replaced = {s.digest for segment in live for s in segment.sources if replace or self._is_remapped(s)}
        stale = [segment for segment in live if replaced & {source.digest for source in segment.sources}]
        kept = (source for segment in stale for source in segment.sources if source.digest not in replaced)
        sources = {source.digest: source for source in kept} | self._sources
        digests = list(dict.fromkeys([*self._sources, *(s.digest for each in live for s in each.sources)]))
        # Nothing is read of what is replaced whole, so that a damaged import can be.
        self._spool_held([] if replace else live, [] if replace else stale, replaced, digests)

        report.rows_imported = self._rows.drop_repeats(report.rows_read)
        report.rows_repeated = report.rows_read - report.rows_refused - report.rows_imported
        if self._kind == "events":
            ads = self._segments.ads(Attributes()).select(["ad_id", "timestamp"])
            self._scratch.frugally(lambda: count_events(self._scratch.database, ads, report))
            labelled = ("impression", "click", *self._settings.training.conversion_types)
            report.unlabelled_types = [type_ for type_ in report.types if type_ not in labelled]
        if not (report.rows_imported or report.types or stale):
            return
        report.segment, report.superseded = number, [segment.number for segment in stale]
        with closing(read_ahead(self._rows.sorted(digests))) as rows:
            self._segments.add(number, self._kind, rows, list(sources.values()), report.superseded)

    def _is_remapped(self, source: Source) -> bool:
        return self._mappings.get(source.digest, source.mapping) != source.mapping

    def _spool_held(
        self, live: list[Segment], stale: list[Segment], replaced: set[str], digests: list[str]
    ) -> None:
        whole = self._schema.set(self._schema.get_field_index("source"), pa.field("source", pa.int32()))

        def rows(segments: list[Segment], schema: pa.Schema) -> Iterator[pa.Table]:
            parts = [part for segment in segments for part in segment.parts]
            for table in self._segments.read(parts, None if schema is whole else [*schema.names, "source"]):
                table = scrubbed(self._kind, table, self._segments.erasures.recent())
                table = table.filter(pc.invert(pc.is_in(table["source"], pa.array(replaced, pa.string()))))
                places = pc.index_in(table["source"], pa.array(digests))
                yield conform(table.drop_columns("source").append_column("source", places), schema)

        if self._kind == "events":
            self._scratch.spool("carried", whole, rows(stale, whole))
            narrow = pa.schema([whole.field(name) for name in HELD_EVENT_COLUMNS])
            self._scratch.spool("held", narrow, rows(live, narrow))
        else:
            schema = whole.append(pa.field("segment", pa.int64()))
            numbered = (
                table.append_column("segment", pa.repeat(segment.number, len(table)))
                for segment in live
                for table in rows([segment], whole)
            )
            self._scratch.spool("versions", schema, numbered)
            hold_latest_ads(self._scratch.database, [segment.number for segment in stale])

    def _save_refused(self) -> str:
        path = f"{REFUSED}/{self._kind}-{now_ms()}.jsonl"
        if self._storage.is_local:
            self._storage.fs.create_dir(self._storage.locate(REFUSED))
        self._refused.seek(0)
        with self._storage.fs.open_output_stream(self._storage.locate(path)) as saved:
            shutil.copyfileobj(self._refused, saved)
        scrub_refused(self._storage, path, self._segments.erasures)
        return self._storage.locate(path)
