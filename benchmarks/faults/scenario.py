"""One run: a project, a broker, two intakes, two workers, faults one after another, and the audit."""

import math
import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import release_model, train
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.topics import ensure_topics
from adloom.streams.local.broker import LocalBroker
from benchmarks.deployment import Deployment, Node
from benchmarks.faults.audit import Audit
from benchmarks.faults.injector import Injector
from benchmarks.faults.traffic import Traffic
from benchmarks.harness import note

_FIRST_FEATURES = ["user_events", "user_value_1d", "recent_clicks", "ad_events", "pair_clicks"]
_PATIENCE_S = 120
# A killed broker cannot register again until its old session ends, which by default takes 9 s.
_QUICK_RESTART = {"broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500"}


@dataclass
class Outcome:
    checked: dict[str, int]
    wrong: dict[str, int]
    # For each fault, the longest that an event then waited for the log, or a request for its result.
    recovery_s: dict[str, list[float]]


def run_scenario(
    folder: Path, faults: int, seed: int, session_s: float, limit_s: float = math.inf
) -> Outcome:
    deadline = time.monotonic() + limit_s
    sim = Simulator(seed, users=40, ads=30, end=now_ms(), days=2, targeted=0, capped=0)
    with LocalBroker(folder / "kafka", properties=_QUICK_RESTART) as broker:
        settings = _make_project(folder / "project", sim, broker.address, session_s)
        traffic = Traffic(settings, sim, seed)
        with Deployment(settings) as deployment:
            _start(deployment, traffic)
            with traffic, closing(Injector(deployment, broker, session_s, seed)) as injector:
                recovery_s = _inject(deployment, traffic, injector, faults, deadline)
                _drain(deployment, traffic)
            audit = Audit(settings, traffic)
            audit.run(deployment)
        broker.kill()
    return Outcome(audit.checked, audit.wrong, recovery_s)


def _make_project(folder: Path, sim: Simulator, brokers: str, session_s: float) -> Settings:
    session_ms = round(session_s * 1000)
    client = {"session.timeout.ms": session_ms, "transaction.timeout.ms": session_ms * 3 // 2}
    overrides = {
        "kafka.brokers": brokers,
        # Five processes and a broker share the machine, so they ask Kafka less often than by default.
        "kafka.client": client | {"heartbeat.interval.ms": 600, "fetch.wait.max.ms": 500},
        "intake.linger_ms": 400,
        "worker.snapshot_every": "3s",
        "training.retriever": {"epochs": 1, "dim": 8, "negatives": 8, "batch_size": 32},
        "training.ranker": {"epochs": 1, "hidden": 8, "layers": 1, "batch_size": 32},
    }
    settings = make_project(folder, sim, 3_000, overrides)
    shutil.copyfile(Path(__file__).with_name("features.py"), settings.features_path)
    ensure_topics(settings)
    release_features(settings, _FIRST_FEATURES)
    return settings


def _start(deployment: Deployment, traffic: Traffic) -> None:
    traffic.send_catalog()
    for role in ("intake", "worker") * 2:
        deployment.add(role)
    train(deployment.settings)
    deployment.wait_until_ready()
    workers, ads = deployment.of("worker"), len(traffic.ads)
    deployment.wait("the ads", lambda: all(worker.state()["ads"] == ads for worker in workers))


def _inject(
    deployment: Deployment, traffic: Traffic, injector: Injector, faults: int, deadline: float
) -> dict[str, list[float]]:
    settings, recovery_s = deployment.settings, defaultdict(list)
    releases = [
        (faults // 3, lambda: release_features(settings)),
        (2 * faults // 3, lambda: release_model(settings, force=True)),
    ]
    _settle(deployment, traffic)
    with ThreadPoolExecutor(1) as background:
        for number, kind in enumerate(injector.schedule(faults)):
            if number > releases[-1][0] and time.monotonic() > deadline:
                break
            releasing = [background.submit(release) for due, release in releases if due == number]
            injector.faults[kind]()
            recovery_s[kind].append(_settle(deployment, traffic))
            note(f"fault {number + 1} of {faults}: {kind}, recovered in {recovery_s[kind][-1]:.1f} s")
            for release in releasing:
                release.result()
    return recovery_s


def _settle(deployment: Deployment, traffic: Traffic) -> float:
    """Waits for what is sent in the next moment, which is enough to reach every partition."""
    moment = time.monotonic() + 1
    deployment.wait("the traffic to get through", lambda: traffic.is_through(moment), _PATIENCE_S)
    return traffic.take_longest_wait_s()


def _drain(deployment: Deployment, traffic: Traffic) -> None:
    def is_current(worker: Node) -> bool:
        state = worker.state()
        folded = all(state["positions"]["events"][p] > offset for p, offset in traffic.log_offsets.items())
        return folded and state["releases"]["features"] == 2 and state["model_version"] != "baseline"

    deployment.wait_until_ready()
    traffic.finish_sending()
    with suppress(TimeoutError):  # the audit counts what never came
        _settle(deployment, traffic)
    workers = deployment.of("worker")
    deployment.wait("the workers to hold the log and the releases", lambda: all(map(is_current, workers)))
