"""What Kafka holds beyond the archive."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Message

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.streams.intake.assignment import as_list, find_offsets, open_reader, read_batch
from adloom.streams.kafka.archive_rows import datasets_by_topic, record_rows
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S
from adloom.streams.kafka.connection import check_connection
from adloom.streams.kafka.errors import await_leaders, kafka_errors
from adloom.streams.kafka.topics import Topics

# One query asks for a dataset many times, and should not wait for Kafka each time.
_FRESH_S = 1.0
_MAX_BYTES = 1 << 30


class Tail:
    def __init__(self, settings: Settings) -> None:
        check_connection(settings.kafka)
        self._kafka = settings.kafka
        self._topics = datasets_by_topic(Topics.of(settings.kafka))
        self._read: dict[str, tuple[float, list[pa.Table]]] = {}

    def rows(self, dataset: str, archived: Mapping[int, int]) -> Iterator[pa.Table]:
        """The dataset's rows from each partition's `archived` offset on."""
        if dataset not in self._read or time.monotonic() - self._read[dataset][0] > _FRESH_S:
            tables = list(self._fetch(dataset, archived))
            self._read[dataset] = time.monotonic(), tables
        for table in self._read[dataset][1]:
            yield table.filter(pc.field("offset") >= archived.get(table["partition"][0].as_py(), 0))

    def _fetch(self, dataset: str, archived: Mapping[int, int]) -> Iterator[pa.Table]:
        topic = next(topic for topic, datasets in self._topics.items() if dataset in datasets)
        by_partition: dict[int | None, list[Message]] = defaultdict(list)
        size = 0
        for message in self._messages(topic, archived):
            by_partition[message.partition()].append(message)
            if (size := size + len(message)) > _MAX_BYTES:
                raise AdloomError(
                    f"over 1 GiB of {topic} is not archived; let intake catch up, or drop --live."
                )
        for messages in by_partition.values():
            yield from (
                table for name, table in record_rows(self._topics[topic], messages) if name == dataset
            )

    def _messages(self, topic: str, starts: Mapping[int, int]) -> Iterator[Message]:
        """Up to where the topic ends now. One that does not exist yet has none."""
        reader = open_reader(self._kafka, {"auto.offset.reset": "earliest"})
        with closing(reader), kafka_errors(f"read {topic}"):
            found = reader.list_topics(topic, timeout=REQUEST_TIMEOUT_S).topics[topic]
            latest = {(topic, partition): OFFSET_END for partition in found.partitions}
            ends = await_leaders(f"find the end of {topic}", lambda: find_offsets(reader, latest))
            behind = {place: end for place, end in ends.items() if starts.get(place[1], 0) < end}
            reader.assign(as_list({place: starts.get(place[1], OFFSET_BEGINNING) for place in behind}))
            heard = time.monotonic()
            while behind:
                batch = read_batch(reader, 1000, 0.05)
                yield from batch.messages
                behind = {place: end for place, end in behind.items() if batch.offsets.get(place, -1) < end}
                if batch.offsets:
                    heard = time.monotonic()
                elif time.monotonic() - heard > REQUEST_TIMEOUT_S:
                    raise AdloomError(f"Kafka sends nothing of {topic}; check it with `adloom status`.")
