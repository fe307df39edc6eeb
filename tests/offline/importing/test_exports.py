"""Real exports give the right rows, or a refusal that names the setting which reads them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adloom.offline import connect
from adloom.offline.importing.files import read_encoded
from adloom.schemas.errors import AdloomError

T = 1767268800000
EVENT = "type,user_id,ad_id,timestamp"


def ads(project, *columns):
    table = project.segments.ads(project.settings.attributes)
    return [tuple(row.values()) for row in table.select(columns).to_pylist()]


def test_a_list_is_read_only_where_its_items_are_certain(project):
    read = ["['red' 'shoes']", "['red'\n \"shoes\"]", "('red', 'shoes')", "{'red', 'shoes'}", "{red,shoes}"]
    refused = ["[red shoes]", "['red' ... 'shoes']", "['red' nan 'x']", "array(['red'])", '{"red": 1}']
    rows = [json.dumps({"ad_id": i, "tags": cell}) for i, cell in enumerate([*read, "[1 2]", *refused])]
    report = project.add("ads", project.file("ads.jsonl", *rows))
    assert ads(project, "ad__tags") == [(["red", "shoes"],)] * 5 + [(["1", "2"],)]
    assert ["`split`" in reason for reason in report.first_refusals] == [True] * 5


@pytest.mark.parametrize("line", ["{id}\t{title}\tx", "{id}\tx\t{title}"])
def test_a_quote_never_swallows_rows(project, line):
    titles = ['"Best dad mug', "Plain mug", 'Monitor 27"']
    rows = [line.format(id=i, title=title) for i, title in enumerate(titles)]
    file = project.file("ads.tsv", line.format(id="id", title="category"), *rows)
    with pytest.raises(AdloomError, match=r"line 2: a quote joins 3 lines.*`quotes = false`"):
        project.add("ads", file)
    project.add("ads", file, file={"quotes": True})
    assert len(ads(project, "ad_id")) == 1
    project.add("ads", file, file={"quotes": False})
    assert ads(project, "ad__category") == [(title,) for title in titles]


def test_a_quote_is_never_dropped_from_a_cell(project):
    report = project.add(
        "ads", project.file("ads.tsv", "id\tcategory", '1\t"Best" mug', '2\t27" screen', '3\t"Open')
    )
    assert ads(project, "ad__category") == [('27" screen',)]
    assert ["`quotes = false`" in reason for reason in report.first_refusals] == [True, True]


def test_folders_give_columns(project):
    for folder in ("DE", "C%C3%B4te%2F1", "__HIVE_DEFAULT_PARTITION__"):
        path = project.folder / f"log/date=2020-01-01/country={folder}/part-0.parquet"
        path.parent.mkdir(parents=True)
        pq.write_table(pa.table({"type": ["click"], "ad_id": ["a"], "time": [T]}), path)
    project.add("events", project.folder / "log/date=2020-01-01/country=DE")
    report = project.add("events", project.folder / "log")
    assert (report.rows_imported, report.rows_repeated, report.ignored_columns) == (2, 1, ["date"])
    assert set(project.events("context__country", "timestamp")) == {("DE", T), ("Côte/1", T), (None, T)}


def test_a_file_that_was_imported_without_its_folders_is_replaced(project):
    rows = (EVENT, f"click,u,a,{T}")
    project.add("events", project.file("part.csv", *rows))
    project.add("events", *(project.file(f"country={name}/part.csv", *rows) for name in ("DE", "FR")))
    assert sorted(project.events("context__country")) == [("DE",), ("FR",)]


def test_produce_sends_a_folders_columns(project):
    file = project.file("type=click/part.jsonl", {"ad_id": "a"})
    ((sent,),) = read_encoded(file, "events", project.settings.attributes)
    assert json.loads(sent) == {"type": "click", "ad_id": "a"}


@pytest.mark.parametrize(
    ("cell", "time", "ms"),
    [
        ("20260101120000008", {"format": "%Y%m%d%H%M%S%f"}, T + 8),
        ("20260101120000", {"format": "%Y%m%d%H%M%S"}, T),
        ("202601011200", {"format": "%Y%m%d%H%M"}, T),
        ("2026010112", {"format": "%Y%m%d%H"}, T),
        ("260101120000", {"format": "%y%m%d%H%M%S"}, T),
        ("61.5", {"unit": "s", "origin": "2026-01-01T12:00:00Z"}, T + 61_500),
        ("0", {"unit": "d", "origin": T}, T),
    ],
)
def test_a_number_that_may_be_no_epoch_time_names_its_setting(project, cell, time, ms):
    log = project.file("log.csv", EVENT, f"click,u,a,{cell}")
    with pytest.raises(AdloomError, match="`format`" if "format" in time else "`origin`"):
        project.add("events", log)
    project.add("events", log, time=time)
    assert project.events("timestamp") == [(ms,)]


def test_an_epoch_time_that_looks_like_a_date_is_settled_by_the_others(project):
    times = [970301120000, 978300760000, 978399999999]
    project.add("events", project.file("log.csv", EVENT, *(f"click,u,a,{time}" for time in times)))
    assert project.events("timestamp") == [(time,) for time in times]


def test_a_long_separator(project):
    log = project.file("ratings.dat", f"u:1::a::{T // 1000}", f'v::"a::b"::{T // 1000 + 1}')
    with pytest.raises(AdloomError, match=r"`separator`.*`names`"):
        project.add("events", log)
    file = {"separator": "::", "names": ["user_id", "ad_id", "timestamp"]}
    project.add("events", log, file=file, columns={"type": {"value": "click"}})
    assert project.events("user_id", "ad_id") == [("u:1", "a"), ("v", "a::b")]


def test_titles_and_totals_are_shown_and_make_no_rows(project, caplog):
    skipped = {1: "Parameters:TimeZone=US/Eastern", 4: "Total: Ads,--,--", 5: "Total: Account, --, --"}
    lines = [skipped[1], "Campaign,Ad ID,Category", "c,a,Total", skipped[4], skipped[5]]
    report = project.add("ads", file := project.file("ads.csv", *lines, "Gesamt,--,--"))
    assert ads(project, "ad_id") == [("a",)]
    assert report.skipped_lines == [f"{file}, line {line}: {text!r}" for line, text in skipped.items()]
    assert "line 6: Ad ID: '--' is not an id" in report.first_refusals[0]
    assert all(text in "".join(report.lines()) for text in [*skipped.values(), "`zone`"])

    (sent,) = read_encoded(project.file("ads.csv", *lines), "ads", project.settings.attributes)
    assert (len(sent), all(text in caplog.text for text in skipped.values())) == (1, True)


def test_a_row_that_lists_its_items_is_expanded_or_refused(project):
    project.file("items.csv", "sku,age", "a,1", "b,2")
    log = project.file("log.csv", "event_id,user_id,time,ad_id,clicked", f"e,u,{T},['a' 'b'],[0 1]")
    with pytest.raises(AdloomError, match=r"\[expand\]"):
        project.add("events", log)
    expand = {"column": ["ad_id", "clicked"], "number": "position"}
    project.add("events", log, expand=expand, join=[{"file": "items.csv", "on": "ad_id", "key": "sku"}])
    assert project.events("event_id", "ad_id", "position", "context__age") == [
        ("e#1", "a", 1, 1),
        ("e#2", "b", 2, 2),
        ("e#2:click", "b", 2, 2),
    ]


@pytest.mark.parametrize("tie", ["session_id", "Impression ID"])
def test_an_event_with_no_user_is_joined_by_a_session_or_impression_id(project, tie):
    rows = [f"impression,,a,{T},1", f"impression,,a,{T + 1},2", f"click,,a,{T + 5000},1"]
    rows += [f"impression,,a,{T + 2},", f"click,,a,{T + 5001},"]
    report = project.add("events", project.file("log.csv", f"{EVENT},{tie}", *rows))
    assert (report.clicks_without_impression, report.anonymous_impressions, report.ignored_columns) == (
        1,
        1,
        [],
    )
    with connect(project.settings) as connection:
        assert connection.sql("SELECT timestamp FROM impressions WHERE clicked").fetchall() == [(T,)]
    # The rows are those that they are without the column.
    assert project.add("events", project.file("old.csv", f"{EVENT},other", *rows)).rows_imported == 0


def test_click_figures_cover_all_imports(project):
    clicks = project.file("clicks.csv", EVENT, f"click,u,a,{T + 9}", f"purchase,u,a,{T + 10}")
    text = "\n".join(project.add("events", clicks).lines())
    assert "Clicks alone train the retriever" in text
    assert "For features only: purchase" in text
    report = project.add(
        "events", project.file("shown.csv", EVENT, f"impression,u,a,{T}", f"impression,v,a,{T}")
    )
    assert (report.types, report.click_rate, report.clicks_without_impression) == ({"impression": 2}, 0.5, 0)
    report = project.add("events", project.file("more.csv", EVENT, f"click,v,a,{T + 9}"))
    assert (report.click_rate, report.all_types) == (1, {"click": 2, "impression": 2, "purchase": 1})


def test_a_click_may_share_its_impressions_id_and_other_clashes_are_counted(project):
    rows = [f"e,impression,u,a,{T}", f"e,click,u,a,{T + 1}", f"e,impression,u,b,{T}", f"e,click,u,a,{T + 1}"]
    log = project.file("log.csv", f"event_id,{EVENT}", *rows)
    report = project.add("events", log)
    assert (report.rows_imported, report.rows_repeated, report.clashing_repeats) == (2, 2, 1)
    assert project.add("events", log).segment is None
    assert project.events("event_id") == [("e",), ("e:click",)]


def test_the_report_gives_a_terminal_no_orders(project):
    report = project.add("events", project.file("log.csv", f"{EVENT},\x9bx", f"\x1b[2Jx,u,a,{T},1"))
    text = "\n".join(report.lines())
    assert ("1 \\x1b[2Jx" in text, "\x1b" in text, "\x9b" in text) == (True, False, False)


def test_keywords_as_people_type_them_are_read_or_refused(project):
    rows = ['1,"hiking boots\ntrail shoes"', "2,N/A", "3,boots|-kids", '4,"""red boots"""', "5,[a b]|[c d]"]
    report = project.add(
        "ads", project.file("ads.csv", "ad_id,keywords", *rows, *(f"x{n}," for n in range(500)))
    )
    first, second = ads(project, "keywords")[:2]
    assert [each["text"] for each in json.loads(first[0])] == ["hiking boots", "trail shoes"]
    assert second == (None,) and len(ads(project, "keywords")) == 502
    assert "has marks that are not read" in "".join(report.lines())


def test_keywords_and_products_come_from_their_columns(project):
    exact = '"[{""text"": ""red boots"", ""match"": ""exact""}, ""hat""]"'
    rows = [
        "Ad ID,Product ID,Keywords,Landing URL",
        "1,p,red boots|hat,https://s.example/1",
        f"2,p,{exact},",
        "3,,,",
    ]
    project.add("ads", project.file("ads.csv", *rows))
    keywords = [
        each and [tuple(k.values()) for k in json.loads(each)] for (each,) in ads(project, "keywords")
    ]
    assert keywords == [[("red boots", match), ("hat", "broad")] for match in ("broad", "exact")] + [None]
    assert ads(project, "product_id", "landing_url") == [
        ("p", "https://s.example/1"),
        ("p", None),
        (None, None),
    ]

    project.add("events", project.file("events.csv", f"{EVENT},query", f"click,u,1,{T},Red boots"))
    assert project.events("query", "product_id") == [("Red boots", "p")]


def test_a_query_or_a_product_column_changes_no_rows_identity(project):
    project.add("events", project.file("a.csv", EVENT, f"click,u,7,{T}"))
    for number, text in enumerate(
        [
            f"type,user_id,product_id,timestamp\nclick,u,7,{T}",
            f"{EVENT},product_id,query\nclick,u,7,{T},p,boots",
        ]
    ):
        assert project.add("events", project.file(f"{number}.csv", text)).rows_repeated == 1
    project.add("ads", project.file("ads.csv", "product_id", "7"))
    assert ads(project, "ad_id", "product_id") == [("7", None)]
    with pytest.raises(AdloomError, match="history needs at least one"):
        project.add("events", project.file("c.csv", "type,decision_id,timestamp", f"click,d,{T}"))
