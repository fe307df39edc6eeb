import json
import random

import pyarrow as pa
import pytest

from adloom.offline import sorting
from adloom.offline.features import point_in_time
from adloom.offline.features.point_in_time import features_at
from adloom.offline.features.point_in_time_rows import lines_with_features
from adloom.schemas.errors import AdloomError
from adloom.schemas.tables import POSITIONS_TYPE
from adloom.storage import cursors
from adloom.storage.archive import Archive
from adloom.storage.archive.gaps import note
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import written_features
from tests.archives import MINUTE, T, archive_ads, archive_events, click, import_rows, logged_ad, new_project

QUERIES = pa.schema(
    {"timestamp": pa.int64(), "user_id": pa.string(), "ad_id": pa.string(), "positions": POSITIONS_TYPE}
)


@pytest.fixture
def settings(tmp_path):
    return new_project(
        tmp_path,
        by_user='clicks.by(user.id).count(window="1h")',
        by_ad="clicks.by(ad.id).sum(event.value)",
        category="ad.category",
        country="context.country",
    )


def ask(settings, queries, batch=1000, **options):
    tables = (pa.Table.from_pylist(queries[i : i + batch], QUERIES) for i in range(0, len(queries), batch))
    answered = features_at(settings, written_features(settings), tables, **options)
    return [row for table in answered for row in table.to_pylist()]


def query(timestamp, user_id="u", ad_id="a", positions=None):
    return {"timestamp": timestamp, "user_id": user_id, "ad_id": ad_id, "positions": positions}


def counts(settings, *times, **options):
    return [row["feature__by_user"] for row in ask(settings, list(map(query, times)), **options)]


def test_a_late_click_counts_from_its_arrival(settings):
    archive_events(settings, 0, [click(T, logged_at=T + 10 * MINUTE)])
    assert counts(settings, T + 5 * MINUTE, T + 10 * MINUTE, T + 10 * MINUTE + 1) == [0, 0, 1]


def test_an_imported_click_counts_strictly_later_and_until_its_window_ends(settings):
    import_rows(settings, "events", [click(T)])
    assert counts(settings, T, T + 1, T + 64 * MINUTE, T + 65 * MINUTE) == [0, 1, 1, 0]


def test_a_delay_holds_back_imported_events_only(settings):
    import_rows(settings, "events", [click(T)])
    archive_events(settings, 0, [click(T + MINUTE)])
    times = T + MINUTE, T + 2 * MINUTE, T + 5 * MINUTE, T + 5 * MINUTE + 1
    assert counts(settings, *times, delay_ms=5 * MINUTE) == [0, 1, 1, 2]


def random_history(settings, rng):
    def some_click(n, logged_at, lateness):
        user_id, ad_id = rng.choice("uvw"), rng.choice("ab")
        return click(logged_at - lateness, logged_at, user_id, ad_id, value=rng.randrange(9), event_id=n)

    imported = [some_click(f"i{n}", T - rng.randrange(90) * MINUTE, 0) for n in range(40)]
    import_rows(settings, "events", imported)
    log = []
    for partition, size in enumerate([80, 0, 50, 7]):
        times = sorted(T + rng.randrange(200) * MINUTE for _ in range(size))
        log.append(
            [some_click(f"{partition}-{n}", t, rng.choice([0, 70 * MINUTE])) for n, t in enumerate(times)]
        )
        archive_events(settings, partition, log[-1], per_file=23)
    return imported, log


def random_queries(log, rng, workers):
    """Queries by time, among those of workers that each lag by their own amount in each partition."""
    offsets = [[0] * len(log) for _ in range(workers)]
    for now in sorted(T + rng.randrange(-30, 220) * MINUTE for _ in range(120)):
        positions, worker = None, rng.randrange(workers + 1)
        if worker < workers and now > T:
            arrived = [sum(event["logged_at"] < now for event in events) for events in log]
            offsets[worker] = [
                max(at, n - rng.randrange(12)) for at, n in zip(offsets[worker], arrived, strict=True)
            ]
            positions = {"catalog": 0, "events": offsets[worker], "imports": [1]}
        yield query(now, rng.choice("uvw"), rng.choice("ab"), positions)


def brute_force(row, imported, log):
    now = row["timestamp"]
    if row["positions"]:
        offsets = row["positions"]["events"]
        seen = imported + [e for events, n in zip(log, offsets, strict=True) for e in events[:n]]
    else:
        seen = [e for events in (imported, *log) for e in events if e["logged_at"] < now]
    start = (now - 60 * MINUTE) // (5 * MINUTE) * 5 * MINUTE
    return (
        sum(e["user_id"] == row["user_id"] and e["timestamp"] >= start for e in seen),
        sum(e["value"] for e in seen if e["ad_id"] == row["ad_id"]),
    )


@pytest.mark.parametrize(
    ("workers", "batch", "stretch", "timelines"),
    [(0, 1000, 5, 8), (0, 7, 1000, 8), (1, 50, 3, 8), (2, 1, 10, 8), (3, 1000, 4, 8), (3, 30, 1000, 1)],
)
def test_values_equal_brute_force(settings, monkeypatch, workers, batch, stretch, timelines):
    monkeypatch.setattr(cursors, "_STRETCH_ROWS", stretch)
    monkeypatch.setattr(point_in_time, "_MAX_TIMELINES", timelines)
    rng = random.Random(batch + stretch)
    imported, log = random_history(settings, rng)
    queries = list(random_queries(log, rng, workers))
    rows = ask(settings, queries, batch)
    assert [{name: row[name] for name in QUERIES.names} for row in rows] == queries
    assert [(row["feature__by_user"], row["feature__by_ad"]) for row in rows] == [
        brute_force(row, imported, log) for row in queries
    ]


def test_positions_name_the_imports_that_were_seen(settings):
    import_rows(settings, "events", [click(T)])
    import_rows(settings, "events", [click(T + 1)])
    seen = [{"catalog": 0, "events": [], "imports": imports} for imports in ([1, 2], [], [1], [1, 2])]
    rows = ask(settings, [query(T + 9, positions=positions) for positions in seen])
    assert [row["feature__by_user"] for row in rows] == [2, 0, 1, 2]


def test_an_ad_is_as_it_was_then(settings):
    import_rows(settings, "ads", [logged_ad("a", T - 10, ad__category="imported")])
    archive_ads(
        settings, [logged_ad("a", T, ad__category="shoes"), logged_ad("a", T + 10, ad__category="hats")]
    )
    lagging = {"catalog": 1, "events": [], "imports": [1]}
    queries = [query(T - 11), query(T), query(T + 1), query(T + 1, ad_id="other"), query(T + 11)]
    rows = ask(settings, [*queries, query(T + 12, positions=lagging)], fill_ads=True)
    assert [row["feature__category"] for row in rows] == [None, "imported", "shoes", None, "hats", "shoes"]
    assert [row["ad__category"] for row in rows] == [row["feature__category"] for row in rows]


def test_queries_out_of_order_or_past_the_archive_are_refused(settings):
    archive_events(settings, 0, [click(T)])
    for batch in (1, 2):
        with pytest.raises(AdloomError, match="time order"):
            ask(settings, [query(T + 1), query(T)], batch)
    with pytest.raises(AdloomError, match="let intake run"):
        ask(settings, [query(T, positions={"catalog": 0, "events": [2], "imports": []})])


def test_features_that_reach_back_to_expired_events_are_named_in_a_warning(settings, caplog):
    archive_events(settings, 0, [click(T), click(T + 1)], per_file=1)
    ask(settings, [query(T + MINUTE)])
    assert not caplog.text
    note(storage := Storage(settings), "events", "starts", {0: 1})  # as retention does
    storage.delete(Archive(storage).files("events")[0].path)
    ask(settings, [query(T + MINUTE)])
    assert "before 2026-01-01 have expired" in caplog.text and "served: by_ad." in caplog.text


def test_an_empty_table_gets_its_columns(settings):
    (table,) = features_at(settings, written_features(settings), [QUERIES.empty_table()], fill_ads=True)
    assert len(table) == 0 and table.schema.field("feature__by_user").type == pa.int64()


@pytest.mark.parametrize("memory", [1 << 30, 0], ids=["in memory", "through the disk"])
def test_rows_in_any_order_come_back_in_that_order(settings, monkeypatch, memory):
    monkeypatch.setattr(sorting, "_IN_MEMORY_BYTES", memory)
    import_rows(settings, "events", [click(T + n) for n in range(50)])
    order = random.Random(0).sample(range(50), 50)
    rows = [{"timestamp": T + n, "user_id": "u", "attributes": {"country": f"c{n}"}} for n in order]
    batches = lines_with_features(settings, written_features(settings), [rows[:20], rows[20:]])
    found = [json.loads(line) for batch in batches for line in batch]
    features = [row.pop("features") for row in found]
    assert found == rows
    assert [(each["by_user"], each["country"]) for each in features] == [(n, f"c{n}") for n in order]
