"""The settings of every Kafka client in adloom."""

from collections.abc import Mapping
from typing import Any

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.logs import librdkafka_log
from adloom.streams.kafka.tokens import token_callback

MAX_RECORD_BYTES = 8 << 20
QUEUE_KIB = 64 << 10  # of a service's producer
REQUEST_TIMEOUT_S = 15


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
    tokens = {}
    if kafka.token_callback:
        tokens = {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": token_callback(kafka.token_callback)}
    return {
        "client.id": "adloom",
        "logger": librdkafka_log,
        "log_level": 4,
        "reconnect.backoff.max.ms": 1_000,
        "socket.nagle.disable": True,
        **(defaults or {}),
        **kafka.resolved_client(),
        **tokens,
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
    if "delivery.timeout.ms" in config:  # another name for the same
        config["message.timeout.ms"] = config.pop("delivery.timeout.ms")
    if "transactional.id" in own:
        # A dead writer's open transaction hides later records from readers until it times out.
        config.setdefault("transaction.timeout.ms", 15_000)
        # Its messages live as long as their transaction, and a record that is refused would stop intake.
        config.pop("message.timeout.ms", None)
        config["message.max.bytes"] = MAX_RECORD_BYTES
    return {**config, "enable.idempotence": True, **own}


def compression_if_asked(kafka: KafkaSettings) -> dict[str, Any]:
    """For intake's producers, where compressing would take a fifth of the CPU."""
    return (
        {}
        if kafka.client.keys() & {"compression.type", "compression.codec"}
        else {"compression.type": "none"}
    )
