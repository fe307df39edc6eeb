"""Debezium's deletes delete, whatever the form of the key or the envelope."""

import json

import pytest

from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.settings.intake import IntakeSettings

T = 1767268800000


def decode(attributes, path, key, kind="ads"):
    mapping = {kind: {"fields": {f"{kind[:-1]}_id": path}}}
    return Decoder(attributes, IntakeSettings(mapping=mapping)).decode(kind, [None], T, keys=[key])


@pytest.mark.parametrize("kind", ["ads", "campaigns"])
@pytest.mark.parametrize("path", ["id", "after.id", "payload.id", "payload.after.id"])
def test_a_tombstones_key_is_read_through_the_mapping(attributes, kind, path):
    keys = [{"id": 7}, {"id": "7", "shop": 1}, 7, "7"]
    for key in [*keys, *({"schema": {}, "payload": key} for key in keys)]:
        table = decode(attributes, path, json.dumps(key).encode(), kind).table
        assert [tuple(row.values()) for row in table.select([0, "status"]).to_pylist()] == [("7", "deleted")]


@pytest.mark.parametrize(
    "key",
    [b'{"sku":7}', b'{"id":null}', b'{"id":7', b"{}", b"[7]", b"Struct{id=7}", b"\0\0\0\7", b"{'id': 7}"],
)
def test_a_key_that_cannot_be_read_is_a_dead_letter(attributes, key):
    decoded = decode(attributes, "id", key)
    assert (len(decoded.table), ["key" in each.reason for each in decoded.refusals]) == (0, [True])


def test_an_id_in_braces_is_text_and_a_joined_id_needs_every_part(attributes):
    assert decode(attributes, "id", b"{3f2a-11}").table["ad_id"].to_pylist() == ["{3f2a-11}"]
    assert decode(attributes, ["shop", "id"], b'{"id":7,"shop":"s"}').table["ad_id"].to_pylist() == ["s|7"]
    assert len(decode(attributes, ["shop", "id"], b'{"id":7}').refusals) == 1
