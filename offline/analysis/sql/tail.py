"""The log's tail: what Kafka holds beyond the archive."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Message

from adloom.schemas.decisions import Signer
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList, scrubbed
from adloom.streams.kafka.archive_rows import datasets_by_topic, record_rows
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.topics import TopicAdmin, Topics

# One query asks for a dataset many times, and should not wait for Kafka each time.
_FRESH_S = 1.0
_MAX_BYTES = 1 << 30


class Tail:
    """The rows of each dataset that are in Kafka and not yet in the archive."""

    def __init__(self, settings: Settings) -> None:
        self._cluster = TopicAdmin(settings.kafka)
        self._kafka = settings.kafka
        self._erasures = ErasureList(Storage(settings), Signer.from_settings(settings))
        self._topics = datasets_by_topic(Topics.of(settings.kafka))
        self._read: dict[str, tuple[float, list[pa.Table]]] = {}

    def rows(self, dataset: str, archived: Mapping[int, int]) -> Iterator[pa.Table]:
        """The dataset's rows from each partition's `archived` offset on."""
        if dataset not in self._read or time.monotonic() - self._read[dataset][0] > _FRESH_S:
            tables = list(self._fetch(dataset, archived))
            self._read[dataset] = time.monotonic(), tables
        for table in self._read[dataset][1]:
            table = scrubbed(dataset, table, self._erasures.recent())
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
        if not self._cluster.describe([topic]):
            return
        with Reader(self._kafka) as reader:
            ends = reader.ends(reader.partitions(topic))
            reader.assign_topic(topic, {(topic, partition): start for partition, start in starts.items()})
            for messages in reader.read_until(ends):
                yield from messages
