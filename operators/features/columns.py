"""Columns into the words of a frame, and those back into Arrow."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.arrays import list_array, number_array
from adloom.operators.features.graph import Node, arrow_type, item_type
from adloom.operators.features.kernels.evaluate import pack_lists
from adloom.operators.tables.keys import KeyTable
from adloom.schemas.rows import LIST_BITS, LIST_LENGTH, NULL, Rows, WordColumn, Words, to_words


class Arena:
    """The items of every list in one call."""

    def __init__(self, constants: Words) -> None:
        self.items, self.top = np.empty(len(constants) + 1024, np.int64), len(constants)
        self.items[: self.top] = constants

    def reserve(self, count: int) -> None:
        if self.top + count > len(self.items):
            items = np.empty(max(self.top + count, 2 * len(self.items)), np.int64)
            items[: self.top] = self.items[: self.top]
            self.items = items

    def add(self, items: Words) -> int:
        """Append the items, and return where they start."""
        self.reserve(len(items))
        self.items[self.top : self.top + len(items)] = items
        self.top += len(items)
        return self.top - len(items)

    def adopt(self, lists: Words, items: Words) -> Words:
        """Append the lists' items, and return the lists as they now stand."""
        return np.where(lists == NULL, NULL, lists + (self.add(items) << LIST_BITS))


def source_words(rows: Rows, node: Node, arena: Arena) -> Words | int:
    """What a source node reads. Raises TypeError if its column is of another type."""
    name = node.params[0]
    column = rows.words(name)
    if column is None:
        return NULL
    if node.op != "input":
        times = pa.array(column.words, mask=column.words == NULL).cast(pa.timestamp("ms", node.params[1]))
        column = to_words(pc.hour(times) if node.op == "hour" else pc.day_of_week(times))
    held, words, items = column
    wanted, is_list, _ = node.dtype.partition("[")
    values = words if items is None else items
    if (held, wanted) == ("int", "float"):
        held, values = "float", np.where(values == NULL, NULL, values.astype(np.float64).view(np.int64))
    if held not in (wanted, "null") or bool(is_list) == (items is None):
        raise TypeError(f"it holds {getattr(rows.column(name), 'type', held)}, not {node.dtype}")
    return values if items is None else arena.adopt(words, values)


def constant_words(values: list[Any], dtype: str) -> Words:
    return to_words(pa.array(values, arrow_type(item_type(dtype)))).words


def rehashed(strings: WordColumn, texts: KeyTable, seed: int) -> WordColumn:
    """The strings' hashes from another seed."""
    if strings.items is None:
        return strings._replace(words=texts.hashes(texts.lookup_hashes(strings.words), seed))
    lists, items = np.empty_like(strings.words), np.empty_like(strings.items)
    if (size := pack_lists(strings.words, strings.items, lists, items)) > len(items):  # lists may share items
        items = np.empty(size, np.int64)
        pack_lists(strings.words, strings.items, lists, items)
    return WordColumn("string", lists, texts.hashes(texts.lookup_hashes(items[:size]), seed))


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
