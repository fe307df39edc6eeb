import json

import pytest
from confluent_kafka import Producer

from adloom.schemas.requests import MAX_REQUEST_BYTES
from adloom.storage.clock import now_ms
from adloom.streams.client import Client
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.reader import (
    Reader,
)
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import Topics
from tests.streams.worker.project import clicks, eventually, metric, post, rank, served, small_project


@pytest.fixture(scope="module")
def settings(tmp_path_factory, brokers):
    with small_project(tmp_path_factory.mktemp("serving"), brokers, rank_on=["like"]) as settings:
        yield settings


@pytest.fixture
def client(settings, pipeline):
    with Client(settings) as client:
        yield client


def test_an_ad_is_created_edited_paused_and_deleted(settings, pipeline, client):
    def shown(country):
        return served(pipeline, candidates=["b"], attributes={"country": country})

    client.send_ads({"ad_id": "b", "targeting": {"attribute": "country", "in": ["DE"]}})
    eventually(lambda: (shown("DE"), shown("FR")), (["b"], []))
    client.send_ads({"ad_id": "b", "targeting": {"attribute": "country", "in": ["FR"]}})
    eventually(lambda: (shown("DE"), shown("FR")), ([], ["b"]))
    client.send_ads({"ad_id": "b", "status": "paused"})
    eventually(lambda: shown("FR"), [])
    client.send_ads({"ad_id": "b"})
    eventually(lambda: shown("FR"), ["b"])
    sender = Sender(settings.kafka)
    sender.send(Topics.of(settings.kafka).ads, None, key="b")
    sender.flush()
    eventually(lambda: shown("FR"), [])


def test_http_answers_as_the_topic_does_and_both_are_published(settings, pipeline, client):
    def plain(result):
        return [{k: v for k, v in ad.items() if k != "decision_id"} for ad in result["ads"]], result["counts"]

    by_topic = client.rank(request_id="by-topic", user_id="u", candidates=["a"])
    by_http = rank(pipeline, request_id="by-http", user_id="u", candidates=["a"])
    assert (by_topic["status"], by_topic["model_version"]) == ("ok", "baseline")
    assert plain(by_http) == plain(by_topic)
    assert (
        next(result for result in client.results(timeout=30) if result["request_id"] == "by-http") == by_http
    )

    with Reader(settings.kafka) as reader:
        reader.assign_topic(Topics.of(settings.kafka).retrievals)
        messages = (json.loads(each.value()) for batch in iter(lambda: reader.wait(30), []) for each in batch)
        retrieval = next(message for message in messages if message["request_id"] == "by-topic")
    assert retrieval["ads"] == [{"ad_id": "a", "score": by_topic["ads"][0]["retrieval_score"]}]


def test_rank_on_gives_one_result_that_has_seen_the_event(client):
    client.send_events(
        [*clicks("fan", 3), {"type": "like", "user_id": "fan", "ad_id": "a", "event_id": "like"}]
    )
    result = next(result for result in client.results(timeout=60) if result["user_id"] == "fan")
    after = result["request"]["after"]
    assert result["status"] == "ok"
    assert result["positions"]["events"][after["partition"]] > after["offset"]
    assert client.rank(user_id="fan", debug=True)["ads"][0]["features"] == {"user_clicks": 3}


def test_bad_and_late_requests_are_answered_too(settings, client):
    topic = Topics.of(settings.kafka).requests
    producer = Producer(producer_config(settings.kafka))
    producer.produce(topic, b"\xff\xfe")
    producer.produce(topic, b'{"request_id": "negative", "slots": -1}')
    producer.produce(topic, b'{"request_id": "nowhere", "after": {"partition": 99, "offset": 0}}')
    producer.produce(topic, b'{"request_id": "late"}', timestamp=now_ms() - 60_000)
    producer.produce(topic, b'{"request_id": "fine"}')
    assert producer.flush(30) == 0

    results = client.results(timeout=30)
    statuses = {result["request_id"]: result["status"] for _, result in zip(range(5), results, strict=False)}
    named = [statuses.pop(name) for name in ("negative", "nowhere", "late", "fine")]
    assert named == ["invalid", "invalid", "expired", "ok"]
    assert list(statuses.values()) == ["invalid"]


def test_http_refuses_what_is_wrong_or_too_large(pipeline):
    status, result = post(f"{pipeline.url}/rank", {"slots": "many"})
    assert (status, result["status"]) == (400, "invalid")
    assert post(f"{pipeline.url}/rank", b" " * (MAX_REQUEST_BYTES + 1))[0] == 413


def test_a_request_with_no_time_left_is_refused_and_counted(settings, pipeline):
    assert rank(pipeline, timeout_ms=60_000)["status"] == "ok"
    assert post(f"{pipeline.url}/rank", {"timeout_ms": -1})[0] == 400
    before = metric(pipeline, "adloom_refusals_total", reason="deadline")
    status, result = post(f"{pipeline.url}/rank", {"timeout_ms": 1, "after": {"partition": 0, "offset": 999}})
    assert (status, result["status"]) == (503, "expired")
    assert metric(pipeline, "adloom_refusals_total", reason="deadline") == before + 1


def test_metrics_compare_predicted_with_observed_clicks(pipeline, client):
    (ad,) = rank(pipeline, user_id="viewer", candidates=["a"])["ads"]
    echo = {"user_id": "viewer", "ad_id": "a", "decision_id": ad["decision_id"]}
    client.send_events([{"type": "impression", **echo}, {"type": "click", **echo}, {"type": "click"}])
    eventually(lambda: metric(pipeline, "adloom_observed_clicks_total"), 1)
    assert metric(pipeline, "adloom_predicted_clicks_total") == pytest.approx(ad["p_click"])
    assert metric(pipeline, "adloom_stage_seconds_count", stage="retrieval") > 0
    eventually(lambda: metric(pipeline, "adloom_dead_letters_total"), 1)
