"""Ads, campaigns and events, from a message's bytes to checked rows.

Each message is parsed by itself, so a bad one is refused alone and every row keeps its offset. Most events
are plain enough for `PlainEvents`, and only the others are parsed here.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from zoneinfo import available_timezones

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from adloom.kernels.arrays import null_mask
from adloom.schemas.attributes import AD_PREFIX, CONTEXT_PREFIX, Attributes
from adloom.schemas.codecs.columns import ColumnBuilder
from adloom.schemas.codecs.formats import MAX_MESSAGE_BYTES, BadMessage, Formats, Value, encode_row, is_arrow
from adloom.schemas.codecs.plain.events import Plain, PlainEvents
from adloom.schemas.errors import AdloomError, quoted, suggestion
from adloom.schemas.keywords import check_keywords
from adloom.schemas.messages import EVENT_SUBJECTS, INPUTS, FrequencyCap, InputKind
from adloom.schemas.money_fields import near_miss
from adloom.schemas.settings.intake import IntakeSettings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, MADE_ID_PREFIX, ad_schema, event_schema
from adloom.schemas.targeting import AD_ID_FIELDS, check_targeting
from adloom.schemas.times import parse_duration
from adloom.schemas.urls import check_url

Indices = NDArray[np.int64]

_PARSERS = {kind: msgspec.json.Decoder(type_).decode for kind, type_ in INPUTS.items()}
# These fail on an unknown field, which sends an ad or a campaign to `_validated` for a closer look.
_QUICK_PARSERS = _PARSERS | {
    kind: msgspec.json.Decoder(
        msgspec.defstruct(kind, [], bases=(INPUTS[kind],), forbid_unknown_fields=True)
    ).decode
    for kind in ("ads", "campaigns")
}
_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NOT_PARSED = (ValueError, msgspec.DecodeError, RecursionError)
_EVENT_TYPES = b'"impression"', b'"click"', b'"conversion"'
_AD_TEXTS: dict[str, Callable[[Any], Any]] = {
    "landing_url": check_url,
    "keywords": check_keywords,
    "negative_keywords": check_keywords,
}
_MAX_REASON = 500


class Refusal(NamedTuple):
    """A refused message, by its index. For one row of an Arrow batch, `value` is that row as JSON."""

    index: int  # type: ignore[assignment]
    code: str
    reason: str
    value: bytes | None


class Allowance(NamedTuple):
    """How much one call may unpack, and how long it may take. It ends with the message that passes either."""

    size: float = math.inf
    seconds: float = math.inf


_UNLIMITED = Allowance()


@dataclass(frozen=True)
class Decoded:
    """The rows that a batch of messages gave, and the messages that were refused."""

    table: pa.Table
    sources: Indices
    """The index of the message that each row came from."""
    refusals: list[Refusal]
    original: Callable[[int], bytes | None]
    """The bytes that a row came from."""
    count: int
    """How many of the messages, from the first, were read."""

    def first(self, count: int) -> "Decoded":
        """As if only so many messages had been read."""
        rows = int(self.sources.searchsorted(count))
        refusals = [refusal for refusal in self.refusals if refusal.index < count]
        return Decoded(self.table[:rows], self.sources[:rows], refusals, self.original, count)

    def without(self, faults: Mapping[int, tuple[str, str]]) -> "Decoded":
        """Turn rows into refusals, each given as (code, reason)."""
        if not faults:
            return self
        refused = [
            Refusal(int(self.sources[row]), code, reason[:_MAX_REASON], self.original(row))
            for row, (code, reason) in sorted(faults.items())
        ]
        kept = np.delete(np.arange(len(self.table)), list(faults))
        refusals = sorted([*self.refusals, *refused], key=lambda refusal: refusal.index)
        return Decoded(
            self.table.take(kept),
            self.sources[kept],
            refusals,
            lambda row: self.original(kept[row]),
            self.count,
        )

    def without_nobodys(self, reason: str) -> "Decoded":
        """Refuse the events that have no user and no ad."""
        users, ads = self.table["user_id"], self.table["ad_id"]
        rows = (
            pc.indices_nonzero(pc.coalesce(users, ads).is_null())
            if users.null_count and ads.null_count
            else None
        )
        return self.without(dict.fromkeys(rows.to_pylist(), ("field", reason))) if rows else self


class _Parsed:
    """The messages that parsed, with where each came from."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.values = values
        self.messages: list[Any] = []
        self.refusals: list[Refusal] = []
        self.counts = np.ones(len(values), np.int64)  # rows by message
        self.batch_rows: dict[tuple[int, int], bytes] = {}  # an Arrow message's rows, by it and their place
        self.count = len(values)
        self.unpacked = 0  # bytes of rows and refusals, but for the messages that are parsed as they stand

    def refuse(self, index: int, error: BadMessage, value: Any) -> None:
        self.refusals.append(Refusal(index, error.code, str(error)[:_MAX_REASON], data := _as_bytes(value)))
        self.unpacked += _MAX_REASON + len(data or b"")


class Decoder:
    """The parser and checker of a project's input messages."""

    def __init__(
        self, attributes: Attributes, settings: IntakeSettings | None = None, compiled: bool = True
    ) -> None:
        """One that is not `compiled` is slower over many events, and has no kernel to wait for."""
        self._attributes = attributes
        self._settings = settings or IntakeSettings()
        self._formats = Formats(attributes, self._settings)
        self._plain_events = PlainEvents(attributes, self._formats.mappers["events"]) if compiled else None
        self._tolerance_ms = parse_duration(self._settings.future_tolerance)

    def decode(
        self,
        kind: InputKind,
        values: Sequence[Value],
        received_at: ArrayLike,
        *,
        keys: Sequence[bytes | None] | None = None,
        partitions: int | Iterable[Any] = 0,
        offsets: Iterable[Any] | None = None,
        allowance: Allowance = _UNLIMITED,
    ) -> Decoded:
        """Rows in the messages' order. Tombstones need `keys`, and events with no id their places."""
        plain = self._read_plain(kind, values)
        parsed = self._parse(kind, values, keys, np.flatnonzero(~plain.taken).tolist(), allowance)
        sources = np.repeat(np.arange(parsed.count), parsed.counts[: parsed.count])
        if parsed.count < len(values):
            rows = int(plain.taken[: parsed.count].sum())
            plain = Plain(plain.taken, {name: column[:rows] for name, column in plain.columns.items()})

        def by_row(per_message: ArrayLike) -> Indices:
            return np.broadcast_to(np.asarray(per_message, np.int64), len(values))[sources]

        columns = ColumnBuilder(parsed.messages)
        schema, built = self._build(kind, columns)
        built["timestamp"] = columns.times("timestamp")
        built = columns.interleave(built, plain.columns, plain.taken[sources])
        built |= self._times(columns, built["timestamp"], by_row(received_at))
        if kind == "events" and built["event_id"].null_count:
            places = (
                by_row(partitions if isinstance(partitions, int) else list(partitions)),
                sources if offsets is None else by_row(list(offsets)),
            )
            built["event_id"] = pc.coalesce(built["event_id"], _generated_ids(*places, sources))
        nulls = {
            type_: pa.nulls(len(sources), type_) for type_ in {f.type for f in schema if f.name not in built}
        }
        arrays = [built[f.name] if f.name in built else nulls[f.type] for f in schema]

        def original(row: int) -> bytes | None:
            index = int(sources[row])
            within = row - int(sources.searchsorted(index))
            return _as_bytes(parsed.batch_rows.get((index, within), values[index]))

        table = pa.Table.from_arrays(arrays, schema=schema)
        return Decoded(table, sources, parsed.refusals, original, parsed.count).without(columns.faults)

    def _read_plain(self, kind: InputKind, values: Sequence[Value]) -> Plain:
        if kind == "events" and self._plain_events:
            return self._plain_events.read(values)
        return Plain(np.zeros(len(values), np.bool_), {})

    def _parse(
        self,
        kind: InputKind,
        values: Sequence[Value],
        keys: Sequence[bytes | None] | None,
        indices: list[int],
        allowance: Allowance,
    ) -> _Parsed:
        parsed = _Parsed(values)
        parse, append = _QUICK_PARSERS[kind], parsed.messages.append
        limit, deadline = self._plain_limit(kind), time.monotonic() + allowance.seconds
        for index in indices:
            value = values[index]
            if type(value) is bytes and len(value) <= limit:
                try:
                    append(parse(value))
                    continue
                except _NOT_PARSED:
                    pass
            before = len(parsed.messages)
            self._parse_other(kind, parsed, index, keys[index] if keys and value is None else None)
            parsed.counts[index] = len(parsed.messages) - before
            if parsed.unpacked > allowance.size or time.monotonic() > deadline:
                parsed.count = index + 1
                break
        return parsed

    def _parse_other(self, kind: InputKind, parsed: _Parsed, index: int, key: bytes | None) -> None:
        """One message that is not plain, valid JSON."""
        value = parsed.values[index]
        try:
            if value is None:
                parsed.messages.append(_validated(kind, self._formats.deletion(kind, key)))
                return
            rows = self._formats.expand(kind, self._formats.unpack(value))
        except BadMessage as error:
            parsed.refuse(index, error, value)
            return
        batch, first = is_arrow(value) or len(rows) > 1, len(parsed.messages)
        for row in rows:
            try:
                message = self._parse_row(kind, parsed, row)
            except BadMessage as error:
                parsed.refuse(index, error, row if batch else value)
                continue
            if batch:
                parsed.batch_rows[index, len(parsed.messages) - first] = row
            parsed.messages.append(message)

    def _parse_row(self, kind: InputKind, parsed: _Parsed, row: Any) -> Any:
        if type(row) is bytes and len(row) <= self._plain_limit(kind):
            parsed.unpacked += len(row)
            with suppress(*_NOT_PARSED):
                return _QUICK_PARSERS[kind](row)
        data = self._formats.to_json(kind, row)
        parsed.unpacked += max(len(data), len(row) if type(row) is bytes else 0)
        return _validated(kind, data)

    def _plain_limit(self, kind: InputKind) -> int:
        """The size up to which JSON is parsed just as it stands."""
        return -1 if kind in self._formats.mappings else MAX_MESSAGE_BYTES

    def _build(self, kind: InputKind, columns: ColumnBuilder) -> tuple[pa.Schema, dict[str, pa.Array]]:
        if kind == "events":
            return event_schema(self._attributes), _event_columns(columns, self._attributes)
        if kind == "ads":
            return ad_schema(self._attributes), _ad_columns(columns, self._attributes)
        return CAMPAIGN_SCHEMA, _campaign_columns(columns)

    def _times(self, columns: ColumnBuilder, sent: pa.Array, received_at: Indices) -> dict[str, pa.Array]:
        arrival = pa.array(received_at)
        timestamp = pc.coalesce(sent, arrival)
        times = timestamp.to_numpy()
        columns.refuse(
            times > received_at + self._tolerance_ms,
            "future",
            lambda row: (
                f"timestamp {times[row]} is in the future: over {self._settings.future_tolerance} after the "
                f"message arrived, at {received_at[row]}; check the producer's clock."
            ),
        )
        columns.refuse(
            times < 0,
            "time",
            lambda row: f"timestamp {times[row]} is before 1970; check the producer's clock.",
        )
        return {"timestamp": timestamp, "received_at": arrival, "logged_at": arrival}


def _event_columns(columns: ColumnBuilder, attributes: Attributes) -> dict[str, pa.Array]:
    built = {name: columns.ids(name) for name in ("event_id", "user_id", "ad_id", "product_id", "query")}
    built["decision_id"] = columns.plain("decision_id", pa.string())
    if all(built[name].null_count for name in EVENT_SUBJECTS):
        nobody = null_mask(pc.coalesce(*(built[name] for name in EVENT_SUBJECTS)))
        reason = "the event has no user_id and no ad_id; send at least one, or a decision_id."
        columns.refuse(nobody, "field", lambda _: reason)
    return built | {
        "type": columns.plain("type", pa.string()),
        "position": columns.plain("position", pa.int32()),
        "value": columns.plain("value", pa.float64()),
        **columns.attributes(CONTEXT_PREFIX, "context_extra", attributes.context_types),
    }


def _ad_columns(columns: ColumnBuilder, attributes: Attributes) -> dict[str, pa.Array]:
    targeting = columns.checked("targeting", "targeting", lambda tree: check_targeting(tree, attributes))
    starts, ends = columns.times("starts_at"), columns.times("ends_at")
    is_live = pc.equal(status := columns.plain("status", pa.string(), "active"), "active")
    never = pc.and_(is_live, pc.less_equal(ends, pc.max_element_wise(starts, 0))).fill_null(False)
    columns.refuse(
        never.to_numpy(zero_copy_only=False),
        "time",
        lambda _: (
            "the ad can never run: ends_at is not after starts_at, or is before 1970; leave an open end out."
        ),
    )
    caps = columns.checked("frequency_cap", "field", _cap)
    return {
        **{name: columns.ids(name) for name in AD_ID_FIELDS},
        **{
            name: pa.array(columns.checked(name, "field", check), pa.string())
            for name, check in _AD_TEXTS.items()
        },
        "starts_at": starts,
        "ends_at": ends,
        "status": status,
        "bid_micros": columns.plain("bid_micros", pa.int64(), 1_000_000),
        "bid_type": columns.plain("bid_type", pa.string(), "cpc"),
        "targeting": pa.array(targeting, pa.string()),
        "cap_impressions": pa.array([cap and cap[0] for cap in caps], pa.int64()),
        "cap_window_ms": pa.array([cap and cap[1] for cap in caps], pa.int64()),
        **columns.attributes(AD_PREFIX, "ad_extra", attributes.ad_types),
    }


def _campaign_columns(columns: ColumnBuilder) -> dict[str, pa.Array]:
    return {
        "campaign_id": columns.ids("campaign_id"),
        "status": columns.plain("status", pa.string(), "active"),
        "daily_budget_micros": columns.plain("daily_budget_micros", pa.int64()),
        "lifetime_budget_micros": columns.plain("lifetime_budget_micros", pa.int64()),
        "timezone": pa.array(columns.checked("timezone", "field", _zone), pa.string()).fill_null("UTC"),
        "pacing": columns.plain("pacing", pa.string(), "asap"),
    }


def _cap(cap: FrequencyCap) -> tuple[int, int]:
    if not (window_ms := parse_duration(cap.window)):
        raise AdloomError('the window is zero; give a duration such as "1d".')
    return cap.impressions, window_ms


@cache
def _zones() -> set[str]:
    return available_timezones() - {"localtime"}


def _zone(name: str) -> str:
    if name != "UTC" and name not in _zones():
        cure = suggestion(name[:64], _zones()) or '; use an IANA name such as "Europe/Berlin".'
        raise AdloomError(f"{quoted(name)} is not a time zone{cure}")
    return name


def _generated_ids(partitions: Indices, offsets: Indices, sources: Indices) -> pa.Array:
    """Ids that sort as the rows arrived, since ties in time break by id."""
    rows = np.arange(len(sources)) - np.searchsorted(sources, sources)
    parts = [
        pc.ascii_lpad(pa.array(numbers).cast(pa.string()), width, "0")
        for numbers, width in ((partitions, 1), (offsets, 12), (rows, 5))
    ]
    return pc.binary_join_element_wise(MADE_ID_PREFIX.rstrip("-"), *parts, "-")


def _validated(kind: InputKind, data: bytes) -> Any:
    try:
        message: Any = _PARSERS[kind](data)
    except _NOT_PARSED as error:
        raise BadMessage("field", f"{error}; see the fields of {kind} in docs/messages.md.") from None
    # A pause or a deletion spends nothing, and refusing it would leave the ad running.
    if kind != "events" and message.status in ("active", None):
        given = {name: raw for name, value in _RAW_FIELDS(data).items() if (raw := bytes(value)) != b"null"}
        if given.get("type") in _EVENT_TYPES and given.keys().isdisjoint(("campaign_id", "bid_micros")):
            raise BadMessage(
                "field", "this looks like an event, and would replace its ad; send it to events."
            )
        if reason := near_miss(
            kind, (name for name in given if name not in message.__struct_fields__), given
        ):
            raise BadMessage("field", reason)
    return message


def _as_bytes(value: Any) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    try:
        return encode_row(value)
    except BadMessage:
        return quoted(value, MAX_MESSAGE_BYTES).encode(errors="replace")
