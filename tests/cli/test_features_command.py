import json
import os
import subprocess
import sys

import pytest

from adloom.cli.main import main
from tests.archives import MINUTE, T, click, import_rows, logged_ad, new_project, write_features

RECENT = 'clicks.by(user.id).count(window="1h")'


@pytest.fixture
def settings(tmp_path):
    return new_project(tmp_path, recent=RECENT, category="ad.category")


@pytest.fixture
def run(settings, monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.chdir(settings.root)
        monkeypatch.setattr(sys, "argv", ["adloom", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        captured = capsys.readouterr()
        assert exit.value.code == status, captured.err
        return json.loads(captured.out) if "--json" in arguments else captured

    return run


def write_lines(file, *lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_check_reports_each_feature_and_the_sharing(run, settings):
    write_features(settings.root, a=RECENT, bad="clicks.by(user.id).count(window='7x')", b=RECENT + " + 1")
    report = run("features", "check", "--json", status=1)
    assert [(each["name"], each["ok"], bool(each["id"])) for each in report["features"]] == [
        ("a", True, True),
        ("bad", False, False),
        ("b", True, True),
    ]
    assert "'7x'" in report["features"][1]["error"] and report["nodes"] < report["nodes_unshared"]
    shown = run("features", "check", status=1)
    assert "2 of 3 compile" in shown.out and "features.py:8" in shown.err


def test_plan_tells_warm_nodes_from_those_to_backfill(run, settings):
    import_rows(settings, "events", [click(T + n, user_id=f"u{n}") for n in range(500)])
    run("features", "release")
    write_features(settings.root, recent=RECENT, doubled=RECENT + " * 2", cold="clicks.by(ad.id).count()")
    planned = run("features", "plan", "--json")
    recent, doubled, cold = planned["features"]
    assert (recent["action"], recent["nodes_new"], recent["mermaid"]) == ("unchanged", 0, None)
    assert (doubled["action"], doubled["backfill"], doubled["bytes_new"]) == ("new", None, 0)
    assert doubled["nodes_shared"] == recent["nodes_shared"] and doubled["bytes_expected"] > 500
    assert (cold["backfill"], planned["backfill_nodes"]) == ("all history", 1)
    assert planned["live_but_not_written"] == ["category"]
    assert "all history" in run("features", "plan").out
    assert run("features", "plan", "recent", "--graph").out.count("flowchart") == 1
    assert len(run("features", "list", "--json")["features"]) == 2


def test_a_features_life_from_the_command_line(run, settings):
    write_features(settings.root, recent=RECENT, broken="1 / 0")
    assert "'broken'" in run("features", "release", status=1).err
    write_features(settings.root, recent=RECENT.replace("1h", "2h"))
    assert run("features", "release", "--json")["features"][0]["action"] == "changed"
    assert run("features", "release", "--json")["release"] is None
    assert "rolled back" in run("features", "rollback", "recent").out
    assert "did you mean 'recent'" in run("features", "retire", "recnt", status=2).err
    run("features", "retire", "recent")
    assert [each["status"] for each in run("features", "list", "--json")["features"]] == ["warm", "warm"]
    assert "warm" in run("features", "list").out


def test_verify_does_not_pass_on_nothing(run):
    assert "nothing was verified" in run("features", "verify", status=1).err


def test_at_prints_rows_in_the_files_order(run, settings):
    import_rows(settings, "ads", [logged_ad("7", 0, ad__category="shoes")])
    import_rows(settings, "events", [click(T), click(T + MINUTE)])
    rows = [{"timestamp": T + n * MINUTE, "user_id": "u", "ad_id": 7, "label": n} for n in (2, 0, 90, 1)]
    write_lines(settings.root / "rows.jsonl", *rows)
    printed = [json.loads(line) for line in run("features", "at", "rows.jsonl").out.splitlines()]
    assert [row["label"] for row in printed] == [2, 0, 90, 1]
    assert [row["features"] for row in printed] == [{"recent": n, "category": "shoes"} for n in (2, 0, 0, 1)]
    delayed = run("features", "at", "rows.jsonl", "--delay", "1m", "--json")
    assert [row["features"]["recent"] for row in delayed] == [1, 0, 0, 0]
    assert "--delay" in run("features", "at", "rows.jsonl", "--delay", "soon", status=2).err


@pytest.fixture
def recording(settings):
    write_lines(
        settings.root / "traffic.jsonl",
        *({"topic": "ads", "value": {"ad_id": f"ad-{n}"}} for n in range(20)),
        {"topic": "events", "value": {"type": "click", "user_id": "u", "ad_id": "ad-3", "timestamp": T}},
        {"topic": "events", "value": {"type": "click", "user_id": "u", "value": "abc"}},
        {"topic": "events", "value_base64": "//4="},
        {"topic": "requests", "value": {"user_id": "u", "debug": True}},
        {"topic": "requests", "value": {"user_id": "v"}},
    )
    return "traffic.jsonl"


def test_replay_prints_the_same_bytes_in_any_process(run, settings, recording):
    printed = run("replay", recording, "--dead-letters", "refused.jsonl").out
    assert [json.loads(line)["ads"][0]["ad_id"] for line in printed.splitlines()] == ["ad-3", "ad-3"]
    letters = [json.loads(line) for line in (settings.root / "refused.jsonl").read_text().splitlines()]
    assert [letter["offset"] for letter in letters] == [22, 23] and letters[1]["value"] == "//4="
    again = subprocess.run(
        [sys.executable, "-P", "-m", "adloom.cli", "replay", "-"],
        input=(settings.root / recording).read_bytes(),
        cwd=settings.root,
        env=os.environ | {"PYTHONHASHSEED": "1", "TZ": "Asia/Kolkata"},
        capture_output=True,
        check=True,
    )
    assert again.stdout == printed.encode() and b"2 refused" in again.stderr


def test_replay_compares_with_another_features_file(run, settings, recording):
    write_features(settings.root, "other.py", recent=RECENT + " + 3")
    arguments = "replay", recording, "--compare", "--features", "other.py"
    assert run(*arguments, "--json")["features_moved"][0]["mean_absolute_shift"] == 3
    assert "20 of 20" in run(*arguments).out


@pytest.mark.parametrize(
    "arguments",
    [
        "replay absent.jsonl",
        "replay traffic.jsonl --speed 2",
        "replay traffic.jsonl --to-kafka --compare",
        "replay traffic.jsonl --to-kafka --speed 0",
        "replay traffic.jsonl --features absent.py",
        "replay traffic.jsonl --dead-letters traffic.jsonl",
        "record out.jsonl --topic results",
        "record out.jsonl --since yesterday",
        "record absent/out.jsonl",
    ],
)
def test_a_wrong_call_gets_one_sentence(run, recording, arguments):
    shown = run(*arguments.split(), status=2)
    assert shown.out == "" and shown.err.count("\n") == 1
