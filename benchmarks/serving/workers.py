"""Whole requests through `POST /rank`, to a worker of each side in turn."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from adloom.offline.simulator import Simulator
from adloom.storage.clock import now_ms
from adloom.streams.kafka.topics import ensure_topics
from adloom.streams.local.broker import LocalBroker
from benchmarks.deployment import Deployment, Node
from benchmarks.harness import note
from benchmarks.pipeline.bench import cpu_s, is_idle, own_cores, resident_mib
from benchmarks.pipeline.load import percentile
from benchmarks.serving.callers import closed_loop
from benchmarks.serving.sides import copy_of, environments, send_catalog

CALLERS = 32
_STAGES = ("features", "retrieval", "ranking", "auction", "results")


@contextmanager
def start_workers(
    project: Path, folder: Path, broker: LocalBroker, ads: int
) -> Iterator[dict[str, Deployment]]:
    """A worker of each side with the whole catalogue, on cores that nothing else here uses."""
    sim = Simulator(ads=ads, end=now_ms())
    with ExitStack() as stack:
        sides = {}
        note(f"loading {ads:,} ads")
        for side, env in environments().items():
            kafka = {"kafka.brokers": broker.address, "kafka.prefix": f"requests-{side}."}
            settings = copy_of(project, folder / f"requests-{side}", kafka)
            ensure_topics(settings)
            send_catalog(settings, sim)
            sides[side] = stack.enter_context(Deployment(settings, env))
            for role in ("intake", "worker"):
                sides[side].add(role)
        for deployment in sides.values():
            (intake,), (worker,) = deployment.of("intake"), deployment.of("worker")
            deployment.wait_until_ready()
            deployment.wait("the ads", lambda worker=worker: worker.state()["ads"] == ads, 1_800, 1)
            deployment.stop(intake)  # it would archive the results on the callers' cores
            deployment.wait("the index to be clustered", lambda worker=worker: is_idle(worker), 600)
        stack.enter_context(own_cores([each.of("worker")[0] for each in sides.values()], broker))
        yield sides


def request_bodies(count: int, **fields: Any) -> list[bytes]:
    return [msgspec.json.encode(request | fields) for request in Simulator(end=now_ms()).requests(count)]


def measure_requests(sides: dict[str, Deployment], turns: int, seconds: float) -> tuple[dict, dict]:
    workers = {side: deployment.of("worker")[0] for side, deployment in sides.items()}
    _check_alike(list(workers.values()))
    bodies = request_bodies(5_000)
    next_body = {side: cycle(bodies) for side in workers}
    cpu, waits, rates = defaultdict(list), defaultdict(list), defaultdict(list)
    stages: dict[str, Counter[str]] = defaultdict(Counter)
    for turn in range(turns + 1):  # the first warms up
        for side, worker in workers.items():
            staged, spent, began = _stage_seconds(worker), cpu_s(worker.process.pid), time.perf_counter()
            replies = closed_loop(worker.url, next_body[side], CALLERS, seconds)
            elapsed = time.perf_counter() - began
            time.sleep(0.1)  # for what is published after the replies
            spent, staged = cpu_s(worker.process.pid) - spent, _stage_seconds(worker) - staged
            alone = closed_loop(worker.url, next_body[side], 1, seconds / 2)
            if not all(reply.is_ok for reply in replies + alone):
                raise AssertionError(f"The {side} worker refused a request.")
            if turn:
                cpu[side].append(spent / len(replies) * 1000)
                rates[side].append(len(replies) / elapsed)
                waits[side] += [reply.wait_ms for reply in alone]
                stages[side] += staged + Counter(requests=len(replies))

    figures: dict[str, Any] = {"kernel": workers["current"].state()["kernel"]}
    for side, worker in workers.items():
        requests = stages[side].pop("requests")
        figures |= {
            f"{side}_cpu_ms": statistics.median(cpu[side]),
            f"{side}_requests_per_core_s": round(1000 / statistics.median(cpu[side])),
            f"{side}_requests_per_s": round(statistics.median(rates[side])),
            f"{side}_alone_p50_ms": statistics.median(waits[side]),
            f"{side}_alone_p99_ms": percentile(waits[side], 99),
            f"{side}_stage_ms": {name: round(s / requests * 1000, 3) for name, s in stages[side].items()},
            f"{side}_mib": round(resident_mib(worker.process.pid)),
        }
    return figures, {
        "request_cpu": figures["released_cpu_ms"] / figures["current_cpu_ms"],
        "request_alone": figures["released_alone_p50_ms"] / figures["current_alone_p50_ms"],
        "memory": figures["current_mib"] / figures["released_mib"],
    }


def _stage_seconds(worker: Node) -> Counter[str]:
    return Counter({stage: worker.metric("adloom_stage_seconds_sum", stage=stage) for stage in _STAGES})


def _check_alike(workers: list[Node]) -> None:
    """Both sides must give the same ads from 200 candidates. Prices drift, as a feature decays."""
    for request in map(msgspec.json.decode, request_bodies(20)):
        results = [worker.rank(request) for worker in workers]
        ads = [[ad["ad_id"] for ad in each["ads"]] for each in results]
        prices = [[ad["price_micros"] for ad in each["ads"]] for each in results]
        ranked = {each["counts"]["retrieved"] for each in results}
        if ads[0] != ads[1] or not np.allclose(*prices, rtol=1e-4) or ranked != {200}:
            raise AssertionError(f"The two sides' results differ: {results}")
