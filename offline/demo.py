"""The demo: the whole product on simulated traffic, in a temporary folder and under a new topic prefix."""

import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from adloom.offline.analysis.sql import connect
from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.offline.training import release_model, train
from adloom.offline.training.rows import Progress
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.storage.clock import now_ms
from adloom.streams.client import Client
from adloom.streams.kafka.connection import check_connection
from adloom.streams.local.broker import temporary_broker
from adloom.streams.local.pipeline import Pipeline

_USERS, _ADS, _IMPRESSIONS = 2_000, 2_000, 60_000
_TIMED_REQUESTS, _BURST_REQUESTS = 100, 300
_TIMEOUT_S = 60
_COMPILE_TIMEOUT_S = 300  # a first run compiles the kernels that serve a model
_SETTINGS = {
    # These two also override any ADLOOM_* variable that points at a real project.
    "data_dir": "data",
    "features": "features.py",
    "rank_on": ["click"],
    "training.retriever.epochs": 10,
    "training.ranker.epochs": 2,
    "training.ranker.hidden": 64,
}
_QUERY = """\
SELECT position, count(*) AS impressions,
       round(avg(p_click), 3) AS predicted, round(avg(clicked::INT), 3) AS observed
FROM impressions WHERE decision_id IS NOT NULL GROUP BY 1 ORDER BY 1"""

ResultFields = dict[str, Any]


@dataclass(frozen=True)
class Narrator:
    """The functions through which the demo prints."""

    say: Callable[[str], None]
    table: Callable[[Sequence[str], Sequence[Sequence[Any]]], None]
    progress: Callable[[str], AbstractContextManager[Progress]]


def run_demo(narrator: Narrator, kafka: KafkaSettings | None = None) -> dict[str, Any]:
    """Run the tour on `kafka`, or on a broker of its own, and return its figures."""
    with ExitStack() as stack:
        kind = "external"
        if kafka is None:
            narrator.say("Starting a broker.")
            broker = stack.enter_context(temporary_broker())
            kind, kafka = broker.kind, KafkaSettings(brokers=broker.address, partitions=2)
        check_connection(kafka)
        kafka = kafka.model_copy(update={"prefix": f"adloom-demo-{uuid.uuid4().hex[:8]}.", "topics": {}})
        narrator.say(f"Broker: {kind} at {kafka.brokers}, topics {kafka.prefix}*")

        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="adloom-demo-"))
        simulator = Simulator(users=_USERS, ads=_ADS, end=now_ms() - 1000, capped=0)
        narrator.say(f"Simulating a week: {_USERS:,} users, {_ADS:,} ads, {_IMPRESSIONS:,} impressions.")
        settings = make_project(folder, simulator, _IMPRESSIONS, _SETTINGS).model_copy(
            update={"kafka": kafka}
        )
        release_features(settings)
        # The pipeline compiles its kernels on one core while the models train on another.
        pipeline = stack.push(Pipeline(settings, env=os.environ | {"TMPDIR": folder}).start(wait=False))
        quality = _train(settings, narrator)

        narrator.say("Going live.")
        pipeline.wait_until_ready()
        tour = _Tour(simulator, stack.enter_context(Client(settings)), narrator)
        tour.load_catalogue(pipeline, quality["model_version"])
        figures = {"broker": kind, "kernel": pipeline.state()["kernel"], **quality}
        figures |= tour.show_a_click() | tour.show_a_new_ad() | tour.send_traffic()
        _query(settings, narrator, tour.impressions)
        return figures


def _train(settings: Settings, narrator: Narrator) -> dict[str, Any]:
    narrator.say("Training the retrieval experts and the Wukong ranker.")
    torch.set_num_threads(1)
    with narrator.progress("Training") as progress:
        report = train(settings, progress=progress)
    # Forced only to save scoring the test rows twice: the report has the comparison.
    release_model(settings, report.version, force=True)
    ranking, baseline = report.ranking, report.baseline.ranking
    assert ranking and baseline, "simulated history has impressions"
    narrator.say(
        f"Model {report.version}: AUC {ranking.auc:.3f} on held-out impressions, "
        f"against {baseline.auc:.3f} for the baseline."
    )
    return {"model_version": report.version, "auc": ranking.auc}


class _Tour:
    """The demo's steps against the live pipeline."""

    def __init__(self, simulator: Simulator, client: Client, narrator: Narrator) -> None:
        self._simulator = simulator
        self._client = client
        self._narrator = narrator
        self._ads = {ad["ad_id"]: ad for ad in messages(simulator.ads())}
        self.impressions = 0
        self._requests = 0
        self._answered: set[str] = set()

    def load_catalogue(self, pipeline: Pipeline, model_version: str) -> None:
        self._client.send_campaigns(messages(self._simulator.campaigns()))
        self._client.send_ads(self._ads.values())
        for _ in _until_timeout("the model and the ads to be served", _COMPILE_TIMEOUT_S):
            with suppress(TimeoutError):  # a worker that is compiling may not answer
                state = pipeline.state()
                if (state["model_version"], state["ads"]) == (model_version, len(self._ads)):
                    return
            time.sleep(0.05)

    def show_a_click(self) -> dict[str, Any]:
        request = self._simulator.request(_USERS // 2, slots=200)
        user = request["user_id"]
        before = self._rank(request)
        self._show(f"Ranked ads for {user}, of {before['counts']['eligible']:,} eligible:", before)

        shown = {self._category(ad) for ad in before["ads"][:5]}
        clicked = next((ad for ad in before["ads"] if self._category(ad) not in shown), before["ads"][-1])
        click = {
            "type": "click",
            "user_id": user,
            "ad_id": clicked["ad_id"],
            "attributes": request["attributes"],
        }
        self._client.send_events(click)
        # `rank_on` asks for this result, and it waits until the click is in the features.
        after = self._result_where(lambda result: "after" in result["request"])
        self._show(
            f"{user} clicks {clicked['ad_id']} ({self._category(clicked)}), and is ranked afresh:", after
        )
        return {"click_changed_ranking": _top(before) != _top(after)}

    def show_a_new_ad(self) -> dict[str, Any]:
        request = self._simulator.request(_USERS // 2, request_id=None)
        newcomer = {"advertiser_id": "newcomer", "bid_micros": 3_000_000}
        # Several, because the retriever places an unseen ad by its attributes alone, and so only roughly.
        new = {
            f"brand-new-{ad['rank']}": newcomer | {"attributes": self._ads[ad["ad_id"]]["attributes"]}
            for ad in self._rank(request)["ads"][:5]
        }
        self._ads |= new
        sent = time.monotonic()
        self._client.send_ads({"ad_id": ad_id, **ad} for ad_id, ad in new.items())
        for _ in _until_timeout("a new ad to be served"):
            if new.keys() & _top(result := self._rank(request)):
                break
        took_ms = (time.monotonic() - sent) * 1000
        self._show(f"A newcomer creates ads that no model has seen. {took_ms:.0f} ms later:", result)
        # The simulated users know nothing of these ads, so they go before the traffic comes.
        self._client.send_ads({"ad_id": ad_id, "status": "deleted"} for ad_id in new)
        for _ in _until_timeout("the new ads to be deleted"):
            if not new.keys() & _top(self._rank(request)):
                break
        return {"new_ad_served_ms": round(took_ms)}

    def send_traffic(self) -> dict[str, Any]:
        latencies_ms, results = [], []
        for request in self._simulator.requests(_TIMED_REQUESTS, slots=5):
            start = time.perf_counter()
            results.append(self._rank(request))
            latencies_ms.append((time.perf_counter() - start) * 1000)

        burst = self._simulator.requests(_BURST_REQUESTS, slots=5)
        waiting = {request["request_id"] for request in burst}
        start = time.perf_counter()
        self._requests += self._client.send_requests(burst)
        for result in self._client.results(timeout=_TIMEOUT_S):
            if result["request_id"] in waiting:
                waiting.remove(result["request_id"])
                results.append(self._counted(result))
            if not waiting:
                break
        rate = (len(burst) - len(waiting)) / (time.perf_counter() - start)
        reactions = [event for result in results for event in self._simulator.react(result)]
        self.impressions = sum(event["type"] == "impression" for event in reactions)
        events = self._client.send_events(reactions)

        p50, p99 = (statistics.quantiles(latencies_ms, n=100, method="inclusive")[i] for i in (49, 98))
        self._narrator.say(
            f"\nLatency through Kafka, one request at a time: p50 {p50:.0f} ms, p99 {p99:.0f} ms.\n"
            f"Throughput in a burst of {len(burst)}: {rate:,.0f} requests/s.\n"
            f"Users reacted with {events:,} events."
        )
        return {
            "requests": self._requests,
            "results": len(self._answered),
            "requests_per_second": round(rate),
            "latency_ms": {"p50": round(p50, 1), "p99": round(p99, 1)},
        }

    def _rank(self, request: dict[str, Any]) -> ResultFields:
        self._requests += 1
        return self._counted(self._client.rank(request, timeout=_TIMEOUT_S))

    def _counted(self, result: ResultFields) -> ResultFields:
        if result["status"] != "ok":
            raise AdloomError(f"A request of the demo ended as {result['status']}: {result.get('error')}")
        self._answered.add(result["request_id"])
        return result

    def _result_where(self, wanted: Callable[[ResultFields], bool]) -> ResultFields:
        for result in self._client.results(timeout=_TIMEOUT_S):
            if wanted(result):
                return result
        raise AdloomError(f"No result followed the click within {_TIMEOUT_S} s; see the log above.")

    def _category(self, ad: dict[str, Any]) -> str:
        return str(self._ads[ad["ad_id"]]["attributes"]["category"])

    def _show(self, title: str, result: ResultFields) -> None:
        self._narrator.say(f"\n{title}")
        rows = [
            (
                ad["rank"],
                ad["ad_id"],
                self._category(ad),
                f"{ad['p_click']:.3f}",
                f"{ad['ecpm_micros'] / 1e6:.2f}",
            )
            for ad in result["ads"][:5]
        ]
        self._narrator.table(["rank", "ad", "category", "p_click", "eCPM"], rows)


def _query(settings: Settings, narrator: Narrator, impressions: int) -> None:
    narrator.say(f"\nDuckDB over the archive:\n{_QUERY}")
    with connect(settings) as connection:
        for _ in _until_timeout("the archive"):
            answer = connection.sql(_QUERY)
            rows = answer.fetchall()
            if sum(row[1] for row in rows) == impressions:
                break
            time.sleep(0.5)
        narrator.table(answer.columns, rows)


def _top(result: ResultFields) -> list[str]:
    return [ad["ad_id"] for ad in result["ads"][:5]]


def _until_timeout(what: str, timeout_s: int = _TIMEOUT_S) -> Iterator[None]:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        yield
    raise AdloomError(f"Waited {timeout_s} s for {what}; see the log above.")
