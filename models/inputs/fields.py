"""A model's inputs, wired from the types of attributes and features."""

import re
from collections.abc import Sequence
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.words import Analyzed

# `ad` inputs are the ad's own, so the index can hold them. `pair` inputs are per-candidate features.
Side = Literal["request", "ad", "pair"]
FieldKind = Literal["id", "history", "number", "vector"]
SIDES: tuple[Side, ...] = ("request", "ad", "pair")

AD_IDS = "ad_id"


class Field(msgspec.Struct, frozen=True):
    """One column. A list keeps its first `width` values; fields of one `namespace` share embeddings.

    An id field with `edges` is of a number, whose id is the band between them that it falls in.
    """

    column: str
    side: Side
    kind: FieldKind
    width: int = 1
    namespace: str = ""
    dtype: str = ""  # as declared
    edges: tuple[float, ...] = ()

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
    kind: FieldKind = "history" if side == "request" and holds == AD_IDS else "id"
    return Field(column, side, kind, namespace=holds or column, dtype=dtype)


def words_field(column: str, side: Side, language: str) -> Field:
    """A text, as its words. All texts share their embeddings, so a query's word is the title's."""
    return Field(Analyzed(column, "words", language).name, side, "id", dtype="text")


def select(fields: Sequence[Field], side: Side, kind: FieldKind) -> list[Field]:
    return [field for field in fields if field.side == side and field.kind == kind]


def width_of(fields: Sequence[Field]) -> int:
    return sum(field.width for field in fields)


def longest_list(column: pa.Array) -> int:
    return (pc.max(pc.list_value_length(column)).as_py() or 1) if pa.types.is_list(column.type) else 1
