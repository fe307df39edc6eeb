"""A file gives the same messages however it was saved, or an error that names the cause."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from datetime import UTC, datetime
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adloom.offline.importing.files import delimited, json_rows, read_encoded, read_messages
from adloom.offline.importing.files.messages import mapped_files
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings.mapping import Mapping

T = 1767268800000  # 2026-01-01T12:00:00Z
LATER = 1768379400000  # 2026-01-14T08:30:00Z
CLEAN = """\
user_id,ad_id,timestamp,type,value,country
007,9007199254740993,2026-01-01T12:00:00Z,click,1234.5,Côte d'Ivoire
u2,hat,2026-01-14T08:30:00Z,impression,-0.25,NA
"""
MESSAGES = [
    {"type": "click", "user_id": "007", "ad_id": "9007199254740993", "timestamp": T, "value": 1234.5}
    | {"attributes": {"country": "Côte d'Ivoire"}},
    {"type": "impression", "user_id": "u2", "ad_id": "hat", "timestamp": LATER, "value": -0.25}
    | {"attributes": {"country": "NA"}},
]
HEADER, FIRST, SECOND = CLEAN.splitlines()
SEMICOLONS = CLEAN.replace(",", ";")
LINES = "".join(json.dumps(message) + "\n" for message in MESSAGES)


def zipped(data, *names):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name in names:
            file.writestr(name, data)
    return archive.getvalue()


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


def with_times(first, second):
    return CLEAN.replace("2026-01-01T12:00:00Z", first).replace("2026-01-14T08:30:00Z", second)


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal comma": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace("1234.5", "1.234,5").replace("0.25", "0,25"),
    "thousands spaces": SEMICOLONS.replace("1234.5", "1\u00a0234,5").replace("0.25", "0,25"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "exponent": CLEAN.replace("1234.5", "1.2345E+03"),
    "typographic minus": CLEAN.replace("-0.25", "\u22120.25"),
    "accountant's minus": CLEAN.replace("-0.25", "(0.25)"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": f"\n{HEADER}\n\n{FIRST}\n   \n,,,,,\n{SECOND}\n\n",
    "title": f"Clicks, by user, exported today\nuser,Ada\n\n{CLEAN}",
    "group names": f"Who,,When,,,\n{CLEAN}",
    "sep line": f"sep=;\n{SEMICOLONS}",
    "concatenated": f"{HEADER}\n{FIRST}\n{HEADER}\n{SECOND}\n",
    "spaces and quotes": CLEAN.replace(",", ", ").replace("hat", '"hat"').replace("\n", " \n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "index column": f",{HEADER}\n0,{FIRST}\n1,{SECOND}\n",
    "letter case": CLEAN.replace(HEADER, HEADER.upper()).replace("click", "Click"),
    "usual names": CLEAN.replace(HEADER, "User,Item ID,Event Time,Action,Revenue,Country"),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "seconds": with_times(str(T // 1000), str(LATER // 1000)),
    "nanoseconds": with_times(f"{T}000000", f"{LATER}000999"),
    "mixed units": with_times(f"{T // 1000}.0", f"{LATER}000"),
    "no zone": with_times("2026-01-01 12:00:00", "2026-01-14 08:30"),
    "offsets": with_times("2026-01-01T17:30:00+05:30", "2026-01-14 03:30:00 -0500"),
    "day first": with_times("01/01/2026 12:00", "14/01/2026 08:30"),
    "month first": with_times("1/1/2026 12:00 PM", "1/14/2026 8:30 AM"),
    "dotted dates": with_times("01.01.2026 12:00:00", "14.1.2026 08:30:00 UTC"),
    "month names": with_times("01/Jan/2026:13:00:00 +0100", '"Wed, January 14, 2026 08:30"'),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(CLEAN, "log.csv", "__MACOSX/._log.csv"),
    "json lines": LINES,
    "json lines, number id": LINES.replace('"9007199254740993"', "9007199254740993"),
    "json lines in utf-16": LINES.encode("utf-16"),
    "json lines, commented": f"// exported\n\n{LINES}",
    "json array": json.dumps(MESSAGES),
    "json array, indented": json.dumps(MESSAGES, indent=2)[:-2] + ",\n]",
    "json objects, indented": "\n".join(json.dumps(message, indent=2) for message in MESSAGES),
    "parquet": parquet(
        user_id=["007", "u2"],
        ad_id=pa.array(["9007199254740993", "hat"]).dictionary_encode(),
        timestamp=pa.array([T * 10**6, LATER * 10**6], pa.timestamp("ns", "Asia/Tokyo")),
        type=["click", "impression"],
        value=[1234.5, -0.25],
        attributes=[message["attributes"] for message in MESSAGES],
    ),
}


@pytest.fixture
def read(tmp_path, attributes):
    def read(content, kind="events", **mapping):
        file = tmp_path / "file"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        batches = read_messages(file, kind, attributes, Mapping(**mapping, folder=tmp_path))
        return [message for batch in batches for message in batch]

    return read


@pytest.fixture
def sift(tmp_path, attributes):
    """The sound messages of a file and its refused rows, as an import sees them."""

    def sift(content, kind="events"):
        (tmp_path / "file").write_bytes(content)
        sound, refused = [], []
        for file in mapped_files(tmp_path / "file", kind, attributes, None):
            for batch in file.batches():
                rows = zip(file.messages(batch).to_pylist(), batch.rows.problems.to_pylist(), strict=True)
                for index, (encoded, problem) in enumerate(rows):
                    if problem:
                        refused.append(file.refused(batch.rows, index, problem))
                    else:
                        sound.append({k: v for k, v in json.loads(encoded).items() if v is not None})
        return sound, refused

    return sift


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_messages(read, form):
    assert read(SAME[form]) == MESSAGES


@pytest.mark.parametrize(
    ("content", "cause", "setting"),
    [
        (
            with_times("01/01/2026 12:00", "03/04/2026"),
            "line 3: '03/04/2026'.*day_first",
            {"time": {"day_first": True}},
        ),
        (
            CLEAN.replace("1234.5", '"1,234"').replace("-0.25", "7"),
            "line 2: '1,234'.*decimal",
            {"file": {"decimal": ","}},
        ),
        (
            SEMICOLONS.replace("1234.5", "1.234").replace("-0.25", "7"),
            "'1.234'.*decimal",
            {"file": {"decimal": "."}},
        ),
        (
            CLEAN.replace("Côte", "Москва").encode("cp1251"),
            "not UTF-8.*encoding",
            {"file": {"encoding": "cp1251"}},
        ),
        (
            with_times("46023.5", "46036"),
            "line 2: timestamp: '46023.5'.*spreadsheet",
            {"time": {"unit": "spreadsheet"}},
        ),
        (with_times("20260101", "20260114"), "'20260101'.*format", {"time": {"format": "%Y%m%d"}}),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_settles_it(read, content, cause, setting):
    with pytest.raises(AdloomError, match=cause):
        read(content)
    assert len(read(content, **setting)) == 2


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [
        ("03/04/2026", {"day_first": True}, datetime(2026, 4, 3)),
        ("03/04/2026", {"day_first": False}, datetime(2026, 3, 4)),
        ("2026-07-01 14:00", {"zone": "Europe/Berlin"}, datetime(2026, 7, 1, 12)),
        ("2026-07-01T14:00Z", {"zone": "Europe/Berlin"}, datetime(2026, 7, 1, 14)),
        ("46023.5", {"unit": "spreadsheet"}, datetime(2026, 1, 1, 12)),
        ("26010112", {"format": "%y%m%d%H"}, datetime(2026, 1, 1, 12)),
        ("1/13/2026 12:15 AM", {}, datetime(2026, 1, 13, 0, 15)),
    ],
)
def test_time_settings(read, cell, options, expected):
    (query,) = read(f"timestamp,user_id\n{cell},u\n", "queries", time=options)
    assert query["timestamp"] == expected.replace(tzinfo=UTC).timestamp() * 1000


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"u,a,2026-01-01,click,about 3,DE", "value: 'about 3' is not a number"),
        (b"u,a,2026-02-30,click,3,DE", "timestamp: '2026-02-30' is not a time"),
        (b"u,a,1.76727E+12,click,3,DE", "has lost digits"),
        (b"u,9.0072E+15,2026-01-01,click,3,DE", "ad_id: '9.0072E+15' is an id that has lost digits"),
        (b"u,a,2026-01-01,click,3,5,DE", "has 7 cells and the header has 6"),
        (b"u,a,2026-01-01", "has 3 cells"),
        (b"u,a,2026-01-01,click,3,D\xff", "not UTF-8"),
    ],
)
def test_a_bad_row_is_refused_alone_with_its_line(sift, row, reason):
    content = b"\n".join([b"Title", HEADER.encode(), FIRST.encode(), b"", row, SECOND.encode()])
    sound, refused = sift(content)
    assert sound == MESSAGES
    assert [(each.place, reason in each.reason) for each in refused] == [("line 5", True)]
    assert refused[0].text == row.decode(errors="backslashreplace")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        (SAME["parquet"][:-20], "cannot be read"),
        (zipped(CLEAN, "xl/workbook.xml"), "save the sheet as CSV"),
        (zipped(CLEAN, "a.csv", "b.csv"), "several files"),
        (b"\x89PNG\0\0\0\rIHDR", "not text"),
        (json.dumps(MESSAGES)[:-30], "row 2: .*cut short"),
        (json.dumps(MESSAGES)[:-1], "cut short"),
        (CLEAN.replace("Côte", '"Côte').replace("NA", '"NA"'), "line 2: a quote is not closed"),
        (CLEAN.replace("Côte", '"Côte'), "line 2: a quote is not closed"),
        (CLEAN.replace("value", "user_id"), "two columns named 'user_id'"),
        (CLEAN.replace("type", "sort"), "no column for type .*--suggest"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, content, cause):
    with pytest.raises(AdloomError, match=cause):
        read(content)


def test_a_quoted_cell_may_span_lines(read):
    assert read(CLEAN.replace(",NA", ',"two\nlines"'))[1]["attributes"] == {"country": "two\nlines"}


@pytest.mark.parametrize("content", ["", "\n\n", HEADER, "[]"])
def test_a_file_with_no_rows_has_no_messages(read, content):
    assert read(content) == []


def test_a_json_array_is_read_in_pieces_and_late_fields_are_kept(read, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", 50)
    monkeypatch.setattr(json_rows, "BATCH_ROWS", 3)
    messages = [{"type": "click", "ad_id": f"a],{{{i}"} for i in range(10)] + MESSAGES
    assert read(json.dumps(messages)) == messages


def test_a_mapping_renames_translates_scales_splits_and_sets_constants(read):
    content = "SKU;Price;State;Labels;Shop;Region\n012;0,29;on;a/b;s1;DE\n13.0;1,5;off;;s2;\n"
    columns = {
        "ad_id": "sku",
        "bid_micros": {"column": "Price", "scale": 1e6},
        "status": {"column": "State", "values": {"on": "active", "off": "paused"}},
        "campaign_id": ["Shop", "Region"],
        "frequency_cap": {"value": {"impressions": 3, "window": "1d"}},
    }
    listed = {"column": "Labels", "split": "/"}
    cap = {"frequency_cap": {"impressions": 3, "window": "1d"}}
    assert read(
        content, "ads", columns=columns, attributes={"tags": listed, "category": listed | {"item": 2}}
    ) == [
        {"ad_id": "012", "bid_micros": 290_000, "status": "active", "campaign_id": "s1|DE", **cap}
        | {"attributes": {"tags": ["a", "b"], "category": "b"}},
        {"ad_id": "13", "bid_micros": 1_500_000, "status": "paused", "campaign_id": "s2|", **cap}
        | {"attributes": {}},
    ]


@pytest.mark.parametrize("cell", ["a|b", "a; b", '"a,b"', '"[""a"", ""b""]"', "\"['a', 'b']\"", '"[a, b]"'])
def test_lists_in_their_usual_spellings(read, cell):
    assert read(f"id,tags\n1,{cell}\n", "ads") == [{"ad_id": "1", "attributes": {"tags": ["a", "b"]}}]


def test_label_columns_become_events(read):
    content = f"event_id,user,ad,ts,clicked,converted,revenue\ne1,u,a,{T},TRUE,1,9.5\ne2,u,b,{T},no,0,0\n"
    row = {"user_id": "u", "ad_id": "a", "timestamp": T}
    assert read(content) == [
        row | {"event_id": "e1", "type": "impression"},
        row | {"event_id": "e1:click", "type": "click"},
        row | {"event_id": "e1:conversion", "type": "conversion", "value": 9.5},
        row | {"event_id": "e2", "type": "impression", "ad_id": "b"},
    ]


def test_nested_fields_and_side_tables(read, tmp_path):
    (tmp_path / "users.csv").write_text("ID;Age;country\n1;31;DE\n1;31;DE\n2;44;FR\n")
    content = '{"who": 2.0, "page": {"country": "IT"}}\n{"who": 3}\n{"who": 1, "page": 5}\n{}\n'
    mapping = {
        "columns": {"user_id": "who"},
        "attributes": {"country": "page.country"},
        "join": [{"file": "user*", "on": "who", "key": "id"}],
    }
    asked = [request["attributes"] for request in read(content, "requests", **mapping)]
    assert asked == [{"country": "IT", "age": 44}, {}, {"age": 31}, {}]

    (tmp_path / "users.csv").write_text("id,age\n1,31\n1,32\n")
    with pytest.raises(AdloomError, match="different rows for id '1'"):
        read(content, "requests", **mapping)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[columns]\nuser_id = "usr_id"', "no column 'usr_id'; did you mean 'user_id'"),
        ('[columns]\nuserid = "user_id"', "events have no field 'userid'; did you mean 'user_id'"),
        ("[columns]\nposition = 3", "value = 3"),
        ('[time]\nunits = "s"', "did you mean 'time.unit'"),
        ('[time]\nzone = "Berlin"', "not a time zone"),
        ('[file]\nencoding = "klingon"', "not an encoding"),
        ('[[join]]\nfile = "absent.csv"\non = "user_id"', "absent.csv is not beside"),
    ],
)
def test_a_wrong_mapping_says_what_to_mend(tmp_path, attributes, text, cause):
    (tmp_path / "log.csv").write_text(CLEAN)
    (tmp_path / "mapping.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        list(read_messages(tmp_path / "log.csv", "events", attributes, tmp_path / "mapping.toml"))


def test_patterns_and_folders_name_each_file_once(tmp_path, attributes):
    for name, row in (("day=1/part.csv", FIRST), ("day=2/part.csv", SECOND), ("_SUCCESS", "no")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{HEADER}\n{row}\n")
    batches = read_messages([f"{tmp_path}/**/*.csv", tmp_path], "events", attributes)
    assert [message for batch in batches for message in batch] == MESSAGES
    with pytest.raises(UsageError, match="no file matches"):
        list(read_messages(f"{tmp_path}/*.tsv", "events", attributes))


def test_messages_are_produced_as_they_stand_so_that_intake_judges_them(tmp_path, attributes):
    lines = [
        b"not json",
        b'{"type": "click", "ad_id": 7, "timestamp": 1767268800, "more": 1}',
        b'{"a": "\xff"}',
    ]
    (tmp_path / "events.jsonl").write_bytes(b"\n".join([*lines, '{"ad_id": "é"}'.encode()]))
    assert next(read_encoded(tmp_path / "events.jsonl", "events", attributes))[:3] == lines


@pytest.mark.parametrize("cell", ["n/a", "NaN", "inf", "-"])
def test_a_bid_that_is_no_number_is_not_taken_for_the_default(sift, cell):
    ads, refused = sift(f"id,bid\n1,{cell}\n2,\n3,0.5\n".encode(), "ads")
    assert ads == [{"ad_id": "3", "bid_micros": 500_000}]
    assert ("the cell is empty" if cell == "NaN" else f"line 2: bid: '{cell}' is not a bid") in str(
        refused[0]
    )
    assert "line 3: bid_micros: the cell is empty" in str(refused[1])


def test_a_period_after_a_columns_name_is_not_a_path_into_it(read):
    assert read(CLEAN, columns={"timestamp": "timestamp."}) == MESSAGES


def test_a_json_id_keeps_digits_beyond_64_bits(read):
    assert read('{"ad_id": 123456789012345678901234567890}', "ads") == [
        {"ad_id": "123456789012345678901234567890"}
    ]


ODD_LINES = ["", " ,", HEADER, "u,a", " u , a ,2026-01-01,click, 1 ,NULL", 'u,a,2026-01-01,click,1,"x\n\ny"']


@given(st.lists(st.sampled_from([FIRST, SECOND] * 4 + ODD_LINES), max_size=12), st.integers(1, 4))
def test_arrow_splits_lines_as_the_csv_module_does_wherever_batches_end(sift, rows, batch_rows):
    content = "\n".join([HEADER, FIRST, *rows]).encode()
    with patch.object(delimited.DelimitedRows, "_plain_batch", return_value=None):
        expected = sift(content)
    with patch.object(delimited, "BATCH_ROWS", batch_rows):
        assert sift(content) == expected


@pytest.mark.parametrize(
    ("content", "label"),
    [
        (f"timestamp,user,label\n{T},u,01\n", "01"),
        (json.dumps({"timestamp": T, "user": "u", "label": 1}), 1),
        (parquet(timestamp=[T], user=["u"], label=[0.5]), 0.5),
    ],
)
def test_a_query_keeps_its_other_columns(read, content, label):
    assert read(content, "queries") == [{"timestamp": T, "user_id": "u", "label": label}]


@pytest.mark.parametrize("separator", ",\t")
def test_a_file_with_no_header_takes_its_names_from_the_mapping(read, separator):
    assert read(f"{FIRST}\n{SECOND}\n".replace(",", separator), file={"names": HEADER.split(",")}) == MESSAGES
