"""An id is planted everywhere that one can go, forgotten beside running processes, and searched for."""

import hashlib
import json
import shutil
import uuid
from base64 import urlsafe_b64encode

import msgspec
import pytest

from adloom.offline.analysis.explain import explain_request
from adloom.offline.analysis.sql import connect
from adloom.offline.erasure import forget
from adloom.offline.features.lifecycle import release_features
from adloom.offline.features.verify import verify_features
from adloom.offline.importing import import_files
from adloom.schemas.settings import load_settings
from adloom.schemas.times import DAY_MS
from adloom.storage.archive import Archive
from adloom.storage.audit import audit
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import keep_base, read_snapshots
from adloom.streams.client import Client
from adloom.streams.kafka.sender import Sender
from adloom.streams.local.pipeline import Pipeline
from adloom.streams.playback.recorder import record
from tests.archives import write_features
from tests.kafka_fixtures import delete_topics
from tests.offline.erasure.searching import places, traces
from tests.streams.worker.project import eventually, metric, rank

KEY = "k" * 32
VICTIM, SHY, OTHER = "victim-7f3a", "shy-user-9c", "other-1"
SETTINGS = """
[attributes]
ad = { category = "string" }
context = { country = "string", email = "string", friends = "string[]" }
[auction]
repeat_click_window = "1h"
floor_micros = 1000000
[feature_store]
log_share = 1
[worker]
snapshot_every = "1s"
[intake.archive]
flush_interval = "200ms"
"""
FEATURES = {
    "own_clicks": "clicks.by(user.id).count()",
    "own_category": "clicks.by(user.id, ad.category).count(window='7d')",
    "own_email": "clicks.by(user.id).last(context.email)",
    "ad_clicks": "clicks.by(ad.id, context.country).count()",
    "ad_users": "clicks.by(ad.id).distinct(user.id)",
    "last_users": "clicks.by(ad.id).last(user.id, n=9)",
    "top_users": "clicks.by(ad.id).top(user.id, n=9)",
    "last_country": "clicks.by(ad.id).last(context.country, n=9)",
    "last_events": "clicks.by(ad.id).last(event.id, n=9)",
    "who": "user.id",
}
BILLS = [
    "FROM spend ORDER BY ALL",
    "FROM performance ORDER BY ALL",
    "SELECT * EXCLUDE (decision_id, user_id) FROM charges ORDER BY ALL",
    "SELECT ad_id, type, count(*) FROM events GROUP BY ALL ORDER BY ALL",
]


def version_1(*decision):
    secret = hashlib.blake2b(KEY.encode(), person=b"adloom.key").digest()
    key_id = hashlib.blake2b(secret, digest_size=4, person=b"adloom.key-id").hexdigest()
    body = f"1.{key_id}.{urlsafe_b64encode(msgspec.msgpack.encode(decision)).decode().rstrip('=')}"
    mac = hashlib.blake2b(body.encode(), key=secret, digest_size=18, person=b"adloom.decision")
    return f"{body}.{urlsafe_b64encode(mac.digest()).decode()}"


def rows(sql, query):
    return sql.sql(query).fetchall()


def count(sql, view):
    return rows(sql, f"SELECT count(*) FROM {view}")[0][0]


def ask(pipeline, user_id, **more):
    fields = {"debug": True, "candidates": ["a"], "attributes": {"country": "de"}} | more
    return rank(pipeline, user_id=user_id, **fields)


def features(pipeline, user_id):
    return ask(pipeline, user_id)["ads"][0]["features"]


@pytest.fixture
def settings(tmp_path, real_kafka):
    (tmp_path / "adloom.toml").write_text(SETTINGS)
    write_features(tmp_path, **FEATURES)
    own = {
        "kafka.brokers": real_kafka,
        "kafka.prefix": f"test-{uuid.uuid4().hex[:8]}.",
        "kafka.partitions": 1,
    }
    settings = load_settings(tmp_path, own | {"auction.key": KEY})
    assert release_features(settings).ok
    yield settings
    delete_topics(settings.kafka)


@pytest.fixture
def sql(settings):
    """One connection, which must follow the files that erasure replaces."""
    with connect(settings) as connection:
        yield connection


def plant_history(settings):
    file, old = settings.path("history.jsonl"), now_ms() - DAY_MS
    events = [
        {"type": "click", "user_id": VICTIM, "ad_id": "a", "event_id": f"{VICTIM}:1", "timestamp": old},
        {"type": "click", "user_id": VICTIM, "ad_id": "a", "timestamp": old, "query": f"gift for {VICTIM}"},
        {"type": "click", "user_id": OTHER, "ad_id": "a", "timestamp": old, "attributes": {"via": VICTIM}},
        {"type": "click", "user_id": VICTIM, "ad_id": "a", "timestamp": "no time"},
    ]
    file.write_text("\n".join(map(json.dumps, events)))
    assert import_files(settings, "events", [file]).rows_refused == 1
    return file


def plant_traffic(settings, sql, client, pipeline):
    """Returns the victim's decisions, of which the first was charged and the last is not clicked yet."""
    cap = {"impressions": 50, "window": "1d"}
    client.send_ads({"ad_id": "a", "campaign_id": "c", "attributes": {"category": "x"}, "frequency_cap": cap})
    eventually(lambda: len(ask(pipeline, OTHER)["ads"]), 1)
    own = {"country": "de", "email": f"{VICTIM}@example.com", "friends": [VICTIM], "seen": {"by": VICTIM}}
    asked = [
        ask(pipeline, VICTIM, request_id=f"{VICTIM}-{number}", attributes=own, query=f"for {VICTIM}")
        for number in range(3)
    ]
    decisions = [result["ads"][0]["decision_id"] for result in asked]
    others = ask(pipeline, OTHER, attributes={"country": f"near {VICTIM}", "friends": [VICTIM]})
    assert ask(pipeline, VICTIM, slots=-1)["status"] == "invalid"
    old = [version_1(now_ms(), f"old-{number}", VICTIM, "a", "c", 1, "cpc", 7000) for number in range(2)]
    for decision_id in (*decisions[:2], others["ads"][0]["decision_id"], old[0]):
        client.send_events([{"type": type_, "decision_id": decision_id} for type_ in ("impression", "click")])
    client.send_events(
        [
            {
                "type": "conversion",
                "user_id": VICTIM,
                "ad_id": "a",
                "value": 9,
                "event_id": f"order/{VICTIM}",
            },
            {"type": "view", "ad_id": "another", "decision_id": old[1]},
            {"type": "view", "ad_id": "another", "decision_id": decisions[0]},
            {"type": "click", "user_id": VICTIM, "position": "refused"},
            {"type": "click", "decision_id": old[1], "position": "refused"},
            {"type": "click", "decision_id": decisions[0], "position": "refused"},
            {"type": "click", "user_id": OTHER, "position": "refused"},
        ]
    )
    sender = Sender(settings.kafka)
    sender.send(settings.kafka.topic_name("events"), f"\x00\x02{VICTIM}x".encode())
    sender.flush()
    eventually(lambda: (count(sql, "events"), count(sql, "dead_letters")), (14, 5))
    eventually(lambda: features(pipeline, VICTIM)["own_clicks"], 5)
    return decisions


def plant_unpersonalized(sql, client, pipeline):
    context = {"country": "de", "email": f"{SHY}@example.com"}
    result = ask(pipeline, SHY, personalize=False, attributes=context)
    assert result["user_id"] is None and result["ads"][0]["features"]["who"] is None
    assert ask(pipeline, SHY, personalize=False, slots=-1)["status"] == "invalid"
    event = {"user_id": SHY, "event_id": f"{SHY}-1", "attributes": context | {"by": SHY}}
    client.send_events(event | {"type": "click", "decision_id": result["ads"][0]["decision_id"]})
    eventually(lambda: count(sql, "charges WHERE user_id IS NULL AND status = 'charged'"), 1)


def test_a_planted_id_is_gone_from_every_file_and_does_not_come_back(settings, sql, tmp_path):
    storage, history = Storage(settings), plant_history(settings)

    def found():
        try:
            return places(traces(settings, VICTIM, beside=["x"]))
        except FileNotFoundError:  # a snapshot was pruned meanwhile
            return found()

    with Client(settings) as client, Pipeline(settings) as pipeline:
        decisions = plant_traffic(settings, sql, client, pipeline)
        plant_unpersonalized(sql, client, pipeline)
        eventually(lambda: features(pipeline, OTHER)["ad_clicks"], 3)
        ask(pipeline, OTHER, request_id="last")
        eventually(lambda: count(sql, "served_features WHERE request_id = 'last'"), 1)
        reached = tuple(pipeline.state()["positions"]["events"])
        eventually(lambda: [each.header.positions.events for each in read_snapshots(storage)][:1], [reached])
        keep_base(storage)
        stale = next(each.path for each in read_snapshots(storage) if each.is_base)
        backup = storage.read(stale)
        assert found() == {
            *("archive/events", "archive/results", "archive/retrievals", "archive/served_features"),
            *(
                "archive/dead_letters",
                "imports/events",
                "imports/refused",
                "snapshots/recent",
                "snapshots/base",
            ),
        }
        bills, spend = [rows(sql, each) for each in BILLS], pipeline.state()["spend"]
        others = features(pipeline, OTHER)
        assert count(sql, "charges WHERE status = 'repeated'") == 1

        assert count(sql, f"events WHERE user_id = '{VICTIM}'")
        receipt = forget(settings, [VICTIM, *(f"absent-{number}" for number in range(9_999))])
        assert not count(sql, f"events WHERE user_id = '{VICTIM}'")
        assert (receipt.users, receipt.problems) == (10_000, [])
        assert receipt.remains[0].until > now_ms() + 7 * DAY_MS and "log.events" in receipt.remains[0].where
        assert found() == set() and traces(settings, SHY) == set()
        assert [rows(sql, each) for each in BILLS] == bills
        assert count(sql, "dead_letters WHERE value IS NOT NULL") == 1

        eventually(lambda: ask(pipeline, VICTIM)["user_id"], None, timeout_s=10)
        eventually(lambda: next(read_snapshots(storage)).header.timestamp > receipt.time)
        assert metric(pipeline, "adloom_erasures_pending") == 0
        assert features(pipeline, VICTIM) == features(pipeline, None)
        after = features(pipeline, OTHER)
        changed = {name for name in others if after[name] != others[name]}
        assert changed == {
            "last_users",
            "top_users",
            "last_country",
            "last_events",
        } and VICTIM not in json.dumps(after)
        assert pipeline.state()["spend"] == spend

        # What was on its way: a click again, a repeat and a void. And the id is active again.
        late = [("click", decisions[0]), ("click", decisions[2]), ("void", decisions[0])]
        client.send_events([{"type": type_, "decision_id": id_} for type_, id_ in late])
        client.send_events({"type": "view", "user_id": VICTIM, "ad_id": "a", "event_id": f"{VICTIM}-new"})
        eventually(lambda: count(sql, "events"), 19)
        ((charged,),) = rows(sql, "SELECT sum(charged_micros) FROM spend")
        assert charged < spend["c"] and count(sql, "charges WHERE status = 'repeated'") == 2
        eventually(lambda: pipeline.state()["spend"], {"c": charged})
        live = features(pipeline, OTHER)

    assert import_files(settings, "events", [history]).rows_imported == 0
    assert found() == set()
    assert explain_request(settings, f"{VICTIM}-0", "a").stage == "erased"
    assert explain_request(settings, "last", "a").reproduced
    report = verify_features(settings)
    assert report.mismatches == 0 and report.erased >= 4 and report.requests
    record(settings, recording := tmp_path / "recording.jsonl")
    assert OTHER in recording.read_text() and VICTIM not in recording.read_text()

    # Kafka is read again into an archive that was lost, and the one snapshot is from a backup.
    shutil.rmtree(storage.locate("snapshots"))
    for dataset in ("events", "results", "dead_letters"):
        shutil.rmtree(storage.locate(f"archive/{dataset}"))
    storage.write(stale.replace("base", "recent"), backup)
    write_features(tmp_path, **FEATURES, new="clicks.by(user.id, ad.id).last(context.email)")
    assert release_features(settings).ok
    with Pipeline(settings) as pipeline:
        assert features(pipeline, OTHER).items() >= live.items()
        assert pipeline.state()["spend"] == {"c": charged}
        eventually(lambda: audit(Archive(storage)).problems, [])
    assert rows(sql, "SELECT sum(charged_micros) FROM spend") == [(charged,)]
    assert traces(settings, VICTIM, beside=["x", "a"]) == {stale.replace("base", "recent")}
    assert forget(settings).rewritten["snapshots"] == 1 and found() == set()
