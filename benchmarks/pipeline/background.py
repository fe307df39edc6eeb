"""Two programs that run beside the timed requests, each in a process of its own.

python -m benchmarks.pipeline.background events BROKERS TOPIC FILE RATE
python -m benchmarks.pipeline.background echo BROKERS FROM TO
"""

import sys
import time
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, Producer

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import consumer_config, producer_config
from adloom.streams.kafka.sender import Sender
from adloom.streams.local.processes import Child


def start(*arguments: str, **options: Any) -> Child:
    command = [sys.executable, "-m", "benchmarks.pipeline.background", *arguments]
    return Child(command, cwd=Path(__file__).parents[2], **options)


def events(kafka: KafkaSettings, topic: str, file: str, rate: str) -> None:
    """Says that it is ready, then sends the file's events at `rate` a second."""
    lines = Path(file).read_bytes().splitlines()
    sender, sent = Sender(kafka), 0
    print("ready", flush=True)
    started = time.monotonic()
    while sent < len(lines):
        due = int((time.monotonic() - started) * float(rate))
        for line in lines[sent:due]:
            sender.send(topic, line)
        sent = due
        time.sleep(0.01)
    sender.flush()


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
