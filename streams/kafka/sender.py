"""Sending messages, and learning of any that Kafka refused."""

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.errors import explain, kafka_errors


class Sender:
    """A producer that loses nothing silently: it waits when its queue is full, and `flush` reports."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self._failures = 0
        self._first_failure: tuple[str | None, KafkaError] | None = None
        reports = {"on_delivery": self._note_failure, "delivery.report.only.error": True}
        config = producer_config(kafka, reports)
        config.setdefault("message.timeout.ms", 30_000)
        self._producer = Producer(config)

    def send(self, topic: str, value: bytes | None, key: bytes | str | None = None) -> None:
        while True:
            try:
                return self._producer.produce(topic, value, key)
            except BufferError:
                with kafka_errors(f"send to {topic}"):
                    self._producer.poll(0.01)
                if self._failures:
                    self.flush()
            except KafkaException as exception:
                raise explain(f"send to {topic}", exception.args[0]) from exception

    def flush(self) -> None:
        """Returns once the broker has everything sent so far, and raises if it refused any."""
        with kafka_errors("deliver the messages"):
            while self._producer.flush(0.5):  # short waits let Ctrl-C through
                pass
        if self._first_failure:
            (topic, error), count = self._first_failure, self._failures
            self._first_failure, self._failures = None, 0
            raise explain(f"deliver {count:,} message{'s' * (count > 1)} to {topic}", error)

    def _note_failure(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self._failures += 1
            self._first_failure = self._first_failure or (message.topic(), error)
