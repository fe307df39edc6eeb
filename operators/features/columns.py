"""Conversions between Arrow columns and the kernels' 64-bit words."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.arrays import list_array, list_bounds, null_mask, number_array
from adloom.kernels.hashing import hash_strings
from adloom.operators.features.graph import Node, arrow_type, item_type
from adloom.operators.features.kernels.words import LIST_BITS, LIST_LENGTH, NULL, Words
from adloom.operators.tables.keys import KeyTable

_READABLE = {
    "bool": [pa.types.is_boolean],
    "int": [pa.types.is_integer],
    "float": [pa.types.is_floating, pa.types.is_integer],
    "string": [pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view, pa.types.is_dictionary],
}


class Arena:
    """The items of every list in one call."""

    def __init__(self, constants: Words) -> None:
        self.items, self.top = constants.copy(), len(constants)

    def reserve(self, count: int) -> None:
        if self.top + count > len(self.items):
            items = np.empty(max(self.top + count, 2 * len(self.items), 1024), np.int64)
            items[: self.top] = self.items[: self.top]
            self.items = items

    def add(self, items: Words) -> int:
        """Append the items, and return where they start."""
        self.reserve(len(items))
        self.items[self.top : self.top + len(items)] = items
        self.top += len(items)
        return self.top - len(items)


def source_column(table: pa.Table, node: Node) -> pa.Array:
    """The column that a source node reads. One that the table lacks is all null."""
    index = table.schema.get_field_index(node.params[0])
    if index < 0:
        return pa.nulls(len(table))
    chunks = table.column(index)
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if node.op == "input":
        return column
    times = column.cast(pa.timestamp("ms", node.params[1]))
    return pc.hour(times) if node.op == "hour" else pc.day_of_week(times)


def to_words(column: pa.Array, dtype: str, arena: Arena) -> Words:
    """Raises TypeError if the column is not of that type."""
    if column.null_count == len(column):
        return np.full(len(column), NULL)
    if dtype in _READABLE:
        return single_words(column, dtype)
    if not hasattr(column, "value_lengths"):
        raise TypeError(f"it holds {column.type}, not {dtype}")
    if not pa.types.is_list(column.type):
        column = column.cast(pa.list_(column.type.value_type))
    bounds = list_bounds(column).astype(np.int64)
    start = arena.add(to_words(column.values[bounds[0] : bounds[-1]], dtype.partition("[")[0], arena))
    return _with_nulls((start - bounds[0] + bounds[:-1]) << LIST_BITS | bounds[1:] - bounds[:-1], column)


def single_words(column: pa.Array, dtype: str) -> Words:
    if not any(accepts(column.type) for accepts in _READABLE[dtype]):
        raise TypeError(f"it holds {column.type}, not {dtype}")
    if dtype == "string":
        return _with_nulls(hash_strings(column).view(np.int64), column)
    if dtype == "float":
        numbers = column.to_numpy(zero_copy_only=False).astype(np.float64, copy=False) + 0.0
        return np.where(np.isfinite(numbers), numbers.view(np.int64), NULL)
    if column.type != pa.int64():
        column = column.cast(pa.int64())
    words: Words = (column.fill_null(NULL) if column.null_count else column).to_numpy()
    return words


def _with_nulls(words: Words, column: pa.Array) -> Words:
    if column.null_count:
        words[null_mask(column)] = NULL
    return words


def constant_words(values: list[Any], dtype: str) -> Words:
    return single_words(pa.array(values, arrow_type(item_type(dtype))), item_type(dtype))


def to_arrow(words: Words, dtype: str, items: Words, texts: KeyTable) -> pa.Array:
    if dtype == "string":
        return texts.take(texts.lookup_hashes(words))
    valid = words != NULL
    match dtype:
        case "int":
            return number_array(pa.int64(), words.copy(), valid)
        case "float":
            return number_array(pa.float64(), words.copy(), valid)
        case "bool":
            return number_array(pa.bool_(), words == 1, valid)
    lengths = (words & LIST_LENGTH) * valid
    bounds = np.zeros(len(words) + 1, np.int64)
    lengths.cumsum(out=bounds[1:])
    places = ((words >> LIST_BITS) - bounds[:-1]).repeat(lengths) + np.arange(bounds[-1])
    flat, type_ = to_arrow(items[places], dtype.partition("[")[0], items, texts), arrow_type(dtype).value_type
    return list_array(bounds, flat if flat.type == type_ else flat.cast(type_), valid)
