"""A model's inputs, wired from the types of attributes and features, and read out of Arrow."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.hashing import hash_string, hash_strings

# `ad` inputs are the ad's own, so the index can hold them. `pair` inputs are per-candidate features.
Side = Literal["request", "ad", "pair"]
Kind = Literal["id", "history", "number", "vector"]
SIDES: tuple[Side, ...] = ("request", "ad", "pair")

AD_IDS = "ad_id"


class Field(msgspec.Struct, frozen=True):
    """One column. A list keeps its first `width` values; fields of one `namespace` share embeddings."""

    column: str
    side: Side
    kind: Kind
    width: int = 1
    namespace: str = ""
    dtype: str = ""  # as declared

    @property
    def has_ids(self) -> bool:
        return self.kind in ("id", "history")


def field_of(
    column: str, side: Side, dtype: str, categorical: bool = False, holds: str | None = None
) -> Field:
    """Wire a column by its type. `holds` names the column whose values it repeats, such as "ad_id"."""
    if size := re.fullmatch(r"float\[(\d+)\]", dtype):
        return Field(column, side, "vector", int(size[1]), dtype=dtype)
    if not categorical and not dtype.startswith("string"):
        return Field(column, side, "number", dtype=dtype)
    kind: Kind = "history" if side == "request" and holds == AD_IDS else "id"
    return Field(column, side, kind, namespace=holds or column, dtype=dtype)


def select(fields: Sequence[Field], side: Side, kind: Kind) -> list[Field]:
    return [field for field in fields if field.side == side and field.kind == kind]


def width_of(fields: Sequence[Field]) -> int:
    return sum(field.width for field in fields)


def longest_list(column: pa.ChunkedArray) -> int:
    return (pc.max(pc.list_value_length(column)).as_py() or 1) if pa.types.is_list(column.type) else 1


def seed_of(namespace: str) -> int:
    """The hash seed that keeps equal values of different namespaces apart."""
    return hash_string(namespace) >> 33


def read_keys(table: pa.Table, fields: Sequence[Field], seeds: dict[str, int]) -> npt.NDArray[np.int64]:
    """The hashes of the fields' values, side by side; 0 where there is none."""
    keys = np.zeros((table.num_rows, width_of(fields)), np.int64)
    for field, column, items, out in _columns(table, fields, keys):
        _place(out, column, hash_strings(items, seeds[field.namespace]).view(np.int64))
    return keys


def read_floats(table: pa.Table, fields: Sequence[Field]) -> npt.NDArray[np.float32]:
    """The fields' values, side by side; NaN where there is none."""
    floats = np.full((table.num_rows, width_of(fields)), np.nan, np.float32)
    with np.errstate(over="ignore"):
        for _, column, items, out in _columns(table, fields, floats):
            if not isinstance(items, pa.StringArray):  # an attribute that is text now counts as missing
                _place(out, column, items.to_numpy(zero_copy_only=False))
    return floats


def _columns(
    table: pa.Table, fields: Sequence[Field], matrix: npt.NDArray[Any]
) -> Iterator[tuple[Field, pa.Array, pa.Array, npt.NDArray[Any]]]:
    """Each field that has values, with its column, those values flat, and its part of `matrix`."""
    schema, stop = table.schema, 0
    for field in fields:
        stop += field.width
        if (index := schema.get_field_index(field.column)) < 0:  # an attribute that is no longer declared
            continue
        chunks = table.column(index)
        if chunks.null_count < len(matrix):
            column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
            items = column.flatten() if isinstance(column, pa.ListArray) else column
            yield field, column, items, matrix[:, stop - field.width : stop]


def _place(out: npt.NDArray[Any], column: pa.Array, values: npt.NDArray[Any]) -> None:
    if len(out) == 1:  # a request, for which Arrow's functions cost far more than the copy
        out[0, : len(values)] = values[: out.shape[1]]
    elif isinstance(column, pa.ListArray):
        lengths = column.value_lengths()
        lengths = (lengths.fill_null(0) if lengths.null_count else lengths).to_numpy()
        rows, places = np.nonzero(np.arange(out.shape[1]) < lengths[:, None])
        out[rows, places] = values[(lengths.cumsum() - lengths)[rows] + places]
    else:
        out[:, 0] = values
