"""A pipeline on real Kafka that a test need not sleep for."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from confluent_kafka import ConsumerGroupTopicPartitions
from confluent_kafka.admin import OffsetSpec

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import project_definitions
from adloom.storage.releases import Releases
from adloom.streams.client import Client
from adloom.streams.kafka.reader import Offsets, Partition, Reader, place
from adloom.streams.kafka.topics import TopicAdmin
from adloom.streams.local.pipeline import Pipeline


class SettlingClient(Client):
    """A client whose `rank` first waits until the worker has folded everything that was sent."""

    def __init__(self, settings: Settings, worker: Pipeline) -> None:
        super().__init__(settings)
        self._worker = worker

    def rank(
        self, request: Mapping[str, Any] | None = None, /, *, timeout: float = 30, **fields: Any
    ) -> dict[str, Any]:
        self.settle(timeout)
        return super().rank(request, timeout=timeout, **fields)

    def settle(self, timeout: float = 30) -> None:
        """Follow the messages through intake's two steps and into the worker."""
        topics, deadline = self._admin.topics, time.monotonic() + timeout

        def wait(progress: Callable[[], Offsets], ends: Offsets) -> None:
            while behind := _behind(progress(), ends):
                if time.monotonic() > deadline:
                    raise AdloomError(f"{min(behind)[0]} was not taken in within {timeout:g} s; see the log.")
                time.sleep(0.02)

        wait(self._committed, self._ends(topics.ads, topics.campaigns, topics.events))
        wait(self._committed, self._ends(topics.log_staged))
        wait(self._folded, self._last_records(self._ends(topics.log_catalog, topics.log_events)))

    def _ends(self, *topics: str) -> Offsets:
        return self._admin.offsets(self._admin.describe(topics), OffsetSpec.latest())

    def _last_records(self, ends: Offsets) -> Offsets:
        """A worker's position stops after a partition's last record, short of the markers that follow it."""
        records = self._folded()
        with Reader(self._kafka) as reader:
            reader.assign({partition: records.get(partition, 0) for partition in _behind(records, ends)})
            for messages in reader.read_until(ends):
                records |= {place(message): (message.offset() or 0) + 1 for message in messages}
        return records

    def _committed(self) -> Offsets:
        admin, reached = self._admin.admin, Offsets()
        for group in admin.list_consumer_groups().result().valid:
            if group.group_id.startswith(self._kafka.prefix):
                (answer,) = admin.list_consumer_group_offsets(
                    [ConsumerGroupTopicPartitions(group.group_id)]
                ).values()
                for held in answer.result().topic_partitions:
                    key = held.topic, held.partition
                    reached[key] = max(reached.get(key, 0), held.offset)
        return reached

    def _folded(self) -> Offsets:
        topics, positions = self._admin.topics, self._worker.state()["positions"]
        events = {(topics.log_events, partition): at for partition, at in enumerate(positions["events"])}
        return events | {(topics.log_catalog, 0): positions["catalog"]}


@contextmanager
def running_pipeline(settings: Settings) -> Iterator[SettlingClient]:
    """Release the features as written and run the pipeline. Afterwards its topics are deleted."""
    graphs = {}
    for definition in project_definitions(settings):
        if definition.graph is None:
            raise AdloomError(definition.error)
        graphs[definition.name] = definition.graph.to_json()
    Releases(Storage(settings)).publish("features", graphs)
    cluster = TopicAdmin(settings.kafka)
    try:
        with Pipeline(settings) as pipeline, SettlingClient(settings, pipeline) as client:
            yield client
    finally:
        if made := list(cluster.describe(list(cluster.topics))):
            for deletion in cluster.admin.delete_topics(made).values():
                deletion.result()


def _behind(offsets: Offsets, ends: Offsets) -> list[Partition]:
    return [partition for partition, end in ends.items() if offsets.get(partition, 0) < end]
