"""The archive as a file system for DuckDB, where `adloom://DATASET/*` lists each row's file once.

DuckDB lists again for every query, so a connection follows new files and compaction. Reading goes through
`Storage`, so an object store needs no DuckDB extension.
"""

import logging
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, get_args

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem

from adloom.schemas import tables
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.times import DAY_MS
from adloom.storage import imports, releases, shadow_scores
from adloom.storage.archive import DATASETS, Archive, ArchiveFile
from adloom.storage.archive.archive import empty_rows, regroup
from adloom.storage.archive.checksums import CheckedFile, damaged
from adloom.storage.archive.files import utc_date
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import count_erasures, count_finished

PROTOCOL = "adloom"

# Recent files this small may be merged and deleted while a query runs, so they are held in memory.
_HELD_BYTES = 4 << 20
_LISTINGS = 4
_IMPORTED: dict[str, imports.SegmentKind] = {"imported_events": "events", "imported_ads": "ads"}
_RELEASE_SCHEMA = pa.schema(
    {
        "kind": pa.string(),
        "number": pa.int64(),
        "timestamp": pa.int64(),
        "action": pa.string(),
        "body": pa.string(),
    }
)

Opener = Callable[[], CheckedFile]
# A dataset's rows beyond the archived offset of each partition.
Unarchived = Callable[[str, dict[int, int]], Iterable[pa.Table]]

log = logging.getLogger(__name__)


def dataset_schemas(settings: Settings) -> dict[str, pa.Schema]:
    return {
        **{name: empty_rows(name, settings.attributes).schema for name in DATASETS},
        **{name: imports.stored_schema(kind, settings.attributes) for name, kind in _IMPORTED.items()},
        "releases": _RELEASE_SCHEMA,
        "shadow_scores": shadow_scores.SCORE_SCHEMA,
    }


class ArchiveFiles(AbstractFileSystem):  # type: ignore[misc]
    """A read-only fsspec file system over the archive, the imports and the releases."""

    protocol = PROTOCOL
    cachable = False

    def __init__(self, settings: Settings, scratch: Path, unarchived: Unarchived | None) -> None:
        super().__init__()
        self._storage, self._scratch = Storage(settings), scratch
        self._archive, self._segments = Archive(self._storage), imports.Segments(self._storage)
        self._releases = releases.Releases(self._storage)
        self._archive.identity()  # a newer format is refused here, not inside a query
        self._unarchived = unarchived
        self._schemas = dataset_schemas(settings)
        self._schemas_only, self._erasures = False, 0
        # A name always means the same bytes. One query may list a dataset many times.
        self._listings: dict[str, deque[dict[str, Opener]]] = {
            name: deque(maxlen=16) for name in self._schemas
        }

    @contextmanager
    def schemas_only(self) -> Iterator[None]:
        """Meanwhile every dataset is empty, so that making views reads nothing."""
        self._schemas_only = True
        try:
            yield
        finally:
            self._schemas_only = False

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        dataset = self._strip_protocol(path).split("/")[0]
        if dataset not in self._schemas:
            return []
        # The first file is empty, and has every column under today's types.
        found = {"schema": self._in_memory(dataset, [])}
        if not self._schemas_only:
            found |= self._list(dataset)
        self._listings[dataset].appendleft(found)
        return [f"{PROTOCOL}://{dataset}/{name}" for name in found]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        with closing(self._opener(path)()) as file:
            return {"name": path, "size": file.size(), "type": "file"}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def _open(self, path: str, *_: Any, **__: Any) -> CheckedFile:
        return self._opener(path)()

    def _opener(self, path: str) -> Opener:
        dataset, _slash, name = self._strip_protocol(path).partition("/")
        if (opener := self._listed(dataset, name)) is None:
            raise FileNotFoundError(path)
        return opener

    def _listed(self, dataset: str, name: str) -> Opener | None:
        return next((each[name] for each in list(self._listings.get(dataset, [])) if name in each), None)

    def _list(self, dataset: str) -> dict[str, Opener]:
        if dataset == "releases":
            history = [
                each for kind in get_args(releases.ReleaseKind) for each in self._releases.history(kind)
            ]
            rows = [
                msgspec.structs.asdict(each) | {"body": msgspec.json.encode(each.body)} for each in history
            ]
            return {str(len(rows)): self._in_memory(dataset, [pa.Table.from_pylist(rows, _RELEASE_SCHEMA)])}
        if dataset == "shadow_scores":
            return dict(map(self._scores, self._storage.list(shadow_scores.FOLDER)))
        self._look_at_erasures()
        if dataset in _IMPORTED:
            self._segments.require_whole()
            parts = [part for segment in self._segments.select(_IMPORTED[dataset]) for part in segment.parts]
            return dict(self._imported(dataset, part) for part in parts)
        for _ in range(_LISTINGS):
            try:
                return self._list_archived(dataset)
            except FileNotFoundError:  # merged into another since the listing
                continue
        raise AdloomError(f"Files of archive/{dataset} keep vanishing; stop whatever else deletes them.")

    def _look_at_erasures(self) -> None:
        """A click in a file that is erased does not meet its repeat or its void in one that is not yet."""
        before, self._erasures = self._erasures, count_erasures(self._storage)
        if self._erasures != before and count_finished(self._storage) < self._erasures:
            log.warning(
                "An erasure is unfinished, so its users may show and their charges be wrong. "
                "Before you invoice, let `adloom forget` end, or run it again."
            )

    def _scores(self, path: str) -> tuple[str, Opener]:
        """A copy, since a worker replaces its newest file as that grows."""
        size = self._storage.fs.get_file_info(self._storage.locate(path)).size
        dataset, name = "shadow_scores", f"{_name(path)}-{size}"
        if listed := self._listed(dataset, name):
            return name, listed
        return name, self._on_disk(dataset, [shadow_scores.read_scores(self._storage, path)])

    def _list_archived(self, dataset: str) -> dict[str, Opener]:
        files = self._archive.whole(dataset, has_tail=self._unarchived is not None)
        found = dict(self._archived(dataset, file) for file in files)
        if self._unarchived:
            unarchived = self._unarchived(dataset, {file.partition: file.end for file in files})
            found[uuid.uuid4().hex] = self._in_memory(dataset, unarchived)
        return found

    def _imported(self, dataset: str, part: imports.Part) -> tuple[str, Opener]:
        if not self._listed(dataset, name := self._name_now(part.path)):
            self._segments.check(part, every_byte=False)
        return self._stored(dataset, name, part.path, partial(self._segments.read, [part]))

    def _archived(self, dataset: str, file: ArchiveFile) -> tuple[str, Opener]:
        name, read = self._name_now(file.path, file.size), partial(self._archive.read_file, file)
        if file.trimmed:
            name = f"{name}-from-{file.start}"
            return name, self._listed(dataset, name) or self._on_disk(dataset, read())
        is_recent = file.date >= utc_date(now_ms() - DAY_MS)
        return self._stored(dataset, name, file.path, read, hold=is_recent and file.size <= _HELD_BYTES)

    def _name_now(self, path: str, size: int = 0) -> str:
        """Erasure replaces a file, which must then have another name."""
        if not self._erasures:
            return _name(path)
        size = size or self._storage.fs.get_file_info(self._storage.locate(path)).size
        return f"{_name(path)}-{self._erasures}-{size}"

    def _stored(
        self, dataset: str, name: str, path: str, read: Callable[[], Iterable[pa.Table]], hold: bool = False
    ) -> tuple[str, Opener]:
        """The file as it is, unless an attribute's type has changed since it was written."""
        if listed := self._listed(dataset, name):
            return name, listed
        opener = (
            partial(pa.BufferReader, self._storage.read(path)) if hold else partial(self._storage.open, path)
        )
        try:
            with opener() as file, CheckedFile(file, path) as checked:
                if dataset in DATASETS and not checked.has_checksums:
                    checked.check_all()
                written = pq.read_schema(file)
        except pa.ArrowInvalid as error:
            raise damaged(path, error) from None
        declared = (
            field for field in self._schemas[dataset] if field.metadata and field.name in written.names
        )
        if any(
            (written.field(field.name).metadata or {}).get(b"type") != field.metadata[b"type"]
            for field in declared
        ):
            return name, self._on_disk(dataset, read())
        return name, lambda: CheckedFile(opener(), path)

    def _in_memory(self, dataset: str, rows: Iterable[pa.Table]) -> Opener:
        sink = pa.BufferOutputStream()
        self._write(dataset, rows, sink)
        data = sink.getvalue()
        return lambda: CheckedFile(pa.BufferReader(data), dataset)

    def _on_disk(self, dataset: str, rows: Iterable[pa.Table]) -> Opener:
        path = str(self._scratch / uuid.uuid4().hex)
        self._write(dataset, rows, path)
        return lambda: CheckedFile(pa.OSFile(path), path)

    def _write(self, dataset: str, rows: Iterable[pa.Table], sink: str | pa.NativeFile) -> None:
        schema = self._schemas[dataset]
        with pq.ParquetWriter(sink, schema) as writer:
            for table in regroup(tables.conform(table, schema) for table in rows):
                writer.write_table(table)


def _name(path: str) -> str:
    """A file's name without the marks that DuckDB would read as a partition."""
    return path.replace("/", "-").replace("=", "-")
