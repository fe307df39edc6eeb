import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.streams.client import Client
from adloom.streams.console import consume
from adloom.streams.kafka.connection import is_in_memory
from adloom.streams.kafka.topics import ensure_topics
from adloom.streams.local.broker import LocalBroker, temporary_broker
from adloom.streams.local.processes import Child

ADLOOM = Path(sys.executable).with_name("adloom")


@pytest.fixture
def no_java(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)


def test_the_command_keeps_its_data_between_starts(kafka_jars, tmp_path):
    with Child(
        [ADLOOM, "-C", tmp_path, "broker", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as command:
        settings = Settings(kafka={"brokers": command.process.stdout.readline().strip(), "partitions": 1})
        identity = ensure_topics(settings)
        Client(settings).send_ads({"ad_id": "a"})
        with pytest.raises(AdloomError, match="Another broker is using"):
            LocalBroker(tmp_path / ".kafka").start()
        command.process.send_signal(signal.SIGINT)
        assert command.process.communicate(timeout=60)[0] == ""
        assert command.process.returncode == 0

    with LocalBroker(tmp_path / ".kafka") as broker:
        settings = Settings(kafka={"brokers": broker.address})
        assert ensure_topics(settings) == identity
        assert next(consume(settings.kafka, "ads", True, 30)) == b'{"ad_id":"a"}'
        broker.kill()


def test_a_taken_port_is_named(kafka_jars, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(AdloomError, match="--port"):
        LocalBroker(tmp_path, taken.getsockname()[1]).start()


def test_without_java_it_says_what_to_install(no_java):
    with pytest.raises(AdloomError, match=r"Java 17.*install"), temporary_broker(fallback=False):
        pass


def test_the_fallback_says_so_and_carries_messages(no_java, caplog):
    with temporary_broker() as broker:
        assert broker.kind == "in-memory"
        assert "in-memory cluster" in caplog.text
        settings = Settings(kafka={"brokers": broker.address})
        assert is_in_memory(settings.kafka)
        assert ensure_topics(settings) == ensure_topics(settings)
        Client(settings).send_events([{"type": "click", "user_id": 7}])
        assert next(consume(settings.kafka, "events", True, 30)) == b'{"type":"click","user_id":7}'
