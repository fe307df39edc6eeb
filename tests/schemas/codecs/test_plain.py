import json
import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.codecs.plain.events import PlainEvents
from adloom.schemas.mapping.mapper import Mapper
from adloom.schemas.settings.intake import IntakeSettings
from adloom.schemas.settings.mapping import Mapping

T = 1767268800000
DECLARED = {"s": "string", "i": "int", "f": "float", "b": "bool", "l": "string[]", "v": "float[2]"}
ATTRIBUTES = Attributes(context=DECLARED | {"type": "string"})
FULL = {
    "type": "click",
    "user_id": "Zoë 東京",
    "ad_id": 9007199254740993,
    "event_id": "e-1",
    "decision_id": "",
    "timestamp": T,
    "position": 0,
    "value": 0.30000000000000004,
    "ignored": ["x", {"y": [1, {}]}],
    "attributes": {"s": -7, "i": -12, "f": 1e-07, "b": False, "l": ["a", ""], "v": [1, 0.1], "type": "own"}
    | {"page": 'a "b"\n😀', "more": {"k": [1.5, None]}},
}
TOKENS = [
    *("null", "true", "false", "nul", "truest", "NaN", "{}", '{"s":"x"}', '{"other":1}', "", '"\\n"', '"\t"'),
    *("0", "-0", "-0.0", "01", "-", "1.", ".5", "1e", "1E+2", "2.5e-3", "1e99", "1e400", "7.0", "+1", "-5"),
    *map(str, (2**31 - 1, 2**31, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), 2**64 + 1, 10**39 + 1, 10**600)),
    *map(str, (10**11 - 1, 10**11, 10**14 - 1, 10**14, T + 10**9, T + 0.5)),
    *("[]", "[ ]", '["a" , "b"]', '["a",]', '[,"a"]', '["a" "b"]', "[1,2]", "[null]", '[["a"]]', '["a"'),
    *map(json.dumps, ("", "7", "x" * 512, "x" * 513, "2026-01-01T12:00:00Z", [""] * 1000, [""] * 1001)),
    '"' + "é" * 512 + '"',
    *(f'"{text}"' for text in ("-7", "07", "1.5", "1,5", "-0", "1e2", " 7", "n/a", T, T // 1000, f"0{T}")),
    *(rf'"\u{text}"' for text in ("0000", "00E9", "07ff", "0800", "ffff", "d83d", "de00", "12", "12g4")),
    *(r'"\ud83d\ude00"', r'"\udbff\udfff"', r'"\ud83d\u0041"', r'"\"\\\/\b\f\r\t"', r'"\x"', r'"\"'),
    *(
        "[0.1, -2e3]",
        "[1,2,3]",
        "[1,true]",
        "[3.39e38,0]",
        "[0,3.4e38]",
        '["a",7]',
        "[1}",
        '{"a":1]',
        '{"a"}',
    ),
    *(
        '{"a":1,"b":2,"a":1.50}',
        r'{"\u0073":"x"}',
        "[" * 13 + "]" * 13,
        "[" * 40 + "]" * 40,
        "1e15",
        "1767268800.0005",
    ),
    *map(str, (T // 1000, T * 1000 + 999, T * 10**6 + 1, 9 * 10**18, 10**19)),
]


def taken(values, mapping=None):
    mapper = Mapper("events", Mapping(**mapping or {}), ATTRIBUTES)
    return PlainEvents(ATTRIBUTES, mapper).read(values).taken.tolist()


def assert_as_the_full_parser(values, mapping=None, received_at=T):
    read = PlainEvents.read
    decoder = Decoder(ATTRIBUTES, IntakeSettings(mapping={"events": mapping} if mapping else {}))
    with mock.patch.object(PlainEvents, "read", lambda self, values: read(self, [None] * len(values))):
        expected = decoder.decode("events", values, received_at)
    found = decoder.decode("events", values, received_at)
    found.table.validate(full=True)
    assert found.refusals == expected.refusals
    assert found.sources.tolist() == expected.sources.tolist()
    # As text, so that the sign of a zero counts.
    assert list(map(str, found.table.to_pylist())) == list(map(str, expected.table.to_pylist()))


@pytest.mark.parametrize("style", [{"ensure_ascii": False}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_usual_events_are_taken(style):
    events = [FULL, {"type": "view", "ad_id": "a", "value": None, "attributes": {"l": []}}]
    events[1]["timestamp"] = "2026-01-01T13:00:00.123456+01:00"
    values = [json.dumps(event, **style).encode() for event in events]
    assert taken([None, *values, b"\xff", {"type": "view"}]) == [False, True, True, False, False]
    assert_as_the_full_parser(values)


@pytest.mark.parametrize(
    "mapping",
    [
        None,
        {"time_unit": "s", "attributes": {name: {"null": ["-"]} for name in [*DECLARED, "undeclared"]}},
        {"time_unit": "us", "file": {"decimal": ","}, "values": {"event_id": {"7.0": 1, "true": 2}}},
        {"time_unit": "ns", "defaults": {"timestamp": T, "attributes.l": ["x"], "attributes.undeclared": 1}},
    ],
)
def test_every_token_in_every_field_reads_as_in_the_full_parser(mapping):
    usual = FULL | {"timestamp": "2026-01-01T12:00:00Z"}
    events = [usual | {name: "?"} for name in FULL]
    events += [usual | {"attributes": {name: "?"}} for name in [*DECLARED, "undeclared"]]
    texts = [json.dumps(event, ensure_ascii=False) for event in events]
    values = [text.replace('"?"', token).encode() for text in texts for token in TOKENS]
    assert 400 < sum(taken(values, mapping)) < len(values)
    assert_as_the_full_parser(values, mapping)


def test_a_repeated_key_is_left_to_the_full_parser():
    repeats = [b'"ad_id":null', b'"attributes":{"i":2}', b'"value":null,"value":1']
    values = [b'{"type":"t","ad_id":1,"attributes":{"s":"x"},%b}' % repeat for repeat in repeats]
    assert not any(taken(values))
    assert_as_the_full_parser(values)


def test_damaged_messages_read_as_in_the_full_parser():
    draw, whole = random.Random(0), json.dumps(FULL).encode().replace(rb"\u00eb", "ë".encode())
    values = [piece for cut in range(len(whole)) for piece in (whole[:cut], whole[cut:])]
    for _ in range(10_000):
        value = bytearray(whole)
        for _ in range(draw.randint(1, 2)):
            at = draw.randrange(len(value) + 1)
            value[at : at + draw.randint(0, 2)] = draw.choices(
                b'{}[]",:\\ \n\0\x1f\xc3-.e09', k=draw.randint(0, 2)
            )
        values.append(bytes(value))
    assert 1_000 < sum(taken(values)) < len(values)
    assert_as_the_full_parser(values)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.from_regex(r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,20})?(e-?[0-9]{1,2})?", fullmatch=True)))
def test_numbers_round_as_in_the_full_parser(numbers):
    event = '{"type":"t","ad_id":"a","value":?,"attributes":{"f":?}}'
    assert_as_the_full_parser([event.replace("?", number).encode() for number in numbers])


def test_times_as_text_read_as_in_the_full_parser():
    draw, texts = random.Random(0), []
    for _ in range(5_000):
        year = draw.choice([0, 1969, 1970, 2000, 2024, 2026, 2100, 9999])
        month, day = draw.randint(0, 13), draw.choice([0, 1, 15, 28, 29, 30, 31, 32])
        clock = ":".join(f"{draw.choice([0, most, draw.randint(0, most + 1)]):02}" for most in (23, 59, 59))
        fraction = draw.choice(["", "", ".", ".5", ".05", ".999", ".9999999999", ",5"])
        zone = draw.choice(
            ["", "Z", "Z", "z", "+00:00", "-23:59", "+05:30", "+24:00", "+01:60", "+0100", "Z "]
        )
        text = list(f"{year:04}-{month:02}-{day:02}{draw.choice('TTt _')}{clock}{fraction}{zone}")
        if draw.random() < 0.2:
            text[draw.randrange(len(text))] = draw.choice(["", *"09:-+.TZ/"])
        texts.append("".join(text))
    values = [json.dumps({"type": "t", "ad_id": "a", "timestamp": text}).encode() for text in texts]
    assert 500 < sum(taken(values)) < len(values)
    assert_as_the_full_parser(values, received_at=10**15)


def test_mapped_events_are_taken():
    mapping = {
        "fields": {"type": "action", "ad_id": "items.1.id", "timestamp": "ts", "attributes": "properties"},
        "columns": {"user_id": {"first": ["who.id", "device"]}},
        "attributes": {"s": "geo.country", "url": "page.url", "i": {"default": 3}},
        "values": {"type": {"view": "impression"}},
        "time_unit": "s",
    }
    event = {
        "action": "view",
        "who": {"id": ""},
        "device": 5,
        "items": [{"id": 6}, {"id": 7}],
        "ts": T / 1000,
    }
    event |= {"geo": {"country": "DE"}, "page.url": "/", "properties": {"b": True, "other": 1}}
    values = [json.dumps(event).encode()]
    assert taken(values, mapping) == [True]
    assert_as_the_full_parser(values, mapping)
    assert taken(values, mapping | {"columns": {"value": {"scale": 2}}}) == [False]


def test_a_message_that_a_mapping_makes_too_large_is_refused():
    mapping = {"attributes": dict.fromkeys("suwxyz", "text")}
    values = [json.dumps({"type": "t", "ad_id": 1, "text": "x" * size}).encode() for size in (10, 45_000)]
    assert taken(values, mapping) == [True, False]
    assert_as_the_full_parser(values, mapping)


def test_random_mappings_of_random_messages_read_as_in_the_full_parser():
    draw, count = random.Random(0), 0
    scalars = [None, "", "x", "é", "7", 7, 0, -1, 1.5, True, T, T // 1000, "2026-01-01T12:00:00Z"]
    scalars += [["x"], [1, 2]]
    paths = ["a", "b", "a.b", "a.0", "a.b.s", "b.1.a", "attributes", "attributes.s", "attributes.u", "ad_id"]
    fields = [*(name for name in FULL if name != "ignored"), "attributes", "attributes"]
    cells = ["", "x", "é", "7", "true", "1.5", '["x"]']

    def value(depth):
        if depth == 0 or draw.random() < 0.5:
            return draw.choice(scalars)
        if draw.random() < 0.2:
            return [value(depth - 1), value(depth - 1)]
        return {key: value(depth - 1) for key in draw.sample(["a", "b", "s", "u", "w", "0", "b.s"], 2)}

    def source():
        origins = [{"column": draw.choice(paths)}, {"first": draw.sample(paths, 2)}, {"value": value(1) or 7}]
        options = {"null": draw.sample(cells, 2), "default": value(1)}
        options["values"] = {cell: value(1) for cell in draw.sample(cells, 2)}
        return draw.choice([*origins, {"null": []}]) | dict(
            draw.sample(list(options.items()), draw.randint(0, 2))
        )

    def message():
        keys = draw.sample(["a", "b", "a.b", "attributes", "attributes.s"], draw.randint(0, 4))
        return json.dumps({"type": "t", "ad_id": 1} | {key: value(2) for key in keys}).encode()

    for _ in range(80):
        mapping = {
            "columns": {field: source() for field in draw.sample(fields, draw.randint(0, 2))},
            "attributes": {name: source() for name in draw.sample("sifblvuw0", draw.randint(0, 3))},
            "time_unit": draw.choice(["ms", "s"]),
        }
        values = [message() for _ in range(60)]
        count += sum(taken(values, mapping))
        assert_as_the_full_parser(values, mapping)
    assert count > 800
