import json
import subprocess
import sys

import pytest


def adloom(*arguments, python=()):
    command = [sys.executable, *python, "-m", "adloom.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    done = adloom("--help", python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "numba", "pyarrow", "faust", "duckdb"}


def test_a_new_project_ranks_its_samples(tmp_path):
    assert adloom("init", tmp_path).returncode == 0
    done = adloom("replay", tmp_path / "recording.jsonl", "-C", tmp_path)
    first, second = map(json.loads, done.stdout.splitlines())
    assert [ad["ad_id"] for ad in first["ads"]] == ["rain-jacket", "trail-shoes", "espresso-machine"]
    assert {ad["ad_id"] for ad in second["ads"]} == {"rain-jacket", "city-break"}
    assert second["ads"][0]["features"]["ad_ctr_7d"] == pytest.approx(2 / 21)
    assert (tmp_path / "decision.key").stat().st_mode & 0o077 == 0


def test_a_new_project_answers_a_query(tmp_path):
    assert adloom("init", tmp_path).returncode == 0
    request = {"topic": "requests", "arrived_at": "2026-01-01T12:01:00Z", "value": {"query": "Rain jackets"}}
    with (tmp_path / "recording.jsonl").open("a") as recording:
        print(json.dumps(request), file=recording)
    done = adloom("replay", tmp_path / "recording.jsonl", "-C", tmp_path)
    assert [ad["ad_id"] for ad in json.loads(done.stdout.splitlines()[-1])["ads"]] == ["rain-jacket"]


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "features.py").write_text("mine")
    done = adloom("init", tmp_path)
    assert (done.returncode, [file.name for file in tmp_path.iterdir()]) == (1, ["features.py"])
    assert (tmp_path / "features.py").read_text() == "mine"


def test_a_mistake_is_one_line_and_status_two(tmp_path):
    (tmp_path / "adloom.toml").write_text("datadir = 'x'")
    done = adloom("-C", tmp_path, "run")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert "did you mean 'data_dir'" in done.stderr
