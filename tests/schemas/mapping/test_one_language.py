"""A mapping gives the same rows whether it reads a topic or a file, in its long form or its short one."""

import json

import pytest
from pydantic import ValidationError

from adloom.offline.importing.files import read_encoded
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.errors import AdloomError
from adloom.schemas.mapping.mapper import Feed, Mapper
from adloom.schemas.settings.intake import IntakeSettings
from adloom.schemas.settings.mapping import Mapping
from adloom.streams.local.pipeline import _revealed

T = 1767268800000
NO_DEVICE = "00000000-0000-0000-0000-000000000000"
CLICK = {"type": "click", "ad_id": "a"}


@pytest.fixture(params=["topic", "file"])
def mapped(request, tmp_path, attributes):
    def mapped(rows, mapping, *names, kind="events"):
        values = [json.dumps(row).encode() for row in rows]
        if request.param == "file":
            (tmp_path / "rows.jsonl").write_bytes(b"\n".join(values))
            batches = read_encoded(tmp_path / "rows.jsonl", kind, attributes, Mapping(**mapping))
            values, mapping = [value for batch in batches for value in batch], {}
        decoded = Decoder(attributes, IntakeSettings(mapping={kind: mapping})).decode(kind, values, T)
        assert decoded.refusals == []
        return [tuple(row.values()) for row in decoded.table.select(names).to_pylist()]

    return mapped


@pytest.mark.parametrize(
    "mapping",
    [
        {
            "fields": {"type": "action", "ad_id": "items.0.id", "attributes": {"age": "who.years.old"}},
            "values": {"type": {"view": "impression", "2": "click"}},
            "defaults": {"attributes.country": "DE", "position": 1},
            "time_unit": "s",
        },
        {
            "columns": {
                "type": {"column": "action", "values": {"view": "impression", "2": "click"}},
                "ad_id": "items.0.id",
                "position": {"default": 1},
            },
            "attributes": {"age": "who.years.old", "country": {"default": "DE"}},
            "time": {"unit": "s"},
        },
    ],
)
def test_paths_values_defaults_and_units(mapped, mapping):
    rows = [
        {
            "action": "view",
            "items": [{"id": 7}, {"id": 8}],
            "who": {"years": {"old": 31}},
            "timestamp": T // 1000,
        },
        {"action": 2, "items": [{"id": "b"}], "who": {"years.old": "44"}, "timestamp": T // 1000 - 1}
        | {"position": 3, "attributes": {"country": "FR"}},
    ]
    assert mapped(
        rows, mapping, "type", "ad_id", "timestamp", "position", "context__age", "context__country"
    ) == [
        ("impression", "7", T, 1, 31, "DE"),
        ("click", "b", T - 1000, 3, 44, "FR"),
    ]


def test_the_first_that_is_set_and_values_that_mean_none(mapped):
    users = [("u", "x"), ("", "y"), (None, 0), (None, NO_DEVICE)]
    rows = [CLICK | {"userId": user, "anonymousId": device} for user, device in users]
    mapping = {"columns": {"user_id": {"first": ["userId", "anonymousId"], "null": [NO_DEVICE]}}}
    assert mapped(rows, mapping, "user_id") == [("u",), ("y",), ("0",), (None,)]
    rows = [CLICK | {"user_id": user} for user in ("", "-", "u")]
    assert mapped(rows, {"columns": {"user_id": {"null": ["", "-"]}}}, "user_id") == [
        (None,),
        (None,),
        ("u",),
    ]


def test_joined_split_scaled_and_constant_values(mapped):
    rows = [{"shop": "s", "sku": 1, "price": 0.29, "labels": "a/b", "from": "03/04/2026 14:00"}]
    mapping = {
        "columns": {
            "ad_id": ["shop", "sku"],
            "bid_micros": {"column": "price", "scale": 1e6},
            "bid_type": {"value": "cpm"},
            "starts_at": "from",
        },
        "attributes": {
            "tags": {"column": "labels", "split": "/"},
            "category": {"column": "labels", "split": "/", "item": 2},
        },
        "time": {"day_first": True, "zone": "Europe/Berlin"},
    }
    names = ("ad_id", "bid_micros", "bid_type", "starts_at", "ad__tags", "ad__category")
    assert mapped(rows, mapping, *names, kind="ads") == [
        ("s|1", 290_000, "cpm", 1775217600000, ["a", "b"], "b")
    ]


def test_quoted_numbers_are_read(mapped):
    assert mapped([{"ad_id": 1, "bid_micros": "250000"}], {}, "bid_micros", kind="ads") == [(250_000,)]
    assert mapped([CLICK | {"position": "2", "value": "9.5"}], {}, "position", "value") == [(2, 9.5)]


def test_constants_and_defaults_take_their_fields_types(mapped):
    rows = [{"ad_id": 1}]
    assert mapped(rows, {"defaults": {"bid_micros": 5e5}}, "bid_micros", kind="ads") == [(500_000,)]
    constant = {"columns": {"bid_micros": {"value": 2, "scale": 1e6}}}
    assert mapped(rows, constant, "bid_micros", kind="ads") == [(2_000_000,)]


@pytest.mark.parametrize("budget", ["n/a", "", "2.5", "ten", "1" * 200_000, "1" * 200_000 + "x"], ids=len)
def test_text_that_is_no_budget_is_a_dead_letter(attributes, budget):
    message = json.dumps({"campaign_id": "c", "daily_budget_micros": budget}).encode()
    (refusal,) = Decoder(attributes).decode("campaigns", [message], T).refusals
    assert "daily_budget_micros" in refusal.reason


def test_a_child_process_gets_the_same_mapping():
    mapping = {
        "fields": {"type": "action", "attributes.age": "age"},
        "defaults": {"position": 1},
        "time_unit": "s",
        "columns": {"user_id": {"first": ["a", "b"]}},
    }
    settings = IntakeSettings(mapping={"events": mapping})
    received = IntakeSettings.model_validate_json(json.dumps(settings, default=_revealed))
    assert received.model_dump() == settings.model_dump()
    assert received.mapping["events"].file.named_null == ()


def test_a_mapping_that_computes_nothing_is_a_list_of_feeds(attributes):
    mapping = Mapping(
        fields={"type": "action"}, values={"type": {"v": "click"}}, columns={"position": {"value": 1}}
    )
    assert Mapper("events", mapping, attributes).feeds() == [
        Feed("position", (), (), {}, 1),
        Feed("type", ("action", "type"), (), {"v": "click"}, None),
    ]
    assert Mapper("events", Mapping(columns={"ad_id": ["a", "b"]}), attributes).feeds() is None


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        ({"fields": {"type": "a"}, "columns": {"type": "b"}}, "also under `fields`"),
        ({"time_unit": "s", "time": {"unit": "us"}}, "keep one"),
        ({"columns": {"type": {"column": "a", "value": "b"}}}, "only one of"),
        ({"join": [{"file": "users.csv", "on": "user_id"}]}, "for files"),
    ],
)
def test_a_mapping_that_cannot_hold_is_refused(mapping, cause):
    with pytest.raises(ValidationError, match=cause):
        IntakeSettings(mapping={"events": mapping})


@pytest.mark.parametrize(
    ("given", "time_unit", "unit"),
    [({}, "ms", None), ({"time_unit": "s"}, "s", "s"), ({"time": {"unit": "us"}}, "us", "us")],
)
def test_time_unit_is_milliseconds_unless_set(given, time_unit, unit):
    mapping = Mapping.model_validate(given)
    for each in (mapping, Mapping.model_validate(mapping.model_dump(exclude_unset=True))):
        assert (each.time_unit, each.time.unit) == (time_unit, unit)


@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: {"schema": {}, "payload": row}])
@pytest.mark.parametrize("inside", [False, True])
def test_debeziums_envelopes_add_and_delete(mapped, wrap, inside):
    rows = [
        {"op": "c", "before": None, "after": {"id": 7, "cpc": "250000", "state": "active"}},
        {"op": "d", "before": {"id": 7, "cpc": "junk", "state": "active"}, "after": None},
    ]
    lead = ("payload.after." if "payload" in wrap({}) else "after.") if inside else ""
    fields = {"ad_id": lead + "id", "bid_micros": lead + "cpc", "status": lead + "state"}
    found = mapped(list(map(wrap, rows)), {"fields": fields}, "ad_id", "status", "bid_micros", kind="ads")
    assert found == [("7", "active", 250_000), ("7", "deleted", 1_000_000)]


def test_a_row_that_debezium_marks_as_deleted_is(mapped):
    rows = [{"id": 7, "__deleted": "false"}, {"id": 7, "__deleted": "true"}]
    found = mapped(rows, {"fields": {"campaign_id": "id"}}, "status", kind="campaigns")
    assert found == [("active",), ("deleted",)]


def test_a_list_of_items_gives_an_event_each(mapped):
    shown = {"type": "impression", "user_id": "u"}
    rows = [
        shown | {"event_id": 1, "page": {"items": [{"id": 7}, {"id": "b"}]}, "prices": "1.5 2"},
        shown | {"event_id": 2, "page": {"items": []}},
    ]
    mapping = {
        "expand": {"column": ["page.items", "prices"], "split": " ", "number": "position"},
        "columns": {"ad_id": "page.items.id", "value": "prices"},
    }
    assert mapped(rows, mapping, "event_id", "ad_id", "position", "value") == [
        ("1#1", "7", 1, 1.5),
        ("1#2", "b", 2, 2),
        ("2", None, None, None),
    ]


@pytest.mark.parametrize(
    ("fields", "expand", "cause"),
    [
        ({"ad_id": ["a", "b"]}, None, "[expand]"),
        ({"ad_id": ["a", "b"], "value": [1]}, ["ad_id", "value"], "2 and 1 items"),
        ({"ad_id": ["a"] * 1001}, "ad_id", "at most 1000"),
        ({"ad_id": ["a"] * 1000, "attributes": {"bulk": "x" * 100_000}}, "ad_id", "expands to over"),
    ],
)
def test_a_list_that_cannot_be_expanded_is_a_dead_letter(attributes, fields, expand, cause):
    decoder = Decoder(attributes, IntakeSettings(mapping={"events": {"expand": expand}}))
    decoded = decoder.decode("events", [json.dumps(CLICK | fields).encode()], T)
    assert (len(decoded.table), [cause in each.reason for each in decoded.refusals]) == (0, [True])


def test_times_count_from_an_origin(mapped):
    mapping = {"time": {"unit": "m", "origin": "2026-01-01T11:00:00Z"}}
    assert mapped([CLICK | {"timestamp": 0}, CLICK | {"timestamp": "60"}], mapping, "timestamp") == [
        (T - 3_600_000,),
        (T,),
    ]


def test_gos_unset_time_is_refused_until_a_mapping_names_it(mapped, attributes, tmp_path):
    ad = {"ad_id": "a", "ends_at": "0001-01-01T00:00:00Z"}
    (refusal,) = Decoder(attributes).decode("ads", [json.dumps(ad).encode()], T).refusals
    assert "can never run" in refusal.reason
    (tmp_path / "ads.csv").write_text(f"ad_id,ends_at\na,{ad['ends_at']}\n")
    with pytest.raises(AdloomError, match="`null`"):
        list(read_encoded(tmp_path / "ads.csv", "ads", attributes))
    assert mapped([ad], {"columns": {"ends_at": {"null": [ad["ends_at"]]}}}, "ends_at", kind="ads") == [
        (None,)
    ]
