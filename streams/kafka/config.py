"""The settings of every Kafka client in adloom, and errors that say what to mend."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.schemas.times import parse_duration
from adloom.streams.kafka.logs import last_fatal, librdkafka_log

MAX_RECORD_BYTES = 8 << 20
REQUEST_TIMEOUT_S = 15
_REFUSED_PATIENCE_S = 3
_NO_LEADER = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.REPLICA_NOT_AVAILABLE,
)

T = TypeVar("T")

_SESSION_DEFAULTS = {"session.timeout.ms": 10_000, "heartbeat.interval.ms": 1_000}
_CONSUMER_DEFAULTS = {
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "fetch.error.backoff.ms": 100,
}
_PRODUCER_DEFAULTS = {
    "linger.ms": 2,
    "compression.type": "lz4",
    "message.max.bytes": MAX_RECORD_BYTES,
    "partitioner": "murmur2_random",
    "retry.backoff.ms": 5,  # back-to-back transactions always retry once
}


def client_config(kafka: KafkaSettings, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    return {
        "client.id": "adloom",
        "logger": librdkafka_log,
        "log_level": 4,
        "reconnect.backoff.max.ms": 1_000,
        "socket.nagle.disable": True,
        **(defaults or {}),
        **kafka.resolved_client(),
        "bootstrap.servers": kafka.brokers,
    }


def consumer_config(
    kafka: KafkaSettings, group: str | None = None, own: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Settings for a member of `group`, or with no group for a reader that assigns its own partitions.

    `own` holds what the caller relies on, and beats the user's settings.
    """
    own = own or {}
    config = client_config(kafka, {**_CONSUMER_DEFAULTS, "auto.offset.reset": "earliest"})
    if own.get("group.protocol", config.get("group.protocol")) != "consumer":  # there the broker sets them
        config = _SESSION_DEFAULTS | config
    if group is None:
        config["auto.offset.reset"] = "error"
        config.pop("group.instance.id", None)
    return {
        **config,
        # librdkafka wants a group id even of a reader that never joins or commits.
        "group.id": kafka.prefix + (group or "readers"),
        "isolation.level": "read_committed",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        **own,
    }


def producer_config(kafka: KafkaSettings, own: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Settings for an idempotent producer; `own` beats the user's, and may name a `transactional.id`."""
    own = own or {}
    config = client_config(kafka, _PRODUCER_DEFAULTS)
    if "transactional.id" in own:
        # A dead writer's open transaction hides later records from readers until it times out.
        config.setdefault("transaction.timeout.ms", 15_000)
        # Its messages live as long as their transaction, and a record that is refused would stop intake.
        config.pop("message.timeout.ms", None)
        config.pop("delivery.timeout.ms", None)
        config["message.max.bytes"] = MAX_RECORD_BYTES
    return {**config, "enable.idempotence": True, **own}


def faust_options(kafka: KafkaSettings) -> dict[str, Any]:
    """Arguments for `faust.App` that reach the same cluster with the same credentials."""
    from adloom.streams.kafka.security import faust_credentials  # only workers pay for importing faust

    client = kafka.resolved_client()
    return {
        "broker": [f"kafka://{node.strip().rpartition('://')[2]}" for node in kafka.brokers.split(",")],
        "broker_client_id": client.get("client.id", "adloom"),
        "broker_credentials": faust_credentials(client),
        "producer_max_request_size": MAX_RECORD_BYTES,
        "producer_request_timeout": REQUEST_TIMEOUT_S,  # faust would wait 20 minutes on a silent broker
        "topic_allow_declare": False,
        "topic_disable_leader": True,
    }


def check_connection(kafka: KafkaSettings) -> str:
    """Returns the cluster's id, or says within seconds why it cannot be reached."""
    errors: list[KafkaError] = []
    with kafka_errors("use the settings in [kafka.client]"):
        # Clients with no address connect to nothing, but check their settings.
        unconnected = {"bootstrap.servers": "", "log_level": 0}
        Producer(producer_config(kafka, unconnected))
        Producer(producer_config(kafka, unconnected | {"transactional.id": "unused"}))
        Consumer(consumer_config(kafka, own=unconnected)).close()
        quiet: dict[str, Any] = {"error_cb": errors.append, "log_level": 0, "allow.auto.create.topics": False}
        admin = AdminClient(client_config(kafka) | quiet)
    started, patience_s = time.monotonic(), parse_duration(kafka.connect_timeout) / 1000
    while (waited_s := time.monotonic() - started) < patience_s:
        # Short tries notice a refusal at once, and longer ones follow for a distant cluster.
        timeout_s = min(max(0.25, waited_s / 2), patience_s - waited_s)
        with suppress(KafkaException):
            return str(admin.list_topics(kafka.topic_name("events"), timeout=timeout_s).cluster_id)
        admin.poll(0)
        codes = {error.code() for error in errors}
        if codes & {KafkaError._AUTHENTICATION, KafkaError._SSL}:
            break
        if KafkaError._ALL_BROKERS_DOWN in codes:
            patience_s = min(patience_s, _REFUSED_PATIENCE_S)
    raise _connection_error(kafka, errors)


def _connection_error(kafka: KafkaSettings, errors: list[KafkaError]) -> AdloomError:
    details = {error.code(): _plain(error) for error in errors}
    if detail := details.get(KafkaError._AUTHENTICATION):
        return AdloomError(
            f"Kafka at {kafka.brokers} refused the credentials ({detail}): "
            "check sasl.mechanism and the other sasl.* settings in [kafka.client]."
        )
    if detail := details.get(KafkaError._SSL):
        return AdloomError(
            f"TLS with Kafka at {kafka.brokers} failed ({detail}): "
            "check security.protocol and ssl.ca.location in [kafka.client]."
        )
    detail = details.get(KafkaError._TRANSPORT) or details.get(KafkaError._RESOLVE) or "timed out"
    return AdloomError(
        f"No Kafka broker answers at {kafka.brokers} ({detail}): "
        "start one with `adloom broker`, or check kafka.brokers and security.protocol."
    )


def _plain(error: KafkaError) -> str:
    """librdkafka's text without the broker's name before it and the connection's state after it."""
    return error.str().rpartition("/bootstrap: ")[2].partition(" (after ")[0].rstrip(". ")


def is_in_memory(kafka: KafkaSettings) -> bool:
    """Whether this is librdkafka's in-memory cluster, which has no fencing or transactional offsets."""
    return check_connection(kafka).startswith("mockCluster")


def explain(action: str, error: KafkaError) -> AdloomError:
    if "AUTHORIZATION" in error.name() or "authorization failed" in error.str():
        cure = "grant this client that permission; docs/kafka.md lists all that adloom needs"
    elif error.code() in (KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT, KafkaError._TRANSPORT):
        cure = "check that the brokers are up and that their advertised.listeners can be reached from here"
    elif error.code() == KafkaError._INVALID_ARG:
        cure = "mend that librdkafka setting"
    elif error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
        cure = "send smaller messages, or raise the topic's max.message.bytes"
    else:
        cure = "run `adloom status` to see what to mend"
    return AdloomError(f"Could not {action} ({_plain(error)}): {cure}.")


@contextmanager
def unwrapped_errors() -> Iterator[None]:
    """A fatal Kafka error comes inside a SystemError when a log line or delivery report is served with it."""
    try:
        yield
    except SystemError as exception:
        cause: BaseException | None = exception
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        # Serving a log line can also clear the error, which is then known only from that line.
        if cause is None and (reason := last_fatal.take()):
            cause = KafkaException(KafkaError(KafkaError._FATAL, reason, fatal=True))
        if not isinstance(cause, KafkaException):
            raise
        raise cause from None


@contextmanager
def kafka_errors(action: str) -> Iterator[None]:
    """Turns a Kafka exception into a sentence about `action`, such as "create the topic x"."""
    try:
        with unwrapped_errors():
            yield
    except KafkaException as exception:
        raise explain(action, exception.args[0]) from exception


def await_leaders(action: str, call: Callable[[], T]) -> T:
    """Makes a call, and again while a new or moved partition has no leader that serves it."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_S
    with kafka_errors(action):
        while True:
            try:
                return call()
            except KafkaException as exception:
                if exception.args[0].code() not in _NO_LEADER or time.monotonic() > deadline:
                    raise
            time.sleep(0.02)


def unread(consumer: Consumer, partitions: list[TopicPartition]) -> int:
    """How many offsets the consumer has yet to read, as of its last fetch."""
    started = (place for place in consumer.position(partitions) if place.offset >= 0)
    return sum(max(0, consumer.get_watermark_offsets(at, cached=True)[1] - at.offset) for at in started)


class Sender:
    """A producer that loses nothing silently: it waits when its queue is full, and `flush` reports."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self._failures = 0
        self._first_failure: tuple[str | None, KafkaError] | None = None
        reports = {"on_delivery": self._note_failure, "delivery.report.only.error": True}
        config = producer_config(kafka, reports)
        if "delivery.timeout.ms" not in config:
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
