"""The first pass of an import: check each row as intake would, and give it the columns of `staged`."""

import hashlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from io import BufferedIOBase
from pathlib import Path
from typing import IO, TypeVar, cast

import duckdb
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.offline.importing.checks import RowChecker, taken
from adloom.offline.importing.files.mapped import LABEL_TYPE, MappedBatch, MappedFile
from adloom.offline.importing.files.names import find_column
from adloom.offline.importing.files.sources import SourceFile
from adloom.offline.importing.identity import content_ids
from adloom.offline.importing.merging import SAME_AS_TIMESTAMP
from adloom.offline.importing.report import ImportReport
from adloom.schemas.decisions import Signer
from adloom.schemas.settings import Settings
from adloom.schemas.times import format_time
from adloom.storage.archive import Archive
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList, scrubbed
from adloom.storage.imports import SegmentKind, Source, stored_schema

_Item = TypeVar("_Item")
Columns = dict[str, pa.Array]

_SHOWN_REFUSALS = 5
# Columns that tie a click to its impression, each with the field that it fills and a prefix.
_TIES = {"session_id": ("user_id", "session:"), "impression_id": ("decision_id", "")}
_LABELS = pa.list_(pa.struct([("type", pa.string()), *list(LABEL_TYPE)[1:]]))


def source_of(file: MappedFile) -> tuple[Source, str]:
    """The file's identity, and its content's. Its mapping's covers all else that decides the rows."""
    reading = [
        file.mapping.model_dump(mode="json"),
        file.attribute_types,
        *map(_digest, file.table.side_files),
    ]
    content, partitions = _digest(file.file), file.table.partitions
    digest = _value_digest([content, partitions]) if partitions else content
    return Source(Path(file.file.name).name, digest, _value_digest(reading)), content


class Stager:
    """A converter of files to checked rows. It counts them in the report, and writes out refused ones."""

    def __init__(
        self,
        settings: Settings,
        kind: SegmentKind,
        report: ImportReport,
        refused: IO[bytes],
        connection: duckdb.DuckDBPyConnection,
    ) -> None:
        self._connection = connection
        self._kind, self._report, self._refused = kind, report, refused
        self._checker = RowChecker(kind, settings.attributes)
        self._now = now_ms()
        self._erased = ErasureList(Storage(settings), Signer.from_settings(settings)).read()
        self._filled: dict[str, bool] = {}
        self._first_live = _first_live_time(Storage(settings)) if kind == "events" else None
        own = [
            f
            for f in stored_schema(kind, settings.attributes)
            if f.name not in ("source", *SAME_AS_TIMESTAMP)
        ]
        # Imports from before events had a query or a product made their ids without those.
        self._said = [field.name for field in own if field.name not in ("event_id", "query", "product_id")]
        more = {"source": pa.int32(), "sequence": pa.int64(), "labels": _LABELS, "unnamed": pa.bool_()}
        self.schema = pa.schema([*own, *more.items()])

    def stage(self, file: MappedFile, source: int) -> Iterator[pa.Table]:
        if self._kind == "events" and not file.is_native:
            file.require("timestamp")
        report, unused = self._report, file.unused_columns()
        ties = {
            name: column for name in _TIES if self._kind == "events" and (column := find_column(name, unused))
        }
        for batch in read_ahead(file.batches(list(ties.values()))):
            kept, columns = self._checked(file, batch, source)
            if self._kind == "events":
                self._name(columns)
                used = _tie(
                    columns,
                    {name: file.ids(batch.others[column].take(kept)) for name, column in ties.items()},
                )
                unused = [column for column in unused if column not in map(ties.get, used)]
            yield scrubbed(self._kind, pa.table(columns, schema=self.schema), self._erased)
            report.rows_read += len(batch.rows.lines)
            self._note_empty(batch)
        report.ignored_columns += [column for column in unused if column not in report.ignored_columns]
        report.skipped_lines += file.skipped_lines()

    def _checked(
        self, file: MappedFile, batch: MappedBatch, source: int
    ) -> tuple[NDArray[np.int64], Columns]:
        """The batch's sound rows, by index and as the columns of `schema`."""
        problems = batch.rows.problems
        times = batch.fields.get("timestamp", pa.nulls(len(problems), pa.int64()))
        if self._kind == "events":
            for is_wrong, reason in self._time_problems(times, batch):
                if is_wrong.true_count:
                    problems = pc.coalesce(problems, pc.if_else(is_wrong, reason, None))
        readable = pc.indices_nonzero(problems.is_null()).to_numpy().astype(np.int64)
        kept, columns, reasons = self._checker.check(file, batch, readable)
        unreadable = pc.indices_nonzero(problems.is_valid()).to_pylist()
        self._refuse(file, batch, reasons | {index: problems[index].as_py() for index in unreadable})

        given = {
            "timestamp": times.fill_null(0),  # an ad with no time holds from the beginning
            "event_id": batch.fields.get("event_id", pa.nulls(len(times), pa.string())),
            "labels": _label_lists(batch.labels, len(times)),
        }
        columns |= {name: taken(values, kept) for name, values in given.items()}
        columns |= {"source": np.full(len(kept), source, np.int32), "sequence": kept + self._report.rows_read}
        return kept, {
            f.name: columns[f.name] if f.name in columns else pa.nulls(len(kept), f.type) for f in self.schema
        }

    def _name(self, events: Columns) -> None:
        """Give an id to each event that has none."""
        events["unnamed"] = (given := events["event_id"]).is_null()
        if given.null_count:
            made = content_ids(self._connection, pa.table({name: events[name] for name in self._said}))
            events["event_id"] = made if given.null_count == len(given) else pc.coalesce(given, made)

    def _time_problems(self, times: pa.Array, batch: MappedBatch) -> Iterator[tuple[pa.Array, str]]:
        yield times.is_null(), "the event has no timestamp; history needs one in every row."
        later = [
            pc.if_else(each.field("happened"), each.field("timestamp"), None)
            for each in batch.labels.values()
        ]
        latest = pc.max_element_wise(times, *later)
        cure = "check `unit`, `format` and `zone` under [time] in a mapping"
        yield pc.greater(latest, self._now), f"the time is in the future; {cure}."
        if self._first_live is not None:
            reason = (
                f"the time is at or after the first live event's, {format_time(self._first_live)}; "
                "send such events with `adloom produce`."
            )
            yield pc.greater_equal(latest, self._first_live), reason

    def _refuse(self, file: MappedFile, batch: MappedBatch, reasons: dict[int, str]) -> None:
        for index in sorted(reasons):
            refused = file.refused(batch.rows, index, reasons[index])
            saved = refused.without(self._erased) if self._erased else refused
            self._refused.write(msgspec.json.encode(saved._asdict()) + b"\n")
            if len(self._report.first_refusals) < _SHOWN_REFUSALS:
                self._report.first_refusals.append(str(refused))
        self._report.rows_refused += len(reasons)

    def _note_empty(self, batch: MappedBatch) -> None:
        """A wrong path into an object, or a side table with other keys, gives nulls and no error."""
        for name, values in batch.attributes.items():
            self._filled[name] = self._filled.get(name, False) or values.null_count < len(values)
        self._report.empty_attributes = [name for name, filled in self._filled.items() if not filled]


def read_ahead(items: Iterator[_Item]) -> Generator[_Item, None, None]:
    """Make each item in a thread while the one before is used. The first may take long, so it is made here,
    where Ctrl-C reaches it.
    """
    item = next(items, None)
    with ThreadPoolExecutor(1) as reader:
        while item is not None:
            coming = reader.submit(next, items, None)
            yield item
            item = coming.result()


def _tie(events: Columns, ties: Columns) -> list[str]:
    """Fill in the events that have no user and no decision id, and say which of the ties did so.

    They are no part of an event's id, which earlier imports made without them.
    """
    is_free = pc.and_(events["user_id"].is_null(), events["decision_id"].is_null())
    used = []
    for name, ids in ties.items():
        field, prefix = _TIES[name]
        filled = pc.if_else(is_free, pc.binary_join_element_wise(prefix, ids, ""), events[field])
        if filled.null_count < events[field].null_count:
            events[field] = filled
            used.append(name)
    return used


def _value_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def _digest(file: SourceFile) -> str:
    with file.open() as stream:
        return hashlib.file_digest(cast(BufferedIOBase, stream), "sha256").hexdigest()[:32]


def _first_live_time(storage: Storage) -> int | None:
    archive = Archive(storage)
    earliest = (
        pc.min(table["timestamp"]).as_py()
        for partition in archive.partitions("events")
        for table in archive.read("events", partition, columns=["timestamp"])
    )
    return min(earliest, default=None)


def _label_lists(labels: dict[str, pa.Array], rows: int) -> pa.Array:
    """For each row, the labels that happened, or null."""
    if not labels:
        return pa.nulls(rows, _LABELS)
    happened = np.column_stack(
        [each.field("happened").to_numpy(zero_copy_only=False) for each in labels.values()]
    )
    row, label = np.nonzero(happened)
    found = pa.concat_arrays(list(labels.values())).take(label * rows + row)
    members = [pa.array(list(labels)).take(label), found.field("timestamp"), found.field("value")]
    counts = happened.sum(axis=1)
    offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    return pa.ListArray.from_arrays(
        offsets,
        pa.StructArray.from_arrays(members, fields=list(_LABELS.value_type)),
        mask=pa.array(counts == 0),
    )
