import base64
import io
import json
import time
from contextlib import suppress

import fastavro
import pytest

from adloom.schemas.codecs import avro
from adloom.schemas.codecs.avro import RegistryUnavailable
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.settings import load_settings
from adloom.schemas.settings.intake import IntakeSettings
from tests.schemas.codecs.registry_server import ANSWERS, avro_event, registry_server

T = 1767268800000


@pytest.fixture
def registry():
    with registry_server() as server:
        yield server


def decoder(attributes, registry, **options):
    return Decoder(attributes, IntakeSettings(schema_registry={"url": registry.url, **options}))


def test_avro_framed_json_and_plain_json_share_a_topic(attributes, registry, monkeypatch):
    monkeypatch.setenv("REGISTRY_PASSWORD", "secret")
    plain = b'{"type":"click","user_id":"j"}'
    values = [avro_event(2**62, T - 1), b"\0\0\0\0\7" + plain, plain, avro_event(5, T)]
    reader = decoder(attributes, registry, username="me", password={"env": "REGISTRY_PASSWORD"})
    table = reader.decode("events", values, T).table
    assert [
        tuple(row.values()) for row in table.select(["user_id", "timestamp", "context__country"]).to_pylist()
    ] == [
        (str(2**62), T - 1, "DE"),
        ("j", T, None),
        ("j", T, None),
        ("5", T, "DE"),
    ]
    login = "Basic " + base64.b64encode(b"me:secret").decode()
    paths = ["/schemas/ids/1", "/subjects/geo/versions/1", "/schemas/ids/7"]
    assert registry.calls == [(path, login) for path in paths]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (avro_event(1, T)[:-2], "not Avro of schema 1"),
        (avro_event(1, T) + b"\0", "bytes follow"),
        (avro_event(None, T), "no user_id"),
        (b"\0\0\0\0\3\2a", "not an object"),
        (b"\0\x80\0\0\0{}", "as large as 2147483648"),
        (b"\0\0\0\0\x08", "PROTOBUF"),
        (b"\0\0\0\0\x09{}", "has no schema 9"),
    ],
)
def test_a_bad_framed_message_is_refused_with_its_bytes(attributes, registry, value, words):
    [refusal] = decoder(attributes, registry).decode("events", [value], T).refusals
    assert words in refusal.reason
    assert refusal.value == value


def test_a_tombstone_may_have_an_avro_key(attributes, registry):
    table = decoder(attributes, registry).decode("ads", [None], T, keys=[b"\0\0\0\0\3\2a"]).table
    assert table.select(["ad_id", "status"]).to_pylist() == [{"ad_id": "a", "status": "deleted"}]


def test_an_outage_refuses_nothing(attributes, registry):
    reader = decoder(attributes, registry)
    registry.down = True
    with pytest.raises(RegistryUnavailable):
        reader.decode("events", [avro_event(1, T)], T)
    registry.down = False
    assert len(reader.decode("events", [avro_event(1, T)], T).table) == 1


def test_the_password_may_come_from_a_file_in_the_project(attributes, registry, tmp_path):
    (tmp_path / "secret.txt").write_text("secret\n")
    (tmp_path / "adloom.toml").write_text(
        f'[intake.schema_registry]\nurl = "{registry.url}"\n'
        'username = "me"\npassword = { file = "secret.txt" }\n'
    )
    Decoder(attributes, load_settings(tmp_path).intake).decode("events", [avro_event(1, T)], T)
    assert {login for _, login in registry.calls} == {"Basic " + base64.b64encode(b"me:secret").decode()}


def test_an_unknown_schema_is_not_asked_for_with_every_message(attributes, registry, monkeypatch):
    reader, unknown = decoder(attributes, registry), [b"\0\0\0\0\x09{}"] * 50
    monkeypatch.setattr(avro, "_ASK_AGAIN_S", 3600)
    assert len(reader.decode("events", unknown, T).refusals) == 50
    assert len(registry.calls) == 1
    later = time.monotonic() + 7200
    monkeypatch.setattr(avro.time, "monotonic", lambda: later)
    reader.decode("events", unknown[:1], T)
    assert len(registry.calls) == 2


def test_a_tombstone_may_be_keyed_by_an_avro_record(attributes, registry):
    settings = IntakeSettings(
        schema_registry={"url": registry.url}, mapping={"ads": {"fields": {"ad_id": "user_id"}}}
    )
    keys = [avro_event(7, T), b'\0\0\0\0\7{"user_id": 8}', b"\0\0\0\0\1\xff"]
    decoded = Decoder(attributes, settings).decode("ads", [None] * 3, T, keys=keys)
    assert decoded.table["ad_id"].to_pylist() == ["7", "8"]
    assert (set(decoded.table["status"].to_pylist()), len(decoded.refusals)) == ({"deleted"}, 1)


def reply(status, body):
    def answer(handler):
        handler.send_response(status)
        handler.end_headers()
        handler.wfile.write(body)

    return answer


def drip(handler):
    reply(200, b"")(handler)
    with suppress(OSError):
        for _ in range(20):
            handler.wfile.write(b" ")
            time.sleep(0.1)


def decode_as_intake_does(reader, values):
    """The outcome, and how many times the registry was waited for."""
    for waits in range(200):
        with suppress(RegistryUnavailable):
            return reader.decode("events", values, T), waits
        time.sleep(0.02)


ODD_REPLIES = {
    "a bare 404": reply(404, b""),
    "a 500": reply(500, b'{"error_code": 50001}'),
    "a 403": reply(403, b"no"),
    "a page": reply(200, b"<html>"),
    "a list": reply(200, b"[]"),
    "nothing": reply(200, b""),
    "no schema": reply(200, b"{}"),
    "a number": reply(200, b'{"schema": "7"}'),
    "an unknown type": reply(200, b'{"schema": "[\\"Missing\\"]"}'),
    "a hang": lambda _: time.sleep(2),
    "a drip": drip,
}


@pytest.mark.parametrize("odd", ODD_REPLIES)
def test_no_reply_about_one_schema_holds_up_the_other_messages(attributes, registry, monkeypatch, odd):
    monkeypatch.setattr(avro, "_ODD_PATIENCE_S", 0.1)
    monkeypatch.setattr(avro, "_TIMEOUT_S", 0.5)
    registry.odd["/schemas/ids/9"] = ODD_REPLIES[odd]
    decoded, _ = decode_as_intake_does(decoder(attributes, registry), [b"\0\0\0\0\x09a", avro_event(1, T)])
    assert (len(decoded.table), [refusal.code for refusal in decoded.refusals]) == (1, ["framing"])


def test_a_slow_reply_is_used_when_it_comes(attributes, registry, monkeypatch):
    def slow(handler):
        time.sleep(0.5)
        reply(200, json.dumps(ANSWERS["/schemas/ids/7"]).encode())(handler)

    monkeypatch.setattr(avro, "_TIMEOUT_S", 0.1)
    registry.odd["/schemas/ids/7"] = slow
    values = [b'\0\0\0\0\7{"type":"click","user_id":"u"}']
    decoded, waits = decode_as_intake_does(decoder(attributes, registry), values)
    assert len(decoded.table) == 1 and waits


def test_an_outage_is_waited_out_once_for_all_schemas_and_only_with_patience(
    attributes, registry, monkeypatch
):
    monkeypatch.setattr(avro, "_ODD_PATIENCE_S", 0)
    registry.down = True
    values = [number.to_bytes(5, "big") for number in range(1, 31)] + [b'{"type":"click","user_id":"u"}']
    decoded, waits = decode_as_intake_does(decoder(attributes, registry, patience="500ms"), values)
    assert (len(decoded.table), len(decoded.refusals)) == (1, 30)
    assert 1 <= waits <= 25


@pytest.mark.parametrize("kind", ["timestamp-nanos", "local-timestamp-nanos"])
def test_a_union_of_references_with_times_in_nanoseconds_is_read(attributes, registry, monkeypatch, kind):
    time_ = {"name": "timestamp", "type": {"type": "long", "logicalType": kind}}
    fields = [{"name": "type", "type": "string"}, {"name": "user_id", "type": "string"}, time_]
    records = {f"shop.{name}": {"type": "record", "name": f"shop.{name}", "fields": fields} for name in "AB"}
    for name, record in records.items():
        found = {"schema": json.dumps(record), "subject": name, "version": 1, "id": 20 + ord(name[-1])}
        monkeypatch.setitem(ANSWERS, f"/subjects/{name}/versions/1", found)
    references = [{"name": name, "subject": name, "version": 1} for name in records]
    monkeypatch.setitem(
        ANSWERS, "/schemas/ids/9", {"schema": json.dumps(list(records)), "references": references}
    )

    def message(name):
        out, event = io.BytesIO(), {"type": "click", "user_id": name, "timestamp": T * 10**6 - 1}
        fastavro.schemaless_writer(out, list(records.values()), (name, event))
        return b"\0\0\0\0\x09" + out.getvalue()

    table = decoder(attributes, registry).decode("events", list(map(message, records)), T).table
    assert (table["user_id"].to_pylist(), table["timestamp"].to_pylist()) == (list(records), [T - 1] * 2)
