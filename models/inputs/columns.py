"""Arrow columns into a model's matrices, in one compiled pass over Arrow's C data interface.

Asking Arrow for each column's buffers from Python takes longer than ranking the candidates.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from adloom.kernels.hashing import hash_bytes, hash_string
from adloom.kernels.intrinsics import items_at
from adloom.kernels.jit import compiled, inlined
from adloom.models.inputs.fields import Field, width_of
from adloom.models.interface import Floats

Keys = npt.NDArray[np.int64]

_TEXT, _FLOAT64, _FLOAT32, _INT64 = range(4)
_KINDS = {pa.string(): _TEXT, pa.float64(): _FLOAT64, pa.float32(): _FLOAT32, pa.int64(): _INT64}
_LENGTH, _OFFSET, _BUFFERS, _CHILDREN = 0, 2, 5, 6  # words of the struct ArrowArray

_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Read(NamedTuple):
    keys: Keys  # the hashes of the id fields' values, side by side; 0 where there is none
    floats: Floats  # the other fields' values; NaN where there is none


class _ColumnLayout(NamedTuple):
    schema: pa.Schema
    columns: list[int]
    casts: dict[int, pa.DataType]  # by place in `columns`
    steps: Keys  # for each: its kind, whether it is a list, a hash seed, and its part of a matrix


class ColumnReader:
    """Reads these fields from any table. A column that is absent, or is text for a number, is missing."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        self._widths = [width_of([f for f in fields if f.has_ids == wanted]) for wanted in (True, False)]
        self._plan = self._planned(pa.schema([]))

    def read(self, table: pa.Table) -> Read:
        plan, rows = self._plan, len(table)
        if not plan.schema.equals(table.schema):
            plan = self._plan = self._planned(table.schema)
        keys = np.zeros((rows, self._widths[0]), np.int64)
        floats = np.full((rows, self._widths[1]), np.nan, np.float32)
        table = table.select(plan.columns)
        for place, type_ in plan.casts.items():
            table = table.set_column(place, "", table.column(place).cast(type_, safe=False))
        done = 0
        for batch in table.to_batches():
            _, exported = batch.__arrow_c_array__()  # which keeps the buffers alive
            _fill(_address_in(exported, b"arrow_array"), plan.steps, keys[done:], floats[done:])
            done += len(batch)
        return Read(keys, floats)

    def _planned(self, schema: pa.Schema) -> _ColumnLayout:
        columns: list[int] = []
        casts, steps, stops = {}, [], {True: 0, False: 0}
        for field in self.fields:
            stops[field.has_ids] += field.width
            if (column := schema.get_field_index(field.column)) < 0:
                continue
            held = schema.field(column).type
            is_list = isinstance(held, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
            item = held.value_type if is_list else held
            item = item.value_type if pa.types.is_dictionary(item) else item
            if not field.has_ids and item in (pa.string(), pa.large_string()):
                continue
            item = pa.string() if field.has_ids else item if item in _KINDS else pa.float64()
            if held != (wanted := pa.list_(item) if is_list else item):
                casts[len(columns)] = wanted
            columns.append(column)
            start = stops[field.has_ids] - field.width
            steps.append([_KINDS[item], is_list, seed_of(field.namespace), start, field.width])
        return _ColumnLayout(schema, columns, casts, np.array(steps, np.int64).reshape(-1, 5))


@cache
def seed_of(namespace: str) -> int:
    """The hash seed that keeps equal values of different namespaces apart. With none, it is 0."""
    return hash_string(namespace) >> 33 if namespace else 0


@compiled
def _fill(batch: int, steps: Any, keys: Any, floats: Any) -> None:
    for number in range(len(steps)):
        kind, is_list, seed, start, width = steps[number]
        column = _word(_word(batch, _CHILDREN), number)
        items = _word(_word(column, _CHILDREN), 0) if is_list else column
        for row in range(_word(batch, _LENGTH)):
            first, stop = row, row + 1
            if is_list:
                first, stop = _span(column, row) if _is_valid(column, row) else (0, 0)
            for place in range(min(stop - first, width)):
                if not _is_valid(items, first + place):
                    continue
                if kind == _TEXT:
                    keys[row, start + place] = _hash(items, first + place, seed)
                else:
                    floats[row, start + place] = _number(items, first + place, kind)


@inlined
def _word(address: int, index: int) -> Any:
    return items_at(address, np.int64)[index]


@inlined
def _buffer(array: int, number: int) -> Any:
    return _word(_word(array, _BUFFERS), number)


@inlined
def _is_valid(array: int, row: int) -> Any:
    bits, at = _buffer(array, 0), _word(array, _OFFSET) + row
    return bits == 0 or items_at(bits, np.uint8)[at >> 3] >> (at & 7) & 1 == 1


@inlined
def _span(array: int, row: int) -> tuple[Any, Any]:
    offsets, at = items_at(_buffer(array, 1), np.int32), _word(array, _OFFSET) + row
    return np.int64(offsets[at]), np.int64(offsets[at + 1])


@inlined
def _hash(array: int, row: int, seed: int) -> Any:
    text, size = items_at(_buffer(array, 2), np.uint8), _span(array, _word(array, _LENGTH) - 1)[1]
    start, stop = _span(array, row)
    return hash_bytes(text, size, start, stop, np.uint64(seed))


@inlined
def _number(array: int, row: int, kind: int) -> Any:
    values, at = _buffer(array, 1), _word(array, _OFFSET) + row
    if kind == _INT64:
        return np.float32(_word(values, at))
    if kind == _FLOAT64:
        return np.float32(items_at(values, np.float64)[at])
    return items_at(values, np.float32)[at]
