"""Parsed messages to checked Arrow columns. Each is checked whole, and by row only if that fails."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.schemas.attributes import MAX_LIST_LENGTH, AttributeType, check_attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import MAX_ID_LENGTH
from adloom.schemas.times import MAX_TIME_MS, MIN_TIME_MS, parse_time

MAX_DEPTH = 32

_NO_ATTRIBUTES: dict[str, Any] = {}
# The usual form of each type, which needs no conversion.
_USUAL: dict[str, Any] = {
    "string": list[str | None],
    "int": list[int | None],
    "float": list[Annotated[float, msgspec.Meta(gt=-1e308, lt=1e308)] | None],
    "bool": list[bool | None],
    "string[]": list[Annotated[list[str], msgspec.Meta(max_length=MAX_LIST_LENGTH)] | None],
}


class ColumnBuilder:
    """A builder of some messages' columns, which notes the first fault of each row as (code, reason)."""

    def __init__(self, messages: Sequence[Any]) -> None:
        self._messages = messages
        self.faults: dict[int, tuple[str, str]] = {}

    def values(self, name: str) -> list[Any]:
        return list(map(attrgetter(name), self._messages))

    def plain(self, name: str, type_: pa.DataType, default: object = None) -> pa.Array:
        column = pa.array(self.values(name), type_)
        return column if default is None else column.fill_null(default)

    def checked(self, name: str, code: str, check: Callable[[Any], Any]) -> list[Any]:
        """`check` of each value that is not null. Where it raises, the row is at fault."""
        return self._each(self.values(name), code, f"{name}: ", check)

    def refuse(self, rows: NDArray[np.bool_], code: str, reason: Callable[[int], str]) -> None:
        for row in np.flatnonzero(rows).tolist():
            self.faults.setdefault(row, (code, reason(row)))

    def ids(self, name: str) -> pa.Array:
        values = self.values(name)
        try:
            return pa.array(values, pa.string())
        except pa.ArrowTypeError:
            ids = pa.array([value if value is None else str(value) for value in values], pa.string())
        too_long = pc.utf8_length(ids).fill_null(0).to_numpy() > MAX_ID_LENGTH
        self.refuse(too_long, "field", lambda _: f"{name} is too long; send at most {MAX_ID_LENGTH} digits.")
        return ids

    def times(self, name: str) -> pa.Array:
        values = self.values(name)
        if (times := _usual(values, _USUAL["int"], pa.int64())) is not None:
            span = pc.min_max(times).as_py()
            if span["min"] is None or MIN_TIME_MS <= span["min"] <= span["max"] < MAX_TIME_MS:
                return times
        return pa.array(self._each(values, "time", f"{name}: ", parse_time), pa.int64())

    def attributes(self, prefix: str, extra: str, types: Mapping[str, AttributeType]) -> dict[str, pa.Array]:
        """A column for each declared attribute, and the others as JSON text in the column `extra`."""
        held = [attributes or _NO_ATTRIBUTES for attributes in self.values("attributes")]
        seen = set().union(*held)
        columns = {
            prefix + name: self._attribute(name, type_, [attributes.get(name) for attributes in held])
            for name, type_ in types.items()
            if name in seen
        }
        if seen - types.keys():
            others = [{k: v for k, v in each.items() if k not in types} or None for each in held]
            texts = self._each(others, "attribute", "", _json_text)
            columns[extra] = pa.array(texts, pa.string())
        return columns

    def interleave(
        self, own: dict[str, pa.Array], other: dict[str, pa.Array], is_other: NDArray[np.bool_]
    ) -> dict[str, pa.Array]:
        """Both sets of columns as one, with the other's rows where marked. Faults move with their rows."""
        if not is_other.any():
            return own
        own_rows = np.flatnonzero(~is_other)
        self.faults = {int(own_rows[row]): fault for row, fault in self.faults.items()}
        order = np.where(is_other, np.cumsum(is_other) - 1 + len(own_rows), np.cumsum(~is_other) - 1)
        merged = {}
        for name, column in (own | other).items():
            ours = own[name] if name in own else pa.nulls(len(own_rows), column.type)
            theirs = other[name] if name in other else pa.nulls(len(order) - len(ours), column.type)
            merged[name] = pa.concat_arrays([ours, theirs]).take(order) if len(ours) else theirs
        return merged

    def _attribute(self, name: str, type_: AttributeType, values: list[Any]) -> pa.Array:
        if type_.kind in _USUAL and (column := _usual(values, _USUAL[type_.kind], type_.arrow)) is not None:
            return column

        def check(value: Any) -> Any:
            return check_attributes({name: value}, {name: type_})[0][name]

        return pa.array(self._each(values, "attribute", "", check), type_.arrow)

    def _each(self, values: list[Any], code: str, lead: str, check: Callable[[Any], Any]) -> list[Any]:
        for row, value in enumerate(values):
            if value is not None:
                try:
                    values[row] = check(value)
                except AdloomError as error:
                    values[row] = None
                    self.faults.setdefault(row, (code, f"{lead}{error}"))
        return values


def _usual(values: list[Any], form: Any, type_: pa.DataType) -> pa.Array | None:
    try:
        return pa.array(msgspec.convert(values, form), type_)
    except (msgspec.ValidationError, OverflowError, pa.ArrowInvalid):
        return None


def _json_text(attributes: dict[str, Any]) -> bytes:
    try:
        text = msgspec.json.encode(attributes)
    except RecursionError:
        text = None
    if text is None or (len(text) > 2 * MAX_DEPTH and _depth(attributes) > MAX_DEPTH):
        raise AdloomError(f"attributes nest too deeply; send at most {MAX_DEPTH} levels.")
    return text


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return depth
