"""One run: a project, Kafka, two intakes, two workers a shard, faults one after another, and the audit."""

import math
import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import release_model, train
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.topics import ensure_topics
from benchmarks.deployment import Deployment, Node
from benchmarks.faults import fast_clock
from benchmarks.faults.audit import Audit
from benchmarks.faults.cluster import Cluster
from benchmarks.faults.injector import Injector
from benchmarks.faults.traffic import MIN_CPC_MICROS, REPEAT_WINDOW_MS, Traffic
from benchmarks.harness import note
from benchmarks.object_store import ObjectStore

_FIRST_FEATURES = ["user_events", "user_value_1d", "recent_clicks", "ad_events", "pair_clicks"]
_PATIENCE_S = 300


@dataclass
class Outcome:
    checked: dict[str, int]
    wrong: dict[str, int]
    # For each fault, the longest that an event then waited for the log, or a request for its result.
    recovery_s: dict[str, list[float]]


def run_scenario(
    folder: Path,
    faults: int,
    seed: int,
    session_s: float,
    limit_s: float = math.inf,
    clustered: bool = False,
    shards: int = 1,
) -> Outcome:
    """`clustered` is on three brokers and an object store, and otherwise on one broker and a folder."""
    deadline = time.monotonic() + limit_s
    sim = Simulator(seed, users=40, ads=30, end=now_ms(), days=2, targeted=0, capped=0)
    with (
        Cluster(folder / "kafka", 3 if clustered else 1) as cluster,
        ObjectStore(folder / "store") if clustered else nullcontext() as store,
    ):
        settings = _make_project(folder / "project", sim, cluster.address, store, session_s, shards)
        traffic = Traffic(settings, sim, seed, tick_s=0.4 if clustered or shards > 1 else 0.125)
        with Deployment(settings, fast_clock.environment()) as deployment:
            _start(deployment, traffic)
            settle = partial(_settle, deployment, traffic)
            with (
                traffic,
                closing(Injector(deployment, cluster, store, settle, traffic.erase_user, seed)) as injector,
            ):
                recovery_s = _inject(deployment, traffic, injector, faults, deadline)
                _drain(deployment, traffic)
            audit = Audit(settings, traffic)
            audit.run(deployment)
    return Outcome(audit.checked, audit.wrong | {"failed_stops": injector.failed_stops}, recovery_s)


def _make_project(
    folder: Path, sim: Simulator, brokers: str, store: ObjectStore | None, session_s: float, shards: int
) -> Settings:
    session_ms = round(session_s * 1000)
    client = {"session.timeout.ms": session_ms, "transaction.timeout.ms": session_ms * 3 // 2}
    overrides = {
        "kafka.brokers": brokers,
        # Five processes and a broker share the machine, so they ask Kafka less often than by default.
        "kafka.client": client | {"heartbeat.interval.ms": 600, "fetch.wait.max.ms": 500},
        "auction.repeat_click_window": f"{REPEAT_WINDOW_MS}ms",
        "auction.min_cpc_micros": MIN_CPC_MICROS,
        "intake.linger_ms": 400,
        "worker.snapshot_every": "3s",
        "worker.shards": shards,
        "training.retriever": {"epochs": 1, "dim": 8, "negatives": 8, "batch_size": 32},
        "training.ranker": {"epochs": 1, "hidden": 8, "layers": 1, "batch_size": 32},
    }
    if store:
        overrides |= {
            "data_dir": store.address,
            "kafka.partitions": 3,
            "intake.linger_ms": 1000,
            "intake.archive.flush_interval": "10s",
            "worker.snapshot_every": "8s",
        }
    settings = make_project(folder, sim, 3_000, overrides)
    shutil.copyfile(Path(__file__).with_name("features.py"), settings.features_path)
    ensure_topics(settings)
    release_features(settings, _FIRST_FEATURES)
    return settings


def _start(deployment: Deployment, traffic: Traffic) -> None:
    traffic.send_catalog()
    for _ in range(2):
        deployment.add("intake")
        for shard in range(deployment.settings.worker.shards):
            deployment.add("worker", shard=shard)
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
    traffic.take_longest_wait_s()
    with ThreadPoolExecutor(1) as background:
        for number, kind in enumerate(injector.schedule(faults)):
            if not releases and time.monotonic() > deadline:
                break
            # A command that cannot reach data_dir fails, as it should.
            due = [] if kind == "hang_store" else [each for each in releases if each[0] <= number]
            releasing = [background.submit(release) for _, release in due]
            releases = releases[len(due) :]
            injector.faults[kind]()
            _settle(deployment, traffic)
            recovery_s[kind].append(traffic.take_longest_wait_s())
            note(f"fault {number + 1} of {faults}: {kind}, recovered in {recovery_s[kind][-1]:.1f} s")
            for release in releasing:
                release.result()
    for _, release in releases:
        release()
    return recovery_s


def _settle(deployment: Deployment, traffic: Traffic) -> None:
    """Waits for what is sent in the next moment, which is enough to reach every partition."""
    moment = time.monotonic() + 1
    deployment.wait("the traffic to get through", lambda: traffic.is_through(moment), _PATIENCE_S)


def _drain(deployment: Deployment, traffic: Traffic) -> None:
    def is_current(worker: Node) -> bool:
        state = worker.state()
        folded = all(state["positions"]["events"][p] > offset for p, offset in traffic.log_offsets.items())
        is_clean = not worker.metric("adloom_erasures_pending")
        return (
            folded
            and is_clean
            and state["releases"]["features"] == 2
            and state["model_version"] != "baseline"
        )

    deployment.wait_until_ready()
    traffic.finish_sending()
    with suppress(TimeoutError):  # the audit counts what never came
        _settle(deployment, traffic)
    workers = deployment.of("worker")
    deployment.wait("the workers to hold the log and the releases", lambda: all(map(is_current, workers)))
