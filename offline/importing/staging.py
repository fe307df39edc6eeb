"""The first pass of an import: check each row as intake would, and spool it to a scratch file."""

import hashlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.importing.files.mapped import LABEL_TYPE, MappedBatch, MappedFile
from adloom.offline.importing.files.sources import SourceFile
from adloom.offline.importing.report import ImportReport
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.settings import Settings
from adloom.schemas.times import MAX_TIME_MS, format_time
from adloom.storage.archive import Archive
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.imports import SegmentKind, Source, stored_schema

_Item = TypeVar("_Item")

_SHOWN_REFUSALS = 5
_LABELS = pa.list_(pa.struct([("type", pa.string()), *list(LABEL_TYPE)[1:]]))


def source_of(file: MappedFile) -> Source:
    """The file's identity. Its mapping's covers all that decides the rows: side tables and types too."""
    reading = [
        file.mapping.model_dump(mode="json"),
        file.attribute_types,
        *map(_digest, file.table.side_files),
    ]
    mapping = hashlib.sha256(msgspec.json.encode(reading, order="sorted")).hexdigest()[:32]
    return Source(Path(file.file.name).name, _digest(file.file), mapping)


class Stager:
    """A converter of files to checked rows. It counts them in the report, and writes out refused ones."""

    def __init__(
        self, settings: Settings, kind: SegmentKind, report: ImportReport, refused: IO[bytes]
    ) -> None:
        self._kind, self._report, self._refused = kind, report, refused
        self._decoder = Decoder(settings.attributes)
        self._now = now_ms()
        self._filled: dict[str, bool] = {}
        self._first_live = _first_live_time(Storage(settings)) if kind == "events" else None
        self.schema = pa.schema(
            [*stored_schema(kind, settings.attributes), ("sequence", pa.int64()), ("labels", _LABELS)]
        )

    def stage(self, file: MappedFile, source: Source) -> Iterator[pa.Table]:
        if self._kind == "events" and not file.is_native:
            file.require("timestamp")
        ignored = self._report.ignored_columns
        ignored += [column for column in file.unused_columns() if column not in ignored]
        for batch in read_ahead(file.batches()):
            yield self._checked(file, batch, source)
            self._report.rows_read += len(batch.messages)
            self._note_empty(batch)

    def _checked(self, file: MappedFile, batch: MappedBatch, source: Source) -> pa.Table:
        problems = batch.rows.problems
        times = batch.fields.get("timestamp", pa.nulls(len(problems), pa.int64()))
        if self._kind == "events":
            problems = pc.coalesce(problems, *self._time_problems(times, batch))
        readable = pc.indices_nonzero(problems.is_null()).to_numpy()
        decoded = self._decoder.decode(self._kind, batch.messages.take(readable).to_pylist(), MAX_TIME_MS)
        reasons = {
            index: problems[index].as_py() for index in pc.indices_nonzero(problems.is_valid()).to_pylist()
        }
        self._refuse(file, batch, reasons | {int(readable[r.index]): r.reason for r in decoded.refusals})

        kept = readable[decoded.sources].astype(np.int64)
        # An ad with no time holds from the beginning.
        own = dict.fromkeys(["timestamp", "received_at", "logged_at"], times.take(kept).fill_null(0))
        own |= {
            "event_id": batch.fields.get("event_id", pa.nulls(len(times), pa.string())).take(kept),
            "source": pa.repeat(pa.scalar(source.digest), len(kept)),
            "sequence": pa.array(kept + self._report.rows_read),
            "labels": _label_lists(batch.labels, len(times)).take(kept),
        }
        columns = [own[name] if name in own else decoded.table[name] for name in self.schema.names]
        return pa.Table.from_arrays(columns, schema=self.schema)

    def _time_problems(self, times: pa.Array, batch: MappedBatch) -> Iterator[pa.Array]:
        yield pc.if_else(times.is_null(), "the event has no timestamp; history needs one in every row.", None)
        later = [
            pc.if_else(each.field("happened"), each.field("timestamp"), None)
            for each in batch.labels.values()
        ]
        latest = pc.max_element_wise(times, *later)
        yield pc.if_else(
            pc.greater(latest, self._now), "the time is in the future; check its unit and zone.", None
        )
        if self._first_live is not None:
            reason = (
                f"the time is at or after the first live event's, {format_time(self._first_live)}; "
                "send such events with `adloom produce`."
            )
            yield pc.if_else(pc.greater_equal(latest, self._first_live), reason, None)

    def _refuse(self, file: MappedFile, batch: MappedBatch, reasons: dict[int, str]) -> None:
        for index in sorted(reasons):
            refused = file.refused(batch.rows, index, reasons[index])
            self._refused.write(msgspec.json.encode(refused._asdict()) + b"\n")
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


def _digest(file: SourceFile) -> str:
    digest = hashlib.sha256()
    with file.open() as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()[:32]


def _first_live_time(storage: Storage) -> int | None:
    archive = Archive(storage)
    earliest = (
        pc.min(table["timestamp"]).as_py()
        for partition in archive.partitions("events")
        for table in archive.read("events", partition, columns=["timestamp"])
    )
    return min(earliest, default=None)


def _label_lists(labels: dict[str, pa.Array], rows: int) -> pa.Array:
    """For each row, the labels that happened."""
    if not labels:
        return pa.repeat(pa.scalar([], _LABELS), rows)
    happened = np.column_stack(
        [each.field("happened").to_numpy(zero_copy_only=False) for each in labels.values()]
    )
    row, label = np.nonzero(happened)
    taken = pa.concat_arrays(list(labels.values())).take(label * rows + row)
    members = [pa.array(list(labels)).take(label), taken.field("timestamp"), taken.field("value")]
    offsets = np.concatenate([[0], np.cumsum(happened.sum(axis=1))]).astype(np.int32)
    return pa.ListArray.from_arrays(
        offsets, pa.StructArray.from_arrays(members, fields=list(_LABELS.value_type))
    )
