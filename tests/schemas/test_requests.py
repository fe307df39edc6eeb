import json

import pytest

from adloom.schemas.requests import MAX_REQUEST_BYTES, parse_request


def parse(value, attributes):
    data = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
    return parse_request(data, "generated", attributes, 200)


def test_defaults_and_integer_ids(attributes):
    sent = {"user_id": 2**70, "exclude": [7], "attributes": {"age": 30.0, "other": 1}, "unknown": True}
    request = parse(sent, attributes)
    assert (request.error, request.request_id, request.slots) == (None, "generated", 10)
    assert (request.user_id, request.exclude, request.attributes) == (str(2**70), ["7"], {"age": 30})
    assert request.received == sent


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"slots": 0}, "slots"),
        ({"slots": 201}, "at most 200"),
        ({"floor_micros": -1}, "floor_micros"),
        ({"candidates": "a"}, "candidates"),
        ({"attributes": {"age": "old"}}, "'age' is declared int"),
        ({"padding": "x" * MAX_REQUEST_BYTES}, "limit"),
        ({"deep": json.loads("[" * 40 + "]" * 40)}, "nests"),
    ],
)
def test_a_bad_request_keeps_its_id_and_says_why(attributes, fields, named):
    request = parse({"request_id": "r", **fields}, attributes)
    assert request.request_id == "r"
    assert named in request.error


def test_nan_is_null_and_a_byte_order_mark_is_skipped(attributes):
    request = parse(b'\xef\xbb\xbf{"request_id": "r", "attributes": {"age": NaN}}', attributes)
    assert (request.request_id, request.error, request.attributes) == ("r", None, {})


@pytest.mark.parametrize(
    "data", [None, b'{"user_id": "\\ud800"}', b"", b"\xff\xfe", b"[]", b"{} {}", b'"text"', b"[" * 100_000]
)
def test_what_is_not_an_object_is_invalid(attributes, data):
    request = parse(data, attributes)
    assert request.request_id == "generated"
    assert request.error
