"""Text cells to typed values: a whole column at once where it is clean, else each distinct cell in turn."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.errors import quoted
from adloom.schemas.mapping.lists import list_item, list_json, list_texts, vector
from adloom.schemas.mapping.numbers import Ambiguous, NumberParser
from adloom.schemas.mapping.timestamps import TimeParser
from adloom.schemas.settings.mapping import FieldSource, Mapping

_TRUTH = dict.fromkeys(["true", "t", "yes", "y"], True) | dict.fromkeys(["false", "f", "no", "n"], False)
_NO_NUMBER = ("", "NaN", "nan")  # a gap in a data frame
_KEYWORDS = {"impression", "click", "conversion", "void", "active", "paused", "deleted"}
_KEYWORDS |= {"cpc", "cpm", "cpa", "asap", "even"}
# An id that went through a float: pandas writes 12.0, and a spreadsheet 1.23457E+15.
_FLOAT_ID = r"^(\d+)\.0$|^\d(\.\d+)?[eE]\+\d+$"
_LISTED = r"""^\[\s*(["'{].*|[\d\s]*|[^\]]*,.*)\]$|^\{\s*["'].*\}$"""
_NO_ID = "--"  # as ad platforms write an empty cell
_PLAIN_WHOLE, _PLAIN_REAL = r"^-?\d{1,18}$", r"^-?\d{1,30}(\.\d+)?$"

Converted = tuple[pa.Array, pa.Array]  # values, and for each cell why it has none


class Cells:
    """A reader of a file's or a topic's cells, in the conventions that its mapping sets or they prove."""

    def __init__(self, mapping: Mapping, separator: str | None) -> None:
        self._numbers = NumberParser(mapping.file.decimal, separator)
        self._times = TimeParser(mapping.time)

    def learn(self, cells: pa.Array, type_: str) -> None:
        if type_ == "time":
            self._times.learn(cells)
        elif type_ in ("int", "money", "float") and may_hold(cells, b".,"):
            self._numbers.learn(cells)

    def convert(self, cells: pa.Array, type_: str, source: FieldSource) -> Converted:
        if source.item:
            pick = partial(list_item, number=source.item, split=source.split)
            cells, unlisted = _each_distinct(cells, pick, pa.string())
            values, reasons = self.convert(cells, type_, source.model_copy(update={"item": None}))
            return values, pc.coalesce(unlisted, reasons)
        if source.values:
            known, meant = pa.array(list(source.values)), pa.array(map(as_cell, source.values.values()))
            cells = pc.coalesce(meant.take(pc.index_in(cells, known)), cells)
        if type_ != "string" and (is_empty := pc.equal(cells, "")).true_count:
            cells = pc.if_else(is_empty, None, cells)
        if (values := self._read_plain(cells, type_, source)) is not None:
            return values, pa.nulls(len(cells), pa.string())
        return _each_distinct(cells, *self.reader(type_, source))

    def read_time(self, value: Any) -> int:
        """One message's time. No other can settle an ambiguous one, so that is a ValueError too."""
        try:
            return self._times.read(as_cell(value))
        except Ambiguous as error:
            raise ValueError(str(error)) from None

    def _read_plain(self, cells: pa.Array, type_: str, source: FieldSource) -> pa.Array | None:
        match type_:
            case "string":
                return cells
            case "id" if not _has_odd_id(cells):
                return cells
            case "time":
                return self._times.read_plain(cells)
            case "int" | "money" if source.scale == 1 and _all_whole(cells):
                return cells.cast(pa.int64())
            case "float" if self._numbers.is_plain and _all_match(cells, _PLAIN_REAL):
                return pc.multiply(cells.cast(pa.float64()), float(source.scale))
        return None

    def reader(self, type_: str, source: FieldSource) -> tuple[Callable[[str], Any], pa.DataType]:
        """The function that reads one cell of a type, or raises ValueError, and the type of its values."""
        readers: dict[str, tuple[Callable[[str], Any], pa.DataType]] = {
            "id": (_id, pa.string()),
            "word": (_word, pa.string()),
            "json": (_object, pa.string()),
            "time": (self._times.read, pa.int64()),
            "int": (partial(self._numbers.whole, scale=source.scale), pa.int64()),
            "money": (partial(self._money, scale=source.scale), pa.int64()),
            "float": (partial(self._numbers.real, scale=source.scale), pa.float64()),
            "bool": (self._flag, pa.bool_()),
            "string[]": (partial(list_texts, split=source.split), pa.list_(pa.string())),
            "items": (partial(list_json, split=source.split), pa.string()),
            "vector": (partial(vector, split=source.split), pa.list_(pa.float64())),
        }
        return readers[type_]

    def _money(self, cell: str, scale: float) -> int | None:
        """Elsewhere "n/a" is no value, but here that would quietly mean the default bid, or no budget."""
        if (micros := self._numbers.whole(cell, scale)) is None and cell.strip() not in _NO_NUMBER:
            raise ValueError(
                f"{quoted(cell)} is not a bid or a budget; write a number, or name it in a mapping's `null`"
            )
        return micros

    def _flag(self, cell: str) -> bool | None:
        if (word := cell.strip().lower()) in _TRUTH:
            return _TRUTH[word]
        try:
            number = self._numbers.exact(cell)
        except ValueError:
            raise ValueError(f"{quoted(cell)} is neither true nor false; write 1 or 0") from None
        return None if number is None else number > 0


# For what TOML or JSON spells, whatever the conventions of the text around it. It never learns.
LITERAL_CELLS = Cells(Mapping(), None)


def as_cell(value: Any) -> str:
    """A value as a cell would hold it: text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, default=str) if isinstance(value, int | float | list | dict) else str(value)


def join_mark(type_: str) -> str:
    """What stands between several cells that are joined into one value."""
    return {"time": " ", "vector": ","}.get(type_, "|")


def not_one_id(value: Any) -> str:
    return (
        f"{quoted(value)} is not one id; in a mapping, [expand] makes a row of each item of a list, "
        "and `item` or a path takes one"
    )


def may_hold(cells: pa.Array, marks: bytes) -> bool:
    """False if no cell has any of these bytes. That is many times quicker to see than any pattern."""
    data = cells.buffers()[2].to_pybytes() if len(cells) else b""
    return any(mark in data for mark in marks)


def _has_odd_id(cells: pa.Array) -> bool:
    if may_hold(cells, b".+[{") and pc.match_substring_regex(cells, f"(?s){_FLOAT_ID}|{_LISTED}").true_count:
        return True
    return bool(pc.equal(cells, _NO_ID).true_count)


def _all_whole(cells: pa.Array) -> bool:
    is_short = pc.less_equal(pc.binary_length(cells), 18)
    return not pc.and_(is_short, pc.ascii_is_decimal(cells)).false_count or _all_match(cells, _PLAIN_WHOLE)


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return not pc.match_substring_regex(cells, pattern).false_count


def _each_distinct(cells: pa.Array, read: Callable[[str], Any], type_: pa.DataType) -> Converted:
    encoded = cells.dictionary_encode()
    values: list[Any] = [None] * len(encoded.dictionary)
    reasons: list[str | None] = [None] * len(values)
    for index, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            values[index] = read(cell)
        except ValueError as error:
            reasons[index] = str(error)
    return pa.array(values, type_).take(encoded.indices), pa.array(reasons, pa.string()).take(encoded.indices)


def _id(cell: str) -> str:
    if re.match(_LISTED, cell, re.DOTALL):
        raise ValueError(not_one_id(cell))
    if cell == _NO_ID:
        raise ValueError(f"{cell!r} is not an id; remove the row, or name that under `null` in a mapping")
    match = re.match(_FLOAT_ID, cell)
    if match and not match[1]:
        raise ValueError(f"{quoted(cell)} is an id that has lost digits; export the column as text")
    return match[1] if match else cell


def _word(cell: str) -> str:
    """One of adloom's own words in any letter case; any other word stays as it is."""
    folded = unicodedata.normalize("NFKC", cell).lower().strip(" .")
    return folded if folded in _KEYWORDS else cell


def _object(cell: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(cell, parse_constant=lambda _: None), dict):
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    raise ValueError(f"{quoted(cell)} is not a JSON object; write one, or leave it empty")
