"""Rows as kernels read them: named columns of 64-bit words.

A word is an int, a bool as 0 or 1, a float's bits, a string's hash, or a list's place among its column's
items. Requests, the catalogue and features hand words to each other, so that no Arrow array is made on a
request's way: starting one of Arrow's converters takes longer than its work on a few hundred rows.
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.arrays import list_bounds, null_mask
from adloom.kernels.hashing import hash_strings
from adloom.schemas.words import Analyzed

Words = NDArray[np.int64]
# "null" has no value to tell its type by, and "other" is a type that no word holds.
WordType = Literal["bool", "int", "float", "string", "null", "other"]

# Stored state depends on these, and kernels compile them in, so they never change.
NULL = -0x0003_61C8_8646_80B5  # as a float it is a NaN, so arithmetic passes it on unasked
LIST_BITS = 24  # a list is `start << LIST_BITS | length`
LIST_LENGTH = (1 << LIST_BITS) - 1

_TEXT = pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view, pa.types.is_dictionary


class WordColumn(NamedTuple):
    """A word for each row. Its arrays may be their owner's, so they are never written."""

    type: WordType  # of the values, or of a list's items
    words: Words
    items: Words | None = None  # only where the values are lists


class Rows(ABC):
    """Named columns of one length. A column that is absent is all null."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def column(self, name: str) -> pa.Array | None:
        """The column in Arrow, for the rare reader that needs its text or another type."""

    @abstractmethod
    def words(self, name: str, seed: int = 0) -> WordColumn | None:
        """The column in words, with strings hashed from `seed`."""

    def encoded_by(self, model: object) -> NDArray[np.int32] | None:
        """The model's `encode_ads` of these rows, if it is kept."""
        return None

    def _analyzed(self, name: str) -> pa.Array | None:
        """The column, if it is one that is made of another's text."""
        if (analyzed := Analyzed.named(name)) is None or (texts := self.column(analyzed.source)) is None:
            return None
        return analyzed.of_column(texts)


class ArrowRows(Rows):
    """An Arrow table's rows."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def column(self, name: str) -> pa.Array | None:
        if (index := self._table.schema.get_field_index(name)) < 0:
            return self._analyzed(name)
        chunks = self._table.column(index)
        return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()

    def words(self, name: str, seed: int = 0) -> WordColumn | None:
        column = self.column(name)
        return None if column is None or column.null_count == len(column) else to_words(column, seed)


def as_rows(rows: Rows | pa.Table) -> Rows:
    return rows if isinstance(rows, Rows) else ArrowRows(rows)


def to_words(column: pa.Array, seed: int = 0) -> WordColumn:
    if column.null_count == len(column):
        return WordColumn("null", np.full(len(column), NULL))
    kind = column.type
    if any(is_text(kind) for is_text in _TEXT):
        return WordColumn("string", _with_nulls(hash_strings(column, seed).view(np.int64), column))
    if pa.types.is_floating(kind):
        return WordColumn("float", float_words(column.to_numpy(zero_copy_only=False)))
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        numbers = column if kind == pa.int64() else column.cast(pa.int64())
        filled = numbers.fill_null(NULL) if numbers.null_count else numbers
        words = filled.to_numpy().copy()  # Arrow's is read-only, for which kernels would compile again
        return WordColumn("int" if pa.types.is_integer(kind) else "bool", words)
    if not hasattr(column, "value_lengths"):
        return WordColumn("other", np.full(len(column), NULL))
    lists = column if pa.types.is_list(kind) else column.cast(pa.list_(kind.value_type))
    bounds = list_bounds(lists).astype(np.int64)
    items = to_words(lists.values[bounds[0] : bounds[-1]], seed)
    words = _with_nulls((bounds[:-1] - bounds[0]) << LIST_BITS | bounds[1:] - bounds[:-1], lists)
    return WordColumn(items.type if items.items is None else "other", words, items.words)


def float_words(numbers: NDArray[np.number]) -> Words:
    """What JSON cannot hold is null, and -0.0 is 0.0, so equal numbers are equal words."""
    floats = numbers.astype(np.float64, copy=False) + 0.0
    return np.where(np.isfinite(floats), floats.view(np.int64), NULL)


def _with_nulls(words: Words, column: pa.Array) -> Words:
    if column.null_count:
        words[null_mask(column)] = NULL
    return words
