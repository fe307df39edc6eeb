"""What becomes of each kind of message, through one intake on Kafka."""

import base64
import json
from collections import Counter

import msgspec
import pyarrow as pa
from confluent_kafka import Producer
from prometheus_client import REGISTRY

from adloom.schemas.codecs.decoder import Allowance, Decoder
from adloom.schemas.codecs.log import decode_batch, encode_batch
from adloom.schemas.messages import Counts, Positions, RankedAd, ReleaseNumbers, Result
from adloom.schemas.settings import Settings
from adloom.streams.intake import inputs, stage_step, step
from adloom.streams.kafka.config import producer_config
from adloom.streams.local.broker import MemoryBroker
from tests.streams.intake.rig import Rig, click, eventually

T = 1767268800000
DAY = 86_400_000


def metric(name, **labels):
    return REGISTRY.get_sample_value(name, labels) or 0


def test_bad_messages_become_dead_letters_and_the_rest_are_logged(kafka_settings, attributes):
    rig = Rig(kafka_settings, attributes=attributes)
    values = [
        click("one", value=1, timestamp="2026-01-01T17:30:00+05:30"),
        click("text", value="abc"),
        b"\xff\xfe",
        b"",
        b'{"type":"click","user_id":"u","value":5}{"type":"click","user_id":"u","value":7}',
        json.dumps(click("two", value=2, timestamp=T + 1000), indent=2).encode(),
        None,
        click("seconds", timestamp=T // 1000),
        click("future", timestamp=T + 365 * DAY),
        b"\0\0\0\0\7" + json.dumps(click("framed")).encode(),
        click("untimed"),
    ]
    rig.send("events", *values, key=b"k", partition=1, timestamp=T + 5)
    refused_before = metric("adloom_dead_letters_total", topic="events", reason="format")
    with rig.intake():
        rows, archived = rig.wait_for(3), rig.wait_for(8, "dead_letters")

    assert [(row["event_id"], row["value"], row["timestamp"], row["received_at"]) for row in rows] == [
        ("one", 1, T, T + 5),
        ("two", 2, T + 1000, T + 5),
        ("untimed", None, T + 5, T + 5),
    ]
    assert rows == rig.logged()
    letters = {letter["offset"]: letter for letter in rig.values("dead-letters")}
    assert sorted(letters) == sorted(row["source_offset"] for row in archived) == [1, 2, 3, 4, 6, 7, 8, 9]
    sent = rig.messages("events")
    for offset, letter in letters.items():
        assert (letter["topic"], letter["partition"], letter["key"]) == (rig.topics.events, 1, "aw==")
        value = letter["value"]
        assert (None if value is None else base64.b64decode(value)) == sent[offset].value()
    for offset, word in {6: "tombstone", 7: "seconds", 8: "future", 9: "schema registry"}.items():
        assert word in letters[offset]["reason"]
    assert metric("adloom_dead_letters_total", topic="events", reason="format") - refused_before == 4


def test_events_carry_the_ad_that_was_sent_before_them(kafka_settings, attributes):
    rig = Rig(kafka_settings, attributes=attributes)
    with rig.intake():
        for version in range(3):
            ad = {"ad_id": 7, "campaign_id": "c", "attributes": {"category": f"v{version}", "colour": "red"}}
            rig.send("ads", ad, key="7")
            rig.send("events", click(f"e{version}", ad_id="7"))
            rig.wait_for(version + 1)
        rig.send("campaigns", {"campaign_id": "c", "timezone": "Europe/Berlin"})
        # Events wait for ads that are refused, too.
        rig.send("ads", {"ad_id": "x", "targeting": {"attribute": "height", "in": [2]}})
        rig.send("events", click("unknown", ad_id="x"))
        rig.wait_for(4)
        rig.send("ads", None, key="7")
        rig.wait_for(4, "ads")
    with rig.intake():
        rig.send("events", click("deleted", ad_id=7))
        rows = rig.wait_for(5)

    assert [(row["ad__category"], row["known_ad"]) for row in rows] == [
        *[(f"v{version}", True) for version in range(3)],
        *[(None, False)] * 2,
    ]
    assert (rows[0]["campaign_id"], rows[0]["ad_extra"]) == ("c", '{"colour":"red"}')
    for row in rows[:3]:
        *_, (_, ads) = rig.archive.catalog(0, row["catalog_offset"])
        assert ads["ad__category"][-1].as_py() == row["ad__category"]
    catalog = [(kind, row["status"]) for kind, table in rig.archive.catalog() for row in table.to_pylist()]
    assert catalog == [*[("ads", "active")] * 3, ("campaigns", "active"), ("ads", "deleted")]
    assert ["height" in letter["reason"] for letter in rig.values("dead-letters")] == [True]


def test_a_user_has_one_log_partition_whatever_the_producer_did(kafka_settings):
    rig = Rig(kafka_settings)
    users = [f"user-{number}" for number in range(20)]
    for partitioner in ("murmur2", "consistent", "random"):
        producer = Producer(producer_config(rig.settings.kafka, {"partitioner": partitioner}))
        for user in users:
            key = None if partitioner == "random" else user
            producer.produce(rig.topics.events, json.dumps({"type": "click", "user_id": user}), key)
        producer.flush()
    with rig.intake():
        rows = rig.wait_for(60)

    assert len({(m.key(), m.partition()) for m in rig.messages("events") if m.key()}) > len(users)
    assert list(Counter((row["user_id"], row["partition"]) for row in rows).values()) == [3] * len(users)
    assert len({row["partition"] for row in rows}) > 1


def arrow_message(rows):
    sink, table = pa.BufferOutputStream(), pa.Table.from_pylist(list(rows))
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def test_a_backlog_of_a_very_large_ad_is_logged_without_its_bulk(kafka_settings):
    rig = Rig(kafka_settings)
    rig.send("ads", {"ad_id": "wide", "attributes": {"text": "x" * 240_000, "colour": "red"}})
    rig.send("events", *(click(number, ad_id="wide") for number in range(20_000)))
    with rig.intake():
        eventually(lambda: sum(len(decode_batch(m.value())[1]) for m in rig.messages("log.events")) == 20_000)
    assert {row["ad_extra"] for row in rig.logged()} == {'{"colour":"red"}'}
    assert sum(map(len, rig.messages("log.events"))) < 20_000 * 400
    assert len(rig.logged("log.catalog")[0]["ad_extra"]) > 240_000


def test_transactions_are_bounded_by_what_is_read_unpacked_and_copied(kafka_settings, monkeypatch):
    monkeypatch.setattr(step, "BATCH_BYTES", 6000)
    monkeypatch.setattr(inputs, "_ALLOWANCE", Allowance(size=1500))
    monkeypatch.setattr(stage_step, "_COPIED_BYTES", 45_000)
    monkeypatch.setattr(stage_step, "_MAX_COPIED_BYTES", 100_000)
    rig, story = Rig(kafka_settings), {"story": "x" * 2000}
    rig.send("campaigns", *({"campaign_id": number} for number in range(4)))
    rig.send("ads", *(arrow_message([{"ad_id": number, "attributes": story}]) for number in range(4)))
    for start, stop, ad in [(0, 10, 1), (10, 20, 2), (20, 30, 3), (100, 160, 0), (30, 70, 0)]:
        rig.send("events", arrow_message(click(n, ad_id=ad) for n in range(start, stop)), partition=0)
    for start in range(70, 100, 10):
        rig.send("events", arrow_message(click(n) for n in range(start, start + 10)), b"bad", partition=0)
    with rig.intake():
        rows = rig.wait_for(100)
    with rig.intake():  # every offset was committed with its rows
        rig.send("events", click("last"), partition=0)
        rig.wait_for(101)
    assert [row["event_id"] for row in rig.logged("log.staged")] == [*map(str, range(100)), "last"]
    assert all(len(row["ad_extra"]) > 2000 for row in rows[:70])
    assert [len(decode_batch(m.value())[1]) for m in rig.messages("log.staged")][:3] == [20, 10, 40]
    assert len(rig.logged("log.catalog")) == 8 and len(rig.messages("log.catalog")) >= 5
    letters = sorted(rig.values("dead-letters"), key=lambda letter: letter["offset"])
    assert ["fewer rows" in letter["reason"] for letter in letters] == [True, False, False, False]


def test_large_batches_reach_the_log_once_with_and_without_repeats(kafka_settings):
    rig, padding = Rig(kafka_settings), {"text": "x" * 2000}
    for wave in (range(400), range(300, 700)):
        rig.send("events", *(click(number, attributes=padding) for number in wave), partition=0, timestamp=T)
        with rig.intake():
            rows = rig.wait_for(wave.stop)
    assert [row["event_id"] for row in rows] == [str(number) for number in range(700)]
    assert rows == rig.logged()
    stamps = {message.offset(): message.timestamp()[1] for message in rig.messages("log.events")}
    assert all(row["logged_at"] == stamps[row["offset"]] != T for row in rows)


def test_rank_on_asks_once_for_each_event_and_names_its_place(kafka_settings, attributes):
    rig = Rig(kafka_settings, attributes=attributes, rank_on=["click"])
    first = click("e1", attributes={"country": "DE"})
    others = [{"type": "impression", "user_id": "u"}, {"type": "click", "ad_id": "a"}]
    with rig.intake():
        rig.send("events", first, first, *others, partition=0)
        rig.wait_for(3)
        rig.send("events", first, click("e2", "v"), partition=0)
        rows = {row["event_id"]: row for row in rig.wait_for(4)}

    assert sorted(rig.values("requests"), key=lambda request: request["request_id"]) == [
        {
            "request_id": f"event:{name}",
            "user_id": user,
            "attributes": context,
            "after": {"partition": rows[name]["partition"], "offset": rows[name]["offset"]},
        }
        for name, user, context in [("e1", "u", {"country": "DE"}), ("e2", "v", {})]
    ]


def test_outputs_are_archived_and_a_stop_flushes_them(kafka_settings):
    rig = Rig(kafka_settings, intake={"archive": {"flush_interval": "1h"}})
    ad = RankedAd(1, "a", None, "d", 0.5, 0.1, 100, 7, features={"f": 1})
    request = {"user_id": 2**70}
    result = Result("r", "u", T, "ok", "m", ReleaseNumbers(1), Positions(2, (3, 4)), request, Counts(), [ad])
    retrieval = {
        "request_id": "r",
        "user_id": None,
        "model_version": "m",
        "ads": [{"ad_id": "a", "score": 1}],
    }
    with rig.intake():
        rig.send("results", b"someone else's", msgspec.json.encode(result), partition=0, timestamp=T)
        rig.send("served-features", msgspec.json.encode(result))
        rig.send("retrievals", retrieval)
        rig.send("events", click("e"))
        eventually(rig.logged)
        assert rig.archived() == []

    assert rig.archived() == rig.logged()
    [row] = rig.archived("results")
    assert (row["offset"], row["logged_at"], json.loads(row["request"])) == (1, T, request)
    assert row["positions"] == {"catalog": 2, "events": [3, 4], "imports": []}
    assert "date=2026-01-01" in rig.archive.files("results")[0].path
    assert rig.archived("served_features")[0]["ads"][0]["features"] == '{"f":1}'
    assert rig.archived("retrievals")[0]["ads"] == retrieval["ads"]


def test_it_runs_on_the_in_memory_cluster(tmp_path, attributes):
    with MemoryBroker() as broker:
        settings = Settings.model_validate({"data_dir": str(tmp_path), "kafka": {"brokers": broker.address}})
        rig = Rig(settings, attributes=attributes, rank_on=["click"])
        rig.send("ads", {"ad_id": "a", "attributes": {"category": "shoes"}})
        with rig.intake():
            rig.send("events", b"?", *[click(number % 20, number % 20, ad_id="a") for number in range(40)])
            rows = rig.wait_for(20)
            rig.wait_for(1, "dead_letters")
        assert [row["ad__category"] for row in rows] == ["shoes"] * 20
        assert len(rig.values("requests")) == 20


def test_a_backlog_of_catalogue_records_is_archived_with_each_rows_own_place(kafka_settings):
    rig = Rig(kafka_settings)
    decoder, names = Decoder(rig.settings.attributes), iter(range(100))
    for kind, rows in [("ads", 1), ("ads", 3), ("ads", 0), ("ads", 2), ("campaigns", 2), ("ads", 1)]:
        values = [{f"{kind[:-1]}_id": next(names)} for _ in range(rows)]
        rig.send("log.catalog", encode_batch(kind, decoder.decode(kind, values, T).table), partition=0)
    with rig.intake():
        archived = rig.wait_for(7, "ads") + rig.wait_for(2, "campaigns")
    assert sorted(archived, key=lambda row: (row["offset"], row["row"])) == rig.logged("log.catalog")
