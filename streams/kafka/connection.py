"""Checking that the cluster can be reached, and saying why not."""

import time
from contextlib import suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.schemas.times import parse_duration
from adloom.streams.kafka.config import client_config, consumer_config, producer_config
from adloom.streams.kafka.errors import kafka_errors, plain_text
from adloom.streams.kafka.tokens import token_callback

_REFUSED_LIMIT_S = 3


def check_connection(kafka: KafkaSettings) -> str:
    """Returns the cluster's id, or says within seconds why it cannot be reached."""
    errors: list[KafkaError] = []
    if kafka.token_callback:  # a client whose callback fails only times out
        token_callback(kafka.token_callback)(kafka.resolved_client().get("sasl.oauthbearer.config", ""))
    with kafka_errors("use the settings in [kafka.client]"):
        # Clients with no address connect to nothing, but check their settings.
        unconnected = {"bootstrap.servers": "", "log_level": 0}
        Producer(producer_config(kafka, unconnected))
        Producer(producer_config(kafka, unconnected | {"transactional.id": "unused"}))
        Consumer(consumer_config(kafka, own=unconnected)).close()
        quiet: dict[str, Any] = {"error_cb": errors.append, "log_level": 0, "allow.auto.create.topics": False}
        admin = AdminClient(client_config(kafka) | quiet)
    started, limit_s = time.monotonic(), parse_duration(kafka.connect_timeout) / 1000
    while (waited_s := time.monotonic() - started) < limit_s:
        # Short tries notice a refusal at once, and longer ones follow for a distant cluster.
        timeout_s = min(max(0.25, waited_s / 2), limit_s - waited_s)
        with suppress(KafkaException):
            return str(admin.list_topics(kafka.topic_name("events"), timeout=timeout_s).cluster_id)
        admin.poll(0)
        codes = {error.code() for error in errors}
        if codes & {KafkaError._AUTHENTICATION, KafkaError._SSL}:
            break
        if KafkaError._ALL_BROKERS_DOWN in codes:
            limit_s = min(limit_s, _REFUSED_LIMIT_S)
    raise _connection_error(kafka, errors)


def _connection_error(kafka: KafkaSettings, errors: list[KafkaError]) -> AdloomError:
    details = {error.code(): plain_text(error) for error in errors}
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


def is_in_memory(kafka: KafkaSettings) -> bool:
    """Whether this is librdkafka's in-memory cluster, which has no fencing or transactional offsets."""
    return check_connection(kafka).startswith("mockCluster")
