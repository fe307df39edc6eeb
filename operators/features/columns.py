"""Columns into the words of a frame, and those back into Arrow."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.arrays import list_array, number_array
from adloom.operators.features.graph import Node, arrow_type, item_type
from adloom.operators.tables.keys import KeyTable
from adloom.schemas.rows import LIST_BITS, LIST_LENGTH, NULL, Rows, WordColumn, Words, to_words


def source_words(rows: Rows, node: Node) -> WordColumn | None:
    """What a source node reads. Raises TypeError if its column is of another type."""
    name = node.params[0]
    column = rows.words(name)
    if column is None:
        return None
    if node.op != "input":
        times = pa.array(column.words, mask=column.words == NULL).cast(pa.timestamp("ms", node.params[1]))
        column = to_words(pc.hour(times) if node.op == "hour" else pc.day_of_week(times))
    held = column.type if column.items is None else column.type + "[]"
    if held != node.dtype and not _converts(column, node.dtype):
        raise TypeError(f"it holds {getattr(rows.column(name), 'type', column.type)}, not {node.dtype}")
    return column


def _converts(column: WordColumn, dtype: str) -> bool:
    wanted, is_list, _ = dtype.partition("[")
    fits = column.type in (wanted, "null") or (column.type, wanted) == ("int", "float")
    return fits and bool(is_list) != (column.items is None)


def constant_words(values: list[Any], dtype: str) -> Words:
    return to_words(pa.array(values, arrow_type(item_type(dtype)))).words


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
