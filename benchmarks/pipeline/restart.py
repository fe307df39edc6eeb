"""How long intake and a worker take to start after a day of one-ad edits, beside the same ads with none."""

import statistics
import time
from collections import defaultdict

import numpy as np
import pyarrow as pa
from confluent_kafka import Producer

from adloom.offline.simulator import Simulator, make_project
from adloom.schemas.codecs.log import encode_batch
from adloom.schemas.settings import Settings
from adloom.storage.archive import Archive
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.reader import Reader
from adloom.streams.local.pipeline import Role
from benchmarks.deployment import Deployment
from benchmarks.pipeline.bench import Bench, cpu_s
from benchmarks.pipeline.pump import start_pipeline

_ADS, _EDITS = 10_000, 400_000
_ROUNDS = 3
_ROLES: tuple[Role, ...] = ("intake", "worker")


def after_edits(bench: Bench) -> None:
    sim, edits = Simulator(users=1_000, ads=_ADS, end=now_ms()), bench.sized(_EDITS)
    projects = {}
    for name in ("unedited", "edited"):
        projects[name] = make_project(bench.folder / name, sim, 0, bench.overrides(name))
        with start_pipeline(projects[name], sim) as deployment:
            _stop(deployment)
    bench.begin(f"writing {edits:,} edits")
    end = _write_edits(projects["edited"], sim.ads(), edits)
    bench.begin("folding and archiving them")
    _take_in(bench, projects["edited"], end)

    bench.begin("restarting")
    samples = defaultdict(list)
    for _ in range(_ROUNDS):
        for role in _ROLES:
            for name, settings in projects.items():
                for clock, seconds in _start(settings, role).items():
                    samples[role, clock, name].append(seconds)
    medians = {key: statistics.median(seconds) for key, seconds in samples.items()}
    bench.figures["edits"] = edits
    for (role, clock, name), seconds in sorted(medians.items()):
        bench.figures[f"{role}_start_{name}_{clock}"] = round(seconds, 2)
    ratios = (medians[role, clock, "edited"] / medians[role, clock, "unedited"] for role, clock, _ in medians)
    bench.ratios["restart_after_edits"] = round(max(ratios), 2)


def _write_edits(settings: Settings, ads: pa.Table, count: int) -> int:
    """Each edit as a record of its own, as intake logs a few a second. Returns the log's end."""
    kafka, started = settings.kafka, now_ms() - count
    topic, producer = kafka.topic_name("log.catalog"), Producer(producer_config(kafka, {"linger.ms": 20}))
    for first in range(0, count, len(ads)):
        edited = ads[: count - first]
        numbers = first + np.arange(len(edited))
        columns = {"bid_micros": 100_000 + numbers, "logged_at": np.full(len(edited), now_ms())}
        columns |= dict.fromkeys(("timestamp", "received_at"), started + numbers)
        edited = pa.table([columns.get(name, edited[name]) for name in ads.column_names], ads.schema)
        for row in range(len(edited)):
            producer.produce(topic, encode_batch("ads", edited[row : row + 1]), partition=0)
        producer.flush()
    with Reader(kafka) as reader:
        return reader.ends([(topic, 0)])[topic, 0]


def _take_in(bench: Bench, settings: Settings, end: int) -> None:
    """Leave the project as if it had been running while the edits came."""
    archive = Archive(Storage(settings))
    with Deployment(settings) as deployment:
        intake, worker = map(deployment.add, _ROLES)
        deployment.wait("the edits", lambda: intake.is_ready() and worker.is_ready(), 1_800, 1)
        deployment.wait("the archive", lambda: archive.positions().catalog >= end, 1_800, 1)
        if worker.state()["positions"]["catalog"] < end:
            raise AssertionError("The worker was ready before it had folded the edits.")
        bench.figures |= {f"{node.role}_edits_cpu_s": cpu_s(node.process.pid) for node in deployment.nodes}
        _stop(deployment)


def _start(settings: Settings, role: Role) -> dict[str, float]:
    with Deployment(settings) as deployment:
        started, node = time.perf_counter(), deployment.add(role)
        deployment.wait("the start", node.is_ready, every_s=0.05)
        spent = {"s": time.perf_counter() - started, "cpu_s": cpu_s(node.process.pid)}
        _stop(deployment)
    return spent


def _stop(deployment: Deployment) -> None:
    for node in list(deployment.nodes):
        deployment.stop(node)
