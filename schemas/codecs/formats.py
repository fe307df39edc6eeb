"""Every input that is not plain JSON, turned into plain JSON, so that one set of checks serves all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import pyarrow as pa

from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.arrow_messages import (
    BROKEN,
    FILE_MAGIC,
    STREAM_MAGIC,
    arrow_batches,
    check_arrow_size,
)
from adloom.schemas.codecs.avro import FRAME_BYTES, Registry
from adloom.schemas.errors import AdloomError, TooLarge
from adloom.schemas.mapping.changes import ID_FIELDS, tombstone_key
from adloom.schemas.mapping.mapper import Mapper
from adloom.schemas.messages import INPUTS, InputKind, parse_json
from adloom.schemas.settings.intake import IntakeSettings
from adloom.schemas.settings.mapping import Mapping

MAX_MESSAGE_BYTES = 256 << 10

_ARROW_STEP = 256
_MAX_EXPANDED_BYTES = 1 << 20
_ENCODER = msgspec.json.Encoder(decimal_format="number")

Value = bytes | dict[str, Any] | None


class BadMessage(AdloomError):
    """The reason that a message is a dead letter, with a short code for counting such reasons."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class Formats:
    """A converter from every form of input message to JSON under adloom's field names."""

    def __init__(self, attributes: Attributes, settings: IntakeSettings) -> None:
        self.mappings = settings.mapping
        self.mappers = {kind: Mapper(kind, self.mappings.get(kind, Mapping()), attributes) for kind in INPUTS}
        self._registry = Registry(settings.schema_registry) if settings.schema_registry else None

    def unpack(self, value: bytes | dict[str, Any]) -> list[Any]:
        """The rows that one message holds, each as JSON bytes or Python values."""
        if not isinstance(value, bytes):
            return [value]
        if is_arrow(value):
            return _arrow_rows(value)
        _check_size(value)
        return [self._unframed(value) if _is_framed(value) else value]

    def expand(self, kind: InputKind, rows: list[Any]) -> list[Any]:
        """One message's rows under its mapping's [expand]."""
        if kind not in self.mappings or not self.mappings[kind].expand:
            return rows
        found: list[Any] = []
        size = 0
        with _field_errors():
            for row in rows:
                for one in self.mappers[kind].expand(_object(row)):
                    found.append(encode_row(one))
                    if (size := size + len(found[-1])) > _MAX_EXPANDED_BYTES:
                        limit = f"{_MAX_EXPANDED_BYTES >> 20} MiB"
                        raise BadMessage("size", f"the message expands to over {limit}; send fewer items.")
        return found

    def to_json(self, kind: InputKind, row: Any) -> bytes:
        """One row as strict JSON under adloom's field names. NaN and infinity become null."""
        with _field_errors():
            return _check_size(encode_row(self.mappers[kind].apply(_object(row))))

    def deletion(self, kind: InputKind, key: bytes | None) -> bytes:
        """The message that a tombstone stands for."""
        if kind not in ID_FIELDS:
            raise BadMessage("format", "the value is null (a tombstone); events cannot be deleted.")
        name = tombstone_key(self._unframed(key) if key and _is_framed(key) else key)
        if isinstance(name, dict):
            with _field_errors():
                return encode_row(self.mappers[kind].deletion(name))
        if name is None:
            raise BadMessage(
                "field", f"a tombstone needs its {ID_FIELDS[kind]} as the key, in UTF-8, JSON or Avro."
            )
        return encode_row({ID_FIELDS[kind]: name, "status": "deleted"})

    def _unframed(self, data: bytes) -> Any:
        if self._registry is None:
            schema_id = int.from_bytes(data[1:FRAME_BYTES], "big")
            raise BadMessage(
                "framing",
                f"the bytes have a schema registry's framing (schema {schema_id}); "
                "set intake.schema_registry.url.",
            )
        try:
            return self._registry.read(data)
        except AdloomError as error:
            raise BadMessage("size" if isinstance(error, TooLarge) else "framing", str(error)) from None


def is_arrow(value: Value) -> bool:
    return isinstance(value, bytes) and value.startswith((STREAM_MAGIC, FILE_MAGIC))


def encode_row(fields: Any) -> bytes:
    try:
        return _ENCODER.encode(fields)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise BadMessage(
            "format", f"the message holds what JSON cannot ({error}); send plain values."
        ) from None


@contextmanager
def _field_errors() -> Iterator[None]:
    try:
        yield
    except BadMessage:
        raise
    except (AdloomError, RecursionError) as error:
        raise BadMessage("field", str(error)) from None


def _object(row: Any) -> dict[str, Any]:
    fields = _parse(row) if isinstance(row, bytes) else row
    if not isinstance(fields, dict):
        raise BadMessage("format", "the message is not an object; send one JSON object a message.")
    return fields


def _is_framed(data: bytes) -> bool:
    return len(data) >= FRAME_BYTES and data[0] == 0


def _check_size(data: bytes) -> bytes:
    if len(data) > MAX_MESSAGE_BYTES:
        raise BadMessage("size", f"the message has {len(data)} bytes; send at most {MAX_MESSAGE_BYTES}.")
    return data


def _parse(data: bytes) -> Any:
    if not data.strip():
        raise BadMessage("format", "the message is empty; send one JSON object a message.")
    try:
        return parse_json(data)
    except (ValueError, RecursionError) as error:
        raise BadMessage(
            "format", f"the message is not JSON in UTF-8 ({error}); send one JSON object a message."
        ) from None


def _arrow_rows(data: bytes) -> list[bytes]:
    rows: list[bytes] = []
    size = 0
    try:
        for batch in arrow_batches(data):
            batch = pa.record_batch([_times_as_ms(column) for column in batch.columns], batch.schema.names)
            for start in range(0, len(batch), _ARROW_STEP):  # Python's values are far larger than JSON
                fields = batch.slice(start, _ARROW_STEP).to_pylist(maps_as_pydicts="strict")
                rows += (encoded := list(map(encode_row, fields)))
                check_arrow_size(len(rows), size := size + sum(map(len, encoded)))
    except TooLarge as error:
        raise BadMessage("size", str(error)) from None
    except BROKEN as error:
        raise BadMessage(
            "format", f"the message is not a whole Arrow IPC batch ({error}); send it again."
        ) from None
    return rows


def _times_as_ms(column: pa.Array) -> pa.Array:
    """Python's times cannot hold nanoseconds."""
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.timestamp("ms"), safe=False)
    return column
