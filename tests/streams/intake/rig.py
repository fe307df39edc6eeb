"""An intake on the test broker, and ways to feed it and read what it wrote."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
from confluent_kafka import Producer

from adloom.schemas.codecs.log import decode_batch
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.streams.intake import run_intake
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.reader import (
    Reader,
)
from adloom.streams.kafka.topics import Topics, ensure_topics

PATIENCE_S = 120


def eventually(look, what="the condition"):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := look()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}"
        time.sleep(0.1)
    return found


class Rig:
    def __init__(self, settings, **changes):
        fields = settings.model_dump() | changes
        fields["intake"] = {"archive": {"flush_interval": "200ms"}, "linger_ms": 20} | changes.get(
            "intake", {}
        )
        self.settings = type(settings).model_validate(fields)
        self.identity = ensure_topics(self.settings)
        self.topics = Topics.of(self.settings.kafka)
        self.archive = Archive(Storage(self.settings))
        self._producer = Producer(producer_config(self.settings.kafka))

    def send(self, topic, *values, **options):
        for value in values:
            data = json.dumps(value).encode() if isinstance(value, dict) else value
            self._producer.produce(self.topics.named(topic), data, **options)
        assert self._producer.flush(PATIENCE_S) == 0

    @contextmanager
    def intake(self, wait=True):
        stop, ready = threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run_intake, self.settings, stop, ready)
            try:
                eventually(lambda: not wait or ready.is_set() or running.done(), "intake to start")
                yield running
            finally:
                stop.set()
                running.result()

    def messages(self, topic):
        """All that is committed to the topic now, by partition and offset."""
        name = self.topics.named(topic)
        with Reader(self.settings.kafka) as reader:
            reader.assign_topic(name)
            found = [each for batch in reader.read_until(reader.ends(reader.positions)) for each in batch]
        return sorted(found, key=lambda message: (message.partition(), message.offset()))

    def values(self, topic):
        return [json.loads(message.value()) for message in self.messages(topic)]

    def logged(self, topic="log.events"):
        return [
            row | {"partition": message.partition(), "offset": message.offset(), "row": number}
            for message in self.messages(topic)
            for number, row in enumerate(decode_batch(message.value())[1].to_pylist())
        ]

    def archived(self, dataset="events"):
        tables = (t for p in self.archive.partitions(dataset) for t in self.archive.read(dataset, p))
        return [row for table in tables for row in pa.Table.to_pylist(table)]

    def wait_for(self, count, dataset="events"):
        """The archive's rows, once it has that many."""
        return eventually(
            lambda: len(rows := self.archived(dataset)) >= count and rows, f"{count} rows of {dataset}"
        )


def click(event_id, user="u", **fields):
    return {"type": "click", "event_id": event_id, "user_id": user, **fields}
