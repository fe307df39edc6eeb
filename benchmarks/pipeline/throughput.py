"""JSON events to updated features: the rate beside peers and in other forms, and memory for each user."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.simulator import Simulator, make_project
from adloom.schemas.attributes import CONTEXT_PREFIX
from adloom.schemas.decisions import Decision, Signer
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.topics import TopicAdmin
from benchmarks.deployment import Deployment
from benchmarks.pipeline.bench import Bench, resident_mib
from benchmarks.pipeline.peers import PEERS, run_peer, tiles
from benchmarks.pipeline.pump import pump, stage, start_pipeline

_WARM_UP = 10_000  # events that load the kernels; no contender's start is counted
_STATE_REPORT_S = 11  # a worker measures its state every 10 s


def against_peers(bench: Bench) -> None:
    sim = _marketplace()
    events = sim.events(_WARM_UP + bench.sized(2_000_000))
    sample = events.slice(0, 20).select(["user_id", "ad_id"]).to_pylist()
    with _project(bench, "throughput", sim) as deployment:
        _pump(bench, deployment, events[:_WARM_UP])
        figures = _pump(bench, deployment, events[_WARM_UP:])
        (worker,) = deployment.of("worker")
        for pair in sample:
            result = worker.rank({"user_id": pair["user_id"], "candidates": [pair["ad_id"]], "debug": True})
            for owner in ("user", "ad"):
                served = {
                    name.removeprefix(f"{owner}_"): v for name, v in result["ads"][0]["features"].items()
                }
                _check("adloom", served, events, pair[f"{owner}_id"], result["timestamp"])
    records = (bench.broker.directory / "data").glob(
        f"{deployment.settings.kafka.topic_name('log.events')}-*/*.log"
    )
    bench.figures |= figures | {
        "log_bytes_per_event": sum(file.stat().st_size for file in records) // len(events)
    }

    keys = [key for pair in sample for key in pair.values()]
    for name in bench.peers:
        bench.begin(name)
        rate = _peer_rate(bench, name, events.slice(0, bench.sized(PEERS[name].events)), keys)
        bench.figures[f"{name}_events_per_cpu_s"] = round(rate)
        bench.ratios[PEERS[name].ratio] = round(figures["events_per_cpu_s"] / rate, 1)


def forms(bench: Bench) -> None:
    """The same events in the forms that cost more: signed, with an undeclared attribute, and mapped."""
    sim, count = _marketplace(), bench.sized(200_000)
    events = sim.events(_WARM_UP + 2 * count)
    warm_up, first, second = events[:_WARM_UP], events[_WARM_UP:][:count], events[-count:]
    with _project(bench, "forms", sim) as deployment:
        _pump(bench, deployment, warm_up)
        undeclared = second.append_column(CONTEXT_PREFIX + "page", pa.repeat("basket", count))
        rates = {
            "signed": _pump(bench, deployment, _signed(first, Signer.from_settings(deployment.settings))),
            "undeclared": _pump(bench, deployment, undeclared),
        }
    mapping = {"events": {"fields": {"attributes.placement": "attributes.device"}}}
    with _project(bench, "mapped", sim, {"intake.mapping": mapping}) as deployment:
        _pump(bench, deployment, warm_up)
        rates["mapped"] = _pump(bench, deployment, first)
    for form, figures in rates.items():
        for rate in ("intake_events_per_cpu_s", "worker_events_per_cpu_s"):
            bench.figures[f"{form}_{rate}"] = figures[rate]


def users(bench: Bench) -> None:
    """A worker's memory for users with about five impressions each in a week."""
    count = bench.sized(200_000)
    sim = Simulator(users=count, ads=1_000, end=now_ms(), days=7)
    events = sim.events(5 * count)
    seen = pc.count_distinct(events["user_id"]).as_py()
    with _project(bench, "users", sim) as deployment:
        (worker,) = deployment.of("worker")
        before = resident_mib(worker.process.pid)
        _pump(bench, deployment, events)
        grown = resident_mib(worker.process.pid) - before
        time.sleep(_STATE_REPORT_S)
        state = {part: worker.metric("adloom_state_bytes", part=part) for part in ("features", "ledger")}
    bench.figures |= {
        "users": seen,
        "empty_worker_mib": round(before),
        "worker_bytes_per_user": round(grown * 2**20 / seen),
        **{f"{part}_bytes_per_user": round(size / seen) for part, size in state.items()},
    }


def _marketplace() -> Simulator:
    return Simulator(users=100_000, ads=10_000, end=now_ms(), days=1.5 / 24, targeted=0, capped=0)


def _signed(events: pa.Table, signer: Signer) -> pa.Table:
    rows = events.select(["timestamp", "event_id", "user_id", "ad_id", "campaign_id", "position"])
    ids = signer.sign_all(Decision(*row.values(), "cpc", 100_000) for row in rows.to_pylist())
    return events.set_column(events.schema.get_field_index("decision_id"), "decision_id", pa.array(ids))


@contextmanager
def _project(
    bench: Bench, name: str, sim: Simulator, own: dict[str, Any] | None = None
) -> Iterator[Deployment]:
    settings = make_project(bench.folder / name, sim, 0, bench.overrides(name) | (own or {}))
    shutil.copyfile(Path(__file__).with_name("features.py"), settings.features_path)
    with start_pipeline(settings, sim) as deployment:
        yield deployment


def _pump(bench: Bench, deployment: Deployment, events: pa.Table) -> dict[str, int]:
    wall_s, spent = pump(deployment, events, {"broker": bench.broker.pid})
    return {
        "events": len(events),
        "events_per_s": round(len(events) / wall_s),
        "events_per_cpu_s": round(len(events) / (spent["intake"] + spent["worker"])),
        **{f"{name}_events_per_cpu_s": round(len(events) / seconds) for name, seconds in spent.items()},
    }


def _peer_rate(bench: Bench, name: str, events: pa.Table, keys: list[str]) -> float:
    kafka = KafkaSettings(brokers=bench.broker.address, prefix=f"{name}.")
    stage(kafka, events).commit_transaction()
    if name == "faust":  # it takes minutes to notice a topic that it has made itself
        own = ("by-ad", "users-changelog", "ads-changelog")
        TopicAdmin(kafka).ensure([f"{kafka.topic_name('events')}-{topic}" for topic in own])
    job = {"brokers": kafka.brokers, "topic": kafka.topic_name("events"), "partitions": kafka.partitions}
    report = run_peer(name, bench.folder / name, job | {"events": len(events), "sample": keys})
    now = pc.max(events["timestamp"]).as_py()
    for key, state in report["states"].items():
        _check(name, tiles.values(state, now), events, key, now)
    return len(events) / report["cpu_s"]


def _check(who: str, found: dict[str, Any], events: pa.Table, key: str, now: int) -> None:
    """Every contender must have computed the values that a plain count gives."""
    own = events.filter((pc.field("user_id") == key) | (pc.field("ad_id") == key))
    rows = own.select(["type", "timestamp", "value"]).to_pylist()
    expected = {}
    for window, (length, hop) in tiles.WINDOWS.items():
        inside = [row for row in rows if row["timestamp"] >= (now - length) // hop * hop]
        values = [row["value"] for row in inside if row["type"] == "conversion"]
        expected[f"impressions_{window}"] = sum(row["type"] == "impression" for row in inside)
        expected[f"clicks_{window}"] = sum(row["type"] == "click" for row in inside)
        expected[f"value_{window}"] = sum(values)
        if window == "24h":
            expected["largest_24h"] = max(values, default=None)
    for name, value in expected.items():
        if found[name] != value and not math.isclose(found[name], value):
            raise AssertionError(
                f"{who} has {name} = {found[name]} for {key}, and a plain count gives {value}."
            )
