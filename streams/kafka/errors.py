"""Kafka's errors as sentences that say what to mend."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from confluent_kafka import KafkaError, KafkaException

from adloom.schemas.errors import AdloomError
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S
from adloom.streams.kafka.logs import last_fatal

_NO_LEADER = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.REPLICA_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    # The leader died during the call.
    KafkaError._TRANSPORT,
    KafkaError._DESTROY_BROKER,
)

T = TypeVar("T")


def plain_text(error: KafkaError) -> str:
    """librdkafka's text without the broker's name before it and the connection's state after it."""
    return error.str().rpartition("/bootstrap: ")[2].partition(" (after ")[0].rstrip(". ")


def explain(action: str, error: KafkaError) -> AdloomError:
    if "AUTHORIZATION" in error.name() or "authorization failed" in error.str():
        hint = "grant this client that permission; docs/kafka.md lists all that adloom needs"
    elif error.code() in (KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT, KafkaError._TRANSPORT):
        hint = "check that the brokers are up and that their advertised.listeners can be reached from here"
    elif error.code() == KafkaError._INVALID_ARG:
        hint = "mend that librdkafka setting"
    elif error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
        hint = "send smaller messages, or raise the topic's max.message.bytes"
    else:
        hint = "run `adloom status` to see what to mend"
    return AdloomError(f"Could not {action} ({plain_text(error)}): {hint}.")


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
    """Makes a call, and again while a new or moved partition has no leader, or a group no coordinator."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_S
    with kafka_errors(action):
        while True:
            try:
                return call()
            except KafkaException as exception:
                if exception.args[0].code() not in _NO_LEADER or time.monotonic() > deadline:
                    raise
            time.sleep(0.02)
