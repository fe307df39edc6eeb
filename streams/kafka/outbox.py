"""Sending from an event loop."""

import asyncio
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import QUEUE_KIB, producer_config

Delivery = asyncio.Future[KafkaError | None]  # None once Kafka has the message

_POLL_S = 0.005


class Outbox:
    """A producer that never blocks, and that connects only when it is first used."""

    def __init__(self, kafka: KafkaSettings, timeout_s: int | None) -> None:
        """With no timeout, a message is tried for as long as the process runs."""
        own = {
            "message.timeout.ms": (timeout_s or 0) * 1000,
            "queue.buffering.max.kbytes": QUEUE_KIB,
        }
        self._config = producer_config(kafka, own)
        self._config.pop("delivery.timeout.ms", None)  # another name for the same
        self._producer: Producer | None = None
        self._waiting: set[Delivery] = set()
        self._is_polling = False

    def __len__(self) -> int:
        return len(self._waiting)

    def send(self, topic: str, value: bytes, key: str | None) -> Delivery:
        loop = asyncio.get_running_loop()
        self._waiting.add(delivery := loop.create_future())
        if self._producer is None:
            self._producer = Producer(self._config)
        try:
            self._producer.produce(topic, value, key, on_delivery=partial(self._report, delivery))
        except BufferError:
            self._report(delivery, KafkaError(KafkaError._QUEUE_FULL))
        except KafkaException as exception:
            self._report(delivery, exception.args[0])
        if not self._is_polling:
            self._is_polling = True
            loop.call_later(_POLL_S, self._poll)
        return delivery

    async def drain(self, timeout_s: float) -> None:
        if self._waiting:
            await asyncio.wait(self._waiting, timeout=timeout_s)

    def _poll(self) -> None:
        assert self._producer is not None
        try:
            self._producer.poll(0)
        except KafkaException as exception:  # a fatal error, after which only a new producer can send
            self._producer = None
            for delivery in list(self._waiting):
                self._report(delivery, exception.args[0])
        if is_polling := bool(self._waiting):
            asyncio.get_running_loop().call_later(_POLL_S, self._poll)
        self._is_polling = is_polling

    def _report(self, delivery: Delivery, error: KafkaError | None, _: Message | None = None) -> None:
        self._waiting.discard(delivery)
        if not delivery.done():
            delivery.set_result(error)
