"""Every aggregate, in one shared plan, against a brute-force query over the raw events."""

import itertools
import math
import random

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.features import ad, context, event, events, user
from adloom.operators.tasks import run_now
from adloom.schemas.rows import ArrowRows
from tests.operators.features.feature_helpers import (
    HOUR,
    MINUTE,
    T,
    compiled,
    engine_of,
    event_table,
    query_table,
)

NEWEST = "ORDER BY e.timestamp DESC, e.event_id DESC"
AGGREGATES = [
    (lambda g, w: g.count(**w), "count(*) FILTER ({})"),
    (lambda g, w: g.sum(event.value, **w), "coalesce(sum(v) FILTER ({}), 0)"),
    (lambda g, w: g.mean(event.value, **w), "avg(v) FILTER ({})"),
    (lambda g, w: g.min(event.value, **w), "min(v) FILTER ({})"),
    (lambda g, w: g.max(context.age, **w), "max(e.context__age) FILTER ({})"),
    (lambda g, w: g.stddev(event.value, **w), "stddev_samp(v) FILTER ({})"),
    (lambda g, w: g.distinct(ad.id, **w), "count(DISTINCT e.ad_id) FILTER ({})"),
    (lambda g, w: g.distinct(event.value, **w), "count(DISTINCT v) FILTER ({})"),
    (lambda g, w: g.last(event.value, **w), f"first(v {NEWEST}) FILTER (v IS NOT NULL AND {{}})"),
    (lambda g, w: g.time_since_last(**w), "max(q.timestamp) - max(e.timestamp) FILTER ({})"),
    (
        lambda g, w: g.decayed_sum(event.value, half_life="20m", **w),
        "sum(v * pow(0.5, (q.timestamp - e.timestamp) / 1200000)) FILTER ({})",
    ),
    (
        lambda g, w: g.last(ad.id, n=5, **w),
        f"coalesce(list(e.ad_id {NEWEST}) FILTER (e.ad_id IS NOT NULL AND {{}}), [])[:5]",
    ),
]
GROUPS = [
    (events.by(), "true"),
    (events.where(event.type == "click").by(user.id), "e.type = 'click' AND e.user_id = q.user_id"),
    (
        events.where((event.value > 0) | ~(context.age < 2)).by(ad.category, user.id),
        "(v > 0 OR NOT e.context__age < 2) AND e.user_id = q.user_id AND e.ad__category = q.ad__category",
    ),
    (events.by(ad.tags), "list_contains(e.ad__tags, q.tag)"),
]
WINDOWS = [
    ({}, "true"),
    ({"window": "1h"}, f"e.timestamp >= (q.timestamp - {HOUR}) // {5 * MINUTE} * {5 * MINUTE}"),
    ({"window": "3h"}, f"e.timestamp >= (q.timestamp - {3 * HOUR}) // {5 * MINUTE} * {5 * MINUTE}"),
    ({"window": "25m", "hop": "1ms"}, f"e.timestamp >= q.timestamp - {25 * MINUTE}"),
]
CASES = [
    (compiled(build(group, window)), sql.format(f"{where} AND {since}"), group is GROUPS[-1][0])
    for (build, sql), (group, where), (window, since) in itertools.product(AGGREGATES, GROUPS, WINDOWS)
    if not (group is GROUPS[-1][0] and "list(" in sql)
]
GRAPHS = [graph for graph, _, _ in CASES]
IDS = [graph.id for graph in GRAPHS]


def subject(rng):
    return {
        "user_id": rng.choice(["u1", "u2", "", None]),
        "ad_id": rng.choice([None, "0", *(f"ad-{i}" for i in range(12))]),
        "ad__category": rng.choice(["a", "b", None]),
        "ad__tags": rng.choice([None, rng.choices("xyz", k=rng.randrange(4))]),
    }


def traffic(rng, count):
    """Events in order of arrival, often late and often tied in time, and queries between them."""
    now, logged, asked, seen = T, [], [], []
    for number in rng.sample(range(1000), count):
        now += rng.choice([0, 1, MINUTE, 5 * MINUTE, 20 * MINUTE])
        logged.append(
            subject(rng)
            | {
                "event_id": f"{'a-prefix-longer-than-one-cell-' * rng.randrange(3)}{number}",
                "type": rng.choice(["click", "click", "impression"]),
                "timestamp": now - rng.choice([0, 0, 0, 1, -MINUTE, 20 * MINUTE, HOUR, 4 * HOUR]),
                "value": rng.choice([None, float("nan"), 0.0, -0.0, 1.0, rng.uniform(-50, 50)]),
                "context__age": rng.choice([None, 1, 2, 3]),
            }
        )
        while rng.random() < 0.25:
            now += rng.choice([0, 0, 25 * MINUTE, 65 * MINUTE])
            asked.append(subject(rng) | {"timestamp": now})
            seen.append(len(logged))
    return event_table(logged), query_table([*asked, subject(rng) | {"timestamp": now}]), [*seen, count]


def brute_force(logged, asked, seen):
    database = duckdb.connect(config={"threads": 1})
    database.register("logged", logged.append_column("line", pa.array(range(len(logged)), pa.int64())))
    database.register("asked", asked.append_column("seen", [seen]).append_column("n", [range(len(seen))]))
    rows = database.execute(f"""
        SELECT n, place, {", ".join(sql for _, sql, _ in CASES)}
        FROM (SELECT *, ad__tags[place] AS tag FROM asked, range(4) AS places(place)
              WHERE place <= coalesce(len(ad__tags), 0)) q
        LEFT JOIN (SELECT *, if(isnan(value), NULL, value + 0.0) AS v FROM logged) e ON line < seen
        GROUP BY n, place ORDER BY n, place""").fetchall()
    expected = {id_: [] for id_ in IDS}
    for _, place, *values in rows:  # place 0 is the query itself, and the others are its tags
        for (graph, _, per_tag), value in zip(CASES, values, strict=True):
            if place == 0:
                expected[graph.id].append([] if per_tag else value)
            elif per_tag:
                expected[graph.id][-1].append(value)
    return expected


def same(value, wanted):
    if isinstance(value, list):
        return len(value) == len(wanted) and all(map(same, value, wanted))
    if isinstance(value, float) and wanted is not None:
        return math.isclose(value, wanted, rel_tol=1e-9, abs_tol=1e-9)
    return value == wanted


def assert_same(found, expected):
    for graph, sql, _ in CASES:
        for value, wanted in zip(found[graph.id], expected[graph.id], strict=True):
            assert same(value, wanted), (sql, value, wanted)


@pytest.mark.parametrize("batch", [1, 2, 3, 7, 16, 50, 199, 200])
def test_any_batching_with_snapshots_and_eviction_equals_brute_force(batch):
    rng, count = random.Random(batch), min(40 * batch, 200)
    logged, asked, seen = traffic(rng, count)
    engine, found = engine_of(*GRAPHS), {id_: [] for id_ in IDS}
    for start in range(0, count, batch):
        first, end = np.searchsorted(seen, [start, start + batch], "right")
        values = engine.fold_and_query(
            logged[start : start + batch], asked[first:end], np.array(seen[first:end]) - start, IDS
        )
        if end < len(asked) and rng.random() < 0.5:
            engine.evict(asked["timestamp"][end].as_py())
        for id_ in IDS if end > first else ():
            found[id_] += values.column(id_).to_pylist()
        if rng.random() < max(batch / count, 0.05):
            arrays, engine = run_now(engine.snapshot()), engine_of(*GRAPHS)
            engine.restore(arrays)
    assert_same(found, brute_force(logged, asked, seen))


@pytest.mark.parametrize("seed", range(3))
def test_serving_after_events_in_any_order_equals_brute_force(seed):
    rng = random.Random(seed)
    logged, asked, _ = traffic(rng, 150)
    request = asked[-1:].select(["timestamp", "user_id"])
    pairs = query_table([subject(rng) | request.to_pylist()[0] for _ in range(8)])
    engine = engine_of(*GRAPHS)
    engine.fold(logged.take(rng.sample(range(150), 150)))
    values = engine.serve_candidates(
        ArrowRows(request), ArrowRows(pairs.drop_columns(request.schema.names)), np.array([8]), IDS
    )
    assert_same({id_: values.column(id_).to_pylist() for id_ in IDS}, brute_force(logged, pairs, [150] * 8))
