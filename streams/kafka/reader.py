"""Reading one topic from chosen offsets, with no group and nothing committed."""

import math
import time
from collections.abc import Mapping
from typing import Self

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaError, Message, TopicPartition

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S, consumer_config
from adloom.streams.kafka.connection import check_connection
from adloom.streams.kafka.errors import await_leaders, explain, kafka_errors


class TopicReader:
    """Reads committed messages from every partition of a topic, once `seek` has said where from."""

    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self.topic = topic
        self._kafka = kafka
        self._lost_brokers = False
        self._behind: set[int] = set()  # partitions whose end has not been reached since the seek
        own = {"auto.offset.reset": "earliest", "enable.partition.eof": True, "error_cb": self._note_error}
        self._consumer = Consumer(consumer_config(kafka, own=own))
        with kafka_errors(f"find the topic {topic}"):
            found = self._consumer.list_topics(topic, timeout=REQUEST_TIMEOUT_S).topics[topic]
        if found.error:
            self.close()
            raise explain(f"read {topic}", found.error)
        self.partitions = sorted(found.partitions)

    def ends(self) -> dict[int, int]:
        """The offset of each partition's next message."""
        latest = [TopicPartition(self.topic, partition, OFFSET_END) for partition in self.partitions]
        found = await_leaders(
            f"find the end of {self.topic}",
            lambda: self._consumer.offsets_for_times(latest, timeout=REQUEST_TIMEOUT_S),
        )
        return {end.partition: end.offset for end in found}

    def seek(self, offsets: Mapping[int, int]) -> None:
        """Reads on from these offsets, and from the beginning of any partition that is left out."""
        self._behind = set(self.partitions)
        self._consumer.assign(
            [TopicPartition(self.topic, p, offsets.get(p, OFFSET_BEGINNING)) for p in self.partitions]
        )

    def read(self, timeout_s: float | None = None) -> Message | None:
        """The next message, or None if none comes in time. Raises if the brokers are gone.

        Messages that are already in the topic are waited for, however short the timeout.
        """
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        while True:
            left_s = deadline + (REQUEST_TIMEOUT_S if self._behind else 0) - time.monotonic()
            message = self._consumer.poll(min(0.5, max(0, left_s)))
            if message is None:
                if self._lost_brokers:
                    self._lost_brokers = False
                    check_connection(self._kafka)
                if left_s <= 0:
                    return None
            elif (error := message.error()) is None:
                return message
            elif error.code() == KafkaError._PARTITION_EOF:
                self._behind.discard(message.partition())
            else:
                raise explain(f"read {self.topic}", error)

    def close(self) -> None:
        self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note_error(self, error: KafkaError) -> None:
        self._lost_brokers |= error.code() == KafkaError._ALL_BROKERS_DOWN
