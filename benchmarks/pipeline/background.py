"""Two programs that run beside the timed requests, each in a process of its own.

python -m benchmarks.pipeline.background events BROKERS TOPIC FILE RATE
python -m benchmarks.pipeline.background echo BROKERS FROM TO
"""

import sys
import time
from pathlib import Path

from confluent_kafka import Consumer, Producer

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import consumer_config, producer_config
from adloom.streams.kafka.sender import Sender


def events(kafka: KafkaSettings, topic: str, file: str, rate: str) -> None:
    """Sends the file's events round and round, each time with a new id, at `rate` a second."""
    bodies = [line[1:] for line in Path(file).read_bytes().splitlines()]
    sender, started, sent = Sender(kafka), time.monotonic(), 0
    while True:
        due = int((time.monotonic() - started) * float(rate))
        for number in range(sent, due):
            sender.send(topic, b'{"event_id":"live-%d",%b' % (number, bodies[number % len(bodies)]))
        sent = due
        time.sleep(0.01)


def echo(kafka: KafkaSettings, source: str, sink: str) -> None:
    """The least that a reply through Kafka can cost."""
    consumer, producer = (
        Consumer(consumer_config(kafka, "echo")),
        Producer(producer_config(kafka, {"linger.ms": 0})),
    )
    consumer.subscribe([source])
    while True:
        if (message := consumer.poll(1)) is not None and not message.error():
            producer.produce(sink, message.value(), message.key())
            producer.poll(0)


if __name__ == "__main__":
    program, brokers, *arguments = sys.argv[1:]
    {"events": events, "echo": echo}[program](KafkaSettings(brokers=brokers), *arguments)
