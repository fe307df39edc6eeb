"""Reading and writing archive files. Every read goes through one cover, so each row comes once."""

import heapq
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, groupby, islice, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike
from pyarrow import fs

from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.log import LogIdentity, log_schemas
from adloom.schemas.errors import AdloomError, check_format
from adloom.schemas.messages import Positions
from adloom.schemas.tables import DEAD_LETTER_SCHEMA, RESULT_SCHEMA, RETRIEVAL_SCHEMA
from adloom.storage.archive.checksums import CheckedFile, damaged, with_checksums
from adloom.storage.archive.files import (
    ROOT,
    ArchiveFile,
    choose_cover,
    dataset_of,
    file_path,
    parse_path,
    utc_date,
)
from adloom.storage.archive.gaps import Gap, find_gaps, note, noted
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList, scrubbed
from adloom.storage.snapshots import has_base

if TYPE_CHECKING:
    from adloom.schemas.erasure.users import ErasedUsers

FORMAT = 1
CATALOG_DATASETS = ("ads", "campaigns")
LOG_DATASETS = ("events", *CATALOG_DATASETS)
OUTPUT_SCHEMAS = {
    "results": RESULT_SCHEMA,
    "retrievals": RETRIEVAL_SCHEMA,
    "served_features": RESULT_SCHEMA,
    "dead_letters": DEAD_LETTER_SCHEMA,
}
DATASETS = (*LOG_DATASETS, *OUTPUT_SCHEMAS)
ROW_GROUP_ROWS = 65_536
ROW_GROUP_BYTES = 32 << 20

_IDENTITY = f"{ROOT}/log.json"
_LISTINGS = 8
_BETWEEN_WRITES_S = 0.25
_ONE_REQUEST_BYTES = 1 << 20  # an object this small is fetched whole, even for its footer
_RISING = ("timestamp", "received_at", "decision_time", "row")
_DISTINCT = ("event_id", "user_id", "decision_id", "request_id", "decision_user_id")


def with_place(table: pa.Table, partition: int, offset: ArrayLike) -> pa.Table:
    """Add the place in Kafka: `offset` is that of the one record that held all rows, or one for each row."""
    one_record = np.ndim(offset) == 0
    rows = np.arange(len(table), dtype=np.int32) if one_record else np.zeros(len(table), np.int32)
    return (
        table.append_column("partition", pa.array(np.full(len(table), partition, np.int32)))
        .append_column("offset", pa.array(np.full(len(table), offset, np.int64)))
        .append_column("row", pa.array(rows))
    )


def empty_rows(dataset: str, attributes: Attributes) -> pa.Table:
    """A dataset's columns."""
    return with_place((log_schemas(attributes) | OUTPUT_SCHEMAS)[dataset].empty_table(), 0, 0)


def regroup(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join neighbours that have one schema into tables the size of a row group."""
    return (table.combine_chunks() for table in _row_groups(tables))


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    run: list[pa.Table] = []
    rows = size = 0
    for table in tables:
        full = rows + len(table) > ROW_GROUP_ROWS or size >= ROW_GROUP_BYTES
        if run and (full or not table.schema.equals(run[0].schema, check_metadata=True)):
            yield pa.concat_tables(run)
            run, rows, size = [], 0, 0
        run.append(table)
        rows, size = rows + len(table), size + _size(table)
    if run:
        yield pa.concat_tables(run)


def _size(table: pa.Table) -> int:
    """The quick count includes all of a slice's parent, so a large one is checked."""
    size: int = table.get_total_buffer_size()
    return size if size < ROW_GROUP_BYTES // 16 else int(table.nbytes)


class Listing(NamedTuple):
    """A dataset at one moment: every file, the cover among them, and what that lacks."""

    dataset: str
    files: list[ArchiveFile]
    cover: list[ArchiveFile]
    starts: dict[int, int]
    gaps: list[Gap]


class Archive:
    """The archive's Parquet files, by dataset and partition. Erased users are never written to one."""

    def __init__(self, storage: Storage, erasures: ErasureList | None = None) -> None:
        self.storage, self.erasures = storage, erasures or ErasureList(storage)

    def identity(self) -> LogIdentity | None:
        """The log that this is the archive of, or None before intake has run."""
        if not self.storage.exists(_IDENTITY):
            return None
        try:
            fields = msgspec.json.decode(self.storage.read(_IDENTITY), type=dict)
            check_format("The archive", fields.get("format"), FORMAT)
            return LogIdentity(fields["uuid"], fields["partitions"])
        except (msgspec.DecodeError, KeyError):
            raise AdloomError(f"{_IDENTITY} in data_dir is damaged; restore it from a backup.") from None

    def adopt(self, log: LogIdentity) -> None:
        """Tie the archive to this log, or refuse if it belongs to another."""
        if self.identity() is None:
            self.storage.create(_IDENTITY, msgspec.json.encode({"format": FORMAT, **log._asdict()}))
        if (held := self.identity()) and held != log:
            raise AdloomError(
                f"data_dir belongs to the log {held.uuid} ({held.partitions} partitions), but Kafka "
                f"holds the log {log.uuid} ({log.partitions}); use the brokers and prefix "
                "that it was made with, or a new data_dir."
            )

    def all_files(self, dataset: str) -> list[ArchiveFile]:
        """Every file, superseded ones too."""
        folder = self.storage.locate(f"{ROOT}/{dataset}")
        selector = fs.FileSelector(folder, recursive=True, allow_not_found=True)
        skipped = len(self.storage.root) + 1
        found = (
            parse_path(info.path[skipped:], info.size)
            for info in self.storage.fs.get_file_info(selector)
            if info.is_file
        )
        return [file for file in found if file]

    def files(self, dataset: str, partition: int | None = None) -> list[ArchiveFile]:
        """One cover, by partition and offset."""
        self.identity()  # refuses a newer format
        cover = choose_cover(self.all_files(dataset))
        return [file for file in cover if partition in (None, file.partition)]

    def gaps(self, dataset: str) -> list[Gap]:
        return self.listing(dataset).gaps

    def whole(self, dataset: str, has_tail: bool = False) -> list[ArchiveFile]:
        """`files`, or an error if any is missing. With `has_tail`, the caller reads on from them in Kafka."""
        listing = self.listing(dataset, has_tail)
        if listing.gaps:
            raise AdloomError(str(listing.gaps[0]))
        return listing.cover

    def listing(self, dataset: str, has_tail: bool = False) -> Listing:
        """Read in this order, since an end is noted after its file and a start before files expire."""
        self.identity()  # refuses a newer format
        ends, other = {} if has_tail else noted(self.storage, dataset, "ends"), 0
        if dataset in CATALOG_DATASETS and not has_tail:
            # Both cover the same log, so each is the other's witness. One is written just after the other.
            other = _reach(self.all_files(CATALOG_DATASETS[dataset == CATALOG_DATASETS[0]]))
            ends[0] = max(ends.get(0, 0), other)
        for _ in range(_LISTINGS):
            if _reach(files := self.all_files(dataset)) >= other:
                break
            time.sleep(_BETWEEN_WRITES_S)
        cover = choose_cover(files)
        starts = self._starts(dataset, cover)
        return Listing(dataset, files, cover, starts, find_gaps(dataset, cover, starts, ends))

    def note_extent(self, listing: Listing) -> None:
        """Record which offsets a dataset holds, so that a later loss shows."""
        note(self.storage, listing.dataset, "starts", listing.starts)
        note(self.storage, listing.dataset, "ends", {file.partition: file.end for file in listing.cover})

    def check(self, file: ArchiveFile) -> None:
        """Raise if any of its bytes is damaged."""
        with self.storage.open(file.path) as source:
            CheckedFile(source, file.path).check_all()

    def partitions(self, dataset: str) -> list[int]:
        """Those to read the whole dataset from, which must have no gap."""
        return list(dict.fromkeys(file.partition for file in self.whole(dataset)))

    def ends(self, dataset: str) -> dict[int, int]:
        """The next offset of each partition that has files."""
        return {file.partition: file.end for file in self.files(dataset)}

    def starts_since(self, dataset: str, time: int | None) -> dict[int, int | None]:
        """Where the rows of that time's day and later begin, in each partition that has any."""
        if not time:
            return dict.fromkeys(self.partitions(dataset))
        recent = [file for file in self.files(dataset) if file.date >= utc_date(time)]
        return dict(sorted({file.partition: file.start for file in reversed(recent)}.items()))

    def has_expired(self, dataset: str) -> bool:
        """Whether any partition has lost its beginning."""
        return any({file.partition: file.start for file in reversed(self.files(dataset))}.values())

    def positions(self) -> Positions:
        """How far into the log the archive reaches."""
        ends, log = self.ends("events"), self.identity()
        partitions = log.partitions if log else max(ends, default=-1) + 1
        catalog = min(self.ends(dataset).get(0, 0) for dataset in CATALOG_DATASETS)
        return Positions(catalog, tuple(ends.get(partition, 0) for partition in range(partitions)))

    def read(
        self,
        dataset: str,
        partition: int,
        start: int | None = None,
        end: int | None = None,
        columns: Sequence[str] | None = None,
    ) -> Iterator[pa.Table]:
        """The rows of offsets `start` up to `end`, in order. Asking for a gap in the log is an error.

        Whole rows come without erased users, even from a file that `forget` has yet to reach.
        """
        files, erased = self.files(dataset, partition), self.erasures.recent() if columns is None else None
        if dataset in LOG_DATASETS:
            _check_covered(dataset, partition, files, start, end)
        at = start or 0
        if end is None:
            end = files[-1].end if files else 0
        for _ in range(_LISTINGS):
            try:
                for file in files:
                    if max(at, file.start) < min(end, file.end):
                        for table in self.read_file(file, at, end, columns):
                            yield scrubbed(dataset, table, erased)
                        at = file.end
                return
            except FileNotFoundError:  # merged into another since the listing
                files = self.files(dataset, partition)
                if dataset in LOG_DATASETS:
                    _check_covered(dataset, partition, files, at or start, end)
        raise AdloomError(f"Files of {ROOT}/{dataset} keep vanishing; stop whatever else deletes them.")

    def read_file(
        self, file: ArchiveFile, start: int = 0, end: int | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """The file's part of the cover, from `start` up to `end`, a row group at a time."""
        start, end = max(start, file.start), file.end if end is None else end
        with self._parquet(file) as parquet:
            held = parquet.schema_arrow.names
            names = held if columns is None else [name for name in columns if name in held]
            for group in _groups(parquet.metadata, start, end):
                table = parquet.read_row_group(group, list({*names, "offset"}), use_threads=False)
                first, last = np.searchsorted(table["offset"].to_numpy(), (start, end))
                if first < last:
                    yield table.slice(first, last - first).select(names).replace_schema_metadata(None)

    def schema(self, file: ArchiveFile) -> pa.Schema:
        with self._parquet(file, footer_only=True) as parquet:
            return parquet.schema_arrow.remove_metadata()

    def catalog(self, start: int | None = None, end: int | None = None) -> Iterator[tuple[str, pa.Table]]:
        """Ads and campaigns as (kind, rows), in the order of the log."""
        if end is None and not (end := self.positions().catalog):
            for dataset in CATALOG_DATASETS:  # one may be lost
                self.whole(dataset)
        streams = [_records(kind, self.read(kind, 0, start or 0, end)) for kind in CATALOG_DATASETS]
        records = heapq.merge(*streams, key=lambda record: record[0])
        for kind, run in groupby(records, key=lambda record: record[1]):
            for table in regroup(record[2] for record in run):
                yield kind, table

    def write(
        self, dataset: str, partition: int, start: int, end: int, table: pa.Table, time_ms: int
    ) -> None:
        """Store all rows of offsets `start` up to `end`, which may be none, under the date of `time_ms`."""
        self.write_file(file_path(dataset, utc_date(time_ms), partition, start, end), table.schema, [table])

    def write_file(
        self, path: str, schema: pa.Schema, tables: Iterable[pa.Table], brief: bool = False
    ) -> None:
        """A `brief` file is one that a merge will replace, so the ids in it are not compressed yet."""
        erased = self.erasures.recent()
        self._store(path, schema, (scrubbed(dataset_of(path), table, erased) for table in tables), brief)
        if self.erasures.read() is not erased and (file := parse_path(path)):
            self.scrub(file)

    def scrub(self, file: ArchiveFile) -> bool:
        """Replace a file that has erased users by one with the same rows and name. Says whether it had."""
        dataset = dataset_of(file.path)

        def rewrite(erased: "ErasedUsers") -> bool:
            pairs = ((table, scrubbed(dataset, table, erased)) for table in self.read_file(file))
            changes = ((at, after) for at, (before, after) in enumerate(pairs) if after is not before)
            if (first := next(changes, None)) is None:
                return False
            clean, rest = islice(self.read_file(file), first[0]), (after for _, after in pairs)
            self._store(file.path, self.schema(file), chain(clean, [first[1]], rest))
            return True

        try:
            return self.erasures.scrub(rewrite)
        except FileNotFoundError:  # it expired, or was merged into a file that its writer scrubs
            return False

    def _store(self, path: str, schema: pa.Schema, tables: Iterable[pa.Table], brief: bool = False) -> None:
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, schema, **_parquet_options(schema, brief)) as writer:
            for table in _row_groups(tables):
                writer.write_table(table, ROW_GROUP_ROWS)
        self.storage.write(path, *with_checksums(sink.getvalue(), path))

    def _starts(self, dataset: str, cover: list[ArchiveFile]) -> dict[int, int]:
        """With none noted, a dataset that cannot have expired starts at 0, and others at their files."""
        from_zero = dataset in CATALOG_DATASETS or (dataset == "events" and not has_base(self.storage))
        firsts = {file.partition: 0 if from_zero else file.start for file in reversed(cover)}
        return firsts | noted(self.storage, dataset, "starts")

    @contextmanager
    def _parquet(self, file: ArchiveFile, footer_only: bool = False) -> Iterator[pq.ParquetFile]:
        # An open file outlives its deletion, but an object does not.
        storage, path = self.storage, file.path
        in_place = storage.is_local or (footer_only and file.size > _ONE_REQUEST_BYTES)
        source = storage.open(path) if in_place else pa.BufferReader(storage.read(path))
        with CheckedFile(source, path) as checked:
            # Where only pages have checksums, a bad one is an OSError.
            errors = pa.ArrowInvalid if checked.has_checksums else (pa.ArrowInvalid, OSError)
            try:
                yield pq.ParquetFile(
                    checked, pre_buffer=False, page_checksum_verification=not checked.has_checksums
                )
            except errors as error:
                raise damaged(path, error) from None


def _reach(files: Iterable[ArchiveFile]) -> int:
    return max((file.end for file in files), default=0)


def _parquet_options(schema: pa.Schema, brief: bool) -> dict[str, Any]:
    """Trying a dictionary on values that rarely repeat would cost a third of the time, and of the size."""
    leaves = [leaf for field in schema for leaf in _leaves(field.name, field.type)]
    return {
        "compression": {leaf: "none" if brief and leaf in _DISTINCT else "zstd" for leaf in leaves},
        "write_batch_size": 8192,
        "write_page_checksum": True,
        "use_compliant_nested_type": False,  # so that a schema reads back equal to the one written
        "use_dictionary": [leaf for leaf in leaves if leaf not in _RISING and leaf not in _DISTINCT],
        "column_encoding": {leaf: "DELTA_BINARY_PACKED" for leaf in leaves if leaf in _RISING},
        "write_statistics": [leaf for leaf in leaves if leaf in (*_RISING, "logged_at", "offset")],
    }


def _leaves(path: str, type_: pa.DataType) -> Iterator[str]:
    """Parquet's names for the columns that hold a field."""
    if pa.types.is_list(type_):
        yield from _leaves(f"{path}.list.item", type_.value_type)
    elif pa.types.is_struct(type_):
        for field in type_:
            yield from _leaves(f"{path}.{field.name}", field.type)
    else:
        yield path


def _groups(metadata: pq.FileMetaData, start: int, end: int) -> Iterator[int]:
    """The row groups that may hold those offsets."""
    for group, offsets in statistics_of(metadata, "offset").items():
        if offsets is None or (offsets.max >= start and offsets.min < end):
            yield group


def statistics_of(metadata: pq.FileMetaData, name: str) -> dict[int, pq.Statistics | None]:
    """A column's statistics in each row group that has rows.

    Reading `metadata.schema` would make a cycle, which holds the footer until garbage is next collected.
    """
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    if not groups:
        return {}
    column = next(i for i in range(metadata.num_columns) if groups[0].column(i).path_in_schema == name)
    return {at: group.column(column).statistics for at, group in enumerate(groups) if group.num_rows}


def _records(kind: str, tables: Iterable[pa.Table]) -> Iterator[tuple[int, str, pa.Table]]:
    for table in tables:
        offsets = table["offset"].to_numpy()
        for first, last in pairwise([0, *(np.flatnonzero(np.diff(offsets)) + 1), len(table)]):
            yield int(offsets[first]), kind, table.slice(first, last - first)


def _check_covered(
    dataset: str, partition: int, files: list[ArchiveFile], start: int | None, end: int | None
) -> None:
    at = start if start is not None else files[0].start if files else 0
    wanted = end if end is not None else files[-1].end if files else at
    following = wanted
    for file in files:
        if file.start > at:
            following = min(file.start, wanted)
            break
        at = max(at, file.end)
    if at < wanted:
        raise AdloomError(
            f"The archive lacks offsets {at} to {following - 1} of {dataset}, partition {partition}: "
            "they have expired or are not archived yet; check that intake is running and that data_dir "
            "is the right one."
        )
