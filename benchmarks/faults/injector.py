"""The faults. Each returns once it is over, and leaves two intakes and two workers running or starting."""

import random
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from adloom.storage.data_dir import Storage
from adloom.streams.kafka.config import consumer_config
from adloom.streams.local.broker import LocalBroker
from adloom.streams.local.pipeline import Role
from benchmarks.deployment import Deployment, Node


class Injector:
    def __init__(self, deployment: Deployment, broker: LocalBroker, session_s: float, seed: int) -> None:
        self._deployment, self._broker, self._session_s = deployment, broker, session_s
        self._random = random.Random(seed)
        uncommitted = {"isolation.level": "read_uncommitted", "log_level": 0}
        self._spy = Consumer(consumer_config(deployment.settings.kafka, own=uncommitted))
        self.faults: dict[str, Callable[[], None]] = {
            "kill_intake": partial(self._kill, "intake"),
            "kill_worker": partial(self._kill, "worker"),
            "freeze_intake": partial(self._freeze, "intake"),
            "freeze_worker": partial(self._freeze, "worker"),
            "add_intake": partial(self._add, "intake"),
            "add_worker": partial(self._add, "worker"),
            "restart_broker": self._restart_broker,
            "fill_data_dir": self._fill_data_dir,
        }

    def schedule(self, count: int) -> list[str]:
        """Shuffled rounds of every kind of fault."""
        rounds = (self._random.sample(list(self.faults), len(self.faults)) for _ in range(count))
        return [kind for kinds in rounds for kind in kinds][:count]

    def _victim(self, role: Role) -> Node:
        """A process that is at work, at a random point in it."""
        nodes = self._deployment.of(role)
        self._random.shuffle(nodes)
        self._deployment.wait(f"a ready {role}", lambda: any(node.is_ready() for node in nodes))
        victim = max(nodes, key=Node.is_ready)
        self._await_write() if role == "intake" else time.sleep(self._random.random() / 4)
        return victim

    def _await_write(self) -> None:
        """Returns as an intake writes a record, so that its transaction is likely still open."""
        kafka = self._deployment.settings.kafka
        topic = kafka.topic_name(self._random.choice(["log.staged", "log.events"]))
        self._spy.assign([TopicPartition(topic, p, OFFSET_END) for p in range(kafka.partitions)])
        self._spy.poll(5)
        self._spy.unassign()

    def close(self) -> None:
        self._spy.close()

    def _kill(self, role: Role) -> None:
        self._deployment.kill(self._victim(role))
        if role == "worker" and self._random.random() < 0.5:
            self._tear_snapshots()
        self._deployment.add(role)

    def _tear_snapshots(self) -> None:
        storage = Storage(self._deployment.settings)
        for path in storage.list("snapshots/recent")[-2:]:
            with suppress(FileNotFoundError):
                storage.write(path, storage.read(path)[:-100])

    def _freeze(self, role: Role) -> None:
        victim = self._victim(role)
        victim.process.send_signal(signal.SIGSTOP)
        time.sleep(self._session_s + 2)
        victim.process.send_signal(signal.SIGCONT)

    def _add(self, role: Role) -> None:
        """A third process joins, and then an older one is asked to leave."""
        leaving = self._victim(role)
        self._deployment.wait(f"the new {role}", self._deployment.add(role).is_ready)
        self._deployment.stop(leaving)

    def _restart_broker(self) -> None:
        self._deployment.wait_until_ready()  # a process that starts with no broker ends, as it should
        self._await_write()
        self._broker.kill() if self._random.random() < 0.5 else self._broker.stop()
        self._broker.start()

    def _fill_data_dir(self) -> None:
        """Every write of a file breaks off after a few bytes, as on a full disk. This needs Linux."""
        deployment = self._deployment
        deployment.wait_until_ready()
        worker = deployment.of("worker")[0]
        failures = worker.metric("adloom_snapshot_failures_total")
        self._limit_files(100)
        time.sleep(2)
        deployment.wait(
            "a failed snapshot", lambda: worker.metric("adloom_snapshot_failures_total") > failures
        )
        self._limit_files(resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    def _limit_files(self, size: int) -> None:
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        for node in self._deployment.nodes:
            resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (size, hard))
