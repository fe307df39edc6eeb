import json

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adloom.offline.analysis.sql import connect, tail
from adloom.offline.analysis.sql.output import prompt, run_query
from adloom.offline.importing import import_files
from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.log import encode_batch
from adloom.schemas.errors import UsageError
from adloom.schemas.settings import Settings
from adloom.schemas.tables import DEAD_LETTER_SCHEMA, RESULT_SCHEMA, conform, event_schema
from adloom.storage.archive import Archive, with_place
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments
from adloom.storage.releases import Releases
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import Topics, ensure_topics
from tests.archives import MINUTE, T, archive_ads, archive_events, click, logged_ad

VIEWS = "events ads requests retrievals results served_features dead_letters releases impressions spend"


@pytest.fixture
def settings(tmp_path, attributes):
    return Settings(root=tmp_path, attributes=attributes)


def store(settings, dataset, schema, rows, start=0):
    table = with_place(pa.Table.from_pylist(rows, schema), 0, list(range(start, start + len(rows))))
    Archive(Storage(settings)).write(dataset, 0, start, start + len(rows), table, T)


def add(settings, kind, *messages):
    file = settings.path("import.jsonl")
    file.write_text("".join(json.dumps(message) + "\n" for message in messages))
    import_files(settings, kind, file)


def test_every_view_of_an_empty_project_has_columns_and_no_rows(settings):
    with connect(settings) as connection:
        assert [connection.sql(f"FROM {view}").fetchall() for view in VIEWS.split()] == [[]] * 10
        types = {name: type_ for name, type_, *_ in connection.sql("DESCRIBE events").fetchall()}
        assert (types["age"], types["ad__tags"], types["time"]) == ("BIGINT", "VARCHAR[]", "TIMESTAMP")
        assert connection.sql("SELECT current_setting('autoinstall_known_extensions')").fetchall() == [
            (False,)
        ]


def test_imported_events_have_their_ads_as_the_pipeline_sees_them(settings):
    add(settings, "ads", {"ad_id": "a", "attributes": {"category": "overruled"}})
    add(
        settings,
        "ads",
        {"ad_id": "a", "attributes": {"category": "old"}},
        {"ad_id": "a", "timestamp": T + 1, "attributes": {"category": "new"}},
        {"ad_id": "a", "timestamp": T + 2, "status": "deleted"},
        {"ad_id": "b", "timestamp": T + 1},
    )
    add(
        settings,
        "events",
        *({"type": "click", "ad_id": ad, "timestamp": T + i} for ad in "ab" for i in range(3)),
    )
    columns = ["ad_id", "known_ad", "ad__category"]
    (folded,) = Segments(Storage(settings)).events(settings.attributes)
    seen = connect(settings).sql(f"SELECT {', '.join(columns)} FROM events ORDER BY timestamp, event_id")
    assert seen.to_arrow_table().to_pylist() == folded.select(columns).to_pylist()
    assert set(folded["ad__category"].to_pylist()) == {"old", "new", None}


def test_ads_are_the_latest_of_each(settings):
    add(settings, "ads", *({"ad_id": ad, "attributes": {"category": "imported"}} for ad in "abc"))
    live = [
        logged_ad("a", T, ad__category="live"),
        logged_ad("a", T - 1),
        logged_ad("b", T, status="deleted"),
    ]
    archive_ads(settings, live)
    latest = connect(settings).sql("SELECT ad_id, category FROM ads ORDER BY 1").fetchall()
    assert latest == [("a", "live"), ("c", "imported")]


def test_attributes_follow_todays_declarations(settings):
    extras = [{"s": 7, "i": 2.0, "f": 1, "b": True, "l": ["x", 3], "v": [1, 2], "position": "top"}]
    extras += [{"s": 1.5, "i": 2.5, "f": "1", "b": 1, "l": "x", "v": [1]}, {}]
    rows = [
        click(T + i, context__country="DE", context__age=30, context_extra=json.dumps(x))
        for i, x in enumerate(extras)
    ]
    archive_events(settings, 0, rows[:2])
    types = {"s": "string", "i": "int", "f": "float", "b": "bool", "l": "string[]", "v": "float[2]"}
    for context in (types | {"position": "string"}, types | {"country": "string[]", "age": "string"}):
        later = settings.model_copy(update={"attributes": Attributes(context=context)})
        written = pa.Table.from_pylist(rows[:2], event_schema(settings.attributes))
        expected = conform(written, pa.schema(later.attributes.context_fields())).to_pylist()
        seen = connect(later).sql("FROM events ORDER BY timestamp").to_arrow_table().to_pylist()
        for row, want in zip(seen, expected, strict=True):
            assert {name: row.get(name, row.get(name.removeprefix("context__"))) for name in want} == want


def test_a_connection_sees_each_row_once_as_files_come_overlap_and_go(settings):
    schema, rows = event_schema(settings.attributes), [click(T + i) for i in range(6)]
    connection, storage = connect(settings), Storage(settings)

    def offsets():
        return [offset for (offset,) in connection.sql('SELECT "offset" FROM events ORDER BY 1').fetchall()]

    store(settings, "events", schema, rows[:3])
    assert offsets() == [0, 1, 2]
    store(settings, "events", schema, rows[2:5], start=2)
    assert offsets() == [0, 1, 2, 3, 4]
    merged = storage.list("archive/events")
    store(settings, "events", schema, rows)
    for path in merged:
        storage.delete(path)
    assert offsets() == [0, 1, 2, 3, 4, 5]


def test_impressions_have_their_decision_and_outcome(settings):
    ads = [{"rank": rank, "ad_id": "a", "decision_id": f"d{rank}", "p_click": rank / 10} for rank in (1, 2)]
    result = {"request_id": "r", "user_id": "u", "timestamp": T, "model_version": "m", "ads": ads}
    store(settings, "results", RESULT_SCHEMA, [result, result])
    events = [
        click(T + 1, type="impression", decision_id="d1"),
        click(T + 2, type="impression", decision_id="d1"),
        click(T + 3, type="impression", decision_id="d2"),
        click(T + 4, decision_id="d1"),
        click(T + 5, type="conversion", decision_id="d1", value=9.5),
        *(click(T + i, user_id="v", type="impression") for i in (6, 7)),
        click(T + 8, user_id="v"),
        click(T + 9, user_id="w", type="impression"),
        click(T + 60 * MINUTE, user_id="w"),
        click(T + 10, user_id=None, type="impression"),
        *(click(T + i, type="impression", decision_id="d2", decision_status="mismatched") for i in (11, 12)),
    ]
    archive_events(settings, 0, events)
    query = (
        f"SELECT timestamp - {T}, position, p_click, clicked, conversion_value FROM impressions ORDER BY 1"
    )
    assert connect(settings).sql(query).fetchall() == [
        (1, 1, 0.1, True, 9.5),
        (3, 2, 0.2, False, None),
        (6, None, None, False, None),
        (7, None, None, True, None),
        (9, None, None, False, None),
        *((time, None, None, False, None) for time in (10, 11, 12)),
    ]


def test_requests_served_features_dead_letters_and_releases(settings):
    asked = [
        '{"slots": 3, "exclude": [7], "attributes": {"age": 30}}',
        '{"slots": "x", "attributes": {"age": "x"}}',
        '"text"',
    ]
    store(
        settings, "results", RESULT_SCHEMA, [{"timestamp": T + i, "request": r} for i, r in enumerate(asked)]
    )
    store(settings, "served_features", RESULT_SCHEMA, [{"ads": [{"ad_id": "a", "features": '{"f": 0.5}'}]}])
    letters = [{"source_offset": 5, "value": b"bad"}, {"source_offset": 6, "value": b"\xff"}]
    store(settings, "dead_letters", DEAD_LETTER_SCHEMA, letters)
    Releases(Storage(settings)).publish("model", {"version": "v1"})
    sql = connect(settings).sql
    assert sql('SELECT slots, "exclude", age FROM requests ORDER BY time').fetchall() == [
        (3, ["7"], 30),
        *[(None,) * 3] * 2,
    ]
    assert sql("SELECT ad_id, features.f::DOUBLE FROM served_features").fetchall() == [("a", 0.5)]
    assert sql('SELECT "offset", text FROM dead_letters ORDER BY 1').fetchall() == [(5, "bad"), (6, None)]
    assert sql("SELECT kind, number, names FROM releases").fetchall() == [("model", 1, ["v1"])]


def test_live_adds_what_is_not_archived_and_nothing_twice(kafka_settings, monkeypatch):
    monkeypatch.setattr(tail, "_FRESH_S", 3600)
    settings = kafka_settings.model_copy(
        update={"kafka": kafka_settings.kafka.model_copy(update={"partitions": 1})}
    )
    assert connect(settings, live=True).sql("FROM dead_letters").fetchall() == []
    ensure_topics(settings)
    schema, rows = event_schema(settings.attributes), [click(T + i) for i in range(3)]
    sender = Sender(settings.kafka)
    for row in rows:
        sender.send(
            Topics.of(settings.kafka).log_events,
            encode_batch("events", pa.Table.from_pylist([row], schema)),
            b"u",
        )
    sender.flush()
    count = "SELECT count(*) FROM events"
    live = connect(settings, live=True)
    assert (connect(settings).sql(count).fetchall(), live.sql(count).fetchall()) == ([(0,)], [(3,)])
    ((partition,),) = live.sql("SELECT DISTINCT partition FROM events").fetchall()
    archive_events(settings, partition, rows[:2])
    assert live.sql(count).fetchall() == connect(settings, live=True).sql(count).fetchall() == [(3,)]


def test_rows_as_json_csv_and_parquet(tmp_path, capsys):
    connection, query = (
        duckdb.connect(),
        "SELECT 'a,\"NaN\"' AS text, 'nan'::DOUBLE AS x, 9007199254740993 AS n",
    )
    run_query(connection, query, "json")
    assert json.loads(capsys.readouterr().out) == [{"text": 'a,"NaN"', "x": None, "n": 9007199254740993}]
    run_query(connection, f"{query} WHERE false", "json")
    assert capsys.readouterr().out == "[]\n"
    run_query(connection, query, "csv", tmp_path / "it's.csv")
    assert (tmp_path / "it's.csv").read_text() == 'text,x,n\n"a,""NaN""",nan,9007199254740993\n'
    run_query(connection, query, "parquet", tmp_path / "rows.parquet")
    assert pq.read_table(tmp_path / "rows.parquet")["n"].to_pylist() == [9007199254740993]
    with pytest.raises(UsageError, match=r"^[^\n]*nothing[^\n]*$"):
        run_query(connection, "FROM nothing", "csv", tmp_path / "none.csv")
    assert len(list(tmp_path.iterdir())) == 2


def test_the_prompt_goes_on_after_a_mistake(monkeypatch, capsys):
    typed = iter(["SELEC 1;", "", "SELECT 6 *", "7 AS answer;", "exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    prompt(duckdb.connect(), "jsonl")
    output = capsys.readouterr()
    assert (output.out, "error: Parser Error" in output.err) == ('{"answer":42}\n', True)


def test_text_stays_text_in_a_spreadsheet_and_a_terminal(settings, capfd):
    query = "SELECT '=1+1' AS \"@a\", ' -x' AS b, -1 AS c, '-1.5' AS d, chr(27) || chr(155) AS e, [e] AS f"

    def printed(*arguments, **options):
        with connect(settings) as connection:
            run_query(connection, query, *arguments, **options)
        return capfd.readouterr().out

    assert printed("csv") == "'@a,b,c,d,e,f\n'=1+1,' -x,-1,-1.5,\ufffd\ufffd,[\ufffd\ufffd]\n"
    assert printed("csv", raw=True) == "@a,b,c,d,e,f\n=1+1, -x,-1,-1.5,\x1b\x9b,[\x1b\x9b]\n"
    assert "\x1b" not in printed("table")
    assert ("\x9b" in (text := printed("jsonl")), json.loads(text)["e"]) == (False, "\x1b\x9b")


def test_a_setting_names_the_types_that_are_conversions(tmp_path):
    settings = Settings(root=tmp_path, training={"conversion_types": ["purchase", "sign'up"]})
    types = ["impression", "click", "purchase", "sign'up", "conversion"]
    add(
        settings,
        "events",
        *({"type": t, "user_id": "u", "ad_id": "a", "timestamp": T, "value": 2} for t in types),
    )
    with connect(settings) as connection:
        assert connection.sql("SELECT converted, conversion_value FROM impressions").fetchall() == [(True, 4)]


def test_an_attribute_named_like_a_later_field_keeps_its_name(tmp_path):
    attributes = {"context": {"query": "string"}, "ad": {"keywords": "string[]"}}
    with connect(Settings(root=tmp_path, attributes=attributes)) as db:
        assert {"query", "own_query"} <= set(db.sql("FROM events").columns)
        assert str(db.sql("SELECT keywords FROM ads").types[0]) == "VARCHAR[]"
