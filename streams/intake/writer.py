"""A transactional producer: output and input offsets are committed together or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.schemas.threads import in_daemon_thread
from adloom.streams.kafka.config import QUEUE_KIB, compression_if_asked, producer_config
from adloom.streams.kafka.errors import unwrapped_errors
from adloom.streams.kafka.reader import Offsets, as_list

_TIMEOUT_S = 10.0
_ABORT_TIMEOUT_S = 1.0


class Writer:
    """A named transactional producer. Opening one fences the name's last one and ends its transaction."""

    def __init__(self, kafka: KafkaSettings, name: str) -> None:
        own: dict[str, Any] = {"transactional.id": kafka.prefix + name, "delivery.report.only.error": False}
        own["queue.buffering.max.kbytes"] = QUEUE_KIB
        self._producer = Producer(producer_config(kafka, own | compression_if_asked(kafka)))
        # With no connection yet, the search for the coordinator would first sleep for half a second.
        self._producer.list_topics(kafka.topic_name("log.identity"), _TIMEOUT_S)
        self._producer.init_transactions(_TIMEOUT_S)

    @contextmanager
    def transaction(self, offsets: Offsets, group_metadata: Any) -> Iterator[None]:
        """Commit what the block sends, with `offsets`. After any error the writer must not be used again."""
        try:
            self._producer.begin_transaction()
            yield
            self._send_offsets(offsets, group_metadata)
            self._producer.commit_transaction(_TIMEOUT_S)
        except BaseException:
            # Only a courtesy to waiting readers: the next writer of this name settles it in any case.
            with suppress(KafkaException), unwrapped_errors():
                self._producer.abort_transaction(_ABORT_TIMEOUT_S)
            raise

    def _send_offsets(self, offsets: Offsets, group_metadata: Any) -> None:
        """Add the offsets to the transaction, in a thread that can be left behind.

        After the group's coordinator has left the cluster, librdkafka can outwait any timeout here
        (github.com/confluentinc/librdkafka/issues/5511).
        """
        call = self._producer.send_offsets_to_transaction
        try:
            in_daemon_thread(call, as_list(offsets), group_metadata, _TIMEOUT_S).result(_TIMEOUT_S)
        except TimeoutError:
            silent = KafkaError(KafkaError._TIMED_OUT, "The group's coordinator is silent")
            raise KafkaException(silent) from None

    def send(self, topic: str, value: bytes, **options: Any) -> None:
        while True:
            try:
                return self._producer.produce(topic, value, **options)
            except BufferError:
                self._producer.poll(0.01)

    def send_and_wait(self, topic: str, values: Sequence[bytes], **options: Any) -> list[int]:
        """Send records to one partition, and return their offsets."""
        reports: list[tuple[Any, Any]] = []
        for value in values:
            self.send(topic, value, on_delivery=lambda *report: reports.append(report), **options)
        while len(reports) < len(values):  # delivery times out with the transaction
            self._producer.flush(_TIMEOUT_S)
        for error, _ in reports:
            if error:
                raise KafkaException(error)
        return sorted(message.offset() for _, message in reports)
