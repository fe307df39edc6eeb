import logging

import pytest
from confluent_kafka import KafkaError, KafkaException

from adloom.schemas.errors import AdloomError
from adloom.streams.kafka.errors import await_leaders, kafka_errors
from adloom.streams.kafka.logs import librdkafka_log


def test_an_outage_is_logged_once_in_a_while_and_not_by_every_client(caplog):
    def report(at_s, client, broker="b1"):
        line = f"FAIL [adloom#consumer-{client}] [thrd:main]: {broker}: refused (after {client}ms)"
        fields = {"msg": line, "levelno": logging.ERROR, "created": at_s}
        librdkafka_log.handle(logging.makeLogRecord(fields))

    for client in range(20):
        report(100 + client / 10, client)
    report(103, 1, broker="b2")
    report(111, 1)
    assert [record.created for record in caplog.records] == [100, 103, 111]


def test_a_fatal_error_is_found_inside_a_system_error():
    with pytest.raises(AdloomError, match=r"Could not commit \(fenced\)"), kafka_errors("commit"):
        raise SystemError from KafkaException(KafkaError(KafkaError._FATAL, "fenced"))
    with pytest.raises(SystemError), kafka_errors("commit"):
        raise SystemError from ValueError()


def test_a_fatal_error_that_was_only_logged_is_raised():
    librdkafka_log.critical(
        "FATAL [adloom#producer-1] [thrd:main]: Fatal error: Cluster authorization failed"
    )
    with pytest.raises(AdloomError, match=r"\(Cluster authorization failed\): grant"), kafka_errors("send"):
        raise SystemError("returned NULL without setting an exception")
    with pytest.raises(SystemError), kafka_errors("send"):
        raise SystemError("something else")


def test_a_call_is_made_again_when_its_broker_dies():
    failures = [KafkaError._DESTROY_BROKER, KafkaError._TRANSPORT]

    def call():
        if failures:
            raise KafkaException(KafkaError(failures.pop()))
        return 7

    assert await_leaders("find the ends", call) == 7
