"""The log's record format: one Arrow IPC stream per Kafka record, with its kind and version as metadata."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.tables import CAMPAIGN_SCHEMA, ad_schema, event_schema

FORMAT_VERSION = 1
KINDS = ("events", "ads", "campaigns")
FULL_RECORD_BYTES = 900_000  # tables are cut to this, which is under Kafka's default limit of 1 MB
# Requests wait while a worker folds a record, and a row of the catalogue costs far more than an event.
MAX_CATALOG_ROWS, MAX_CATALOG_BYTES = 256, 64 << 10
# Partition numbers for the catalogue and for imported history, beside those of the events.
CATALOG, IMPORTED = -1, -2

_VERSION_KEY = b"adloom.format"
_KIND_KEY = b"adloom.kind"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class LogIdentity(NamedTuple):
    """What tells one log from another, and so ties snapshots and the archive to their offsets."""

    uuid: str
    partitions: int


class LogBatch(NamedTuple):
    """Whole records of one partition, up to the offset `end` (exclusive)."""

    kind: str
    partition: int
    end: int
    table: pa.Table


def log_schemas(attributes: Attributes) -> dict[str, pa.Schema]:
    """The schema of each kind of record."""
    return {"events": event_schema(attributes), "ads": ad_schema(attributes), "campaigns": CAMPAIGN_SCHEMA}


def encode_batch(kind: str, table: pa.Table) -> bytes:
    """The bytes of one log record."""
    schema = table.schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION), _KIND_KEY: kind})
    # Each part is written once, at its exact size. A stream writer would copy them as its buffer grew.
    batches = [batch.serialize() for batch in table.combine_chunks().to_batches()]
    return b"".join([schema.serialize(), *batches, _END_OF_STREAM])


def encode_records(kind: str, table: pa.Table) -> Iterator[tuple[pa.Table, bytes]]:
    """Cut a table, in order, into pieces that each fit a Kafka record. Yields each piece and its bytes."""
    for part in [table] if kind == "events" else _quick_to_fold(table):
        yield from _pieces(kind, part, sum(map(pa.ipc.get_record_batch_size, part.to_batches())))


def restamped(record: bytes, table: pa.Table, logged_at: int) -> bytes:
    """`record` with another `logged_at`, for the cost of a copy. `table` is its `decode_batch`."""
    column, whole = table["logged_at"], pa.py_buffer(record)
    start = column.chunk(0).buffers()[1].address - whole.address if column.num_chunks == 1 else -1
    if column.null_count or not 0 <= start < whole.size:  # the times are not one plain run of it
        at = table.schema.get_field_index("logged_at")
        return encode_batch("events", table.set_column(at, table.field(at), pa.repeat(logged_at, len(table))))
    times = logged_at.to_bytes(8, "little", signed=True) * len(table)
    return b"".join([whole[:start], times, whole[start + len(times) :]])


def _quick_to_fold(table: pa.Table) -> Iterator[pa.Table]:
    parts = math.ceil(max(len(table) / MAX_CATALOG_ROWS, table.nbytes / MAX_CATALOG_BYTES))
    if parts <= 1 or len(table) <= 1:
        yield table
        return
    rows = max(1, len(table) * 7 // 8 // parts)  # with room, so that few parts are cut again
    for start in range(0, len(table), rows):
        yield from _quick_to_fold(table.slice(start, rows))


def _pieces(kind: str, table: pa.Table, size: int) -> Iterator[tuple[pa.Table, bytes]]:
    """`encode_records`, given a guess at the table's bytes."""
    if size <= FULL_RECORD_BYTES or len(table) <= 1:
        record = encode_batch(kind, table)
        size = len(record)
        if size <= FULL_RECORD_BYTES or len(table) <= 1:
            yield table, record
            return
    rows = math.ceil(len(table) / math.ceil(size / (0.9 * FULL_RECORD_BYTES)))
    for start in range(0, len(table), rows):
        yield from _pieces(kind, table.slice(start, rows), size * rows // len(table))


def schema_of(record: bytes) -> bytes:
    """The bytes of a record's schema, which names its kind too."""
    return record[: 8 + int.from_bytes(record[4:8], "little")]


def decode_batches(records: Iterable[bytes]) -> Iterator[tuple[str, pa.Table]]:
    """The records' rows. Neighbours of one schema are read as one, since a schema costs more than a row."""
    for schema, run in groupby(records, schema_of):
        bodies = (record.removesuffix(_END_OF_STREAM)[len(schema) :] for record in run)
        kind, table = decode_batch(b"".join([schema, *bodies]))
        yield kind, table.combine_chunks()


def decode_batch(record: bytes) -> tuple[str, pa.Table]:
    """The kind and rows of one log record, without copying them."""
    try:
        kind, schema = _decode_schema(head := schema_of(record))
        messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(record)[len(head) :])
        batches = [pa.ipc.read_record_batch(each, schema) for each in messages]
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise AdloomError(
            "A record in the log was not written by adloom; only intake may write to the log's topics."
        ) from error
    return kind, pa.Table.from_batches(batches, schema)


@lru_cache(maxsize=16)
def _decode_schema(head: bytes) -> tuple[str, pa.Schema]:
    """It seldom changes, and costs more than the rows do."""
    schema = pa.ipc.open_stream(head).schema
    metadata = schema.metadata or {}
    version, kind = int(metadata[_VERSION_KEY]), metadata[_KIND_KEY].decode()
    if version > FORMAT_VERSION or kind not in KINDS:
        raise AdloomError(
            f"The log holds a record of kind {kind!r} in format {version}, which is newer than this "
            "program; upgrade adloom."
        )
    return kind, schema.remove_metadata()
