import json
import time
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from adloom.schemas.attributes import Attributes, check_attributes
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import INPUTS
from adloom.schemas.settings.intake import IntakeSettings
from adloom.schemas.tables import event_schema

T = 1767268800000
ALL_TYPES = Attributes(
    context={"s": "string", "i": "int", "f": "float", "b": "bool", "l": "string[]", "v": "float[2]"}
)


def click(**fields):
    return json.dumps({"type": "click", "user_id": "u", **fields}).encode()


def decode(values, kind="events", attributes=ALL_TYPES, settings=None, **options):
    return Decoder(attributes, IntakeSettings.model_validate(settings or {})).decode(
        kind, values, T, **options
    )


def column(decoded, name):
    return decoded.table[name].to_pylist()


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
def test_times_do_not_depend_on_the_local_zone(monkeypatch, zone):
    times = ["2026-01-01T12:00:00Z", "2026-01-01T17:30:00+05:30", "2026-01-01T12:00:00", T, T + 0.5, None]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        decoded = decode([click(timestamp=each) for each in times])
    time.tzset()
    assert column(decoded, "timestamp") == [T] * len(times)


@pytest.mark.parametrize(
    ("value", "code", "words"),
    [
        (click(timestamp=T // 1000), "time", "like seconds"),
        (click(timestamp=T * 1000), "time", "microseconds"),
        (click(timestamp=T * 10**6), "time", "nanoseconds"),
        (click(timestamp=10**30), "time", "out of range"),
        (click(timestamp="0001-01-01T00:00:00Z"), "time", "before 1970"),
        (click(timestamp="noon"), "time", "'noon'"),
        (click(timestamp=T + 365 * 86_400_000), "future", "future"),
        (click(value="abc"), "field", "$.value"),
        (click(user_id=None), "field", "no user_id and no ad_id"),
        (click(user_id=1.5), "field", "$.user_id"),
        (click(user_id=True), "field", "$.user_id"),
        (click(user_id=10**600), "field", "too long"),
        (click(user_id="\ud800"), "format", "surrogates"),
        (click(attributes={"i": "7"}), "attribute", "'i' is declared int"),
        (click(attributes={"i": 2**63}), "attribute", "'i' is declared int"),
        (click(attributes={"l": ["x"] * 1001}), "attribute", "at most 1000"),
        (click(attributes={"x": json.loads("[" * 40 + "]" * 40)}), "attribute", "nest"),
        (click(note="x" * 300_000), "size", "at most 262144"),
        (b'{"type":"click","attributes":{"x":' + b"[" * 50_000, "format", "not JSON"),
        (b'{"type":"click","user_id":"\xff"}', "format", "UTF-8"),
        (b"\xff\xfe", "format", "UTF-8"),
        (b"\xff\xff\xff\xff\x08", "format", "Arrow"),
        (b"", "format", "empty"),
        (b"[]", "format", "not an object"),
        (click() + click(), "format", "one JSON object"),
        (None, "format", "tombstone"),
        (b"\0\0\0\0\7" + click(), "framing", "schema registry's framing (schema 7)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_event_is_refused_alone(value, code, words):
    decoded = decode([click(value=1), value, click(value=2)])
    assert (column(decoded, "value"), decoded.sources.tolist()) == ([1, 2], [0, 2])
    [refusal] = decoded.refusals
    assert (refusal.index, refusal.code, refusal.value) == (1, code, value)
    assert words in refusal.reason


def test_integer_ids_keep_every_digit():
    ids = [9007199254740992, 9007199254740993, 7, "7", None, 0, 10**30]
    assert column(decode([click(ad_id=each) for each in ids]), "ad_id") == [
        None if each is None else str(each) for each in ids
    ]


def test_nan_is_null_and_a_byte_order_mark_is_passed_over():
    values = [
        click(value=1),
        click(value=float("nan"), attributes={"f": float("inf")}),
        b"\xef\xbb\xbf" + click(value=3),
    ]
    decoded = decode(values)
    assert (column(decoded, "value"), column(decoded, "context__f")) == ([1, None, 3], [None] * 3)


def test_generated_ids_follow_the_place_and_not_the_batch():
    values = [click(), b"bad", click(event_id="own"), click()]
    ids = column(decode(values, partitions=3, offsets=[9, 10, 11, 12]), "event_id")
    assert ids[1] == "own"
    assert ids[0] < ids[2]
    assert column(decode(values[3:], partitions=3, offsets=[12]), "event_id") == ids[2:]
    assert column(decode(values[3:], partitions=2, offsets=[12]), "event_id") != ids[2:]


def test_no_messages_give_an_empty_table():
    assert decode([]).table.equals(event_schema(ALL_TYPES).empty_table())


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
json_values = scalars | st.lists(scalars, max_size=2) | st.just([1, 0.5])


@given(st.lists(st.dictionaries(st.sampled_from("sifblvx"), json_values, max_size=2), max_size=8))
def test_attribute_columns_equal_the_check_of_each_row(rows):
    expected = []
    for index, row in enumerate(rows):
        try:
            checked, others = check_attributes(row, ALL_TYPES.context_types)
        except AdloomError:
            continue
        typed = {
            name: pa.scalar(checked.get(name), t.arrow).as_py() for name, t in ALL_TYPES.context_types.items()
        }
        expected.append((index, typed, others))
    decoded = decode([click(attributes=row) for row in rows])
    assert expected == [
        (
            index,
            {name: row[f"context__{name}"] for name in ALL_TYPES.context},
            json.loads(row["context_extra"] or "{}"),
        )
        for index, row in zip(decoded.sources, decoded.table.to_pylist(), strict=True)
    ]


FIELDS = sorted({name for type_ in INPUTS.values() for name in type_.__struct_fields__})
messages = st.dictionaries(
    st.sampled_from(FIELDS), json_values | st.dictionaries(st.text(), json_values, max_size=2), max_size=2
)
sound = {"type": "click", "ad_id": "a", "campaign_id": "c"}


@given(
    st.sampled_from(["events", "ads", "campaigns"]),
    st.lists(st.binary() | st.none() | messages.map(lambda fields: json.dumps(sound | fields).encode())),
)
def test_every_message_is_a_row_or_a_refusal_as_it_would_be_alone(kind, values):
    together = decode(values, kind, offsets=range(len(values)))
    alone = [decode([value], kind, offsets=[offset]) for offset, value in enumerate(values)]
    assert sorted([*together.sources, *(r.index for r in together.refusals)]) == list(range(len(values)))
    assert together.table.to_pylist() == [row for each in alone for row in each.table.to_pylist()]


def test_ads_get_defaults_and_tombstones_delete(attributes):
    capped = {"ad_id": 1, "bid_type": None, "frequency_cap": {"impressions": 3, "window": "1d"}}
    values = [capped | {"ends_at": "2027-01-01T00:00:00Z"}, None, None, None]
    decoded = decode(values, "ads", attributes, keys=[None, b"2", None, b"\xff"])
    names = ["ad_id", "status", "bid_micros", "bid_type", "cap_window_ms", "ends_at", "timestamp"]
    assert [tuple(row.values()) for row in decoded.table.select(names).to_pylist()] == [
        ("1", "active", 1_000_000, "cpc", 86_400_000, 1798761600000, T),
        ("2", "deleted", 1_000_000, "cpc", None, None, T),
    ]
    assert ["as the key" in refusal.reason for refusal in decoded.refusals] == [True, True]


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("ads", {"targeting": {"attribute": "height", "in": [1]}}, "height"),
        ("ads", {"frequency_cap": {"impressions": 1, "window": "soon"}}, "'soon' is not a duration"),
        ("ads", {"bid_micros": 1.5}, "bid_micros"),
        ("ads", {"timestamp": T + 10**9}, "future"),
        ("campaigns", {"timezone": "Europe/Berlim"}, "did you mean 'Europe/Berlin'"),
    ],
)
def test_a_bad_ad_or_campaign_says_what_is_wrong(attributes, kind, fields, words):
    [refusal] = decode([sound | fields], kind, attributes).refusals
    assert words in refusal.reason


def ipc(table, new=pa.ipc.new_stream):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_an_arrow_batch_gives_many_rows_and_refuses_them_one_by_one(new):
    batch = pa.table(
        {
            "type": ["click", None, "click", "click"],
            "user_id": [1, 2, 3, 4],
            "timestamp": pa.array([T * 10**6 + 1] * 4, pa.timestamp("ns", "Asia/Tokyo")),
            "attributes": [{"i": 1.0}, None, {"i": 0.5}, {"i": 4.0}],
        }
    )
    decoded = decode([click(), ipc(batch, new), click()])
    assert column(decoded, "user_id") == ["u", "1", "4", "u"]
    assert column(decoded, "timestamp") == [T] * 4
    assert len(set(column(decoded, "event_id"))) == 4
    assert [(r.index, json.loads(r.value)["user_id"]) for r in decoded.refusals] == [(1, 2), (1, 3)]


@pytest.mark.parametrize(
    "types",
    [pa.nulls(100_001), pa.DictionaryArray.from_arrays([0] * 90_000, ["x" * 50_000])],
    ids=["rows", "bytes"],
)
def test_an_arrow_batch_past_a_limit_is_refused_whole(types):
    sink = pa.BufferOutputStream()
    table = pa.table({"type": types})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    assert [refusal.code for refusal in decode([sink.getvalue().to_pybytes()]).refusals] == ["size"]


MAPPING = {
    "fields": {"type": "action", "user_id": "who.id", "timestamp": "ts", "attributes": {"s": "geo.country"}},
    "values": {"type": {"view": "impression", "2": "click"}},
    "defaults": {"attributes.b": True},
    "time_unit": "s",
}


def test_a_mapping_adapts_existing_events():
    values = [
        {"action": "view", "who": {"id": 5}, "ts": T // 1000 + 0.25, "geo": {"country": "DE"}, "ad_id": "a"},
        {"action": 2, "who.id": "x", "ts": str(T // 1000), "attributes": {"b": False}},
        {"type": "click", "user_id": "y", "timestamp": datetime(2026, 1, 1, 12, tzinfo=UTC).isoformat()},
        {"action": "view", "who": 5},
    ]
    values = [json.dumps(value).encode() for value in values]
    decoded = decode(values, settings={"mapping": {"events": MAPPING}})
    names = ["type", "user_id", "ad_id", "timestamp", "context__s", "context__b"]
    assert [tuple(row.values()) for row in decoded.table.select(names).to_pylist()] == [
        ("impression", "5", "a", T + 250, "DE", True),
        ("click", "x", None, T, None, False),
        ("click", "y", None, T, None, True),
    ]
    assert [refusal.value for refusal in decoded.refusals] == values[3:]


def test_a_mapping_to_no_field_is_an_error():
    with pytest.raises(ValidationError, match="did you mean 'user_id'"):
        IntakeSettings(mapping={"events": {"fields": {"userid": "u"}}})
