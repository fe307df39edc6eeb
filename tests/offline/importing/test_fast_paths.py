"""An import's short cuts, each against the plain way."""

import random
from collections import Counter
from contextlib import closing

import duckdb
import pyarrow as pa
import pytest

from adloom.offline import sorting
from adloom.offline.importing.checks import RowChecker
from adloom.offline.importing.identity import content_ids
from adloom.offline.importing.scratch import ScratchViews
from adloom.schemas.attributes import Attributes
from tests.offline.importing.conftest import Project

T = 1767268800000


def test_ids_are_those_that_the_first_release_made():
    rng = random.Random(0)
    values = {"a": [True, False, None], "b": [1e21, 0.1, 3.0, None], "c": [["x", "y, 'z"], [], None]}
    values |= {"d": [-7, 2**62], "e": ["é\x1f", "", None], "f": [None]}
    said = pa.table({name: [rng.choice(each) for _ in range(200)] for name, each in values.items()})
    text = ", ".join(f"'{name}=' || {name}::VARCHAR" for name in values)
    expected = duckdb.sql(f"SELECT md5(concat_ws(chr(31), {text}))[:24] || '-1' FROM said").fetchall()
    assert content_ids(duckdb.connect(), said).to_pylist() == [name for (name,) in expected]


@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"type": ""},
        {"user_id": "", "ad_id": ""},
        {"ad_id": "x" * 513},
        {"position": -1},
        {"position": 2**31},
        {"score": "1.5e308"},
        {"country": "\x01" * 50_000},
    ],
    ids=lambda odd: "-".join(odd),
)
def test_plain_events_are_what_the_decoder_gives(tmp_path, monkeypatch, odd):
    row = {
        "type": "click",
        "user_id": "u",
        "ad_id": "é" * 200,
        "decision_id": "",
        "timestamp": T,
        "position": 0,
    }
    row |= {"value": "0.1", "country": "DE", "age": -3, "score": "1e-7", "member": "yes"}
    attributes = Attributes(context={"country": "string", "age": "int", "score": "float", "member": "bool"})
    lines = [",".join(map(str, cells)) for cells in (row, row.values(), (row | odd).values())]
    outcomes = []
    for name in ("plain", "decoded"):
        project = Project(tmp_path / name, attributes)
        report = project.add("events", project.file("log.csv", *lines))
        outcomes.append((report.rows_refused, pa.concat_tables(project.segments.events(attributes))))
        monkeypatch.setattr(RowChecker, "_plain_events", lambda *_: None)
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_files_give_each_row_as_often_as_one_file_has_it(project, monkeypatch, seed):
    monkeypatch.setattr(sorting, "_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(sorting, "_BLOCKS_A_RUN", 3)
    rng, shown, clicked = random.Random(seed), Counter(), Counter()
    for turn in range(2):
        files = []
        for part in range(2):
            rows = [(rng.choice("uvw"), T + rng.randrange(20), rng.random() < 0.3) for _ in range(40)]
            shown |= Counter((user, time, "impression") for user, time, _ in rows)
            clicked |= Counter((user, time, "click") for user, time, click in rows if click)
            lines = (f"{user},a,{time},{click}" for user, time, click in rows)
            files.append(project.file(f"{turn}{part}.csv", "user_id,ad_id,timestamp,is_click", *lines))
        project.add("events", *files)
    assert Counter(project.events("user_id", "timestamp", "type")) == shown + clicked
    order = project.events("timestamp", "event_id")
    assert order == sorted(set(order))


@pytest.mark.parametrize("span", [1, 50, 2**62])
@pytest.mark.parametrize("memory", [500, 1 << 20])
def test_rows_are_sorted_however_little_memory_there_is(monkeypatch, span, memory):
    monkeypatch.setattr(sorting, "_IN_MEMORY_BYTES", memory)
    monkeypatch.setattr(sorting, "_BLOCKS_A_RUN", 4)
    rng = random.Random(span)
    rows = pa.table(
        {"n": [rng.randrange(-span, span) for _ in range(900)], "id": [str(rng.random()) for _ in range(900)]}
    )
    found = sorting.sorted_tables((rows.slice(start, 30) for start in range(0, 930, 30)), "n", "id")
    assert pa.concat_tables(found) == rows.sort_by([("n", "ascending"), ("id", "ascending")])


def test_work_that_needs_more_memory_is_done_again_with_it(tmp_path):
    with closing(ScratchViews(tmp_path)) as scratch:
        large = "SELECT len(list(range)) FROM range(12_000_000)"
        with pytest.raises(duckdb.OutOfMemoryException):
            duckdb.connect(config={"memory_limit": "96MB"}).execute(large).fetchall()
        work = f"CREATE TABLE first AS SELECT 1; {large}"
        assert scratch.frugally(lambda: scratch.database.execute(work).fetchall()) == [(12_000_000,)]
