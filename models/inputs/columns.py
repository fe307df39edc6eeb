"""Columns into a model's matrices."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from adloom.kernels.hashing import hash_string, hash_strings
from adloom.kernels.jit import compiled
from adloom.models.inputs.fields import Field
from adloom.models.interface import Floats
from adloom.schemas.rows import LIST_BITS, LIST_LENGTH, NULL, Rows, WordColumn, as_rows, to_words

Keys = npt.NDArray[np.int64]

_KEY, _INT, _FLOAT = range(3)
_KINDS = {"string": _KEY, "bool": _INT, "int": _INT, "float": _FLOAT}


class Read(NamedTuple):
    keys: Keys  # the hashes of the id fields' values, side by side; 0 where there is none
    floats: Floats  # the other fields' values; NaN where there is none


class ColumnReader:
    """Reads these fields from any rows. A column that is absent, or is text for a number, is missing."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        self._widths = {True: 0, False: 0}
        self._steps, self._bands = [], []
        for field in fields:
            start = self._widths[field.has_ids]
            if field.edges:
                number = ColumnReader([Field(field.column, field.side, "number")])
                self._bands.append((number, np.array(field.edges, np.float32), band_keys(field), start))
            else:
                self._steps.append(
                    (field.column, field.has_ids, seed_of(field.namespace), start, field.width)
                )
            self._widths[field.has_ids] += field.width

    def read(self, rows: Rows | pa.Table) -> Read:
        rows = as_rows(rows)
        keys = np.zeros((len(rows), self._widths[True]), np.int64)
        floats = np.full((len(rows), self._widths[False]), np.nan, np.float32)
        for name, has_ids, seed, start, width in self._steps:
            column = rows.words(name, seed)
            if column and (column.type != "string" if has_ids else column.type == "other"):
                column = _cast(rows.column(name), column, pa.string() if has_ids else pa.float64(), seed)
            if column and (kind := _KINDS.get(column.type)) is not None and (kind == _KEY) == has_ids:
                items = column.words if column.items is None else column.items
                _fill(column.words, items, column.items is not None, kind, keys, floats, start, width)
        for number, edges, own, start in self._bands:
            values = number.read(rows).floats[:, 0]
            keys[:, start] = np.where(np.isnan(values), 0, own[edges.searchsorted(values, "right")])
        return Read(keys, floats)


def band_keys(field: Field) -> Keys:
    names = pa.array([f"{field.namespace} {band}" for band in range(len(field.edges) + 1)])
    return hash_strings(names).view(np.int64)


def numbers_of(column: WordColumn | None, rows: int) -> npt.NDArray[np.float64]:
    """A column of ints or floats, with NaN for null."""
    if column is None:
        return np.full(rows, np.nan)
    words = column.words
    return np.where(words == NULL, np.nan, words.view(np.float64) if column.type == "float" else words)


@cache
def seed_of(namespace: str) -> int:
    """The hash seed that keeps equal values of different namespaces apart. With none, it is 0."""
    return hash_string(namespace) >> 33 if namespace else 0


def _cast(array: pa.Array, held: WordColumn, item: pa.DataType, seed: int) -> WordColumn:
    return to_words(array.cast(item if held.items is None else pa.list_(item), safe=False), seed)


@compiled
def _fill(
    words: Any, items: Any, is_list: bool, kind: int, keys: Any, floats: Any, start: int, width: int
) -> None:
    for row, word in enumerate(words):
        if word == NULL:
            continue
        first, length = (word >> LIST_BITS, word & LIST_LENGTH) if is_list else (row, 1)
        for place in range(min(length, width)):
            item = items[first + place]
            if item == NULL:
                continue
            if kind == _KEY:
                keys[row, start + place] = item
            elif kind == _INT:
                floats[row, start + place] = np.float32(item)
            else:
                floats[row, start + place] = np.int64(item).view(np.float64)
