"""A producer for a process that must go on sending whatever becomes of the cluster."""

from collections.abc import Callable
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

Report = Callable[[KafkaError | None], None]  # given None once Kafka has the message

_PURGED = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)


class ReplaceableProducer:
    """It never blocks. When a message times out, so do all the others, and a new client takes the next.

    The old one may be stranded (see stranded.py). Its statistics would say, but they pile up while it idles.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._client = config, Producer(config)
        self._timeout: KafkaError | None = None

    def send(
        self,
        topic: str,
        value: bytes,
        key: str | bytes | None,
        report: Report,
        timestamp: int = 0,
        partition: int = -1,
    ) -> None:
        """A `report` that wants to send again must leave that until `poll` has returned."""
        try:
            self._client.produce(
                topic, value, key, partition, on_delivery=partial(self._report, report), timestamp=timestamp
            )
        except BufferError:
            report(KafkaError(KafkaError._QUEUE_FULL))
        except KafkaException as exception:
            report(exception.args[0])

    def poll(self) -> None:
        """Give the reports that are due. A fatal error is raised, and then no more can be relied on."""
        self._client.poll(0)
        if self._timeout is not None:
            self._client.purge()
            if not self._client.flush(0):
                self._client, self._timeout = Producer(self._config), None

    def _report(self, report: Report, error: KafkaError | None, _: Message) -> None:
        if error is not None and error.code() == KafkaError._MSG_TIMED_OUT:
            self._timeout = error
        elif error is not None and error.code() in _PURGED:
            error = self._timeout or error
        report(error)
