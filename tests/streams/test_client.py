import json
import threading
from datetime import UTC, datetime
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from adloom.schemas.errors import AdloomError, UsageError
from adloom.streams.client import Client
from adloom.streams.console import consume
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import TopicAdmin


def read(settings, topic, count):
    return [json.loads(line) for line in islice(consume(settings.kafka, topic, True, 30), count)]


def publish_results(settings, *results):
    topic = settings.kafka.topic_name("results")
    TopicAdmin(settings.kafka).ensure([topic])
    sender = Sender(settings.kafka)
    for result in results:
        sender.send(topic, json.dumps(result).encode(), key="one partition")
    sender.flush()


def with_client_settings(settings, client):
    return settings.model_copy(update={"kafka": settings.kafka.model_copy(update={"client": client})})


def test_dicts_and_tables_become_the_same_json(kafka_settings):
    moment = datetime(2026, 1, 1, 12, tzinfo=UTC)
    ad = {"ad_id": 2**53 + 1, "timestamp": moment, "attributes": {"vector": [0.5, 1.0]}}
    with Client(kafka_settings) as client:
        assert client.send_ads(ad) == 1
        assert client.send_ads(pa.Table.from_pylist([ad])) == 1
        assert client.send_ads(iter([ad | {"attributes": {"vector": np.array([0.5, 1.0])}}])) == 1
    assert read(kafka_settings, "ads", 3) == [ad | {"timestamp": "2026-01-01T12:00:00Z"}] * 3


def test_a_full_queue_loses_nothing(kafka_settings):
    settings = with_client_settings(kafka_settings, {"queue.buffering.max.messages": "5"})
    Client(settings).send_events({"type": "click", "user_id": "u", "value": n} for n in range(200))
    assert [event["value"] for event in read(settings, "events", 200)] == list(range(200))


def test_a_message_that_the_broker_refuses_is_an_error(kafka_settings, real_kafka):
    huge = {"ad_id": "a", "attributes": {"text": np.random.default_rng(0).bytes(1_500_000).hex()}}
    with Client(kafka_settings) as client:
        with pytest.raises(AdloomError, match=r"1 message to .*ads.*smaller"):
            client.send_ads(huge)
        assert client.send_ads({"ad_id": "b"}) == 1


def test_a_value_with_no_json_form_is_placed(kafka_settings):
    with pytest.raises(UsageError, match=r"events\[1\]"):
        Client(kafka_settings).send_events([{"type": "click"}, {"type": object()}])


def test_rank_returns_its_own_fresh_result(kafka_settings):
    publish_results(kafka_settings, {"request_id": "7", "answer": "stale"})

    def answer():
        (request,) = read(kafka_settings, "requests", 1)
        publish_results(
            kafka_settings, {"request_id": "8"}, [], {"request_id": "7", "answer": request["user_id"]}
        )

    worker = threading.Thread(target=answer)
    worker.start()
    with Client(kafka_settings) as client:
        assert client.rank({"request_id": 7}, user_id="u")["answer"] == "u"
        with pytest.raises(AdloomError, match="adloom run"):
            client.rank(request_id=7, timeout=0.2)
    worker.join()


def test_results_start_with_the_client_and_go_on_between_calls(kafka_settings):
    publish_results(kafka_settings, {"n": 0})
    with Client(kafka_settings) as client:
        publish_results(kafka_settings, {"n": 1}, {"n": 2})
        assert next(client.results(timeout=30)) == {"n": 1}
        assert next(client.results(timeout=30)) == {"n": 2}
        assert list(client.results(timeout=0.2)) == []
        assert next(client.results(from_beginning=True, timeout=30)) == {"n": 0}
