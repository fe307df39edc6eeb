"""Kafka as one node, or as several that each hold a replica of everything."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, PartitionMetadata

from adloom.streams.local.broker import LocalBroker
from adloom.streams.local.processes import free_port

# A killed broker keeps its partitions, and cannot register again, until its session ends: by default, 9 s.
_QUICK_RESTART = {"broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500"}
_SMALL_JVM = ("-Xms128m", "-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")


class Cluster:
    """Each node is a broker and a controller. A write needs a majority of them."""

    def __init__(self, folder: Path, size: int) -> None:
        ports = {node: (free_port(), free_port()) for node in range(1, size + 1)}
        voters = ",".join(f"{node}@127.0.0.1:{controller}" for node, (_, controller) in ports.items())
        replicas = ("default.replication.factor", "offsets.topic.replication.factor")
        shared = {
            **(_QUICK_RESTART if size > 1 else {}),  # a lone one would fence itself on a busy machine
            **dict.fromkeys([*replicas, "transaction.state.log.replication.factor"], str(size)),
            **dict.fromkeys(["min.insync.replicas", "transaction.state.log.min.isr"], str(size // 2 + 1)),
            "controller.quorum.voters": voters,
        }
        cluster, self.brokers = uuid.uuid4(), {}
        for node, (port, controller) in ports.items():
            listeners = f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}"
            properties = shared | {"node.id": str(node), "listeners": listeners}
            self.brokers[node] = LocalBroker(
                folder / str(node), port, properties=properties, tuning=_SMALL_JVM, cluster=cluster
            )
        self.address = ",".join(broker.address for broker in self.brokers.values())

    def __enter__(self) -> Self:
        with ThreadPoolExecutor() as together:  # none starts without a majority
            list(together.map(LocalBroker.start, self.brokers.values()))
        self._admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        return self

    def __exit__(self, *_: object) -> None:
        for broker in self.brokers.values():
            broker.kill()

    def leader(self, topic: str) -> LocalBroker:
        """Of the topic's first partition."""
        return self.brokers[self._partitions()[topic][0].leader]

    def is_whole(self) -> bool:
        """Whether every replica is in sync."""
        with suppress(KafkaException):
            partitions = [each for topic in self._partitions().values() for each in topic.values()]
            return bool(partitions) and all(len(each.isrs) == len(self.brokers) for each in partitions)
        return False

    def _partitions(self) -> dict[str, dict[int, PartitionMetadata]]:
        return {name: topic.partitions for name, topic in self._admin.list_topics(timeout=30).topics.items()}
