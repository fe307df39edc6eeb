"""`import`, `sql`, `report` and `replay` as a user types them, and the examples of their pages."""

import csv
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from adloom.cli.main import main
from adloom.offline import connect

DOCS = Path(__file__).parents[2] / "docs"
LOG = "user,ad,time,clicked\n007,hat,2026-01-01 12:00,1\n007,hat,2026-01-01 13:00,0\n"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command line in a new project. Gives stdout, or stderr where it is to fail."""

    def run(line, status=0, stdin=""):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin.encode()))))
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capfd.readouterr()
        assert exit.value.code == status, err
        if status:
            assert (out, "Traceback" in err) == ("", False)
            return err
        return json.loads(out) if "--json" in line else out

    monkeypatch.chdir(tmp_path)
    run("adloom init .")
    Path("log.csv").write_text(LOG)
    return run


def test_the_importing_page_prints_the_report_that_it_shows(run):
    Path("logs").mkdir()
    names = ("logs/january.csv", "users.csv", "clicks.toml")
    for name, text in zip(names, examples("importing.md", "(?:csv|toml)"), strict=True):
        Path(name).write_text(text)
    Path("products.csv").write_text("SKU,Category\n0042,shoes\n")
    *_, report = [run(line) for line in examples("importing.md", "sh")[0].splitlines()]
    assert [report] == examples("importing.md", "text")
    bought = "SELECT ad_id, ad__category, country, age, segments, value FROM events WHERE value > 0"
    assert [list(row.values()) for row in run(f'adloom sql --json "{bought}"')] == [
        ["0042", "shoes", "DE", 31, ["running", "coffee"], 59.9]
    ]


def test_the_analysis_page_runs(run):
    run("adloom import events log.csv")
    for line in "".join(examples("analysis.md", "sh")).splitlines():
        run(line)
    assert pq.read_table("clicks.parquet")["user_id"].to_pylist() == ["007"]
    assert "50.0%" in Path("week.html").read_text()
    names = {}
    exec(*examples("analysis.md", "python"), names)
    assert names["rates"].to_pylist() == [{"country": None, "rate": 0.5}]
    for query in examples("analysis.md", "sql") + examples("marketplace.md", "sql"):
        assert run("adloom sql --json", stdin=query) == []
    listed = set(
        re.findall(r"`(\w+)`", "".join(re.findall(r"^\| `[^|]*", (DOCS / "analysis.md").read_text(), re.M)))
    )
    with connect() as connection:
        assert {name for (name,) in connection.sql("SHOW TABLES").fetchall()} <= listed


def test_import_twice_from_stdin_and_strictly(run):
    assert run("adloom import events - --json", stdin=LOG)["types"] == {"impression": 2, "click": 1}
    assert "0 imported, 2 repeated" in run("adloom import events log.csv")
    Path("log.csv").write_text(LOG + "u,hat,2026-01-02,1\nu,hat,soon,1\n")
    assert "log.csv, line 5" in run("adloom import events log.csv --strict", status=1)
    assert run("adloom import events log.csv --json")["rows_imported"] == 1


def test_sql_prints_a_table_or_csv(run):
    run("adloom import events log.csv")
    query = '"SELECT user_id, time, clicked FROM impressions ORDER BY time"'
    assert "2026-01-01 13:00:00" in run(f"adloom sql {query}")
    assert list(csv.reader(run(f"adloom sql {query} --format csv").splitlines()))[:2] == [
        ["user_id", "time", "clicked"],
        ["007", "2026-01-01 12:00:00", "true"],
    ]


@pytest.mark.parametrize("command", ["sql 'FROM events'", "report"])
def test_a_damaged_file_is_named(run, command):
    run("adloom import events log.csv")
    (file,) = Path("data/imports/events").glob("*/*.parquet")
    file.write_bytes(b"cut short")
    error = run(f"adloom {command}", status=1)
    assert re.fullmatch(rf"error: imports/\S*{file.name} in data_dir is damaged .*backup\.\n", error)


def test_replay_gives_the_same_bytes_and_keeps_what_it_refuses(run):
    recording = Path("recording.jsonl").read_text()
    results = run("adloom replay recording.jsonl")
    assert results == run("adloom replay - --dead-letters refused.jsonl", stdin=recording + "oops\n")
    assert json.loads(Path("refused.jsonl").read_text())["offset"] == len(recording.splitlines()) + 1
    assert run("adloom replay recording.jsonl --json") == list(map(json.loads, results.splitlines()))


def test_compare_shows_the_feature_that_moved(run):
    edited = Path("features.py").read_text().replace("+ 20", "+ 40")
    Path("edited.py").write_text(edited)
    command = "adloom replay recording.jsonl --compare --features edited.py"
    assert [each["name"] for each in run(f"{command} --json")["features_moved"]] == ["ad_ctr_7d"]
    assert re.search(r"(?s)winner changed in 0.*ad_ctr_7d.*no forecast", run(command))


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("import events absent.csv", 2, "no file matches absent.csv"),
        ("import events log.csv --mapping absent.toml", 2, "cannot read absent.toml"),
        ("import events features.py", 2, "no column for timestamp"),
        ("sql 'FROM event'", 2, 'Did you mean "events"'),
        ("sql 'SELECT 1' -o rows.xlsx", 2, "give --format"),
        ("sql \"SELECT 'a'::INT\" --json", 1, "Could not convert"),
        ("sql 'SELECT 1' --json -o rows.csv", 2, "--json disagrees"),
        ("report", 1, "no events or results"),
        ("report --since yesterday", 2, "--since 'yesterday'"),
        ("report --since 7dd", 2, "--since '7dd'"),
        ("report -o absent/report.html", 2, "--output"),
        ("replay absent.jsonl", 2, "adloom record"),
        ("replay recording.jsonl --speed 2", 2, "--to-kafka"),
        ("replay recording.jsonl --dead-letters recording.jsonl", 2, "the recording itself"),
        ("replay log.csv", 1, "no line of log.csv is a message"),
        ("record out.jsonl --topic event", 2, "did you mean 'events'"),
        ("explain r1 hat", 1, "no result for request 'r1'"),
    ],
)
def test_a_mistake_gets_one_line(run, line, status, words):
    error = run(f"adloom {line}", status)
    assert words in error and len(error.splitlines()) == 1


def test_duckdbs_own_report_of_a_signal_ends_the_command_quietly(monkeypatch):
    def interrupted(*_, **__):
        raise RuntimeError("Query interrupted")

    monkeypatch.setattr("adloom.cli.main.unwind_on_signals", lambda: None)
    monkeypatch.setattr("adloom.cli.main.app", interrupted)
    with pytest.raises(SystemExit, match="130"):
        main()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_long_query_and_leaves_no_temporary_folder(run, tmp_path, number):
    scratch, begun = tmp_path / "scratch", tmp_path / "begun.csv"
    scratch.mkdir()
    query = "COPY (SELECT 1) TO 'begun.csv'; SELECT sum(hash(range)) FROM range(1000000000000)"
    command = [sys.executable, "-m", "adloom.cli", "sql", query]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as busy:
        try:
            while not begun.exists():
                assert busy.poll() is None
                time.sleep(0.05)
            time.sleep(0.5)
            busy.send_signal(number)
            assert busy.wait(60) == 130
        finally:
            busy.kill()
    assert not list(scratch.iterdir())
