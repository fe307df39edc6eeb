import json
from contextlib import closing

import pyarrow as pa
import pytest

from adloom.offline.training.labels import Labels, Split
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.tables import RESULT_SCHEMA, event_schema
from adloom.storage.archive import Archive, with_place
from adloom.storage.data_dir import Storage

T, MINUTE, DAY = 1_767_268_800_000, 60_000, 86_400_000
LATER = {"type": "impression", "user_id": "other", "ad_id": "other", "timestamp": T + 9 * DAY}


def shown(minute, user="u", ad="a", type="impression", **fields):
    return {"type": type, "user_id": user, "ad_id": ad, "timestamp": T + minute * MINUTE, **fields}


def click(minute, user="u", ad="a", **fields):
    return shown(minute, user, ad, "click", **fields)


def result(minute, decision_id, seen=0, **request):
    return {
        "user_id": "u",
        "timestamp": T + minute * MINUTE,
        "positions": {"catalog": 0, "events": [seen], "imports": []},
        "request": json.dumps(request),
        "ads": [{"rank": 3, "ad_id": "a", "decision_id": decision_id}],
    }


@pytest.fixture
def label(tmp_path, attributes):
    def label(events, results=(), attributes=attributes, **training):
        settings = Settings(root=tmp_path, attributes=attributes, training=training)
        archive = Archive(Storage(settings))
        logged = [{"logged_at": event["timestamp"]} | event for event in events]
        tables = {
            "events": pa.Table.from_pylist(logged, event_schema(attributes)),
            "results": pa.Table.from_pylist(list(results), RESULT_SCHEMA),
        }
        for dataset, table in tables.items():
            archive.write(dataset, 0, 0, 1, with_place(table, 0, 0), T)
        with closing(Labels(settings, tmp_path)) as labels:
            label.left_out = labels.left_out()
            return [row for table in labels.tables() for row in table.to_pylist()]

    return label


def outcomes(rows):
    return [
        ((row["timestamp"] - T) // MINUTE, row["shown"], row["clicked"], row["converted"]) for row in rows
    ]


def test_a_click_labels_the_latest_earlier_impression_of_that_user_and_ad(label):
    events = [shown(0), shown(1), shown(2, ad="b"), shown(3, user="v"), click(4), click(4), shown(5), LATER]
    assert [row["clicked"] for row in label(events)] == [False, True, False, False, False]


def test_a_click_past_the_window_or_with_no_impression_is_for_retrieval_only(label):
    rows = label([shown(0), click(31), click(32, ad="b"), LATER])
    assert outcomes(rows) == [(0, True, False, None), (31, False, True, None), (32, False, True, None)]


def test_an_open_window_gives_no_label_whatever_has_happened_in_it(label):
    rows = label([shown(0), click(1), shown(2, type="conversion"), shown(50, ad="b"), shown(51), click(60)])
    assert outcomes(rows) == [(0, True, True, None)]


def test_a_conversion_labels_the_clicked_impression_within_its_window(label):
    converted = [shown(0), click(1), shown(2), shown(600, type="conversion")]
    too_late = [shown(3, ad="b"), click(4, ad="b"), shown(2000, ad="b", type="conversion")]
    rows = label([*converted, *too_late, LATER])
    assert outcomes(rows) == [(0, True, True, True), (2, True, False, None), (3, True, True, False)]


def test_a_decision_gives_its_time_positions_context_and_labels(label):
    first = shown(5, decision_id="d1", context__country="US", context__age=30)
    events = [
        first,
        first,
        shown(6, decision_id="d2", context__country="US"),
        click(7, decision_id="d1"),
        LATER,
    ]
    results = [result(1, "d1", seen=1, attributes={"country": "DE", "segments": ["x"]})] * 2
    decided, undecided = label(events, results)
    assert outcomes([decided, undecided]) == [(1, True, True, False), (6, True, False, None)]
    assert (decided["positions"]["events"], decided["position"]) == ([1], 3)
    assert [decided[f"context__{name}"] for name in ("country", "age", "segments")] == ["DE", None, ["x"]]
    assert (undecided["positions"], undecided["context__country"]) == (None, "US")


def test_a_degraded_results_row_has_no_user_as_its_features_had_none(label):
    events = [shown(5, decision_id="d1"), shown(6, decision_id="d2"), click(7, decision_id="d1"), LATER]
    rows = label(events, [result(1, "d1") | {"degraded": True}, result(2, "d2")])
    assert [(row["user_id"], row["clicked"]) for row in rows] == [(None, True), ("u", False)]


def test_a_row_has_its_requests_query_and_what_that_said_of_its_ad(label):
    events = [shown(5, decision_id="d1", query="own"), shown(6, query="imported"), LATER]
    candidates = ["a", {"ad_id": "b", "attributes": {"bm25": 1}}, {"ad_id": "a", "attributes": {"bm25": 2.5}}]
    results = [result(1, "d1", query="red boots", candidates=candidates)]
    rows = label(events, results, Attributes(candidate={"bm25": "float"}))
    assert [(row["query"], row["candidate__bm25"]) for row in rows] == [
        ("red boots", 2.5),
        ("imported", None),
    ]


def test_a_row_has_the_arm_of_its_result(label):
    events = [shown(5, decision_id="d1"), shown(6, decision_id="d2"), shown(7), LATER]
    rows = label(events, [result(1, "d1") | {"arm": "treatment"}, result(2, "d2") | {"arm": "control"}])
    assert [row["arm"] for row in rows] == ["treatment", "control", None]


def test_one_decision_id_for_a_whole_page_keeps_each_ads_row_and_label(label):
    page = [shown(0, ad=ad, decision_id="page") for ad in "abc"]
    rows = label([*page, *(click(1, ad=ad, decision_id="page") for ad in "cde"), LATER])
    assert {row["ad_id"]: row["clicked"] for row in rows} == {ad: ad in "cde" for ad in "abcde"}


@pytest.mark.parametrize("status", ["forged", "mismatched"])
def test_a_decision_id_that_failed_its_check_ties_nothing_together(label, status):
    bad = {"decision_id": "d", "decision_status": status}
    events = [shown(2, **bad), shown(3, user="v", **bad), click(4, user="v", **bad), LATER]
    assert outcomes(label(events, [result(1, "d")])) == [(2, True, False, None), (3, True, True, False)]


@pytest.mark.parametrize("user", ["u", None])
def test_a_rows_own_label_stays_with_it_when_times_are_coarse(label, user):
    rows = [shown(0, user, event_id=f"row{i}", position=i) for i in range(4)]
    clicks = [click(0, user, event_id=f"row{i}:click") for i in (0, 2)]
    labelled = label([*rows, *clicks, LATER])
    assert [(row["position"], row["clicked"]) for row in labelled] == [(i, i in (0, 2)) for i in range(4)]


def test_a_result_that_saw_more_than_is_archived_is_not_used(label):
    (row,) = label([shown(5, decision_id="d"), LATER], [result(1, "d", seen=2)])
    assert (row["timestamp"], row["positions"]) == (T + 5 * MINUTE, None)


def test_an_impression_that_no_click_could_be_matched_to_is_no_negative(label):
    assert label([shown(0, user=None), LATER]) == []


def test_a_fast_clock_cannot_move_a_row_past_its_own_arrival(label):
    assert outcomes(label([click(3, logged_at=T), LATER])) == [(0, False, True, None)]


def test_a_time_split_keeps_order_and_the_lookback_drops_older_rows(label):
    rows = label([click(minute) for minute in range(30)], lookback="19m")
    assert [row["part"] for row in rows] == [Split.TRAIN] * 14 + [Split.VALIDATION] * 2 + [Split.TEST] * 4
    assert rows[0]["timestamp"] == T + 10 * MINUTE


def test_a_user_split_holds_out_each_users_last_two_rows(label):
    events = [click(i, ad=f"a{i}") for i in range(4)] + [click(i, user="v") for i in (4, 5)]
    rows = label(events, split="user", repeat_clicks=False)
    assert [row["part"] for row in rows] == [0, 0, 1, 2, 0, 0]
    assert sorted(rows[3]["clicked_before"]) == ["a0", "a1", "a2"]


def test_an_empty_archive_says_how_to_fill_it(label):
    with pytest.raises(AdloomError, match="adloom import events"):
        label([shown(0, type="view")])


def test_every_event_that_gives_no_row_or_no_label_is_counted(label):
    events = [shown(0), click(1), shown(2, type="purchase"), shown(2, user="v", type="purchase")]
    events += [shown(3, user=None), click(4, user=None), shown(5, ad=None), shown(6, type="view"), LATER]
    events += [shown(7, ad="b", decision_id="d")] * 2 + [shown(-20 * 24 * 60)]
    rows = label(events, conversion_types=["purchase"], lookback="10d")
    assert outcomes(rows) == [(0, True, True, True), (4, False, True, None), (7, True, False, None)]
    causes = ["no user", "repeat", "still open", "lookback", "retriever", "follow no", "no ad_id", "'view'"]
    assert [
        (cause in reason, count)
        for cause, (reason, count) in zip(causes, label.left_out.items(), strict=True)
    ] == [(True, 1)] * 8
