"""A mapping applied to one message at a time, as a topic needs. Files apply it a column at a time."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.fields import ATTRIBUTE, FIELDS
from adloom.schemas.mapping.cells import LITERAL_CELLS, Cells, as_cell, join_mark, not_one_id
from adloom.schemas.mapping.changes import ID_FIELDS, is_deleted, opened, reaches_inside
from adloom.schemas.mapping.lists import expanded, list_item
from adloom.schemas.mapping.paths import follow, replaced
from adloom.schemas.messages import InputKind
from adloom.schemas.settings.mapping import FieldSource, Mapping, TimeOptions

_NS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_NUMBERS = ("int", "money", "float")
_LISTS = ("string[]", "vector", "items")
_AS_SENT = FieldSource()
ITEM_NUMBER = "adloom.item"  # the column that counts a row's items


class Feed(NamedTuple):
    """The source of one field, in a mapping that only moves, translates and sets values."""

    field: str
    """Such as `user_id` or `attributes.country`."""
    paths: tuple[str, ...]
    """The first that is set gives the value. The last is the field itself, and a constant has none."""
    null: tuple[str, ...]
    """Values that count as not set, as `as_cell` writes them."""
    values: dict[str, Any]
    """Replacements, by the value as `as_cell` writes it."""
    default: Any
    """The value where no path is set."""


class Mapper:
    """A converter of one topic's messages to adloom's fields. Fields that it does not name pass through."""

    def __init__(self, kind: InputKind, mapping: Mapping, attributes: Attributes) -> None:
        self._mapping, self._id_field = mapping, ID_FIELDS.get(kind)
        self._lifts = not reaches_inside(mapping.paths(self._id_field or ""))
        self._cells, self._null = Cells(mapping, None), mapping.file.named_null
        mapped = {ATTRIBUTE + name: t for name, t in mapping.attribute_types(kind, attributes).items()}
        self._types = FIELDS[kind] | mapped
        self._sources = mapping.sources
        self._feeds = [self._feed(field, source) for field, source in self._sources.items()]
        self._converted = [field for field, type_ in self._types.items() if type_ in _NUMBERS + _LISTS]
        self._times = [field for field, type_ in self._types.items() if type_ == "time"]
        unit_only = mapping.time == TimeOptions(unit=mapping.time.unit)
        self.ns_per_unit = _NS_PER_UNIT.get(mapping.time.unit or "ms") if unit_only else None
        self.has_decimal_point = mapping.file.decimal != ","

    def feeds(self) -> list[Feed] | None:
        """The whole mapping but for `time.unit`, or None where it also computes values."""
        computes = self._mapping.expand or any(
            source.scale != 1 or source.item or source.split or source.is_joined
            for source in self._sources.values()
        )
        return None if computes or self.ns_per_unit is None else self._feeds

    def expand(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        """The rows to `apply` the mapping to: under [expand], one for each item."""
        if (expand := self._mapping.expand) is None:
            return [row]
        try:
            items = expanded([follow(row, path) for path in expand.column], expand)
        except ValueError as error:
            raise AdloomError(f"{error}.") from None
        rows = []
        for number, *values in items:
            one = row | {ITEM_NUMBER: number, expand.number or ITEM_NUMBER: number}
            for path, value in zip(expand.column, values, strict=True):
                one = replaced(one, path, value)
            rows.append(one)
        return rows

    def deletion(self, row: dict[str, Any]) -> dict[str, Any]:
        """The message that deletes a row's ad or campaign. A deleted row's other columns may be junk."""
        field = self._id_field or ""
        feed, paths = self._feed(field, self._sources.get(field, _AS_SENT)), self._mapping.paths(field)
        lacks_part = self._sources.get(field, _AS_SENT).is_joined and None in (follow(row, p) for p in paths)
        if lacks_part or (name := self._value(feed, row, row)) is None:
            raise AdloomError(
                f"the deleted row or the key has no {' or no '.join(map(repr, paths))}; "
                f"name the column that holds {field} in the mapping."
            )
        return {field: name, "status": "deleted"}

    def apply(self, row: dict[str, Any]) -> dict[str, Any]:
        """The message for a row. What cannot be read stays as it is, for the usual checks to refuse."""
        if self._id_field and is_deleted(row := opened(row, self._lifts)):
            return self.deletion(row)
        message = dict(row)
        for feed in self._feeds:
            _put(message, feed.field, self._value(feed, row, message))
        for field in self._converted:
            if (value := _get(message, field)) is not None:
                source = self._sources.get(field, _AS_SENT)
                _put(message, field, _typed(field, self._types[field], value, source, self._cells))
        for field in self._times:
            if message.get(field) is not None:
                message[field] = self._time(field, message[field])
        for feed in self._feeds:
            if feed.default is not None and _get(message, feed.field) is None:
                _put(message, feed.field, feed.default)
        is_live = message.get("status") in (None, "active")
        if is_live and "bid_micros" in self._sources and message.get("bid_micros") is None:
            raise AdloomError("bid_micros: the message has no value for it; give a `default` in the mapping.")
        if isinstance(message.get("ad_id"), list):
            raise AdloomError(f"ad_id: {not_one_id(message['ad_id'])}.")
        if self._mapping.numbers_event_ids and row.get(ITEM_NUMBER):
            shared = message.get("event_id")
            if shared != "" and type(shared) in (str, int):
                message["event_id"] = f"{shared}#{row[ITEM_NUMBER]}"
        return message

    def _feed(self, field: str, source: FieldSource) -> Feed:
        type_ = self._types[field]
        if source.value is not None:
            return Feed(field, (), (), {}, _typed(field, type_, source.value, source, LITERAL_CELLS))
        default = _typed(field, type_, source.default, _AS_SENT, LITERAL_CELLS)
        return Feed(field, (*source.paths, field), source.null_values(self._null), source.values, default)

    def _value(self, feed: Feed, row: dict[str, Any], message: dict[str, Any]) -> Any:
        if not feed.paths:
            return None
        source = self._sources.get(feed.field, _AS_SENT)
        found = [*(follow(row, path) for path in source.paths), _get(message, feed.field)]
        if feed.null:
            found = [None if value is None or as_cell(value) in feed.null else value for value in found]
        if source.is_joined:
            cells = ["" if value is None else as_cell(value) for value in found[:-1]]
            found[:-1] = [join_mark(self._types[feed.field]).join(cells) if any(cells) else None]
        value = next((value for value in found if value is not None), None)
        if source.item and value is not None:
            try:
                value = list_item(as_cell(value), source.item, source.split)
            except ValueError as error:
                raise AdloomError(f"{feed.field}: {error}.") from None
        return feed.values.get(as_cell(value), value) if feed.values and value is not None else value

    def _time(self, field: str, value: Any) -> Any:
        if self.ns_per_unit is not None:
            return value if self.ns_per_unit == 10**6 else _to_ms(value, self.ns_per_unit)
        try:
            return self._cells.read_time(value)
        except ValueError as error:
            raise AdloomError(f"{field}: {error}.") from None


def _typed(field: str, type_: str, value: Any, source: FieldSource, cells: Cells) -> Any:
    """A value as its type. A quoted number is read as a cell is, since protobuf's JSON quotes 64 bits."""
    is_text, is_scaled = isinstance(value, str), source.scale != 1 and type_ in _NUMBERS
    is_split = type_ in _LISTS and (source.split or source.is_joined)
    if is_scaled or (is_text and (type_ in _NUMBERS or is_split)):
        try:
            read = (cells if is_text else LITERAL_CELLS).reader(type_, source)[0](as_cell(value))
        except ValueError as error:
            if is_scaled:
                raise AdloomError(f"{field}: {error}.") from None
            return value
        # A message has null for no value, so a budget of "n/a" is a fault.
        return value if read is None else json.loads(read) if type_ == "items" else read
    # A data frame turns an integer column that has a gap into floats.
    return int(value) if type(value) is float and type_ in ("int", "money") and value.is_integer() else value


def _get(message: dict[str, Any], field: str) -> Any:
    if not field.startswith(ATTRIBUTE):
        return message.get(field)
    held = message.get("attributes")
    return held.get(field.removeprefix(ATTRIBUTE)) if isinstance(held, dict) else None


def _put(message: dict[str, Any], field: str, value: Any) -> None:
    if value is _get(message, field):
        return
    if field.startswith(ATTRIBUTE):
        held, name = message.get("attributes"), field.removeprefix(ATTRIBUTE)
        message["attributes"] = (held if isinstance(held, dict) else {}) | {name: value}
        if value is None:
            del message["attributes"][name]
    else:
        message[field] = value


def _to_ms(value: Any, ns_per_unit: int) -> Any:
    """Anything but a number is left for the usual check of times."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, str):
            value = int(value) if value.isdigit() else float(value)
        if type(value) is int:
            return value * ns_per_unit // 10**6
        if type(value) is float:
            return round(value * ns_per_unit / 10**6)
    return value
