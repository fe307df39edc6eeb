"""Requests beside a stream of events: latency, freshness, capacity, sharing of work and memory over time."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, json_lines, make_project
from adloom.offline.training import release_model, train
from adloom.schemas.settings import Settings
from adloom.storage.archive import Archive
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.streams.kafka.topics import TopicAdmin, ensure_topics
from adloom.streams.local.processes import Child
from benchmarks.deployment import Deployment, Node
from benchmarks.harness import note
from benchmarks.pipeline.bench import Bench, cpu_s, pin, resident_mib
from benchmarks.pipeline.load import ECHO_TOPICS, Load, Trial, percentile
from benchmarks.serving.sides import send_catalog

_USERS = 100_000
_REQUESTS_A_SECOND = 50
_HELD_P99_MS = 250
_INTAKE_NICE = 10
_STAGES = ("features", "retrieval", "ranking", "auction")
_TAIL_S = 3  # requests go on this long after the last event whose freshness is measured


@dataclass
class Service:
    deployment: Deployment
    load: Load
    rate: int


@contextmanager
def start_service(bench: Bench, name: str, ads: int, copies: int) -> Iterator[Service]:
    """`copies` intakes and workers with the default models and `ads` ads, under 10,000 events a second."""
    end = now_ms()
    settings = _trained_project(bench, name, end)
    sim = Simulator(users=_USERS, ads=ads, end=end)
    with ExitStack() as stack:
        deployment = stack.enter_context(Deployment(settings))
        for role in ("intake", "worker") * copies:
            pid = deployment.add(role).process.pid
            if role == "intake":  # it shares the worker's cores, and has a second to spare
                os.setpriority(os.PRIO_PROCESS, pid, _INTAKE_NICE)
        bench.begin(f"loading {ads:,} ads")
        send_catalog(settings, sim)
        deployment.wait_until_ready()
        workers = deployment.of("worker")
        deployment.wait("the ads", lambda: all(worker.state()["ads"] == ads for worker in workers), 1_800, 1)

        bench.begin("warming up")
        if copies == 1:
            _give_worker_own_cores(bench, deployment)
        kafka, pool = settings.kafka, settings.path("pool.jsonl")
        events = sim.events(bench.sized(200_000))
        for column in ("event_id", "timestamp"):  # each gets a new id, and the time of its arrival
            events = events.set_column(events.schema.get_field_index(column), column, pa.nulls(len(events)))
        pool.write_text("\n".join(json_lines(events).to_pylist()))
        echo_topics = [kafka.topic_name(topic) for topic in ECHO_TOPICS]
        TopicAdmin(kafka).ensure(echo_topics)
        rate = str(bench.sized(10_000))
        stack.enter_context(_background("events", kafka.brokers, kafka.topic_name("events"), str(pool), rate))
        stack.enter_context(_background("echo", kafka.brokers, *echo_topics))

        service = Service(
            deployment, stack.enter_context(closing(Load(kafka, sim))), bench.sized(_REQUESTS_A_SECOND, 10)
        )
        service.load.run(
            service.rate, bench.sized(60, 10), echo=True
        )  # until the broker has compiled its paths
        yield service


def latency(bench: Bench, service: Service) -> None:
    seconds, (worker,) = bench.sized(60, 5), service.deployment.of("worker")
    folded, started = worker.metric("adloom_events_folded_total"), now_ms()
    nodes = service.deployment.nodes
    spent = _cpu_s(nodes)
    trial = service.load.run(service.rate, seconds + _TAIL_S, echo=True)
    cores = ((_cpu_s(nodes) - spent) * 1000 / (now_ms() - started)).tolist()
    events_per_s = (worker.metric("adloom_events_folded_total") - folded) * 1000 / (now_ms() - started)
    events, ads = _freshness_ms(service, trial, started, started + seconds * 1000)
    scored = worker.metric("adloom_stage_seconds_count", stage="ranking")
    stages = {stage: worker.metric("adloom_stage_seconds_sum", stage=stage) / scored for stage in _STAGES}
    freshness = percentile(events, 99), percentile(ads, 99)
    bench.figures |= {
        "ads": worker.state()["ads"],
        "kernel": worker.state()["kernel"],
        "requests": len(trial.results),
        "requests_not_ok": trial.not_ok,
        "candidates_ranked": percentile([result["counts"]["retrieved"] for result in trial.results], 50),
        "background_events_per_s": round(events_per_s),
        "request_p50_ms": percentile(trial.latency_ms, 50),
        "request_p90_ms": percentile(trial.latency_ms, 90),
        "stage_mean_ms": {stage: round(seconds * 1000, 1) for stage, seconds in stages.items()},
        "request_max_ms": percentile(trial.latency_ms, 100),
        "echo_p50_ms": percentile(trial.echo_ms, 50),
        "event_to_feature_p99_ms": freshness[0],
        "ad_to_servable_p99_ms": freshness[1],
        **{f"{node.role}_mib": round(resident_mib(node.process.pid)) for node in nodes},
        **{f"{node.role}_cores": round(used, 2) for node, used in zip(nodes, cores, strict=True)},
    }
    bench.ratios |= {
        "request_p99_ms": percentile(trial.latency_ms, 99),
        "echo_p99_ms": percentile(trial.echo_ms, 99),
        "freshness_p99_ms": None if None in freshness else max(freshness),
    }


def capacity(bench: Bench, service: Service) -> None:
    """Raises the rate a fifth at a time, until a request fails or the p99 passes a quarter of a second."""
    held, rate, steps = 0, service.rate * 3 // 5, {}
    while True:
        trial = service.load.run(rate, bench.sized(8, 2))
        steps[str(rate)] = percentile(trial.latency_ms, 99)
        if trial.not_ok or steps[str(rate)] > _HELD_P99_MS:
            break
        held, rate = rate, rate * 6 // 5
    bench.figures |= {"most_requests_per_s": held, "p99_ms_by_rate": steps}


def soak(bench: Bench, service: Service) -> None:
    """Twenty minutes of the latency section's load, with each process's memory after every minute."""
    nodes = {node.role: node for node in service.deployment.nodes}
    memory: dict[str, list[int]] = {role: [] for role in nodes}
    waits, not_ok = [], 0
    started, minute_s = time.monotonic(), bench.sized(60)
    for minute in range(20):
        # By the clock, since a worker that is behind answers for a while after the last request.
        left_s = started + (minute + 1) * minute_s - time.monotonic()
        trial = service.load.run(service.rate, max(left_s, 1))
        waits += trial.latency_ms
        not_ok += trial.not_ok
        for role, node in nodes.items():
            memory[role].append(round(resident_mib(node.process.pid)))
        note(f"minute {minute + 1}: " + ", ".join(f"{role} {mib[-1]} MiB" for role, mib in memory.items()))
    bench.figures |= {
        **{f"soak_{role}_mib": mib for role, mib in memory.items()},
        **{
            f"soak_{part}_mib": round(nodes["worker"].metric("adloom_state_bytes", part=part) / 2**20)
            for part in ("features", "ledger", "index")
        },
        "soak_dedupe_mib": round(nodes["intake"].metric("adloom_intake_dedupe_bytes") / 2**20),
        "soak_request_p99_ms": percentile(waits, 99),
        "soak_requests_not_ok": not_ok,
    }


def scaling(bench: Bench) -> None:
    """How two intakes and two workers share the work. Every worker folds every event."""
    with start_service(bench, "scaling", bench.sized(20_000, 500), copies=2) as service:
        before = _work_done(service.deployment)
        service.load.run(service.rate, bench.sized(20, 3))
        for name, after in _work_done(service.deployment).items():
            done = after - before[name]
            bench.figures[f"{name}_shares"] = np.round(done / done.sum(), 2).tolist()


def _work_done(deployment: Deployment) -> dict[str, np.ndarray]:
    intakes, workers = deployment.of("intake"), deployment.of("worker")
    return {
        "intake_event": np.array([intake.metric("adloom_intake_events_logged_total") for intake in intakes]),
        "intake_cpu": _cpu_s(intakes),
        "worker_request": np.array([worker.metric("adloom_results_total") for worker in workers]),
        "worker_cpu": _cpu_s(workers),
    }


def _give_worker_own_cores(bench: Bench, deployment: Deployment) -> None:
    """Half of them. The broker and the load share the rest, and intake takes what any core has left."""
    cores, (worker,) = sorted(os.sched_getaffinity(0)), deployment.of("worker")
    if half := len(cores) // 2:
        pin(worker.process.pid, cores[half:])
        for pid in (os.getpid(), bench.broker.pid):
            pin(pid, cores[:half])


def _cpu_s(nodes: list[Node]) -> np.ndarray:
    return np.array([cpu_s(node.process.pid) for node in nodes])


def _trained_project(bench: Bench, name: str, end: int) -> Settings:
    """Models of the default size. A short fit on few ads does not change what they cost to serve."""
    bench.begin("training")
    torch.set_num_threads(1)
    short = {"training.retriever": {"epochs": 1}, "training.ranker": {"epochs": 1}}
    own = bench.overrides(name) | short | {"intake.linger_ms": 150, "retrieval.threads": 1}
    settings = make_project(bench.folder / name, Simulator(end=end), 20_000, own)
    ensure_topics(settings)
    release_features(settings)
    train(settings)
    release_model(settings, force=True)
    return settings


def _background(*arguments: str) -> Child:
    return Child(
        [sys.executable, "-m", "benchmarks.pipeline.background", *arguments], cwd=Path(__file__).parents[2]
    )


def _freshness_ms(service: Service, trial: Trial, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    """For each event and ad sent between those times, how long it was until a result's positions held it.

    Results come a period apart, so each delay is overstated by up to that much. What no result held has
    waited for ever.
    """
    settings = service.deployment.settings
    archive = Archive(Storage(settings))
    results = sorted(trial.results, key=lambda result: result["timestamp"])
    times, positions = np.array([r["timestamp"] for r in results]), [r["positions"] for r in results]
    service.deployment.wait("the archive", lambda: _covers(archive, positions[-1]), every_s=1)

    def delays(dataset: str, partition: int, held: list[int]) -> np.ndarray:
        rows = pa.concat_tables(archive.read(dataset, partition, columns=["offset", "received_at"]))
        offsets, sent = rows["offset"].to_numpy(), rows["received_at"].to_numpy()
        inside = (sent >= start) & (sent < end)
        first = np.searchsorted(held, offsets[inside], side="right")
        return np.append(times, np.inf)[first] - sent[inside]

    partitions = range(settings.kafka.partitions)
    events = np.concatenate(
        [delays("events", p, [held["events"][p] for held in positions]) for p in partitions]
    )
    return events, delays("ads", 0, [held["catalog"] for held in positions])


def _covers(archive: Archive, positions: dict) -> bool:
    held = archive.positions()
    pairs = zip((held.catalog, *held.events), (positions["catalog"], *positions["events"]), strict=True)
    return all(archived >= folded - 1 for archived, folded in pairs)  # the last offset may be a marker
