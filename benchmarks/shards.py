"""Four shards against one, on Apache Kafka: a worker's state, its CPU for folding, and a request's time."""

import http.client
import signal
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Producer

from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.schemas.settings import Settings
from adloom.schemas.settings.kafka import TOPICS
from adloom.schemas.shards import Shard
from adloom.storage.clock import now_ms
from adloom.streams.client import Client
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.shard_groups import members_of_shards
from adloom.streams.kafka.topics import TopicAdmin, ensure_topics
from adloom.streams.local.broker import temporary_broker
from benchmarks.deployment import Deployment, Node
from benchmarks.harness import note, parser, report
from benchmarks.pipeline.bench import BROKER_TUNING, cpu_s, resident_mib
from benchmarks.pipeline.pump import stage
from benchmarks.real_events import as_sent

SHARDS = 4
_ADS, _WARM_UP, _ROUNDS = 10_000, 20_000, 5
_STATE_REPORT_S = 11  # a worker measures its state every 10 s
_FOLDED = "adloom_events_folded_total"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--users", type=int, default=1_000_000, help="each has at least one event")
    arguments.add_argument("--requests", type=int, default=500, help="for each way of sending one")
    options = arguments.parse_args()
    sim = Simulator(users=2 * options.users, ads=_ADS, end=now_ms(), days=0.5)
    with (
        tempfile.TemporaryDirectory(prefix="adloom-shards-") as folder,
        temporary_broker(fallback=False, tuning=BROKER_TUNING) as broker,
    ):
        overrides = {"kafka.brokers": broker.address, "worker.shards": SHARDS, "worker.snapshot_every": "1d"}
        # Workers are stopped while others are timed, and must stay in their groups meanwhile.
        overrides["kafka.client"] = dict.fromkeys(("session.timeout.ms", "max.poll.interval.ms"), 1_800_000)
        settings = make_project(Path(folder), sim, 0, overrides)
        with Deployment(settings) as deployment:
            events = as_sent(_events(sim, options.users), sim.ads(), deployment)
            whole, shards = _start(deployment, sim)
            figures = {"users": options.users, "events": len(events)}
            figures |= _fold(deployment, events, [whole, *shards])
            users = events["user_id"].take(
                np.random.default_rng(0).integers(0, len(events), options.requests)
            )
            figures |= _ask(deployment, sim, users.to_pylist(), whole, shards)

    def share(name: str) -> float:
        """Of the shard that has the most."""
        return round(max(figures[name][1:]) / figures[name][0], 3)

    ms = figures["median_ms"]
    ratios = {
        "state_share": share("user_state_bytes"),
        "growth_share": share("grown_mib"),
        "fold_share": share("fold_cpu_s"),
        "hop_cost": round(max(ms["topic_sharded"], ms["http_passed"]) / ms["topic"], 3),
        "http_hop_cost": round(ms["http_passed"] / ms["http"], 3),
    }
    report(figures, ratios, options.json)


def _start(deployment: Deployment, sim: Simulator) -> tuple[Node, list[Node]]:
    """The unsharded worker folds the same log, and has its own groups, requests and results."""
    settings = deployment.settings
    release_features(settings)
    with Client(settings) as client:
        client.send_campaigns(messages(sim.campaigns()))
        client.send_ads(messages(sim.ads()))
    shared = {name: settings.kafka.topic_name(name) for name in TOPICS if name not in ("requests", "results")}
    own = {"prefix": "whole.", "topics": shared}
    apart = {
        "kafka": settings.kafka.model_copy(update=own),
        "worker": settings.worker.model_copy(update={"shards": 1}),
    }
    ensure_topics(settings)
    deployment.add("intake")
    whole = deployment.add("worker", settings=settings.model_copy(update=apart))
    shards = [deployment.add("worker", shard=number) for number in range(SHARDS)]
    deployment.wait_until_ready()
    deployment.wait("the ads", lambda: all(each.state()["ads"] == _ADS for each in (whole, *shards)))
    return whole, shards


def _events(sim: Simulator, users: int) -> pa.Table:
    """The simulator's history, up to the first event of that many users."""
    note("making events")
    events = sim.events(3 * users)
    firsts = np.unique(pc.dictionary_encode(events["user_id"].combine_chunks()).indices, return_index=True)[1]
    return events[: firsts[users - 1] + 1]


def _fold(deployment: Deployment, events: pa.Table, workers: list[Node]) -> dict[str, Any]:
    """Each worker folds each part of the log alone, while the others are stopped. The first part warms up."""
    spent, (intake,) = np.zeros(len(workers)), deployment.of("intake")
    empty = [resident_mib(worker.process.pid) for worker in workers]
    ends = np.linspace(min(_WARM_UP, len(events) // 2), len(events), _ROUNDS + 1).astype(int).tolist()
    for worker in workers:
        worker.rank({})  # one that has served also looks for its own decisions among the events
    for worker in workers:
        worker.process.send_signal(signal.SIGSTOP)
    for start, end in zip([0, *ends], ends, strict=False):
        note(f"folding events {start:,} to {end:,}")
        stage(deployment.settings.kafka, events[start:end]).commit_transaction()
        _reach(deployment, intake, end, "adloom_archive_rows_total", dataset="events")
        for place, worker in enumerate(workers):
            before = cpu_s(worker.process.pid)
            worker.process.send_signal(signal.SIGCONT)
            _reach(deployment, worker, end, _FOLDED)
            worker.process.send_signal(signal.SIGSTOP)
            spent[place] += (cpu_s(worker.process.pid) - before) * (start > 0)
    deployment.stop(intake)
    for worker in workers:
        worker.process.send_signal(signal.SIGCONT)
    time.sleep(2 * _STATE_REPORT_S)
    return {
        "timed_events": len(events) - ends[0],
        "fold_cpu_s": spent.round(2).tolist(),
        "digested_events": [int(worker.metric("adloom_events_digested_total")) for worker in workers],
        "user_state_bytes": [int(worker.metric("adloom_user_state_bytes")) for worker in workers],
        "all_state_bytes": [int(worker.metric("adloom_state_bytes")) for worker in workers],
        "grown_mib": [
            round(resident_mib(w.process.pid) - mib) for w, mib in zip(workers, empty, strict=True)
        ],
    }


def _reach(deployment: Deployment, node: Node, count: int, name: str, **labels: str) -> None:
    """Seldom, since a look at its metrics costs the node CPU."""
    deployment.wait(name, lambda: node.metric(name, **labels) >= count, every_s=0.5)


def _ask(
    deployment: Deployment, sim: Simulator, users: list[str], whole: Node, shards: list[Node]
) -> dict[str, Any]:
    """One request at a time, in each way in turn. All must give the ads that the unsharded worker does."""
    note("timing requests")
    cluster = TopicAdmin(deployment.settings.kafka)
    deployment.wait(
        "each shard's own worker",
        lambda: all(urls and not others for urls, others in members_of_shards(cluster, SHARDS)),
    )
    time.sleep(5)
    posts = [_Caller(node) for node in (whole, *shards)]
    with closing(_TopicCaller(whole.settings)) as one, closing(_TopicCaller(deployment.settings)) as four:
        samples = defaultdict(list)
        for turn, user in enumerate(users):
            owner, shown = Shard.holding(user, SHARDS).number, []
            ways: dict[str, Callable[[bytes], bytes]] = {
                "topic": one,
                "topic_sharded": four,
                "http": posts[0],
                "http_own": posts[1 + owner],
                "http_passed": posts[1 + (owner + 1) % SHARDS],
            }
            request = sim.request(int(user.rpartition("-")[2]))
            for name in _rotated(list(ways), turn):
                request["request_id"] = uuid.uuid4().hex
                started, result = time.perf_counter(), ways[name](msgspec.json.encode(request))
                samples[name].append((time.perf_counter() - started) * 1000)
                shown.append([(ad["ad_id"], ad["price_micros"]) for ad in msgspec.json.decode(result)["ads"]])
                if b'"degraded"' in result or not shown[-1] or shown[-1] != shown[0]:
                    raise AssertionError(f"By {name}, {user} got another result: {result[:2000]!r}")
    return {"median_ms": {name: round(statistics.median(each), 2) for name, each in samples.items()}}


def _rotated(names: list[str], by: int) -> Iterator[str]:
    return (names[(by + place) % len(names)] for place in range(len(names)))


class _Caller:
    def __init__(self, node: Node) -> None:
        self._connection = http.client.HTTPConnection(node.url.removeprefix("http://"))

    def __call__(self, request: bytes) -> bytes:
        self._connection.request("POST", "/rank", request)
        return self._connection.getresponse().read()


class _TopicCaller:
    def __init__(self, settings: Settings) -> None:
        kafka = settings.kafka
        self._topic, self._producer = (
            kafka.topic_name("requests"),
            Producer(producer_config(kafka, {"linger.ms": 0})),
        )
        self._results = Reader(kafka)
        self._results.assign(self._results.ends(self._results.partitions(kafka.topic_name("results"))))

    def __call__(self, request: bytes) -> bytes:
        key = msgspec.json.decode(request)["request_id"].encode()
        self._producer.produce(self._topic, request, key)
        while found := self._results.wait(60):
            for message in (message for message in found if message.key() == key):
                return message.value()
        raise TimeoutError("A request got no result.")

    def close(self) -> None:
        self._producer.flush()
        self._results.close()


if __name__ == "__main__":
    main()
