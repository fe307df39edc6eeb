"""Kafka for tests: ADLOOM_TEST_BROKERS if set, else a container, else Apache's jars."""

import os
import uuid
import warnings
from contextlib import contextmanager

import pytest
from confluent_kafka.admin import AdminClient

import docker
from adloom.schemas.settings import Settings
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import client_config
from adloom.streams.kafka.connection import is_in_memory
from adloom.streams.local.broker import temporary_broker
from adloom.streams.local.broker_jars import KAFKA_VERSION, KafkaUnavailable, find_jars, find_java
from adloom.streams.local.processes import free_port
from tests.needs import IN_CI, unavailable


def docker_answers():
    try:
        return docker.from_env(timeout=5).ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextmanager
def kafka_container():
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    port = free_port()
    properties = {
        "node.id": 1,
        "process.roles": "broker,controller",
        "listeners": f"PLAINTEXT://:{port},CONTROLLER://:9093",
        "advertised.listeners": f"PLAINTEXT://127.0.0.1:{port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": "1@localhost:9093",
        "auto.create.topics.enable": "false",
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "group.initial.rebalance.delay.ms": 0,
        "group.min.session.timeout.ms": 1000,
    }
    container = DockerContainer(f"apache/kafka:{KAFKA_VERSION}").with_bind_ports(port, ("127.0.0.1", port))
    for name, value in properties.items():
        container.with_env("KAFKA_" + name.upper().replace(".", "_"), str(value))
    with container.waiting_for(LogMessageWaitStrategy("Kafka Server started")):
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="session")
def brokers():
    """The address of the Kafka that the whole session shares."""
    if address := os.environ.get("ADLOOM_TEST_BROKERS"):
        yield address
    elif docker_answers():
        with kafka_container() as address:
            yield address
    else:
        with temporary_broker(fallback=not IN_CI) as broker:
            if broker.kind == "in-memory":
                warnings.warn(
                    "No Docker, or Java with Maven: using the in-memory Kafka cluster.", stacklevel=1
                )
            yield broker.address


@pytest.fixture(scope="session")
def real_kafka(brokers):
    """For tests of transactions, fencing or topic settings, which the in-memory cluster lacks."""
    if is_in_memory(KafkaSettings(brokers=brokers)):
        unavailable("This needs Apache Kafka: install Docker, or Java 17 with Maven.")
    return brokers


@pytest.fixture(scope="session")
def kafka_jars():
    """For tests that start and stop a broker of their own."""
    try:
        find_java()
        return find_jars()
    except KafkaUnavailable as reason:
        unavailable(str(reason))


@pytest.fixture
def kafka_settings(brokers, tmp_path):
    """Settings with a fresh topic prefix and data folder. The topics are deleted afterwards."""
    kafka = KafkaSettings(brokers=brokers, prefix=f"test-{uuid.uuid4().hex[:8]}.", partitions=2)
    yield Settings(data_dir=str(tmp_path / "data"), kafka=kafka)
    delete_topics(kafka)


def delete_topics(kafka):
    admin = AdminClient(client_config(kafka))
    cluster = admin.list_topics(timeout=30)
    ours = [name for name in cluster.topics if name.startswith(kafka.prefix)]
    if ours and not cluster.cluster_id.startswith("mockCluster"):
        for deletion in admin.delete_topics(ours).values():
            deletion.result()
