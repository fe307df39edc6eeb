"""Hard inputs, and the life of state: sharing, backfill, eviction, limits and failure."""

import json

import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.features import ad, context, event, events, user
from adloom.operators.features.engine import prepare
from adloom.operators.features.store import Store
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

by_user, by_ad = events.by(user.id), events.by(ad.id)


def many(count, **columns):
    """Events made a column at a time. By default each has its own user, and all are at T."""
    numbers = pa.array(np.arange(count)).cast(pa.string())
    return pa.table({"event_id": numbers, "user_id": numbers, "timestamp": np.full(count, T)} | columns)


def test_a_null_key_counts_nowhere():
    clicks = [{"ad_id": None}, {"ad_id": "0"}, {"ad_id": "0"}]
    assert [value_of(by_ad.count(), clicks, ad_id=id_) for id_ in ("0", None, "")] == [2, 0, 0]


def test_large_integers_stay_apart():
    clicks = [{"context__age": 2**53}, {"context__age": 2**53 + 1}]
    assert value_of(events.by(context.age).count(), clicks, context__age=2**53 + 1) == 1
    assert value_of(by_user.last(context.age), clicks) == 2**53 + 1


def test_nan_is_skipped_and_output_is_strict_json():
    graphs = {
        "rate": compiled(by_ad.count() / events.where(event.type == "impression").by(ad.id).count()),
        "mean": compiled(by_ad.mean(event.value)),
        "overflow": compiled(by_ad.sum(event.value * 5e307)),
    }
    engine, ids = engine_of(*graphs.values()), {name: graph.id for name, graph in graphs.items()}
    engine.fold(event_table({"value": value} for value in (1, float("nan"), 3)))
    rows = engine.serve(ArrowRows(query_table([{}])), list(ids.values())).rows(ids)
    assert json.dumps(rows, allow_nan=False) == '[{"rate": null, "mean": 2.0, "overflow": null}]'


def test_a_window_empties_in_silence():
    count = by_user.count(window="1h")
    assert [value_of(count, [{}], timestamp=T + minutes * MINUTE) for minutes in (64, 65)] == [1, 0]


def test_a_query_does_not_see_an_earlier_event_that_arrives_later():
    graph = compiled(by_user.count())
    asked = query_table([{"timestamp": T + 5 * MINUTE}, {"timestamp": T + 11 * MINUTE}])
    values = engine_of(graph).fold_and_query(event_table([{}]), asked, [0, 1], [graph.id])
    assert values.column(graph.id).to_pylist() == [0, 1]


def test_an_event_from_the_future_pushes_nothing_out_of_a_window():
    assert value_of(by_user.count(window="1m"), [{}, {"timestamp": T + DAY}]) == 2


def test_two_columns_over_two_windows_each_equal_the_feature_alone():
    sums = [by_user.sum(column, window=w) for column in (event.value, ad.price) for w in ("3h", "6h")]
    rows = [{"timestamp": T - i * HOUR, "value": i, "ad__price": 100 * i} for i in range(9)]
    graphs = [compiled(each) for each in sums]
    engine = engine_of(*graphs)
    engine.fold(event_table(rows))
    assert (
        [ask(engine, graph) for graph in graphs]
        == [value_of(each, rows) for each in sums]
        == [6, 21, 600, 2100]
    )
    assert len(engine.bytes_in_use()) == 2


def test_a_tile_holds_more_events_than_its_counter():
    graphs = [
        compiled(events.by().count(window="1s")),
        compiled(events.by().stddev(event.value, window="1s")),
    ]
    engine, values = engine_of(*graphs), 1e9 + np.arange(50_000) % 7
    engine.fold(many(50_000, value=values))
    assert [ask(engine, graph) for graph in graphs] == [50_000, pytest.approx(values.std(ddof=1), rel=1e-6)]


def test_long_tables_go_through_in_pieces():
    graphs = [compiled(events.by().count()), compiled(events.by().last(user.id, n=2))]
    seen = np.sort(np.concatenate([np.arange(2, 100_000, 3), np.full(40_000, 70_000)]))
    logged, ids = many(100_000, timestamp=T + np.arange(100_000)), [graph.id for graph in graphs]
    values = engine_of(*graphs).fold_and_query(logged, many(len(seen)), seen, ids)
    assert values.column(ids[0]).to_pylist() == seen.tolist()
    assert values.column(ids[1]).to_pylist() == [[str(n - 1), str(n - 2)] for n in seen]


@pytest.mark.parametrize("seen", [[1, 0], [0, 2], [-1, 0], [0]])
def test_impossible_positions_are_refused(seen):
    with pytest.raises(ValueError, match="ascending"):
        engine_of().fold_and_query(event_table([{}]), query_table([{}, {}]), seen, [])


def test_a_request_with_no_ads_has_no_rows():
    own, paired = compiled(by_user.last(ad.id, n=3)), compiled(events.by(user.id, ad.tags).count())
    engine = engine_of(own, paired)
    engine.fold(event_table([{}]))
    values = engine.serve_candidates(
        ArrowRows(query_table([{}])), ArrowRows(query_table([])), np.array([0]), [own.id, paired.id]
    )
    assert values.rows({"own": own.id}) == []
    assert values.table({"own": own.id, "paired": paired.id}).num_rows == 0


@pytest.mark.parametrize(("count", "error"), [(1024, 0), (1025, 0.1), (100_000, 0.1)])
def test_distinct_is_exact_up_to_its_limit_and_close_beyond(count, error):
    graph = compiled(events.by().distinct(user.id))
    engine = engine_of(graph)
    for _ in range(2):
        engine.fold(many(count))
    assert ask(engine, graph) == pytest.approx(count, rel=error)
    assert engine.nbytes < 200_000


def test_a_windowed_sketch_equals_a_sketch_of_just_that_window_in_any_order():
    windowed, lifetime = (compiled(events.by().distinct(user.id, window=w)) for w in ("1d", None))
    rng = np.random.default_rng(0)
    times = T - rng.integers(DAY, size=60_000)
    logged = many(
        60_000, timestamp=times, user_id=pa.array(rng.integers(40_000, size=60_000)).cast(pa.string())
    )
    for order in (np.argsort(times), np.arange(60_000)):
        engine = engine_of(windowed)
        engine.fold(logged.take(order))
        for hours in (0, 12, 23):
            alone = engine_of(lifetime)
            alone.fold(logged.filter(times >= T - DAY + hours * HOUR))
            assert ask(engine, windowed, timestamp=T + hours * HOUR) == ask(alone, lifetime)


def test_the_sketch_has_its_stated_error():
    graph = compiled(by_ad.distinct(user.id))
    ads = pa.array(np.arange(600_000) % 60).cast(pa.string())
    engine = engine_of(graph)
    engine.fold(many(600_000, ad_id=ads))
    errors = engine.values(many(60, ad_id=ads[:60]), [graph.id]).column(graph.id).to_numpy() / 10_000 - 1
    assert abs(errors.mean()) < 0.015
    assert errors.std() < 0.04


def test_keys_and_their_strings_are_freed_once_their_windows_are_empty():
    graphs = [compiled(by_user.count(window="1h")), compiled(by_user.last(event.id, n=3, window="1h"))]
    engine = engine_of(*graphs)
    engine.fold(many(20_000))
    engine.fold(event_table({"timestamp": T + HOUR, "event_id": id_} for id_ in "xy"))
    engine.fold(event_table([{"timestamp": T + HOUR, "user_id": "v"}]))
    assert engine.nbytes > 1_000_000
    engine.evict(T + 80 * MINUTE)
    engine.fold(many(100))  # too old for any query now
    assert engine.nbytes < 10_000
    assert [ask(engine, graph, timestamp=T + 80 * MINUTE) for graph in graphs] == [2, ["y", "x"]]
    assert ask(engine, graphs[1], timestamp=T + 80 * MINUTE, user_id="v") == ["e0"]


def test_steady_traffic_reaches_a_steady_size():
    engine, sizes = engine_of(compiled(by_user.count(window="1h")), compiled(by_user.last(event.id, n=4))), []
    users = pa.array(np.arange(2000) % 500).cast(pa.string())
    for step in range(120):
        ids = pa.array(np.arange(2000) + step * 2000).cast(pa.string())
        engine.fold(many(2000, event_id=ids, user_id=users, timestamp=np.full(2000, T + step * 5 * MINUTE)))
        engine.evict(T + step * 5 * MINUTE)
        sizes.append(engine.nbytes)
    assert max(sizes[60:]) <= 1.2 * max(sizes[:60])


def test_aggregates_of_one_key_share_its_table_and_still_come_and_go_alone():
    graphs = [compiled(each) for each in (by_user.count(), by_user.time_since_last(), by_user.count("1h"))]
    logged, sizes = many(20_000), []
    for count in (1, 2, 3):
        engine = engine_of(*graphs[:count])
        engine.fold(logged)
        sizes.append(engine.nbytes)
    assert np.diff(sizes) / 20_000 == pytest.approx([8, 8], abs=0.01)

    engine.switch(graphs[1:])
    assert engine.nbytes == sizes[1]
    backfill = engine.missing(graphs)
    backfill.fold(logged[::-1])
    engine.switch(graphs, backfill)
    assert engine.nbytes > sizes[2] + 8 * 20_000
    for _ in range(2):
        assert [ask(engine, graph, user_id="7", timestamp=T + 5) for graph in graphs] == [1, 5, 1]
        engine.restore(run_now(engine.snapshot()))
    assert len({group.inputs for group in engine._state.groups}) == len(engine._state.groups) == 1


def test_a_store_that_stops_leaves_the_others_of_its_key_whole():
    large, small = compiled(by_user.last(event.id, n=9)), compiled(by_user.count())
    engine = engine_of(large, small, memory_limit_mb=0.1)
    engine.fold(many(20_000, user_id=pa.array(np.arange(20_000) % 2000).cast(pa.string())))
    engine.fold(many(10))
    assert list(engine.stopped()) == [large.id]
    assert [ask(engine, small, user_id=id_) for id_ in ("9", "10")] == [11, 10]


def test_a_fold_that_runs_out_of_memory_stops_only_that_store(monkeypatch):
    def grow_heap(store):
        raise MemoryError

    large, small = compiled(by_user.distinct(event.id)), compiled(by_user.count())
    engine = engine_of(large, small, compiled(by_user.max(event.value)))
    monkeypatch.setattr(Store, "grow_heap", grow_heap)
    engine.fold(many(900, user_id=pa.array(np.arange(900) % 300).cast(pa.string()), value=np.ones(900)))
    assert list(engine.stopped()) == [large.id] and "no memory left" in engine.stopped()[large.id]
    assert engine.values(many(300), [small.id]).column(small.id).to_pylist() == [3] * 300


def test_a_backfills_strings_survive_a_collection_between_their_adoption_and_the_switch():
    live, new = compiled(by_user.last(event.id, window="1h")), compiled(by_user.last(ad.id))
    engine, logged = engine_of(live), many(5000, ad_id=[f"ad-{i}" for i in range(5000)])
    backfill = engine.missing([live, new])
    backfill.fold(logged)
    assert len(list(engine.adopting(backfill))) > 1
    engine.fold(many(20_000))
    engine.evict(T + DAY)
    assert engine.nbytes < 10_000
    engine.switch([live, new], backfill)
    assert engine.values(logged, [new.id]).column(new.id) == logged["ad_id"].chunk(0)


def test_a_feature_on_warm_nodes_needs_no_backfill():
    live, new = (
        compiled(by_user.sum(event.value, window="6h")),
        compiled(by_user.mean(event.value, window="3h")),
    )
    engine = engine_of(live)
    engine.fold(event_table([{"value": 2}, {"value": 4}]))
    plan = prepare([live, new], [new.id])
    assert engine.missing(plan) is None and engine.is_warm(new)
    assert not engine.is_warm(compiled(by_user.mean(event.value, window="7h")))
    engine.switch(plan)
    assert ask(engine, new) == 3


def test_only_new_and_longer_nodes_are_backfilled_and_no_event_is_missed_or_doubled():
    kept, short = compiled(by_ad.count()), compiled(by_user.count(window="1h"))
    longer, strings = compiled(by_user.count(window="3h")), compiled(by_user.last(ad.id, n=2))
    graphs = [kept, short, longer, strings]
    history = event_table({"timestamp": T - i * HOUR, "ad_id": "abcd"[i]} for i in range(4))
    engine = engine_of(kept, short)
    engine.evict(T)
    engine.fold(history)

    backfill = engine.missing(graphs)
    assert len(backfill.bytes_in_use()) == 2
    backfill.fold(history)
    engine.switch(graphs, backfill)
    engine.fold(event_table([{"event_id": "z", "ad_id": "z"}]))
    assert [ask(engine, graph) for graph in graphs] == [1, 3, 5, ["z", "a"]]
    assert engine.missing(graphs) is None

    engine.switch([short])
    assert len(engine.bytes_in_use()) == 1
    assert engine.missing([longer]) is not None


def test_a_snapshot_restores_what_it_shares_and_the_rest_is_missing():
    shared, dropped, added = (
        compiled(each) for each in (by_user.count(), by_ad.count(), events.by().count())
    )
    old, new = engine_of(shared, dropped), engine_of(shared, added)
    old.fold(event_table([{}]))
    arrays = run_now(old.snapshot())
    old.fold(event_table([{}]))
    new.restore(arrays)
    assert (ask(new, shared), ask(new, added), list(new.stopped())) == (1, None, [added.id])

    backfill = new.missing([shared, added])
    backfill.fold(event_table([{}]))
    new.switch([shared, added], backfill)
    assert (ask(new, shared), ask(new, added), new.stopped()) == (1, 1, {})


def test_a_damaged_or_newer_snapshot_is_refused():
    engine = engine_of(compiled(by_user.count()))
    engine.fold(event_table([{}]))
    arrays = run_now(engine.snapshot())
    with pytest.raises(AdloomError, match="damaged"):
        engine.restore(
            {name: array[:-1] if name.endswith(".entries") else array for name, array in arrays.items()}
        )
    with pytest.raises(AdloomError, match="upgrade adloom"):
        engine.restore(arrays | {"format": np.array([3, 0])})


def test_a_feature_past_its_memory_limit_stops_alone():
    large, small = compiled(by_user.count() + 1), compiled(events.by().count())
    engine = engine_of(large, small, memory_limit_mb=0.1)
    engine.fold(many(20_000))
    values = engine.serve(ArrowRows(query_table([{}])), [large.id, small.id])
    assert values.rows({"large": large.id, "small": small.id}) == [{"large": None, "small": 20_000}]
    assert values.failed == engine.stopped()
    assert list(values.failed) == [large.id]
    assert "memory_limit_mb" in values.failed[large.id]
    assert engine.nbytes < 1000
    assert engine.missing([large, small]) is None

    roomier = engine_of(large, small)
    roomier.restore(run_now(engine.snapshot()))
    assert len(roomier.missing([large, small]).bytes_in_use()) == 1


@pytest.mark.parametrize("backfilled", [False, True])
def test_a_long_window_past_the_limit_does_not_stop_a_short_one_on_the_same_tiles(backfilled):
    short, long = (compiled(by_user.count(window=window, hop="1h")) for window in ("1h", "30d"))
    logged = many(20_000, timestamp=T - np.arange(20_000) * MINUTE)
    engine = engine_of(*([short] if backfilled else [short, long]), memory_limit_mb=0.1)
    engine.evict(T)
    engine.fold(logged)
    if backfill := engine.missing([short, long]):
        backfill.fold(logged)
        engine.switch([short, long], backfill)
    assert list(engine.stopped()) == [long.id]
    assert [ask(engine, short, user_id=id_) for id_ in ("0", "60", "61")] == [1, 1, 0]
    assert engine.missing([short, long]) is None


def test_a_shorter_window_cures_a_stopped_feature_while_the_long_one_is_still_warm():
    long, short = (compiled(by_user.count(window=window, hop="1h")) for window in ("30d", "1h"))
    logged = many(20_000, timestamp=T - np.arange(20_000) * MINUTE)
    engine = engine_of(long, memory_limit_mb=0.1)
    engine.evict(T)
    engine.fold(logged)
    assert list(engine.stopped()) == [long.id]
    assert not engine.is_warm(short)

    backfill = engine.missing([long, short])
    backfill.fold(logged)
    engine.switch([long, short], backfill)
    assert (ask(engine, short, user_id="0"), list(engine.stopped())) == (1, [long.id])
    assert "memory_limit_mb" in engine.stopped()[long.id]
    assert engine.missing([long, short]) is None


def test_a_column_of_the_wrong_type_nulls_only_its_dependants():
    broken, fine = compiled(context.age.fill_null(0) + by_user.count()), compiled(by_user.count())
    engine = engine_of(broken, fine)
    engine.fold(event_table([{}]))
    request = pa.table({"timestamp": [T], "user_id": ["u"], "context__age": ["thirty"]})
    values = engine.serve(ArrowRows(request), [broken.id, fine.id])
    assert values.rows({"broken": broken.id, "fine": fine.id}) == [{"broken": None, "fine": 1}]
    assert list(values.failed) == list(engine.stopped(engine.unreadable(ArrowRows(request)))) == [broken.id]
    assert (engine.stopped(), ask(engine, broken, context__age=30)) == ({}, 31)  # a query leaves no trace


def test_state_that_could_not_read_its_events_stops_for_good():
    broken, fine = compiled(by_user.sum(context.age)), compiled(by_user.count())
    engine = engine_of(broken, fine)
    engine.fold(many(1, context__age=["thirty"]))
    engine.fold(many(1, context__age=[30]))
    assert [ask(engine, graph, user_id="0") for graph in (broken, fine)] == [None, 2]
    assert "context__age" in engine.stopped()[broken.id]


def test_events_before_the_oldest_wanted_change_nothing():
    graphs = [compiled(by_user.count(window=window)) for window in ("1h", "1d")]
    logged = event_table({"timestamp": T - minutes * MINUTE} for minutes in range(0, 2000, 7))
    engine, now = engine_of(*graphs), T + 59 * MINUTE
    assert engine.oldest_wanted() is None
    engine.evict(now)
    assert engine.oldest_wanted() == now - DAY - HOUR
    engine.fold(logged.filter(logged["timestamp"].to_numpy() >= engine.oldest_wanted()))
    assert ask(engine, graphs[1], timestamp=now) == DAY // MINUTE // 7 + 1

    lifetime = engine_of(*graphs, compiled(by_user.count()))
    lifetime.evict(now)
    assert lifetime.oldest_wanted() is None


def test_large_stores_equal_brute_force_and_sums_do_not_depend_on_the_batching():
    rng, count = np.random.default_rng(0), 150_000
    who, values = rng.integers(30_000, size=count) ** 2 // 30_000, rng.lognormal(size=count)
    times = T + np.arange(count) * 100 - rng.integers(10 * MINUTE, size=count)
    logged = many(count, user_id=pa.array(who).cast(pa.string()), timestamp=times, value=values)
    window = {"window": "3h"}
    expressions = by_user.count(**window), by_user.sum(event.value, **window), by_user.time_since_last()
    ids, answers = {str(i): compiled(each).id for i, each in enumerate(expressions)}, []
    now = T + 4 * HOUR
    for batch in (997, count):
        engine = engine_of(*map(compiled, expressions))
        for start in range(0, count, batch):
            engine.fold(logged[start : start + batch])
        engine.evict(now)
        asked = many(30_000, timestamp=np.full(30_000, now))
        answers.append(engine.values(asked, list(ids.values())).table(ids))
    assert answers[0] == answers[1]

    recent, newest = times >= now - 3 * HOUR, np.zeros(30_000, np.int64)
    np.maximum.at(newest, who, times)
    counts, sums, ages = answers[0].columns
    assert counts.to_pylist() == np.bincount(who[recent], minlength=30_000).tolist()
    np.testing.assert_allclose(sums, np.bincount(who[recent], values[recent], 30_000), rtol=1e-12)
    assert ages.to_pylist() == [now - time if time else None for time in newest.tolist()]
