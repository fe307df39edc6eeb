import json
import math
import time

import pytest
from confluent_kafka import Producer

from adloom.schemas.errors import AdloomError
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.topics import ensure_topics
from adloom.streams.playback.recorder import Span, record, send_recording
from adloom.streams.playback.recording import read_recording
from tests.archives import MINUTE, T


@pytest.fixture
def settings(kafka_settings, real_kafka):
    ensure_topics(kafka_settings)
    return kafka_settings


def recorded(settings, folder, name="taken.jsonl", **options):
    counts = record(settings, folder / name, **options)
    messages = list(read_recording(folder / name))
    assert sum(counts.values()) == len(messages)
    return messages


def test_topics_are_merged_by_arrival_and_cut_by_time_or_offset(settings, tmp_path):
    start = int(time.time() * 1000) - MINUTE
    sent = [
        ("ads", 1, b'{"ad_id": "a"}', 0),
        ("events", 0, b"\xff\xfe", 1),
        ("events", 1, b"", 2),
        ("requests", 0, b"{}", 2),
        ("ads", 0, None, 3),
        ("events", 0, b'{"type": "click"}', 4),
    ]
    # In a transaction, so that each partition ends with a marker.
    producer = Producer(producer_config(settings.kafka, {"transactional.id": settings.kafka.prefix}))
    producer.init_transactions()
    producer.begin_transaction()
    for topic, partition, value, second in sent:
        name = settings.kafka.topic_name(topic)
        producer.produce(name, value, b"k", partition=partition, timestamp=start + 1000 * second)
    producer.commit_transaction()

    def taken(**options):
        return [(m.topic, m.value, m.arrived_at) for m in recorded(settings, tmp_path, **options)]

    everything = [(topic, value, start + 1000 * second) for topic, _, value, second in sent]
    assert taken(name="all.jsonl.gz") == everything
    assert taken(span=Span(since=start + 2000, until=start + 4000)) == everything[2:5]
    assert taken(topics=["events"], span=Span(from_offset=1)) == everything[5:]
    assert taken(topics=["events"], span=Span(to_offset=1)) == everything[1:3]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.jsonl.gz", "taken.jsonl"]


def test_requests_that_came_by_http_are_taken_from_their_results(settings, tmp_path):
    producer = Producer(producer_config(settings.kafka))
    for value in (b'{"request_id": 7}', b"{}"):
        producer.produce(settings.kafka.topic_name("requests"), value, partition=0)
    for request_id, request in {
        "7": {},
        "request-0-1": {},
        "event:e": {"after": {}},
        "web": {"slots": 3},
    }.items():
        result = {"request_id": request_id, "status": "ok", "request": request, "timestamp": 4 * 10**12}
        producer.produce(settings.kafka.topic_name("results"), json.dumps(result).encode())
    producer.flush()
    messages = recorded(settings, tmp_path)
    requests = [json.loads(message.value) for message in messages]
    assert requests == [{"request_id": 7}, {}, {"slots": 3, "request_id": "web"}]
    assert messages[-1].arrived_at == 4 * 10**12


def write(file, *lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


@pytest.mark.parametrize(("speed", "least_gap_ms"), [(math.inf, 0), (2000, 250)])
def test_sending_moves_all_times_to_now_by_one_amount(settings, tmp_path, speed, least_gap_ms):
    ad = {"ad_id": 9007199254740993, "timestamp": T - 9000 * MINUTE, "ends_at": "2026-01-01T13:00:00Z"}
    file = write(
        tmp_path / "old.jsonl",
        {"topic": "ads", "value": ad},
        {"topic": "events", "key": "u", "value": {"timestamp": T}},
        {"topic": "events", "key": "u", "value": {"timestamp": T + 10 * MINUTE}},
        {"topic": "requests", "value": {"user_id": "u", "after": {"partition": 0, "offset": 99}}},
    )
    began = time.time() * 1000
    assert send_recording(settings, file, speed) == {"ads": 1, "campaigns": 0, "events": 2, "requests": 1}
    messages = recorded(settings, tmp_path)
    new_ad, first, second, request = (json.loads(message.value) for message in messages)
    shift = first["timestamp"] - T
    assert new_ad == ad | {"timestamp": ad["timestamp"] + shift, "ends_at": T + 60 * MINUTE + shift}
    assert began - 1 <= second["timestamp"] == T + 10 * MINUTE + shift <= messages[2].arrived_at + 2
    assert messages[2].arrived_at - began >= least_gap_ms
    assert request == {"user_id": "u"}


def test_nothing_is_sent_from_a_recording_with_a_bad_line(settings, tmp_path):
    file = write(tmp_path / "old.jsonl", {"topic": "ads", "value": {"ad_id": "a"}}, {"ad_id": "b"})
    with pytest.raises(AdloomError, match="line 2"):
        send_recording(settings, file)
    assert recorded(settings, tmp_path) == []
