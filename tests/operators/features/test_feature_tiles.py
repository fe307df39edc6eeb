"""`quantile`, `first`, `top` and windows with an offset, against brute force, and their sketches' errors."""

import math
import random
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.features import ad, context, event, events, hour, user
from adloom.operators.features.graph import Graph
from adloom.operators.features.planning import describe_change, mermaid
from adloom.operators.tasks import run_now
from adloom.schemas.errors import AdloomError
from adloom.schemas.rows import ArrowRows
from tests.operators.features.feature_helpers import (
    DAY,
    HOUR,
    MINUTE,
    T,
    ask,
    compiled,
    engine_of,
    event_table,
    query_table,
    value_of,
)
from tests.operators.features.test_feature_state import many
from tests.operators.features.test_features_against_duckdb import same, subject, traffic

everything, by_user, by_ad = events.by(), events.by(user.id), events.by(ad.id)


def most_frequent(values, times):
    counts, newest = Counter(values), dict(zip(values, times, strict=True))
    return sorted(counts, key=lambda value: (-counts[value], -newest[value], value))


def item(items, place):
    return items[place] if -len(items) <= place < len(items) else None


def floored_quantile(q):
    return lambda values, _: float(np.quantile(np.floor(values), q)) if values else None


# Each with its column, and its value from the column's values and their times less the query's, oldest first.
V, AGE = "value", "context__age"
SINGLE = [
    (lambda g, w: g.count(**w), "type", lambda v, _: len(v)),
    (lambda g, w: g.sum(event.value, **w), V, lambda v, _: sum(v)),
    (lambda g, w: g.mean(event.value, **w), V, lambda v, _: statistics.fmean(v) if v else None),
    (lambda g, w: g.min(event.value, **w), V, lambda v, _: min(v, default=None)),
    (lambda g, w: g.max(event.value, **w), V, lambda v, _: max(v, default=None)),
    (lambda g, w: g.stddev(event.value, **w), V, lambda v, _: np.std(v, ddof=1) if v[1:] else None),
    (lambda g, w: g.distinct(ad.id, **w), "ad_id", lambda v, _: len(set(v))),
    (lambda g, w: g.time_since_last(**w), "type", lambda _, t: -t[-1] if t else None),
    (
        lambda g, w: g.decayed_sum(half_life="1h", **w),
        "type",
        lambda _, t: sum(2 ** (each / HOUR) for each in t) if t else None,
    ),
    (lambda g, w: g.last(ad.id, **w), "ad_id", lambda v, _: item(v, -1)),
    (lambda g, w: g.first(ad.id, **w), "ad_id", lambda v, _: item(v, 0)),
    (lambda g, w: g.first(event.value, **w), V, lambda v, _: item(v, 0)),
    (lambda g, w: g.quantile(event.value, 0, **w), V, lambda v, _: min(v, default=None)),
    (lambda g, w: g.quantile(event.value, 1, **w), V, lambda v, _: max(v, default=None)),
    (lambda g, w: g.quantile(event.value // 1, 0.5, **w), V, floored_quantile(0.5)),
    (lambda g, w: g.quantile(event.value // 1, 0.93, **w), V, floored_quantile(0.93)),
    (lambda g, w: g.top(context.age, **w), AGE, lambda v, t: item(most_frequent(v, t), 0)),
]
LISTED = [
    (lambda g, w: g.last(ad.id, n=3, **w), "ad_id", lambda v, _: v[::-1][:3]),
    (lambda g, w: g.last(ad.id, n=3, **w)[2], "ad_id", lambda v, _: item(v, -3)),
    (lambda g, w: g.top(context.age, n=2, **w), AGE, lambda v, t: most_frequent(v, t)[:2]),
    (lambda g, w: g.top(context.age, n=5, **w)[1], AGE, lambda v, t: item(most_frequent(v, t), 1)),
    (lambda g, w: g.top(context.age, n=5, **w)[-1], AGE, lambda v, t: item(most_frequent(v, t), -1)),
]
GROUPS = {
    "all": (everything, lambda q: [None], lambda e, _: True),
    "user": (
        events.where(event.type == "click").by(user.id),
        lambda q: [q["user_id"]],
        lambda e, key: e["type"] == "click" and key is not None and e["user_id"] == key,
    ),
    "tags": (events.by(ad.tags), lambda q: q["ad__tags"] or [], lambda e, key: key in (e["ad__tags"] or [])),
}
WINDOWS = [  # in minutes: the window, the hop and the offset
    (None, None, None),
    (60, 5, None),
    (60, 5, 22),
    (60, 0, 20),
    (240, 120, 60),
]


def options(*minutes):
    named = zip(("window", "hop", "offset"), minutes, strict=True)
    return {name: f"{max(each * MINUTE, 1)}ms" for name, each in named if each is not None}


def holds(time, now, window, hop, offset):
    if window is None:
        return True
    hop, end = max(hop * MINUTE, 1), now - (offset or 0) * MINUTE
    return time >= (end - window * MINUTE) // hop * hop and (not offset or time < end // hop * hop)


CASES = {
    (name, window): [
        (compiled(build(group, options(*window))), column, reference)
        for build, column, reference in SINGLE + LISTED * (name != "tags")
    ]
    for name, (group, _, _) in GROUPS.items()
    for window in WINDOWS
}
GRAPHS = [graph for cases in CASES.values() for graph, _, _ in cases]
IDS = [graph.id for graph in GRAPHS]


def assert_brute_force(values, logged, asked, seen):
    found, logged = values.rows(dict(zip(IDS, IDS, strict=True))), logged.to_pylist()
    for row, query, count in zip(found, asked.to_pylist(), seen, strict=True):
        now, known = query["timestamp"], sorted(logged[:count], key=lambda e: (e["timestamp"], e["event_id"]))
        for (name, window), cases in CASES.items():
            _, keys, fits = GROUPS[name]
            held = [
                [e for e in known if fits(e, k) and holds(e["timestamp"], now, *window)] for k in keys(query)
            ]
            for number, (graph, column, reference) in enumerate(cases):
                valid = [
                    [e for e in each if e[column] is not None and e[column] == e[column]] for each in held
                ]
                wanted = [reference([e[column] for e in v], [e["timestamp"] - now for e in v]) for v in valid]
                assert same(row[graph.id], wanted if name == "tags" else wanted[0]), (name, window, number)


@pytest.mark.parametrize("batch", [1, 7, 40, 160])
def test_any_batching_with_snapshots_and_eviction_equals_brute_force(batch):
    rng, count = random.Random(batch), min(60 * batch, 160)
    logged, asked, seen = traffic(rng, count)
    engine = engine_of(*GRAPHS)
    for start in range(0, count, batch):
        first, end = np.searchsorted(seen, [start, start + batch], "right")
        here = asked[first:end]
        values = engine.fold_and_query(
            logged[start : start + batch], here, np.array(seen[first:end]) - start, IDS
        )
        if end > first:
            assert_brute_force(values, logged, here, seen[first:end])
        if end < len(asked) and rng.random() < 0.5:
            engine.evict(asked["timestamp"][end].as_py())
        if rng.random() < max(batch / count, 0.1):
            engine.restore(run_now(engine.snapshot()))


@pytest.mark.parametrize("seed", range(3))
def test_serving_after_a_backfill_in_any_order_equals_brute_force(seed):
    rng = random.Random(seed)
    logged, asked, _ = traffic(rng, 150)
    request = asked[-1:].select(["timestamp", "user_id"])
    pairs = query_table([subject(rng) | request.to_pylist()[0] for _ in range(5)])
    engine = engine_of(*rng.sample(GRAPHS, 40))
    engine.evict(request["timestamp"][0].as_py())
    engine.fold(logged)
    backfill = engine.missing(GRAPHS)
    backfill.fold(logged.take(rng.sample(range(150), 150)))
    engine.switch(GRAPHS, backfill)
    candidates = ArrowRows(pairs.drop_columns(request.schema.names))
    values = engine.serve_candidates(ArrowRows(request), candidates, np.array([5]), IDS)
    assert_brute_force(values, logged, pairs, [150] * 5)


def test_reads_share_state_and_an_offset_lengthens_its_backfill():
    def states(*expressions):
        return len(engine_of(*map(compiled, expressions)).bytes_in_use())

    day = {"window": "1d"}
    assert (
        states(*(by_ad.quantile(event.value, q, **day, offset=o) for q in (0.5, 1) for o in (None, "1d")))
        == 1
    )
    assert states(*(by_ad.top(user.id, n, **day, offset=o) for n in (None, 1, 9) for o in (None, "1d"))) == 1
    assert states(by_ad.first(user.id, **day), by_ad.first(user.id, "2d", offset="1d")) == 1
    assert states(by_ad.sum(event.value, **day), by_ad.mean(event.value, **day, offset="7d")) == 1
    assert states(*(by_ad.distinct(user.id, **day, offset=o) for o in ("1d", "2d"))) == 1
    assert compiled(by_ad.count(**day, offset="0s")).id == compiled(by_ad.count(**day)).id
    assert compiled(by_ad.quantile(event.value, 1)).id == compiled(by_ad.quantile(event.value, 1.0)).id

    live, new = compiled(by_ad.count("3d")), [compiled(by_ad.count(**day, offset=o)) for o in ("2d", "3d")]
    assert [each["backfill"] for each in describe_change([live], new)["features"]] == [None, "4d"]
    assert "count over 1d, until 2d ago" in mermaid(new[0])


def test_a_graph_that_an_older_adloom_would_misread_has_a_newer_format():
    expressions = by_ad.count("1d"), by_ad.count("1d", offset="1d"), by_ad.first(user.id), by_ad.top(user.id)
    graphs = [compiled(each) for each in (*expressions, by_ad.quantile(event.value, 0))]
    assert [graph.to_json()["format"] for graph in graphs] == [1, 2, 2, 2, 2]
    assert [Graph.from_json(graph.to_json()) for graph in graphs] == graphs


def test_selected_categories_stay_categories():
    assert all(compiled(each).categorical for each in (by_ad.first(hour()), by_ad.top(hour(), n=2)[0]))
    assert not any(compiled(each).categorical for each in (by_ad.quantile(hour(), 0.5), by_ad.top(ad.price)))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        *(
            (by_ad.quantile(event.value, q), "from 0 to 1")
            for q in (95, -0.1, math.nan, "1d", True, ad.price)
        ),
        (by_ad.quantile(user.id, 0.5), "needs numbers"),
        (by_ad.top(user.id, n=1001), "from 1 to 1000"),
        (by_ad.top(ad.tags), "make it a key"),
        (events.by(ad.tags).top(user.id, n=2), "list of lists"),
        (by_ad.first("ad_id"), "got the constant"),
        (by_ad.count(offset="1d"), "has no window"),
        (by_ad.count("1d", offset="-1d"), "the offset '-1d' is not a duration"),
    ],
)
def test_mistakes_are_named(expression, message):
    with pytest.raises(AdloomError, match=message):
        compiled(expression)


@pytest.mark.parametrize("seed", range(4))
def test_a_quantile_is_within_its_stated_error_in_any_order(seed):
    rng, count, qs = np.random.default_rng(seed), 30_000, [0, 0.001, 0.1, 0.25, 0.5, 0.9, 0.999, 1]
    values = [
        rng.lognormal(3, 2, count),
        rng.normal(0, 1e6, count),
        10.0 ** rng.uniform(-300, 300, count) * rng.choice([-1, 0, 1], count),
        rng.choice([1, 1.0078], count, p=[0.99, 0.01]),  # the two ends of the widest bucket
    ][seed]
    times = T - rng.integers(2 * DAY, size=count)
    graphs, answers = [compiled(everything.quantile(event.value, q, "1d")) for q in qs], []
    for order in (np.argsort(times), np.arange(count)):
        engine = engine_of(*graphs)
        engine.fold(many(count, value=values, timestamp=times).take(order))
        answers.append([ask(engine, graph) for graph in graphs])
    held = values[times >= T - DAY]
    sizes = np.maximum(*(abs(np.quantile(held, qs, method=side)) for side in ("lower", "higher")))
    assert answers[0] == answers[1]
    assert (abs(answers[0] - np.quantile(held, qs)) <= sizes / 128).all()


def test_a_bucket_or_a_value_holds_more_events_than_its_counter():
    exact = {"window": "1s", "hop": "1ms"}
    graphs = [
        compiled(everything.quantile(ad.price, 0.7, **exact)),
        compiled(everything.top(ad.price, 3, **exact)),
    ]
    engine = engine_of(*graphs)
    engine.fold(many(150_000, ad__price=np.repeat([1.0, 2.0, 3.0], [40_000, 70_000, 40_000])))
    assert [ask(engine, graph) for graph in graphs] == [2, [2, 1, 3]]


def test_top_is_exact_up_to_its_limit_in_each_of_many_tiles():
    rng, count = np.random.default_rng(0), 60_000
    hours = rng.integers(24, size=count)
    ages = hours * 500 + rng.integers(1024, size=count) ** 2 % 1021
    times = np.sort(T - DAY + hours * HOUR + rng.integers(HOUR, size=count))
    ages = ages[np.argsort(hours, kind="stable")]
    graph = compiled(everything.top(context.age, n=1000, window="1d"))
    engine = engine_of(graph)
    engine.fold(many(count, context__age=ages, timestamp=times).take(rng.permutation(count)))
    assert len(set(ages)) > 5000
    assert ask(engine, graph) == most_frequent(ages.tolist(), times.tolist())[:1000]


def test_top_of_a_sample_has_its_stated_error_and_a_bounded_size_in_any_order():
    # Two values lead by a tenth of the events, which is 4 standard errors, and the rest all differ.
    rng, count, keys = np.random.default_rng(0), 400_000, 20
    ages = rng.choice([0, 1, 2], count, p=[0.2, 0.1, 0.7])
    ages = np.where(ages == 2, 2 + np.arange(count), ages)
    ads = pa.array(np.arange(count) % keys).cast(pa.string())
    logged, graph = many(count, context__age=ages, ad_id=ads), compiled(by_ad.top(context.age, n=1000))
    answers = []
    for order in (np.arange(count), np.argsort(-ages)):
        engine = engine_of(graph)
        engine.fold(logged.take(order))
        answers.append(engine.values(logged[:keys], [graph.id]).column(graph.id).to_pylist())
        assert engine.nbytes < keys * 110_000
    assert answers[0] == answers[1]
    assert all(answer[:2] == [0, 1] and len(answer) > 450 for answer in answers[0])


def test_a_sampled_tile_weighs_as_much_as_its_events():
    ages = np.concatenate(
        [np.zeros(10_000, int), 3 + np.arange(40_000), np.full(7000, 1), np.full(13_000, 2)]
    )
    logged = many(70_000, context__age=ages, timestamp=np.repeat([T, T - HOUR], [50_000, 20_000]))
    graph = compiled(everything.top(context.age, n=3, window="1d"))
    engine = engine_of(graph)
    engine.fold(logged)
    assert ask(engine, graph) == [2, 0, 1]


def test_distinct_with_an_offset_equals_a_sketch_of_just_that_window():
    rng, count = np.random.default_rng(0), 80_000
    times, users = T - rng.integers(20 * HOUR, size=count), rng.integers(40_000, size=count)
    logged = many(count, timestamp=times, user_id=pa.array(users).cast(pa.string()))
    offset, alone = (
        compiled(everything.distinct(user.id, "12h", offset="2h")),
        compiled(everything.distinct(user.id)),
    )
    engine, reference = engine_of(offset), engine_of(alone)
    engine.fold(logged)
    reference.fold(logged.filter((times >= T - 14 * HOUR) & (times < T - 2 * HOUR)))
    assert ask(engine, offset) == ask(reference, alone) > 20_000


def test_strings_outlive_collections_and_go_with_their_windows():
    window = {"window": "1h", "offset": "1h"}
    expressions = (
        by_user.first(ad.id, **window),
        by_user.top(ad.id, 2, **window),
        by_user.last(ad.id, 2, **window),
    )
    graphs = [compiled(each) for each in expressions]
    engine = engine_of(*graphs)
    engine.fold(many(20_000, ad_id=[f"ad-{i}" for i in range(20_000)]))
    engine.fold(event_table({"timestamp": T + DAY + i, "ad_id": id_} for i, id_ in enumerate("xyyz")))
    assert engine.nbytes > 1_000_000
    engine.evict(now := T + DAY + 90 * MINUTE)
    assert engine.nbytes < 10_000
    assert [ask(engine, graph, timestamp=now) for graph in graphs] == ["x", ["y", "z"], ["z", "y"]]


def test_an_offset_window_takes_over_where_the_newer_one_lets_go():
    counts = by_user.count("1h"), by_user.count("1h", offset="1h")
    found = [[value_of(each, [{}], timestamp=T + m * MINUTE) for m in (64, 65, 124, 125)] for each in counts]
    assert found == [[1, 0, 0, 0], [0, 1, 1, 0]]
