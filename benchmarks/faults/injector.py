"""The faults. Each returns once it is over, and leaves as many processes running or starting."""

import os
import random
import resource
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import folder_of
from adloom.streams.kafka.config import consumer_config
from adloom.streams.local.broker import LocalBroker
from adloom.streams.local.pipeline import Role
from benchmarks.deployment import Deployment, Node
from benchmarks.faults import fast_clock
from benchmarks.faults.cluster import Cluster
from benchmarks.harness import note
from benchmarks.object_store import ObjectStore

_HANG_S = 45
_FAST_S = 18  # long enough for an eviction and a snapshot


class Injector:
    """`settle` waits until new traffic gets through. The faults with a `store` need several brokers too."""

    def __init__(
        self,
        deployment: Deployment,
        cluster: Cluster,
        store: ObjectStore | None,
        settle: Callable[[], None],
        erase: Callable[[], None],
        seed: int,
    ) -> None:
        self._deployment, self._cluster, self._settle = deployment, cluster, settle
        self._session_s = int(deployment.settings.kafka.client["session.timeout.ms"]) / 1000
        self._random, self._hang_s = random.Random(seed), _HANG_S
        uncommitted = {"isolation.level": "read_uncommitted", "log_level": 0}
        self._spy = Consumer(consumer_config(deployment.settings.kafka, own=uncommitted))
        self.failed_stops = 0
        self.faults: dict[str, Callable[[], None]] = {
            "kill_intake": partial(self._kill, "intake"),
            "kill_worker": partial(self._kill, "worker"),
            "freeze_intake": partial(self._freeze, "intake"),
            "freeze_worker": partial(self._freeze, "worker"),
            "add_intake": partial(self._add, "intake"),
            "add_worker": partial(self._add, "worker"),
        }
        if deployment.settings.worker.shards > 1:
            self.faults |= {
                "kill_shard": self._kill_shard,
                "erase": erase,
                "erase_and_kill_worker": partial(self._beside, erase, partial(self._kill, "worker")),
            }
        if store is None:
            self.faults |= {"restart_broker": self._restart_broker, "fill_data_dir": self._fill_data_dir}
            return
        self.faults |= {
            "kill_all_intakes": self._kill_all_intakes,
            "kill_log_leader": partial(self._lose_leader, "log.events", "log.staged", "log.catalog"),
            "kill_coordinator": partial(self._lose_leader, "__transaction_state", "__consumer_offsets"),
            "freeze_leader": self._freeze_leader,
            "hang_store": partial(self._hang, store),
            "fast_clock_intake": partial(self._fast_clock, "intake"),
            "fast_clock_worker": partial(self._fast_clock, "worker"),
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
        self._deployment.kill(victim := self._victim(role))
        if role == "worker" and self._random.random() < 0.5:
            self._tear_snapshots(victim)
        self._deployment.add_like(victim)

    def _kill_shard(self) -> None:
        """Its workers come back only once the other shards have answered for them."""
        deployment = self._deployment
        deployment.wait_until_ready()
        shard = self._victim("worker").settings.worker.shard
        victims = [node for node in deployment.of("worker") if node.settings.worker.shard == shard]
        for victim in victims:
            deployment.kill(victim)
        self._settle()
        for victim in victims:
            deployment.add_like(victim)

    def _beside(self, background: Callable[[], None], fault: Callable[[], None]) -> None:
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(background)
            fault()
            running.result()

    def _tear_snapshots(self, worker: Node) -> None:
        storage = Storage(self._deployment.settings)
        for path in storage.list(f"{folder_of(worker.settings.worker.own_shard)}/recent")[-2:]:
            with suppress(OSError):  # pruned meanwhile
                storage.write(path, storage.read(path)[:-100])

    def _freeze(self, role: Role) -> None:
        victim = self._victim(role)
        victim.process.send_signal(signal.SIGSTOP)
        time.sleep(self._session_s + 2)
        victim.process.send_signal(signal.SIGCONT)

    def _add(self, role: Role) -> None:
        """A third process joins, and then an older one is asked to leave."""
        leaving = self._victim(role)
        self._deployment.wait(f"the new {role}", self._deployment.add_like(leaving).is_ready)
        self._stop(leaving)

    def _stop(self, node: Node) -> None:
        """One that fails to stop is a fault too, so the run goes on to its audit."""
        try:
            self._deployment.stop(node)
        except RuntimeError as error:
            self.failed_stops += 1
            note(str(error))

    def _restart_broker(self) -> None:
        self._deployment.wait_until_ready()  # a process that starts with no broker ends, as it should
        self._await_write()
        (broker,) = self._cluster.brokers.values()
        broker.kill() if self._random.random() < 0.5 else broker.stop()
        broker.start()

    def _kill_all_intakes(self) -> None:
        """Clicks and campaign edits pile up meanwhile, and must be billed as if nothing had happened."""
        self._victim("intake")
        intakes = self._deployment.of("intake")
        for intake in intakes:
            self._deployment.kill(intake)
        time.sleep(3)
        for _ in intakes:
            self._deployment.add("intake")

    def _leader(self, *topics: str) -> LocalBroker:
        self._deployment.wait("every replica to be in sync", self._cluster.is_whole, every_s=0.5)
        topic, kafka = self._random.choice(topics), self._deployment.settings.kafka
        broker = self._cluster.leader(topic if topic.startswith("__") else kafka.topic_name(topic))
        self._await_write()
        return broker

    def _lose_leader(self, *topics: str) -> None:
        """It comes back only once traffic has got through without it."""
        broker = self._leader(*topics)
        broker.kill()
        self._settle()
        broker.start()

    def _freeze_leader(self) -> None:
        """It wakes after it was replaced, still taking itself for the leader."""
        pid = self._leader("log.events", "results", "__transaction_state").pid
        os.kill(pid, signal.SIGSTOP)
        time.sleep(7)
        os.kill(pid, signal.SIGCONT)

    def _hang(self, store: ObjectStore) -> None:
        """Traffic must get through before the store answers again. Only the first hang is a long one."""
        self._deployment.wait_until_ready()  # a process that starts with no data_dir ends, as it should
        with store.hung():
            time.sleep(self._hang_s)
            self._settle()
        self._hang_s = _HANG_S / 5

    def _fast_clock(self, role: Role) -> None:
        """A clock jumps, or a process starts with a fast one. It is set right, or the process is replaced."""
        deployment, victim = self._deployment, self._victim(role)
        if self._random.random() < 0.5:
            fast_clock.flip(victim)
        else:
            deployment.kill(victim)
            victim = deployment.add_like(victim, fast_clock.environment(fast=True))
            deployment.wait(f"the new {role}", victim.is_ready)
        time.sleep(_FAST_S if role == "worker" else _FAST_S / 4)
        if self._random.random() < 0.5:
            fast_clock.flip(victim)
        else:
            self._stop(victim)
            deployment.add_like(victim)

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
