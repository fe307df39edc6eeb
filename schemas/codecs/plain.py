"""Events in their plainest JSON, read straight into Arrow columns with no Python object for a field.

A message is taken only if the full parser would accept it and give the same row. That parser gets the rest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.schemas.attributes import CONTEXT_PREFIX, MAX_LIST_LENGTH, Attributes
from adloom.schemas.codecs.formats import MAX_MESSAGE_BYTES, Value
from adloom.schemas.codecs.json_scan import (
    BOOLEAN,
    DECIMAL,
    LIST,
    NATURAL,
    NEGATIVE,
    OBJECT,
    TEXT,
    TOP,
    WORD,
    gather,
    measure,
    scan,
)
from adloom.schemas.messages import MAX_ID_LENGTH
from adloom.schemas.tables import event_schema
from adloom.schemas.times import MAX_TIME_MS, MIN_TIME_MS


class _Form(NamedTuple):
    """What a field may hold: its forms, and its size in bytes or items."""

    forms: int
    least: int = 0
    most: int = MAX_MESSAGE_BYTES


_INTEGER = NATURAL | NEGATIVE
_ID = _Form(TEXT | _INTEGER, 1, MAX_ID_LENGTH)
_FIELDS = {
    "attributes": _Form(OBJECT),
    "type": _Form(TEXT, 1, MAX_ID_LENGTH),
    "user_id": _ID,
    "ad_id": _ID,
    "event_id": _ID,
    "decision_id": _Form(TEXT),
    "timestamp": _Form(NATURAL, len(str(MIN_TIME_MS)), len(str(MAX_TIME_MS - 1))),  # both are powers of ten
    "position": _Form(NATURAL, most=9),
    "value": _Form(_INTEGER | DECIMAL),
}
_ATTRIBUTES, _TYPE, _USER, _AD = range(4)  # their places above
_DECLARED = {
    "string": _Form(TEXT | _INTEGER),
    "int": _Form(_INTEGER, most=18),
    "float": _Form(_INTEGER | DECIMAL),
    "bool": _Form(BOOLEAN),
    "string[]": _Form(LIST, most=MAX_LIST_LENGTH),
    "vector": _Form(0),
}
_LEAST_ITEM_BYTES = len('"",')


class Plain(NamedTuple):
    taken: NDArray[np.bool_]
    columns: dict[str, pa.Array]
    """A row for each message taken. A column of only nulls is left out."""


class PlainEvents:
    def __init__(self, attributes: Attributes) -> None:
        declared = attributes.context_types
        fields = [(TOP, name, form) for name, form in _FIELDS.items()]
        fields += [(_ATTRIBUTES, name, _DECLARED[type_.kind]) for name, type_ in declared.items()]
        names, rows = b"", []
        for parent, name, form in fields:
            rows.append((parent, len(names), len(names := names + name.encode()), *form))
        self._fields, self._names = np.array(rows, np.int64), np.frombuffer(names, np.uint8)
        self._columns = [*_FIELDS, *(CONTEXT_PREFIX + name for name in declared)]
        self._schema = event_schema(attributes)

    def read(self, values: Sequence[Value]) -> Plain:
        data, sizes = _joined(values)
        starts = np.cumsum(np.concatenate([[0], sizes]) + 1)
        spans = np.zeros((len(self._fields), len(values), 2), np.int32)
        items = np.empty((len(data) // _LEAST_ITEM_BYTES + 2, 2), np.int32)
        taken = np.zeros(len(values), np.bool_)
        scan(data, starts, self._fields, self._names, spans, items, taken)

        held = spans[:, :, 0] > 0
        taken &= held[_TYPE] & (held[_USER] | held[_AD]) & (sizes <= MAX_MESSAGE_BYTES)
        if not taken.all():
            spans, held = spans.compress(taken, 1), held.compress(taken, 1)
        columns = {
            name: _column(data, spans[field], held[field], items, self._schema.field(name).type)
            for field, name in enumerate(self._columns)
            if field != _ATTRIBUTES and held[field].any()
        }
        return Plain(taken, columns)


def _joined(values: Sequence[Any]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The messages between zero bytes, and their sizes. What is not UTF-8 text counts as empty."""
    try:
        data = b"\0".join([b"", *values, bytes(WORD)])
    except TypeError:
        return _joined([value if isinstance(value, bytes) else b"" for value in values])
    if len(data) >= 2**31:  # past 32-bit places
        return _joined([b""] * len(values))
    if not _is_text(data):
        return _joined([value if _is_text(value) else b"" for value in values])
    return np.frombuffer(data, np.uint8), np.fromiter(map(len, values), np.int64, len(values))


def _is_text(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _column(data: Any, spans: Any, held: Any, items: Any, type_: pa.DataType) -> pa.Array:
    if not pa.types.is_list(type_):
        return _texts(data, spans, held).cast(type_)
    counts = np.where(held, spans[:, 1] - spans[:, 0], 0)
    offsets = np.concatenate([[0], np.cumsum(counts)])
    rows = np.repeat(spans[:, 0] - offsets[:-1], counts) + np.arange(offsets[-1])
    texts = _texts(data, items.take(rows, 0), np.ones(len(rows), np.bool_))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), texts, type_, mask=pa.array(~held))


def _texts(data: Any, spans: Any, held: Any) -> pa.Array:
    offsets = np.zeros(len(spans) + 1, np.int32)
    measure(spans, offsets)
    packed = np.empty(offsets[-1] + WORD, np.uint8)
    gather(data, spans, offsets, packed)
    buffers = np.packbits(held, bitorder="little"), offsets, packed
    return pa.Array.from_buffers(pa.string(), len(spans), list(map(pa.py_buffer, buffers)))
