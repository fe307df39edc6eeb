"""Clients that know of no broker that answers, until they are made anew."""

import asyncio
import json
import time

import pytest
from confluent_kafka import Consumer, KafkaError, Producer
from confluent_kafka.admin import AdminClient

from adloom.operators.answers import Stamp
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.requests import check_request
from adloom.storage.clock import now_ms
from adloom.streams.client import Client
from adloom.streams.kafka import producer as producer_module
from adloom.streams.kafka import reader as reader_module
from adloom.streams.kafka import sender as sender_module
from adloom.streams.kafka import stranded, topic_ids
from adloom.streams.kafka.outbox import Outbox
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import TopicAdmin
from adloom.streams.worker import publisher
from adloom.streams.worker.job import Job, Receipt
from tests.streams.worker.project import eventually

NO_BROKERS = json.dumps({"brokers": {"GroupCoordinator": {"source": "logical"}}})


@pytest.mark.parametrize("group", [None, "group"])
def test_a_reader_that_forgot_every_broker_goes_on_with_a_new_consumer(kafka_settings, group, monkeypatch):
    made, reports, values, events = [], [], [], []

    def consumer(config):
        """The first one's reports have no broker once a message has been read."""

        def report(text):
            reports.append(text)
            config["stats_cb"](NO_BROKERS if values and len(made) == 1 else text)

        made.append(Consumer(config | {"stats_cb": report}))
        return made[-1]

    def send(value):
        sender = Sender(kafka)
        sender.send(topic, value, key="key")
        sender.flush()

    def read():
        values.extend(message.value() for message in reader.poll(10, 0.05).messages)
        return values

    monkeypatch.setattr(stranded, "_REPORT_MS", 20)
    monkeypatch.setattr(reader_module, "Consumer", consumer)
    kafka, topic = kafka_settings.kafka, kafka_settings.kafka.topic_name("events")
    TopicAdmin(kafka).ensure([topic])
    with Reader(kafka, group=group, service=True) as reader:
        if group:
            reader.subscribe([topic], lambda _: events.append("got"), lambda *_: events.append("lost"))
        else:
            reader.assign_topic(topic)
        eventually(lambda: not read() and len(reports) > 3)
        assert len(made) == 1
        send(b"before")
        eventually(lambda: read() and len(made), 2)
        send(b"after")
        # The member had committed nothing.
        eventually(read, [b"before", b"before", b"after"] if group else [b"before", b"after"])
        assert events == (["got", "lost", "got"] if group else [])


def strand_producers(monkeypatch, module, count):
    """The first `count` that the module makes have no broker. Gives a list that grows with each one made."""
    made, lost = [], {"bootstrap.servers": "", "message.timeout.ms": 100, "log_level": 0}

    def producer(config):
        made.append(None)
        return Producer(config | (lost if len(made) <= count else {}))

    monkeypatch.setattr(module, "Producer", producer)
    return made


def written(kafka, topic):
    with Reader(kafka) as reader:
        reader.assign_topic(topic)
        return [message for batch in reader.read_until(reader.ends(reader.positions)) for message in batch]


def test_results_are_published_by_a_new_producer_once_the_old_one_times_out(kafka_settings, monkeypatch):
    kafka = kafka_settings.kafka

    async def publish():
        results = publisher.Publisher(kafka)
        request = check_request({}, "r", Attributes(), 10)
        results.publish(job := Job(request, 0, Receipt()), Stamp(0).refusal(request, "v", "error", "why"))
        async with asyncio.timeout(30):
            while not job.receipt.delivered:
                await asyncio.sleep(0.01)

    strand_producers(monkeypatch, producer_module, 3)
    TopicAdmin(kafka).ensure([topic := kafka.topic_name("results")])
    asyncio.run(publish())
    assert [message.key() for message in written(kafka, topic)] == [b"r"]


@pytest.mark.parametrize("timeout_s", [None, 10])
def test_an_outbox_sends_again_or_reports_what_its_old_producer_held(kafka_settings, monkeypatch, timeout_s):
    kafka, made = kafka_settings.kafka, strand_producers(monkeypatch, producer_module, 1)
    TopicAdmin(kafka).ensure([topic := kafka.topic_name("events")])

    async def send():
        """Until the producer is replaced, so that some messages are too young to time out."""
        outbox, held, sent_by = Outbox(kafka, timeout_s), [], []
        async with asyncio.timeout(30):
            while len(made) < 2:
                held.append(outbox.send(topic, b"%d" % len(held), "key"))
                sent_by.append(now_ms())
                await asyncio.sleep(0.01)
            errors = await asyncio.gather(*held)
            assert await outbox.send(topic, b"later", "key") is None
        assert len(outbox) == 0
        return errors, sent_by

    errors, sent_by = asyncio.run(send())
    *kept, last = written(kafka, topic)
    assert last.value() == b"later"
    if timeout_s:
        assert ({error.code() for error in errors}, kept) == ({KafkaError._MSG_TIMED_OUT}, [])
    else:
        assert not any(errors)
        assert [int(message.value()) for message in kept] == list(range(len(errors)))
        assert all(message.timestamp()[1] <= by for message, by in zip(kept, sent_by, strict=True))


def test_a_client_sends_again_after_a_failure(kafka_settings, monkeypatch):
    strand_producers(monkeypatch, sender_module, 1)
    with Client(kafka_settings) as client:
        with pytest.raises(AdloomError, match="timed out"):
            client.send_ads({"ad_id": "a"})
        assert client.send_ads({"ad_id": "b"}) == 1


def test_intake_watches_its_topics_with_a_new_admin_client(kafka_settings, real_kafka, monkeypatch):
    kafka, made = kafka_settings.kafka, []

    def admin(config):
        made.append(None)
        return AdminClient(config | ({"bootstrap.servers": "", "log_level": 0} if len(made) == 1 else {}))

    monkeypatch.setattr(stranded, "_REPORT_MS", 100)
    monkeypatch.setattr(topic_ids, "AdminClient", admin)
    TopicAdmin(kafka).ensure([topic := kafka.topic_name("events")])
    watch = topic_ids.TopicWatch(kafka, {topic: "the id of an earlier topic"})
    with pytest.raises(AdloomError, match="made again"):
        for _ in range(3000):
            watch.poll()
            time.sleep(0.01)
    assert len(made) == 2
