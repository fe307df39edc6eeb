"""Folding events into fifty features, and serving twenty thousand that were each compiled alone."""

import gc
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from adloom.offline.features.verify import agree
from adloom.operators.features import ad, context, event, events, log1p, user
from adloom.operators.features.compiler import Compiler
from adloom.operators.features.engine import FeatureEngine, prepare
from adloom.operators.features.expressions import Expr
from adloom.operators.features.graph import SOURCES, Graph, Node, ancestry, make_node
from adloom.operators.state import State
from adloom.operators.tasks import Task, run_now
from adloom.schemas.messages import Positions, ReleaseNumbers
from adloom.schemas.requests import check_request
from adloom.schemas.rows import ArrowRows
from adloom.schemas.settings import Settings
from adloom.schemas.settings.features import FeatureSettings
from adloom.schemas.words import DEFAULT_LANGUAGE
from adloom.storage.data_dir import Storage
from adloom.streams.worker.backfill import Backfill
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.replica import Replica
from adloom.streams.worker.updates import POLL_S, Updater
from benchmarks import features_workload as workload
from benchmarks.features_python import FIELDS, PythonFeatures
from benchmarks.harness import note, parser, report, time_in_turns

BATCH = 16_384
CANDIDATES = 200
EVENTS_PER_USER = 10
HOUR_MS = 3_600_000

Figures = dict[str, Any]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--users", type=int, default=1_000_000)
    arguments.add_argument("--ads", type=int, default=100_000)
    arguments.add_argument("--features", type=int, default=20_000)
    arguments.add_argument("--only", choices=["folding", "sharing", "aggregates"])
    options = arguments.parse_args()
    pa.set_cpu_count(1)
    figures: Figures = {}
    ratios: Figures = {}
    if options.only in (None, "folding"):
        folding(options.users, options.ads, figures, ratios)
    if options.only in (None, "sharing"):
        sharing(options.features, figures, ratios)
    if options.only in (None, "aggregates"):
        aggregates(options.users // 10, options.ads // 10, figures)
    report(figures, ratios, options.json)


def folding(users: int, ads: int, figures: Figures, ratios: Figures) -> None:
    note("Folding events into 50 features")
    graphs = workload.compiled(workload.fifty_features())
    batches = workload.traffic(EVENTS_PER_USER * users, users, ads, min(BATCH, users))
    total = EVENTS_PER_USER * users
    tenth = first_events(batches, total // 10)
    folded(graphs, batches[:1]).engine.warm()

    small, large = [], []
    for _ in range(2):
        small.append(sum(folded(graphs, tenth).laps))
        laps, state_bytes = folded(graphs, batches)[1:]
        large.append(sum(laps))
    figures |= {
        "events": total,
        "users": users,
        "ads": ads,
        "fold_events_per_s": total / fmean(large),
        "fold_longest_batch_ms": 1000 * max(laps),
        "gib_per_million_users": state_bytes / 2**30 * 1e6 / users,
    }
    ratios["tenfold_time"] = fmean(large) / fmean(small)

    note(f"{figures['fold_events_per_s']:,.0f} events/s. Folding the first tenth of them in Python")
    peer, python_s, reading_s = folded_in_python(tenth)
    engine, laps, _ = folded(graphs, tenth)
    require_same_values(engine, graphs, peer, tenth[-1][:200])
    count, own_s = total // 10, fmean([*small, sum(laps)])
    figures |= {
        "compared_events": count,
        "compared_events_per_s": count / own_s,
        "python_events_per_s": count / python_s,
        "python_from_arrow_events_per_s": count / (python_s + reading_s),
    }
    ratios["fold_vs_python"] = python_s / own_s


def first_events(batches: list[pa.Table], count: int) -> list[pa.Table]:
    whole, rest = divmod(count, len(batches[0]))
    return batches[:whole] + [batch[:rest] for batch in batches[whole : whole + 1] if rest]


class Folded(NamedTuple):
    engine: FeatureEngine
    laps: list[float]  # CPU seconds for each batch
    peak_bytes: int


def folded(graphs: Iterable[Graph], batches: list[pa.Table]) -> Folded:
    """A new engine folds the batches, and evicts once in each hour of their time."""
    engine, laps, peak_bytes, evicted = FeatureEngine(graphs, FeatureSettings()), [], 0, workload.START_MS
    for batch in batches:
        began, now = time.process_time(), batch["timestamp"][0].as_py()
        if now >= evicted + HOUR_MS:
            engine.evict(evicted := now)
        engine.fold(batch)
        laps.append(time.process_time() - began)
        peak_bytes = max(peak_bytes, engine.nbytes)
    return Folded(engine, laps, peak_bytes)


def folded_in_python(batches: list[pa.Table]) -> tuple[PythonFeatures, float, float]:
    """The peer, its seconds with the garbage collector off, and the further seconds to read Arrow."""
    peer, folding_s, reading_s = PythonFeatures(), 0.0, 0.0
    gc.disable()
    for batch in batches:
        began = time.process_time()
        rows = tuples(batch)
        read = time.process_time()
        peer.fold(rows)
        folding_s, reading_s = folding_s + time.process_time() - read, reading_s + read - began
    gc.freeze()
    gc.enable()
    return peer, folding_s, reading_s


def tuples(batch: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*(batch[name].to_pylist() for name in FIELDS), strict=True))


def require_same_values(
    engine: FeatureEngine, graphs: list[Graph], peer: PythonFeatures, rows: pa.Table
) -> None:
    now, named = workload.START_MS + workload.SPAN_MS // 10, {g.name: g.id for g in graphs}
    queries = rows.drop_columns("timestamp").append_column("timestamp", [[now] * len(rows)])
    for own, row in zip(engine.values(queries, list(named.values())).rows(named), tuples(rows), strict=True):
        theirs = peer.values(row, now)
        exact = theirs["ad_clickers_7d"]
        if exact > 1024 and abs(own["ad_clickers_7d"] / exact - 1) < 0.15:  # the engine estimates so many
            own["ad_clickers_7d"] = exact
        if wrong := [name for name in named if not agree(own[name], theirs[name])]:
            raise SystemExit(f"The engine and its Python peer disagree on {wrong}.")


def aggregates(users: int, ads: int, figures: Figures) -> None:
    note("Folding and serving one aggregate at a time")
    by_ad, day = events.by(ad.id), {"window": "1d"}
    expressions = {
        "count": by_ad.count(**day),
        "count_offset": by_ad.count(**day, offset="12h"),
        "first": by_ad.first(ad.category, **day),
        "quantile": by_ad.quantile(event.position, 0.9, **day),
        "top_of_few": by_ad.top(context.country, n=5, **day),
        "top_of_many": by_ad.top(user.id, n=5, **day),
    }
    batches = workload.traffic(EVENTS_PER_USER * users, users, ads, min(BATCH, users))
    rows = batches[0].take(np.unique(batches[0]["ad_id"], return_index=True)[1])[:CANDIDATES].combine_chunks()
    now = pa.table({"timestamp": [workload.START_MS + workload.SPAN_MS]})
    request = ArrowRows(now), ArrowRows(rows), np.array([len(rows)])
    for graph in workload.compiled(expressions):
        folded([graph], batches[:1]).engine.warm()
        engine, laps, peak_bytes = folded([graph], batches)
        serve = partial(engine.serve_candidates, *request, [graph.id])
        figures |= {
            f"{graph.name}_fold_ns": 1e9 * sum(laps) / (EVENTS_PER_USER * users),
            f"{graph.name}_request_us": 1e6 * time_in_turns({"": serve}, 41, time.process_time)[""],
            f"{graph.name}_mib": peak_bytes / 2**20,
        }


def sharing(count: int, figures: Figures, ratios: Figures) -> None:
    note(f"Compiling {count:,} features, each alone and all as one")
    expressions = workload.many_features(count)
    began = time.perf_counter()
    graphs = workload.compiled(expressions)
    figures |= {"features": len(graphs), "compile_s": time.perf_counter() - began}

    release = msgspec.json.encode([graph.to_json() for graph in graphs])
    make_node.cache_clear()
    began = time.perf_counter()
    graphs = [Graph.from_json(each) for each in msgspec.json.decode(release)]
    figures["release_read_s"], began = time.perf_counter() - began, time.perf_counter()
    prepare(graphs, [graph.id for graph in graphs])
    figures["plan_s"] = time.perf_counter() - began

    note("Serving them: released apart, merged, and with sharing off")
    batches = workload.traffic(20_000, 2_000, CANDIDATES, 20_000)
    now = workload.START_MS + workload.SPAN_MS
    rows = batches[-1].drop_columns("timestamp").append_column("timestamp", [[now] * len(batches[-1])])
    ads = rows.take(np.unique(rows["ad_id"], return_index=True)[1]).combine_chunks()
    request = ArrowRows(rows[-1:]), ArrowRows(ads), np.array([CANDIDATES])
    contenders, answers = {}, []
    for name, held in {
        "released": graphs,
        "merged": merged(expressions),
        "unshared": unshared(graphs),
    }.items():
        figures[f"nodes_{name}"] = len({node.id for graph in held for node in graph.nodes})
        named, engine = {graph.name: graph.id for graph in held}, folded(held, batches).engine
        contenders[name] = partial(engine.serve_candidates, *request, list(named.values()))
        values = contenders[name]()
        answers.append(np.array([values.words(id_).words for id_ in named.values()]))
    if not all(np.array_equal(answers[0], each) for each in answers):
        raise SystemExit("The three plans give different values.")
    del answers, engine, values
    gc.collect()
    # Apart, because whichever follows the far larger plan would start with cold caches.
    seconds = time_in_turns({"unshared": contenders.pop("unshared")}, 11, time.process_time)
    seconds |= time_in_turns(contenders, 41, time.process_time)
    figures |= {f"request_{name}_ms": 1000 * each for name, each in seconds.items()}
    ratios["released_vs_merged"] = seconds["released"] / seconds["merged"]
    ratios["unshared_vs_shared"] = seconds["unshared"] / seconds["released"]
    contenders.clear()

    note("Releasing one more")
    with tempfile.TemporaryDirectory(prefix="adloom-") as folder:
        figures["release_to_served_s"] = one_more_feature(graphs, Path(folder))


def merged(expressions: dict[str, Expr]) -> list[Graph]:
    """One compiler makes one graph of them all. The first feature carries it; the others name a root."""
    compiler = Compiler(workload.ATTRIBUTES, DEFAULT_LANGUAGE)
    roots = {name: compiler.compile(expression) for name, expression in expressions.items()}
    whole = ancestry([root.id for root in roots.values()], compiler.nodes)
    return [Graph(name, (*(() if i else whole), root)) for i, (name, root) in enumerate(roots.items())]


def unshared(graphs: Sequence[Graph]) -> list[Graph]:
    """Each feature has its own nodes and state. Columns are still read once, and constants held once."""

    def apart(graph: Graph) -> Graph:
        own = {n.id: f"{n.id}-{graph.name}" for n in graph.nodes if n.op not in (*SOURCES, "constant")}
        nodes = (
            Node(own.get(n.id, n.id), n.op, n.dtype, n.params, tuple(own.get(id_, id_) for id_ in n.inputs))
            for n in graph.nodes
        )
        return Graph(graph.name, tuple(nodes))

    return [apart(graph) for graph in graphs]


def one_more_feature(graphs: list[Graph], folder: Path) -> float:
    """Seconds from a release until a debug result has it, through a worker's own updater."""
    settings = Settings(data_dir=str(folder), attributes=workload.ATTRIBUTES)
    storage = Storage(settings)
    published = ReleaseLoader(settings, storage, "cpu")
    published.releases.publish("features", {graph.name: graph.to_json() for graph in graphs})
    replica = Replica(State(settings, published.features().live), Positions(), ReleaseNumbers(features=1))
    updater = Updater(replica, Backfill(settings, storage, threading.Event()), published, finished)
    replica.state.fold_ads(workload.one_ad())
    request = check_request({"user_id": "user-1", "debug": True}, "r", settings.attributes, 200)
    replica.answer([request])

    clicks = workload.clicks.by(user.id).count(window="2d")
    (graph,) = workload.compiled({"one_more": log1p(clicks)})
    began = time.perf_counter()
    published.releases.publish("features", {graph.name: graph.to_json()})
    time.sleep(POLL_S)  # the longest that a worker takes to look
    run_now(updater.step())
    (ad,) = replica.answer([request])[0].result.ads
    seconds = time.perf_counter() - began
    if graph.name not in (ad.features or {}):
        raise SystemExit("The new feature was not served.")
    return seconds


def finished(task: Task[None]) -> Future[None]:
    future: Future[None] = Future()
    future.set_result(run_now(task))
    return future


if __name__ == "__main__":
    main()
