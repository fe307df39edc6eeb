"""The fields of an event, the values that each takes, and their columns."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.arrays import Mask, list_bounds, number_array
from adloom.schemas.attributes import CONTEXT_PREFIX, FLOAT32_MAX, MAX_LIST_LENGTH, Attributes, AttributeType
from adloom.schemas.codecs.formats import MAX_MESSAGE_BYTES, Value
from adloom.schemas.codecs.plain.feeds import Constants, SpanFeed
from adloom.schemas.codecs.plain.scanner import JsonScanner, Scanned
from adloom.schemas.codecs.plain.times import read_times
from adloom.schemas.codecs.plain.tokens import (
    BOOLEAN,
    INTEGER,
    LIST,
    NATURAL,
    NUMBER,
    OBJECT,
    TEXT,
    UNREADABLE,
    Bytes,
    Spans,
)
from adloom.schemas.codecs.plain.values import (
    keep_fitting,
    lengths_of,
    read_json,
    read_lists,
    read_texts,
    unquote,
)
from adloom.schemas.fields import ATTRIBUTE
from adloom.schemas.mapping.mapper import Feed, Mapper
from adloom.schemas.mapping.paths import routes
from adloom.schemas.messages import MAX_ID_LENGTH, MAX_QUERY_LENGTH
from adloom.schemas.settings.mapping import Mapping
from adloom.schemas.tables import event_schema


class _Form(NamedTuple):
    """What a field may hold: its forms, and its length in bytes."""

    forms: int
    least: int = 0
    most: int = MAX_MESSAGE_BYTES


_ID = _Form(TEXT | INTEGER, 1, MAX_ID_LENGTH)
_FIELDS = {
    "type": _Form(TEXT, 1, MAX_ID_LENGTH),
    "user_id": _ID,
    "ad_id": _ID,
    "event_id": _ID,
    "decision_id": _Form(TEXT),
    "timestamp": _Form(TEXT | NUMBER),
    "position": _Form(NATURAL, most=9),
    "value": _Form(NUMBER),
    "query": _Form(TEXT | INTEGER, most=MAX_QUERY_LENGTH),
    "product_id": _ID,
}
_DECLARED = {
    "string": _Form(TEXT | INTEGER),
    "int": _Form(INTEGER, most=18),
    "float": _Form(NUMBER),
    "bool": _Form(BOOLEAN),
    "string[]": _Form(LIST),
    "vector": _Form(LIST),
}
# The full parser checks the size again once it has respelled a message, when 1e15 takes 18 bytes.
_GROWTH = 5


class Plain(NamedTuple):
    """The messages that were `taken`."""

    taken: Mask
    columns: dict[str, pa.Array]
    """A row for each of them. A column of only nulls may be left out."""


class PlainEvents:
    """A reader of events in plain JSON. It takes none under a mapping that computes values."""

    def __init__(self, attributes: Attributes, mapper: Mapper) -> None:
        self._schema, self._mapper = event_schema(attributes), mapper
        self._declared = {ATTRIBUTE + name: type_ for name, type_ in attributes.context_types.items()}
        self._forms = _FIELDS | {field: _DECLARED[type_.kind] for field, type_ in self._declared.items()}
        given = mapper.feeds()
        feeds = {feed.field: feed for feed in given or ()}
        # A field's number may be quoted, and a mapped attribute's.
        numeric = [field for field in ("position", "value", *feeds) if field in self._forms]
        self._quotable = {field for field in numeric if not self._forms[field].forms & ~NUMBER}
        feeds |= {f: Feed(f, (f,), (), {}, None) for f in ("attributes", *self._forms) if f not in feeds}
        holder = feeds["attributes"]
        self._can_read = given is not None and not holder.values and holder.default is None

        self._constants = Constants(feeds.values())
        self._holders = list(dict.fromkeys(route for path in holder.paths for route in routes(path)))
        self._sources = {
            field: SpanFeed(feed, self._holders, self._constants) for field, feed in feeds.items()
        }
        if self._sources["timestamp"].default:  # the mapping's unit does not apply to it
            self._sources["timestamp"].default = UNREADABLE
        self._undeclared = [field for field in feeds if field not in (*self._forms, "attributes")]
        self._room = MAX_MESSAGE_BYTES // _GROWTH - sum(len(field) + 2 for field in feeds)
        wanted = [route for source in self._sources.values() for route in source.routes]
        self._scanner = JsonScanner(wanted, self._holders, attributes.context)

    @staticmethod
    def warm() -> None:
        """Compile or load every kernel."""
        attributes = Attributes(context={"list": "string[]"})
        event = b'{"type":"t","ad_id":"a","timestamp":0,"value":0,"attributes":{"list":[]}}'
        PlainEvents(attributes, Mapper("events", Mapping(), attributes)).read([event])

    def read(self, values: Sequence[Value]) -> Plain:
        if not self._can_read:
            return Plain(np.zeros(len(values), np.bool_), {})
        scanned = self._scanner.scan(values, self._constants.data)
        picked = {field: source.pick(scanned) for field, source in self._sources.items()}
        spans = {field: _or_default(picked[field], each.default) for field, each in self._sources.items()}
        taken = self._readable(scanned, spans)
        columns = {}
        for field in self._forms:
            if spans[field].any():
                name = field.replace(ATTRIBUTE, CONTEXT_PREFIX)
                columns[name] = self._column(field, name, scanned.data, spans[field], taken)
        if (extra := self._extra(scanned, picked, taken)) is not None:
            columns["context_extra"] = extra
        if not taken.all():
            columns = {name: column.filter(taken) for name, column in columns.items()}
        if "context_extra" in columns:
            columns["context_extra"] = _respelled(columns["context_extra"])
        return Plain(taken, columns)

    def _readable(self, scanned: Scanned, spans: dict[str, Spans]) -> Mask:
        """The objects that are small enough, and have the required fields and one place for attributes."""
        taken: Mask = scanned.valid & (scanned.spans[()] & OBJECT != 0)
        taken &= (spans["type"] != 0) & (spans["user_id"] | spans["ad_id"] | spans["decision_id"] != 0)
        holders = sum(scanned.spans[route] & (OBJECT | LIST) != 0 for route in self._holders)
        taken &= np.where(
            spans["attributes"], (spans["attributes"] & OBJECT != 0) & (holders == 1), holders == 0
        )
        # No value is longer than its message or the constants.
        longest = max(int(scanned.sizes.max(initial=0)), len(self._constants.data))
        if longest * (len(spans) + 1) > self._room:
            taken &= scanned.sizes + sum(map(lengths_of, spans.values())) <= self._room
        return taken

    def _column(self, field: str, name: str, data: Bytes, spans: Spans, taken: Mask) -> pa.Array:
        """The field in every message. One whose value is not plain is cleared in `taken`."""
        if field in self._quotable:
            unquote(data, spans, NUMBER if self._mapper.has_decimal_point else INTEGER)
        keep_fitting(spans, *self._forms[field], taken)
        if field == "timestamp":
            times = read_times(data, spans, self._mapper.ns_per_unit or 1)
            taken &= (times >= 0) | (spans == 0)
            return number_array(pa.int64(), times, spans != 0)
        if self._forms[field].forms == LIST:
            return _lists(data, spans, self._declared[field], taken)
        texts, type_ = read_texts(data, spans), self._schema.field(name).type
        return texts if type_ == texts.type else texts.cast(type_)

    def _extra(self, scanned: Scanned, picked: dict[str, Spans], taken: Mask) -> pa.Array | None:
        """The undeclared attributes as members of an object, in which the last of a key counts."""
        parts, defaults = [] if scanned.others is None else [scanned.others], []
        for field in self._undeclared:
            source, spans = self._sources[field], picked[field]
            default = np.where(spans, 0, source.default)
            # The mapping removes a value that counts as not set, which no later member can do.
            taken &= ((spans | default) & UNREADABLE == 0) & ((spans != 0) | (source.own(scanned) == 0))
            key = msgspec.json.encode(field.removeprefix(ATTRIBUTE)).decode()
            parts.append(pc.binary_join_element_wise(key, read_json(scanned.data, spans), ":"))
            defaults.append(pc.binary_join_element_wise(key, read_json(scanned.data, default), ":"))
        members = None
        for part in (*parts, *defaults):
            joined = part if members is None else pc.binary_join_element_wise(members, part, ",")
            members = part if members is None else pc.coalesce(joined, members, part)
        return members


def _or_default(spans: Spans, default: int) -> Spans:
    return np.where(spans, spans, default) if default else spans


def _lists(data: Bytes, spans: Spans, type_: AttributeType, taken: Mask) -> pa.Array:
    is_vector = type_.kind == "vector"
    lists, fits = read_lists(data, spans, NUMBER if is_vector else TEXT | INTEGER)
    bounds = list_bounds(lists)
    counts = np.diff(bounds)
    taken &= fits & ((counts == type_.size) | (spans == 0) if is_vector else counts <= MAX_LIST_LENGTH)
    if not is_vector:
        return lists
    lists = lists.cast(pa.list_(pa.float64()))
    too_large = np.flatnonzero(np.abs(lists.values.to_numpy()) >= FLOAT32_MAX)
    taken[bounds.searchsorted(too_large, "right") - 1] = False
    return lists.cast(type_.arrow)


def _respelled(members: pa.Array) -> pa.Array:
    """Each object as the full parser writes it. Rows often repeat one, so each is parsed once."""
    encoded = members.dictionary_encode()
    texts = pc.binary_join_element_wise("{", encoded.dictionary, "}", "").cast(pa.binary()).to_pylist()
    respelled = list(map(msgspec.json.encode, map(msgspec.json.decode, texts)))
    return pa.array(respelled, pa.string()).take(encoded.indices)
