"""A one-node Kafka on loopback, for development, the demo and tests."""

import fcntl
import logging
import re
import socket
import tempfile
import time
import uuid
from base64 import urlsafe_b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from confluent_kafka import Producer

from adloom.schemas.errors import AdloomError
from adloom.streams.local.broker_jars import KafkaUnavailable, find_jars, find_java
from adloom.streams.local.processes import Child, free_port

log = logging.getLogger(__name__)

_START_TIMEOUT_S = 120

# The broker shares its cores with the pipeline, so it gets the quick compiler and the simple collector.
_LIGHT = ("-Xms256m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
_JVM_OPTIONS = [
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
]

_ONE_NODE = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "log.dirs": "data",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": "1",
    "offsets.topic.replication.factor": "1",
    "offsets.retention.minutes": str(10 * 365 * 24 * 60),  # a project may lie idle for months
    "transaction.state.log.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": "1000",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "1000",
    "log.cleaner.dedupe.buffer.size": str(16 << 20),
}


def loopback_port(brokers: str) -> int:
    """The port in `brokers` if that is one address on this machine, or else Kafka's usual port."""
    local = re.fullmatch(r"(?:127\.0\.0\.1|localhost):(\d{1,5})", brokers)
    return int(local[1]) if local and int(local[1]) < 1 << 16 else 9092


class LocalBroker:
    """Apache Kafka in KRaft mode. It keeps its data in `directory` between starts.

    `properties` are further broker settings, and `listeners` further ports by security protocol.
    The nodes of one cluster share `cluster`.
    """

    kind = "apache-kafka"

    def __init__(
        self,
        directory: Path,
        port: int = 0,
        *,
        properties: Mapping[str, str] | None = None,
        listeners: Mapping[str, int] | None = None,
        tuning: Sequence[str] = _LIGHT,
        cluster: uuid.UUID | None = None,
    ) -> None:
        self._tuning, self._cluster = tuning, cluster or uuid.uuid4()
        self.directory = directory
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.log_path = directory / "broker.log"
        self._properties = dict(properties or {})
        self._listeners = {"PLAINTEXT": self.port, **(listeners or {})}
        self._resources = ExitStack()
        self._child: Child | None = None

    @property
    def pid(self) -> int | None:
        return self._child.process.pid if self._child else None

    def start(self) -> None:
        """Returns once the broker takes connections."""
        java = [find_java(), *self._tuning, *_JVM_OPTIONS, "-cp", str(find_jars().resolve() / "*")]
        try:
            self._claim()
            self._write_properties()
            if not (self.directory / "data" / "meta.properties").exists():
                self._format(java)
            self._child = self._spawn([*java, "kafka.Kafka", "server.properties"])
            self._await_ready(self._child)
        except BaseException:
            self.kill()
            raise

    def wait(self) -> None:
        """Blocks while the broker runs, and raises if it fails."""
        if self._child and self._child.process.wait() != 0:
            raise self._failure("stopped")

    def stop(self) -> None:
        try:
            if self._child:
                self._child.stop()
        finally:
            self.kill()

    def kill(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None
        self._resources.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _claim(self) -> None:
        try:
            free_port(self.port)
        except OSError as error:
            raise AdloomError(
                f"Cannot listen on {self.address} ({error.strerror}): "
                "stop what is using that port, or choose another with --port."
            ) from error
        self.directory.mkdir(parents=True, exist_ok=True)
        lock = self._resources.enter_context((self.directory / "lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise AdloomError(f"Another broker is using {self.directory}: stop it first.") from error

    def _write_properties(self) -> None:
        controller = f"127.0.0.1:{free_port()}"
        public = ",".join(f"{protocol}://127.0.0.1:{port}" for protocol, port in self._listeners.items())
        protocols = ",".join(f"{protocol}:{protocol}" for protocol in self._listeners)
        properties = {
            **_ONE_NODE,
            "controller.quorum.voters": f"1@{controller}",
            "listeners": f"{public},CONTROLLER://{controller}",
            "advertised.listeners": public,
            "listener.security.protocol.map": f"{protocols},CONTROLLER:PLAINTEXT",
            **self._properties,
        }
        lines = (f"{name}={value}\n" for name, value in properties.items())
        (self.directory / "server.properties").write_text("".join(lines))

    def _format(self, java: list[str]) -> None:
        cluster_id = urlsafe_b64encode(self._cluster.bytes).decode().rstrip("=")
        arguments = ["format", "--config=server.properties", f"--cluster-id={cluster_id}"]
        with self._spawn([*java, "kafka.tools.StorageTool", *arguments]) as tool:
            if tool.process.wait() != 0:
                raise self._failure("could not format its folder")

    def _spawn(self, command: list[str]) -> Child:
        with self.log_path.open("a") as sink:
            return Child(command, cwd=self.directory, stdout=sink, stderr=sink)

    def _await_ready(self, child: Child) -> None:
        # Kafka opens its listeners last, once it can serve them.
        deadline = time.monotonic() + _START_TIMEOUT_S
        while child.running and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.1)
        raise self._failure(f"did not start in {_START_TIMEOUT_S} s" if child.running else "did not start")

    def _failure(self, what: str) -> AdloomError:
        lines = self.log_path.read_text(errors="replace").splitlines()
        causes = [line.strip() for line in lines if re.match(r"(?!\t).*Exception\b", line)]
        cause = f" ({causes[-1]})" if causes else ""
        return AdloomError(f"The local broker {what}{cause}: see {self.log_path}.")


class MemoryBroker:
    """librdkafka's in-memory cluster. It keeps 5 MB a partition and has no real transactions."""

    kind = "in-memory"

    def __enter__(self) -> Self:
        self._host = Producer({"test.mock.num.brokers": 1, "log_level": 3})
        (node,) = self._host.list_topics(timeout=10).brokers.values()
        self.address = f"{node.host}:{node.port}"
        return self

    def __exit__(self, *_: object) -> None:
        del self._host  # the cluster lives as long as the client that made it


@contextmanager
def temporary_broker(
    *, fallback: bool = True, tuning: Sequence[str] = _LIGHT
) -> Iterator[LocalBroker | MemoryBroker]:
    """A broker that leaves nothing behind: Apache Kafka, or with `fallback` the in-memory cluster."""
    with ExitStack() as stack:
        local = LocalBroker(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adloom-kafka-"))), tuning=tuning
        )
        broker: LocalBroker | MemoryBroker = local
        try:
            stack.callback(local.kill)  # its data is thrown away, so a clean shutdown would be wasted
            local.start()
        except KafkaUnavailable as reason:
            if not fallback:
                raise
            log.warning("%s Using librdkafka's in-memory cluster, which is only for a first look.", reason)
            broker = stack.enter_context(MemoryBroker())
        yield broker
