import json
import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.codecs.plain import PlainEvents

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
    "ignored": ["x"],
    "attributes": {"s": -7, "i": -12, "f": 1e-07, "b": False, "l": ["a", ""], "v": None, "type": "own"},
}
TOKENS = [
    *("null", "true", "false", "nul", "truest", "NaN", "{}", '{"s":"x"}', '{"other":1}', "", '"\\n"', '"\t"'),
    *("0", "-0", "-0.0", "01", "-", "1.", ".5", "1e", "1E+2", "2.5e-3", "1e99", "1e400", "7.0", "+1", "-5"),
    *map(str, (2**31 - 1, 2**31, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), 2**64 + 1, 10**39 + 1, 10**600)),
    *map(str, (10**11 - 1, 10**11, 10**14 - 1, 10**14, T + 10**9, T + 0.5)),
    *("[]", "[ ]", '["a" , "b"]', '["a",]', '[,"a"]', '["a" "b"]', "[1,2]", "[null]", '[["a"]]', '["a"'),
    *map(json.dumps, ("", "7", "x" * 512, "x" * 513, "2026-01-01T12:00:00Z", [""] * 1000, [""] * 1001)),
    '"' + "é" * 512 + '"',
]


def taken(values):
    return PlainEvents(ATTRIBUTES).read(values).taken.tolist()


def assert_as_the_full_parser(values):
    read = PlainEvents.read
    with mock.patch.object(PlainEvents, "read", lambda self, values: read(self, [None] * len(values))):
        expected = Decoder(ATTRIBUTES).decode("events", values, T)
    found = Decoder(ATTRIBUTES).decode("events", values, T)
    found.table.validate(full=True)
    assert found.refusals == expected.refusals
    assert found.sources.tolist() == expected.sources.tolist()
    # As text, so that the sign of a zero counts.
    assert list(map(str, found.table.to_pylist())) == list(map(str, expected.table.to_pylist()))


@pytest.mark.parametrize("style", [{}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_usual_events_are_taken(style):
    events = [FULL, {"type": "view", "ad_id": "a", "value": None, "attributes": {"l": []}}]
    values = [json.dumps(event, ensure_ascii=False, **style).encode() for event in events]
    assert taken([None, *values, b"\xff", {"type": "view"}]) == [False, True, True, False, False]
    assert_as_the_full_parser(values)


def test_every_token_in_every_field_reads_as_in_the_full_parser():
    events = [FULL | {name: "?"} for name in FULL]
    events += [FULL | {"attributes": {name: "?"}} for name in [*DECLARED, "undeclared"]]
    texts = [json.dumps(event, ensure_ascii=False) for event in events]
    values = [text.replace('"?"', token).encode() for text in texts for token in TOKENS]
    assert 100 < sum(taken(values)) < len(values)
    assert_as_the_full_parser(values)


def test_a_repeated_key_is_left_to_the_full_parser():
    repeats = [b'"ad_id":null', b'"attributes":{"i":2}', b'"value":null,"value":1']
    values = [b'{"type":"t","ad_id":1,"attributes":{"s":"x"},%b}' % repeat for repeat in repeats]
    assert not any(taken(values))
    assert_as_the_full_parser(values)


def test_damaged_messages_read_as_in_the_full_parser():
    draw, whole = random.Random(0), json.dumps(FULL, ensure_ascii=False).encode()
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
