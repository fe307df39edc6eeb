"""Changing a few rows of a table in Python, where each takes too much judgement for Arrow's kernels."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from adloom.schemas.messages import parse_json
from adloom.schemas.rows import Words

Row = dict[str, Any]

_EDITED_ROWS = 8192  # that are Python objects at one time


def in_json(text: str | None, edit: Callable[[Any], Any]) -> str | None:
    """The JSON of `edit` of a value: the same text if that changes nothing, and None if it nests too deep."""
    try:
        if text is None or (after := edit(before := parse_json(text.encode()))) == before:
            return text
        return msgspec.json.encode(after).decode()
    except RecursionError:
        return None


def edited(
    table: pa.Table, found: list[Words], names: list[str], read: list[str], edit: Callable[[Row], None]
) -> pa.Table:
    """The table after `edit` of the rows `found`, which may change the columns `names`."""
    if not len(rows := np.unique(np.concatenate(found))):
        return table
    before, parts = table.select([*names, *read]).take(rows), []
    for start in range(0, len(rows), _EDITED_ROWS):
        for row in (some := before.slice(start, _EDITED_ROWS).to_pylist()):
            edit(row)
        parts.append(pa.Table.from_pylist(some, before.schema))
    after, order = pa.concat_tables(parts), np.arange(len(table))
    order[rows] = len(table) + np.arange(len(rows))
    for name in (name for name in names if _differ(before[name], after[name])):
        at, joined = (
            table.schema.get_field_index(name),
            pa.chunked_array(table[name].chunks + after[name].chunks),
        )
        table = table.set_column(at, table.field(at), joined.take(order))
    return table


def _differ(before: pa.ChunkedArray, after: pa.ChunkedArray) -> bool:
    """To Arrow a NaN differs from itself, which would have such a file written again at every pass."""
    return not before.equals(after) and repr(before.to_pylist()) != repr(after.to_pylist())
