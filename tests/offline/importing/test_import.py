import json
import random
import time
import tomllib
from pathlib import Path

import pyarrow as pa
import pytest

from adloom.offline import connect
from adloom.offline.importing import import_files
from adloom.offline.importing.suggest import suggest_mapping
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings.load import load_mapping
from adloom.schemas.tables import conform, event_schema
from adloom.schemas.times import DAY_MS
from adloom.storage import imports
from adloom.storage.archive import Archive, with_place
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments
from tests.offline.importing.conftest import Project

T = 1767268800000
HEADER = "user_id,ad_id,timestamp,is_click"


def test_the_report_accounts_for_every_row(project):
    project.add("ads", project.file("ads.csv", "ad_id,category", "a,shoes"))
    shown = {"type": "impression", "user_id": "u", "ad_id": "a", "timestamp": T}
    log = project.file(
        "log.jsonl",
        shown | {"event_id": "1"},
        shown | {"event_id": "1", "ad_id": "repeat"},
        shown | {"ad_id": "unknown", "timestamp": T // 1000 + 5},
        shown | {"type": "click", "timestamp": T + 1},
        shown | {"type": "click", "timestamp": T - 1},
        "not json",
        shown | {"timestamp": None},
        shown | {"timestamp": int(time.time() * 1000) + 60_000},
        shown | {"attributes": {"age": "old"}},
        {"type": "click", "timestamp": T},
    )
    report = project.add("events", log)
    assert (report.rows_read, report.rows_imported, report.rows_repeated, report.rows_refused) == (
        10,
        4,
        1,
        5,
    )
    assert (report.types, report.click_rate) == ({"click": 2, "impression": 2}, 1)
    assert (report.unknown_ads, report.events_with_unknown_ad, report.clicks_without_impression) == (1, 1, 1)
    assert (report.start, report.end, project.segments.cutover()) == (T - 1, T + 5000, T + 5000)

    refused = [json.loads(line) for line in Path(report.refused_file).read_text().splitlines()]
    assert [row["place"] for row in refused] == [f"line {line}" for line in range(6, 11)]
    for row, cause in zip(refused, ["JSON", "no timestamp", "future", "'age'", "no user_id"], strict=True):
        assert cause in row["reason"]
    assert refused[0]["text"] == "not json"


def test_rows_already_imported_are_skipped_but_twins_in_a_file_both_count(project):
    rows = [f"u,a,{T},0", f"u,a,{T},0", f"v,a,{T + 1},1"]
    first = project.file("first.csv", HEADER, *rows)
    assert project.add("events", first, project.file("copy.csv", HEADER, *rows)).rows_imported == 3
    before = project.stored()
    again = project.add("events", first)
    assert (again.rows_repeated, again.segment, project.stored()) == (3, None, before)

    grown = project.file("first.csv", HEADER, f"w,a,{T - 1},0", *rows[::-1])
    assert project.add("events", grown).rows_imported == 1
    assert project.events("user_id", "type") == [(user, "impression") for user in "wuuv"] + [("v", "click")]


def test_the_first_of_repeated_rows_gives_the_labels(project):
    log = project.file(
        "log.csv",
        "id,user,ad,ts,click,bought_at,sum",
        f"1,u,a,{T},0,,",
        f"1,u,a,{T},1,,",
        f"2,u,b,{T},1,{T + DAY_MS},5",
    )
    columns = {"event_id": "id", "user_id": "user", "ad_id": "ad", "timestamp": "ts"}
    labels = {"click": "click", "conversion": {"timestamp": "bought_at", "value": "sum"}}
    project.add("events", log, columns=columns, labels=labels)
    assert project.events("event_id", "logged_at", "value") == [
        ("1", T, None),
        ("2", T, None),
        ("2:click", T, None),
        ("2:conversion", T + DAY_MS, 5),
    ]


def test_another_mapping_replaces_that_files_rows_and_no_others(project):
    wrong = project.file("a.csv", HEADER, "u,a,2026-01-01 13:00,0")
    other = project.file("b.csv", HEADER, "v,a,2026-01-01 14:00,0")
    project.add("events", wrong, other)
    report = project.add("events", wrong, time={"zone": "Europe/Berlin"})
    assert (report.superseded, project.segments.live()) == ([1], (2,))
    assert project.events("user_id", "timestamp") == [("u", T), ("v", T + 7_200_000)]
    # A result that saw the old segment can still be explained.
    assert project.events("timestamp", numbers=[1]) == [(T + 3_600_000,), (T + 7_200_000,)]
    project.add("events", other, time={"zone": "Europe/Berlin"})
    assert project.events("timestamp") == [(T,), (T + 3_600_000,)]


def test_the_latest_import_of_an_ad_holds_even_when_an_older_segment_is_rewritten(project):
    def categories():
        history = project.segments.ad_history(project.settings.attributes)
        return history.as_of(pa.array(["a", "b"]), pa.array([T, T]))["ad__category"].to_pylist()

    first, second = (
        project.file("a.csv", "id,category,kind", "a,1,x"),
        project.file("b.csv", "id,category", "b,0", "b,2"),
    )
    project.add("ads", first, second)
    assert categories() == ["1", "2"]
    assert project.add("ads", second).segment is None
    project.add("ads", project.file("c.csv", "id,category", "b,3"))
    project.add("ads", first, attributes={"category": "kind"})
    assert categories() == ["x", "3"]


def test_a_failed_import_leaves_nothing(project, monkeypatch):
    good = project.file("good.csv", HEADER, f"u,a,{T},1", f"u,a,{T + DAY_MS},1")
    with pytest.raises(AdloomError, match="day_first"):
        project.add("events", good, project.file("dates.csv", HEADER, "u,a,03/04/2026,1"))
    bad = project.file("bad.csv", HEADER, f"u,a,{T},maybe")
    with pytest.raises(AdloomError, match=r"bad\.csv, line 2: is_click.*1 of 3 rows"):
        project.add("events", good, bad, strict=True)
    with pytest.raises(AdloomError, match="Nothing was imported"):
        project.add("events", bad)
    with pytest.raises(UsageError, match="no column for timestamp"):
        project.add("events", project.file("timeless.csv", "user_id,type", "u,click"))

    def disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Storage, "create", disk_full)
    with pytest.raises(OSError, match="No space"):
        project.add("events", good)
    assert project.stored() == []


def test_of_two_imports_at_once_the_slower_is_refused(project, monkeypatch):
    log, add = project.file("log.csv", HEADER, f"u,a,{T},0"), Segments.add

    def overtaken(*arguments):
        monkeypatch.undo()
        project.add("events", log)
        return add(*arguments)

    monkeypatch.setattr(Segments, "add", overtaken)
    with pytest.raises(AdloomError, match="another import"):
        project.add("events", log)
    assert (project.events("user_id"), len(project.stored())) == ([("u",)], 2)


def test_history_ends_before_the_first_live_event(project):
    live = conform(pa.table({"timestamp": [T + 9, T]}), event_schema(project.settings.attributes))
    Archive(Storage(project.settings)).write("events", 1, 0, 1, with_place(live, 1, 0), T)
    report = project.add("events", project.file("log.csv", HEADER, f"u,a,{T - 1},0", f"u,a,{T},0"))
    assert project.events("timestamp") == [(T - 1,)]
    assert "first live event's, 2026-01-01T12:00:00.000Z" in report.first_refusals[0]


@pytest.mark.parametrize("seed", range(3))
def test_segments_merge_in_order_and_join_each_ad_as_of_then(project, monkeypatch, seed):
    monkeypatch.setattr(imports, "BATCH_ROWS", 7)
    rng = random.Random(seed)
    times = [T + rng.randrange(3 * DAY_MS) for _ in range(12)]
    ads = [
        {
            "ad_id": rng.choice("abc"),
            "timestamp": rng.choice([None, *times]),
            "attributes": {"category": str(i)},
        }
        | {"status": rng.choice(["active", "paused", "deleted"])}
        for i in range(20)
    ]
    events = [
        {
            "event_id": f"é{rng.random()}",
            "type": "click",
            "ad_id": rng.choice("abcd"),
            "timestamp": rng.choice(times),
        }
        for _ in range(150)
    ]
    for part in range(3):
        project.add("events", project.file(f"events{part}.jsonl", *events[part::3]))
        project.add("ads", project.file(f"ads{part}.jsonl", *ads[part * 7 : part * 7 + 7]))

    def category(event):
        held = [
            ad for ad in ads if ad["ad_id"] == event["ad_id"] and (ad["timestamp"] or 0) <= event["timestamp"]
        ]
        ad = max(reversed(held), key=lambda ad: ad["timestamp"] or 0, default={"status": "deleted"})
        return None if ad["status"] == "deleted" else ad["attributes"]["category"]

    expected = sorted((e["timestamp"], e["event_id"], category(e), category(e) is not None) for e in events)
    assert project.events("timestamp", "event_id", "ad__category", "known_ad") == expected


def test_an_attribute_declared_later_is_read_from_history(project):
    click = {"type": "click", "ad_id": "a", "timestamp": T, "attributes": {"device": "tv"}}
    project.add("events", project.file("log.jsonl", click))
    project.add("ads", project.file("ads.jsonl", {"ad_id": "a", "attributes": {"size": 3}}))
    later = Project(project.folder, Attributes(ad={"size": "int"}, context={"device": "string"}))
    assert later.events("ad__size", "context__device") == [(3, "tv")]


def test_a_newer_format_is_refused(project):
    Storage(project.settings).write("imports/segments/00000001.json", b'{"format": 2}')
    with pytest.raises(AdloomError, match="upgrade adloom"):
        project.segments.live()


def test_a_suggested_mapping_reads_the_file_as_no_mapping_does(project):
    header = 'Date;Time;Customer ID;SKU;Clicked;Country;Page "kind"'
    log = project.file("log.csv", header, '2026-01-01;12:00;u;a;1;DE;"home\n[x]"')
    text = suggest_mapping(log, "events", project.settings.attributes)
    assert tomllib.loads(text)["columns"]["timestamp"] == ["Date", "Time"]
    assert project.add("events", log).ignored_columns == ['Page "kind"']
    assert import_files(project.settings, "events", log, project.file("m.toml", text)).segment is None

    edited = load_mapping(project.file("m.toml", text.replace("# page_kind", "page_kind")))
    import_files(project.settings, "events", log, edited)
    assert project.events("timestamp", "context_extra") == [(T, '{"page_kind":"home\\n[x]"}')] * 2


def test_a_column_named_label_is_the_click_unless_another_says_more(project):
    def labels(more="", cell=""):
        rows = (f"u,a,{T + label},{label}{cell}" for label in (0, 1))
        log = project.file("log.csv", f"user,item,time,Label{more}", *rows)
        return log, tomllib.loads(suggest_mapping(log, "events", project.settings.attributes))["labels"]

    assert labels(",clicked", ",0")[1] == {"click": "clicked"}
    assert labels(",converted", ",0")[1] == {"conversion": "converted"}
    assert labels(",type", ",view")[1] == {}
    log, suggested = labels()
    assert suggested == {"click": "Label"}
    project.add("events", log)
    assert sorted(project.events("type")) == [("click",), ("impression",), ("impression",)]


def test_an_attribute_that_no_row_has_is_reported(project):
    project.file("users.csv", "user_id,age", "someone else,31")
    log = project.file("log.csv", f"{HEADER},country", f"u,a,{T},0,DE")
    report = project.add("events", log, join=[{"file": "users.csv", "on": "user_id"}])
    assert "No row has a value for: age; check the mapping and its joins." in report.lines()


def test_files_that_end_before_a_time_are_not_read(project):
    project.add("events", project.file("log.csv", HEADER, f"u,a,{T},0", f"u,a,{T + DAY_MS},0"))
    (table,) = project.segments.events(project.settings.attributes, since=T + DAY_MS)
    assert table["timestamp"].to_pylist() == [T + DAY_MS]


def test_rows_of_two_files_that_differ_only_in_an_attribute_both_count(project):
    header = "timestamp,ad_id,country,is_click"
    first = project.file("part-0.csv", header, *["2026-01-05,a,DE,0"] * 2)
    second = project.file("part-1.csv", header, "2026-01-05,a,FR,1", "2026-01-05,a,US,1")
    assert project.add("events", first, second).types == {"impression": 4, "click": 2}
    # With no user and one time, only its own row can say which impression a click belongs to.
    with connect(project.settings) as connection:
        rates = connection.sql("SELECT country, avg(clicked::INT) FROM impressions GROUP BY 1 ORDER BY 1")
        assert rates.fetchall() == [("DE", 0), ("FR", 1), ("US", 1)]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("first_column", ["event_id", "user_id"])
def test_a_later_export_adds_the_labels_that_came_since(project, first_column, together):
    header = f"{first_column},ad_id,timestamp,is_click,converted"
    monday = project.file("mon.csv", header, f"1,a,{T},0,0", f"2,a,{T},1,0")
    tuesday = project.file("tue.csv", header, f"2,a,{T},1,1", f"1,a,{T},1,0")
    for files in [[monday, tuesday]] if together else [[monday], [tuesday]]:
        project.add("events", *files)
    assert project.add("events", tuesday, monday).segment is None
    assert sorted(project.events("type")) == [("click",)] * 2 + [("conversion",)] + [("impression",)] * 2


def test_replace_drops_all_earlier_imports_of_its_kind(project):
    project.add("ads", project.file("ads.csv", "id,category", "a,shoes"))
    for hour in (13, 14):
        project.add("events", project.file("log.csv", HEADER, f"u,a,2026-01-01 {hour}:00,1"))
    with pytest.raises(AdloomError, match="nothing was replaced"):
        import_files(project.settings, "events", project.file("log.csv", HEADER), replace=True)
    import_files(project.settings, "events", project.file("log.csv", HEADER, f"u,a,{T},0"), replace=True)
    assert project.events("timestamp", "ad__category") == [(T, "shoes")]
