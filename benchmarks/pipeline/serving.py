"""Requests beside a stream of events: latency, freshness, capacity and sharing of work."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from adloom.offline.simulator import Simulator
from adloom.schemas.settings import Settings
from adloom.storage.archive import Archive
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.streams.kafka.topics import TopicAdmin, ensure_topics
from benchmarks.deployment import Deployment, Node
from benchmarks.pipeline import background
from benchmarks.pipeline.bench import Bench, cpu_s, is_idle, own_cores, resident_mib
from benchmarks.pipeline.load import ECHO_TOPICS, Load, Trial, percentile
from benchmarks.pipeline.traffic import Traffic
from benchmarks.serving.sides import copy_of, environments, send_catalog, trained_project

EVENTS_A_REQUEST = 50
USERS = 100_000
_FIRST_RATE = 30  # requests a second
_HELD_P99_MS = 250
_INTAKE_NICE = 10
_STAGES = ("features", "retrieval", "ranking", "auction", "results")
_TAIL_S = 3  # requests go on this long after the last event whose freshness is measured


@dataclass
class Service:
    deployment: Deployment
    load: Load
    traffic: Traffic
    rate: int

    def run(self, rate: int, seconds: float, echo: bool = False) -> Trial:
        with self.traffic.flowing(EVENTS_A_REQUEST * rate, seconds):
            return self.load.run(rate, seconds, echo)


def marketplace(ads: int) -> Simulator:
    return Simulator(users=USERS, ads=ads, end=now_ms())


@contextmanager
def start_service(
    bench: Bench,
    name: str,
    sim: Simulator,
    rate: int,
    copies: int = 1,
    side: str = "current",
    own: Mapping[str, object] | None = None,
    prepare: Callable[[Settings], None] = lambda settings: None,
) -> Iterator[Service]:
    """`copies` intakes and workers with the default models and `own` settings, warmed up at `rate`."""
    own = {**bench.overrides(name), "intake.linger_ms": 150, **(own or {})}
    settings = copy_of(trained_project(bench.kept), bench.folder / name, own)
    prepare(settings)
    ensure_topics(settings)
    ads, kafka = sim.ad_count, settings.kafka
    with ExitStack() as stack:
        deployment = stack.enter_context(Deployment(settings, environments()[side]))
        for role in ("intake", "worker") * copies:
            pid = deployment.add(role).process.pid
            if role == "intake":  # it shares the worker's cores, and has a second to spare
                os.setpriority(os.PRIO_PROCESS, pid, _INTAKE_NICE)
        bench.begin(f"loading {ads:,} ads")
        send_catalog(settings, sim)
        deployment.wait_until_ready()
        workers = deployment.of("worker")
        deployment.wait("the ads", lambda: all(worker.state()["ads"] == ads for worker in workers), 1_800, 1)
        deployment.wait("the index to be clustered", lambda: all(map(is_idle, deployment.nodes)), 600)

        bench.begin("warming up")
        if copies == 1:
            stack.enter_context(own_cores(workers, bench.broker))
        echo_topics = [kafka.topic_name(topic) for topic in ECHO_TOPICS]
        TopicAdmin(kafka).ensure(echo_topics)
        stack.enter_context(background.start("echo", kafka.brokers, *echo_topics))
        load = stack.enter_context(closing(Load(kafka, sim)))
        service = Service(deployment, load, Traffic(deployment, sim), rate)
        service.run(rate, bench.sized(4, 1))
        deployment.wait("the index to follow the queries", lambda: all(map(is_idle, workers)), 600)
        service.run(rate, bench.sized(40, 10), echo=True)  # until the broker has compiled its paths
        yield service


def released_capacity(bench: Bench, ads: int) -> int:
    """The most requests a second that the last release holds on this machine."""
    with start_service(bench, "released", marketplace(ads), _FIRST_RATE, side="released") as service:
        held, steps = _most_held(bench, service)
    bench.figures |= {"released_most_requests_per_s": held, "released_p99_ms_by_rate": steps}
    return held


def latency(bench: Bench, service: Service) -> None:
    seconds, (worker,) = bench.sized(60, 5), service.deployment.of("worker")
    nodes = service.deployment.nodes
    with service.traffic.flowing(EVENTS_A_REQUEST * service.rate, seconds + _TAIL_S):
        folded, spent, started = worker.metric("adloom_events_folded_total"), _cpu_s(nodes), now_ms()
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
        "requests_per_s": service.rate,
        "requests_not_ok": trial.not_ok,
        "candidates_ranked": percentile([result["counts"]["retrieved"] for result in trial.results], 50),
        "background_events_per_s": round(events_per_s),
        "request_p50_ms": percentile(trial.latency_ms, 50),
        "request_p90_ms": percentile(trial.latency_ms, 90),
        "stage_mean_ms": {stage: round(seconds * 1000, 2) for stage, seconds in stages.items()},
        "request_max_ms": percentile(trial.latency_ms, 100),
        "echo_p50_ms": percentile(trial.echo_ms, 50),
        "event_to_feature_p99_ms": freshness[0],
        "ad_to_servable_p99_ms": freshness[1],
        **{f"{node.role}_mib": round(resident_mib(node.process.pid)) for node in nodes},
        **{f"{node.role}_cores": round(used, 2) for node, used in zip(nodes, cores, strict=True)},
    }
    request_p99, echo_p99 = percentile(trial.latency_ms, 99), percentile(trial.echo_ms, 99)
    bench.ratios |= {
        "request_p99_ms": request_p99,
        "echo_p99_ms": echo_p99,
        "request_p99_over_echo_ms": round(request_p99 - echo_p99, 1),
        "freshness_p99_ms": None if None in freshness else max(freshness),
    }


def capacity(bench: Bench, service: Service) -> None:
    held, steps = _most_held(bench, service)
    bench.figures |= {"most_requests_per_s": held, "p99_ms_by_rate": steps}


def scaling(bench: Bench) -> None:
    """How two intakes and two workers share the work. Every worker folds every event."""
    sim = marketplace(bench.sized(20_000, 500))
    with start_service(bench, "scaling", sim, bench.sized(200, 10), copies=2) as service:
        before = _work_done(service.deployment)
        service.run(service.rate, bench.sized(20, 3))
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


def _most_held(bench: Bench, service: Service) -> tuple[int, dict[str, float]]:
    """Raises the rate a fifth at a time, until a request fails or the p99 passes a quarter of a second."""
    held, rate, steps = 0, service.rate, {}
    while True:
        trial = service.run(rate, bench.sized(8, 2))
        steps[str(rate)] = percentile(trial.latency_ms, 99)
        if trial.not_ok or steps[str(rate)] > _HELD_P99_MS:
            return held, steps
        held, rate = rate, rate * 6 // 5


def _cpu_s(nodes: list[Node]) -> np.ndarray:
    return np.array([cpu_s(node.process.pid) for node in nodes])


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
