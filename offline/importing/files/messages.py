"""Files as messages, in the order of their rows."""

import json
import logging
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from adloom.offline.duck import open_duckdb
from adloom.offline.importing.files.mapped import MappedBatch, MappedFile
from adloom.offline.importing.files.sources import Paths, source_files
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError, quoted
from adloom.schemas.fields import MessageKind
from adloom.schemas.settings.load import load_mapping
from adloom.schemas.settings.mapping import MappingLike

Message = dict[str, Any]

log = logging.getLogger(__name__)


def read_messages(
    paths: Paths, kind: MessageKind, attributes: Attributes, mapping: MappingLike = None
) -> Iterator[list[Message]]:
    """Batches of messages, with times in epoch milliseconds and ids as text.

    A row that cannot be read raises AdloomError.
    """
    for file in mapped_files(paths, kind, attributes, mapping):
        yield from _file_messages(file, kind)


def read_encoded(
    paths: Paths, kind: MessageKind, attributes: Attributes, mapping: MappingLike = None
) -> Iterator[list[bytes]]:
    """`read_messages` as JSON. Rows that are messages already pass unchanged, for intake to judge."""
    for file in mapped_files(paths, kind, attributes, mapping):
        if mapping is None and (rows := file.messages_as_sent):
            for _, texts in rows.chunks():
                yield [text.encode(errors="surrogateescape") for text in texts]
            _warn_of_skipped(file)
        else:
            if kind != "queries" and (unused := file.unused_columns()):
                log.warning(
                    "%s: no field takes these columns, so they are not sent: %s.",
                    file.file.name,
                    quoted(", ".join(unused), 300),
                )
            for messages in _file_messages(file, kind):
                yield list(map(msgspec.json.encode, messages))


def mapped_files(
    paths: Paths, kind: MessageKind, attributes: Attributes, mapping: MappingLike
) -> Generator[MappedFile, None, None]:
    """Each file in turn; one can be read only until the next is taken."""
    loaded = load_mapping(mapping)
    with source_files(paths) as files, open_duckdb() as connection:
        for file in files:
            yield MappedFile(file, kind, attributes, loaded, connection)


def _file_messages(file: MappedFile, kind: MessageKind) -> Iterator[list[Message]]:
    for batch in file.batches(file.unused_columns() if kind == "queries" else ()):
        yield _messages(file, batch)
    _warn_of_skipped(file)


def _warn_of_skipped(file: MappedFile) -> None:
    for line in file.skipped_lines():
        log.warning("Skipped, as it is no row: %s", line)


def _messages(file: MappedFile, batch: MappedBatch) -> list[Message]:
    labels = {type_: label.to_pylist() for type_, label in batch.labels.items()}
    messages = []
    rows = zip(file.messages(batch).to_pylist(), batch.rows.problems.to_pylist(), strict=True)
    for index, (encoded, problem) in enumerate(rows):
        if problem is not None:
            raise AdloomError(str(file.refused(batch.rows, index, problem)))
        message = _without_nulls(msgspec.json.decode(encoded))
        messages.append(_others(file, batch, index) | message if batch.others else message)
        messages += [
            _labelled(message, t, each[index]) for t, each in labels.items() if each[index]["happened"]
        ]
    return messages


def _others(file: MappedFile, batch: MappedBatch, index: int) -> Message:
    """A query's other columns, such as its label. Only CSV has no types to keep."""
    if not file.table.own.separator:
        with suppress(ValueError):  # DuckDB reads a little more than strict JSON
            row = json.loads(batch.rows.text(index))
            row = file.table.partitions | row
            return {name: row[name] for name in batch.others if name in row}
    return {name: cells[index].as_py() for name, cells in batch.others.items()}


def _labelled(row: Message, type_: str, label: Message) -> Message:
    own = {
        "type": type_,
        "event_id": f"{row['event_id']}:{type_}" if "event_id" in row else None,
        "timestamp": label["timestamp"] or row.get("timestamp"),
        "value": label["value"],
    }
    return _without_nulls(row | own)


def _without_nulls(message: Message) -> Message:
    return {name: value for name, value in message.items() if value is not None}
