"""Clients that know of no broker that answers, until they are made anew."""

import asyncio
import json

import pytest
from confluent_kafka import Consumer, Producer

from adloom.operators.answers import Stamp
from adloom.schemas.attributes import Attributes
from adloom.schemas.requests import check_request
from adloom.streams.kafka import reader as reader_module
from adloom.streams.kafka import stranded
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


def test_results_are_published_by_a_new_producer_once_the_old_one_times_out(kafka_settings, monkeypatch):
    kafka, made = kafka_settings.kafka, []

    def producer(config):
        lost = {"bootstrap.servers": "", "message.timeout.ms": 100, "log_level": 0}
        made.append(Producer(config | (lost if len(made) < 3 else {})))
        return made[-1]

    async def publish():
        results = publisher.Publisher(kafka)
        request = check_request({}, "r", Attributes(), 10)
        results.publish(job := Job(request, 0, Receipt()), Stamp(0).refusal(request, "v", "error", "why"))
        async with asyncio.timeout(30):
            while not job.receipt.delivered:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(publisher, "Producer", producer)
    TopicAdmin(kafka).ensure([topic := kafka.topic_name("results")])
    asyncio.run(publish())
    with Reader(kafka) as reader:
        reader.assign_topic(topic)
        assert [message.key() for message in reader.wait(10)] == [b"r"]
