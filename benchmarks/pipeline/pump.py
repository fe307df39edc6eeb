"""Events through one intake and one worker, and the CPU that they take."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa
from confluent_kafka import Producer

from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, json_lines, messages
from adloom.schemas.settings import Settings
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.client import Client
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.topics import TopicAdmin
from benchmarks.deployment import Deployment
from benchmarks.pipeline.bench import cpu_s


@contextmanager
def start_pipeline(
    settings: Settings, sim: Simulator, env: Mapping[str, str] | None = None
) -> Iterator[Deployment]:
    """One intake and one worker, ready, with the simulator's ads and campaigns."""
    release_features(settings)
    with Client(settings) as client:
        client.send_campaigns(messages(sim.campaigns()))
        ads = client.send_ads(messages(sim.ads()))
    with Deployment(settings, env) as deployment:
        deployment.add("intake")
        worker = deployment.add("worker")
        deployment.wait_until_ready()
        deployment.wait("the ads", lambda: worker.state()["ads"] == ads)
        yield deployment


def pump(
    deployment: Deployment, events: pa.Table, others: Mapping[str, int] | None = None
) -> tuple[float, dict[str, float]]:
    """Seconds until the events are in features, and each process's CPU until they are archived too.

    `others` names more processes to measure, by id.
    """
    (intake,), (worker,) = deployment.of("intake"), deployment.of("worker")
    pids = {"intake": intake.process.pid, "worker": worker.process.pid, **(others or {})}
    producer = stage(deployment.settings.kafka, events)
    total = worker.metric("adloom_events_folded_total") + len(events)
    before, started = {name: cpu_s(pid) for name, pid in pids.items()}, time.perf_counter()
    producer.commit_transaction()
    deployment.wait("the fold", lambda: worker.metric("adloom_events_folded_total") >= total, 1_800, 0.5)
    wall_s = time.perf_counter() - started
    deployment.wait(
        "the archive",
        lambda: intake.metric("adloom_archive_rows_total", dataset="events") >= total,
        600,
        0.25,
    )
    return wall_s, {name: cpu_s(pid) - before[name] for name, pid in pids.items()}


def stage(kafka: KafkaSettings, events: pa.Table) -> Producer:
    """Writes the events in an open transaction. They appear at once on commit, so sending is not measured."""
    topic = kafka.topic_name("events")
    TopicAdmin(kafka).ensure([topic])
    own = {"transactional.id": topic, "transaction.timeout.ms": 900_000, "linger.ms": 20}
    producer = Producer(producer_config(kafka, own))
    producer.init_transactions()
    producer.begin_transaction()
    for start in range(0, len(events), 50_000):
        part = events.slice(start, 50_000)
        for value, key in zip(json_lines(part).to_pylist(), part["user_id"].to_pylist(), strict=True):
            producer.produce(topic, value, key)
        producer.flush()
    return producer
