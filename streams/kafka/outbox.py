"""Sending from an event loop."""

import asyncio
from functools import partial

from confluent_kafka import KafkaError, KafkaException

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.config import QUEUE_KIB, REQUEST_TIMEOUT_S, producer_config
from adloom.streams.kafka.producer import ReplaceableProducer

Delivery = asyncio.Future[KafkaError | None]  # None once Kafka has the message

_POLL_S = 0.005


class Outbox:
    """A producer that never blocks, and that connects only when it is first used."""

    def __init__(self, kafka: KafkaSettings, timeout_s: int | None) -> None:
        """With no timeout, a message is sent again for as long as the process runs, so it may come twice."""
        own = {
            "message.timeout.ms": (timeout_s or REQUEST_TIMEOUT_S) * 1000,
            "queue.buffering.max.kbytes": QUEUE_KIB,
        }
        self._config = producer_config(kafka, own)
        self._retries = timeout_s is None
        self._producer: ReplaceableProducer | None = None
        self._waiting: dict[Delivery, tuple[str, bytes, str | None, int]] = {}
        self._timed_out: list[Delivery] = []
        self._is_polling = False

    def __len__(self) -> int:
        return len(self._waiting)

    def send(self, topic: str, value: bytes, key: str | None) -> Delivery:
        loop = asyncio.get_running_loop()
        # An event's time is its Kafka timestamp, which a later try must keep.
        self._waiting[delivery := loop.create_future()] = topic, value, key, now_ms()
        self._produce(delivery)
        if not self._is_polling:
            self._is_polling = True
            loop.call_later(_POLL_S, self._poll)
        return delivery

    async def drain(self, timeout_s: float) -> None:
        if self._waiting:
            await asyncio.wait(self._waiting, timeout=timeout_s)

    def _produce(self, delivery: Delivery) -> None:
        topic, value, key, timestamp = self._waiting[delivery]
        self._producer = self._producer or ReplaceableProducer(self._config)
        self._producer.send(topic, value, key, partial(self._report, delivery), timestamp)

    def _poll(self) -> None:
        assert self._producer is not None
        try:
            self._producer.poll()
        except KafkaException as exception:  # a fatal error, after which only a new producer can send
            self._producer, self._timed_out = None, []
            for delivery in list(self._waiting):
                self._settle(delivery, exception.args[0])
        again, self._timed_out = self._timed_out, []
        for delivery in again:
            self._produce(delivery)
        if is_polling := bool(self._waiting):
            asyncio.get_running_loop().call_later(_POLL_S, self._poll)
        self._is_polling = is_polling

    def _report(self, delivery: Delivery, error: KafkaError | None) -> None:
        if error is not None and self._retries and error.code() == KafkaError._MSG_TIMED_OUT:
            self._timed_out.append(delivery)
        else:
            self._settle(delivery, error)

    def _settle(self, delivery: Delivery, error: KafkaError | None) -> None:
        self._waiting.pop(delivery, None)
        if not delivery.done():
            delivery.set_result(error)
