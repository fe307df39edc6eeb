"""Results on their way out: first to whoever waits for one, then to the topics that record it."""

import asyncio
import logging
from functools import partial

import msgspec
from confluent_kafka import KafkaError, KafkaException
from msgspec.structs import replace

from adloom.operators.answers import Answer
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Counts
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.config import MAX_RECORD_BYTES, REQUEST_TIMEOUT_S, producer_config
from adloom.streams.kafka.producer import ReplaceableProducer
from adloom.streams.kafka.topics import Topics
from adloom.streams.worker import metrics
from adloom.streams.worker.job import Job

# Only `debug` over very many features comes near it.
_MAX_RESULT_BYTES = MAX_RECORD_BYTES - (1 << 20)
_HOPELESS = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError._FATAL)
_LINGER_MS = 50  # of what nobody waits for. Kafka's work is mostly by the batch
_REFUSAL_LINGER_MS = 20  # they come in floods, and one by one would take the time that answers need
_POLL_S, _RETRY_S = 0.01, 1

log = logging.getLogger(__name__)


def _producer(kafka: KafkaSettings, linger_ms: int) -> ReplaceableProducer:
    config = producer_config(kafka, {"linger.ms": linger_ms, "message.max.bytes": MAX_RECORD_BYTES})
    config.setdefault("message.timeout.ms", REQUEST_TIMEOUT_S * 1000)  # so that an outage soon shows
    return ReplaceableProducer(config)


class Publisher:
    """Lives on the event loop. A message is tried until Kafka has it, and only then is its job delivered."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self.delivered = 0  # the places of all jobs
        self.failure: AdloomError | None = None  # why some job can never be delivered
        self._topics = Topics.of(kafka)
        self._loop = asyncio.get_running_loop()
        self._producers = [_producer(kafka, linger_ms) for linger_ms in (0, _REFUSAL_LINGER_MS, _LINGER_MS)]
        self._prompt, self._refusing, self._lingering = self._producers
        self._unsent: dict[Job, int] = {}  # each job's messages that Kafka does not have yet
        self._failing: set[str] = set()
        self._polling: asyncio.TimerHandle | None = None
        self._encode = msgspec.json.Encoder().encode

    def publish(self, job: Job, answer: Answer) -> None:
        answer.result.latency_ms = now_ms() - job.arrived_at
        if len(result := self._encode(answer.result)) > _MAX_RESULT_BYTES:
            why = f"the result is over {_MAX_RESULT_BYTES >> 20} MB; ask for fewer slots with `debug`."
            empty = replace(answer.result, ads=[], counts=Counts(), failed_features=[])
            answer = Answer(replace(empty, status="error", error=why))
            result = self._encode(answer.result)
        if job.receipt.is_refused and job.reply is None:
            self._unsent[job] = 1
            metrics.count_result(answer.result, job.request.slots)
            return self._send(self._refusing, job, self._topics.results, result)
        self._unsent[job] = 2  # the result, and one that stands for the records until they are made
        if job.reply is None:
            self._send(self._prompt, job, self._topics.results, result)
        elif not job.reply.done():
            job.reply.set_result((answer.result.status, result))
        # This comes after the callers' handlers, which the replies have just woken.
        self._loop.call_soon(self._record, job, answer, result)

    def hand_back(self, job: Job, refusal: Answer) -> None:
        """Only tell the worker that passed the request on, since another will publish its result."""
        if job.reply and not job.reply.done():
            job.reply.set_result((refusal.result.status, self._encode(refusal.result)))
        self._unsent[job] = 1
        self._count_off(job)

    def close(self) -> None:
        if self._polling:
            self._polling.cancel()

    def _record(self, job: Job, answer: Answer, result: bytes) -> None:
        topics = self._topics
        metrics.count_result(answer.result, job.request.slots)
        if job.reply is not None:
            self._send(self._lingering, job, topics.results, result)
        for topic, message in (
            (topics.retrievals, answer.retrieval()),
            (topics.served_features, answer.served),
        ):
            if message is not None and len(value := self._encode(message)) <= _MAX_RESULT_BYTES:
                self._unsent[job] += 1
                self._send(self._lingering, job, topic, value)
        self._count_off(job)

    def _send(self, producer: ReplaceableProducer, job: Job, topic: str, value: bytes) -> None:
        producer.send(
            topic, value, job.request.request_id, partial(self._report, producer, job, topic, value)
        )
        self._polling = self._polling or self._loop.call_later(_POLL_S, self._poll)

    def _poll(self) -> None:
        self._polling = self._loop.call_later(_POLL_S, self._poll)
        try:
            for producer in self._producers:
                producer.poll()
        except KafkaException as exception:
            self.failure = AdloomError(f"Results can no longer be published: {exception.args[0].str()}.")
        if not self._unsent:
            self._polling.cancel()
            self._polling = None

    def _report(
        self, producer: ReplaceableProducer, job: Job, topic: str, value: bytes, error: KafkaError | None
    ) -> None:
        if error is None:
            self._failing.discard(topic)
            self._count_off(job)
            return
        metrics.delivery_failures.inc()
        if error.code() in _HOPELESS:
            self.failure = AdloomError(
                f"Kafka refuses messages for {topic} ({error.name()}): run `adloom status` to learn why."
            )
        elif topic not in self._failing:
            log.warning("Delivery to %s fails and is tried until it works: %s", topic, error.str())
        self._failing.add(topic)
        self._loop.call_later(_RETRY_S, self._send, producer, job, topic, value)

    def _count_off(self, job: Job) -> None:
        self._unsent[job] -= 1
        if not self._unsent[job]:
            del self._unsent[job]
            self.delivered += job.receipt.places
            job.receipt.delivered = True
