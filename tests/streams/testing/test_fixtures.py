"""The pytest plugin, and the examples in the docs on replay and releases."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from adloom.cli.main import main
from adloom.schemas.settings import load_settings
from adloom.streams import replay
from adloom.streams.kafka.topics import ensure_topics

DOCS = Path(__file__).parents[3] / "docs"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs `[echo TEXT |] adloom ...` in this process, in a new project."""

    def shell(line):
        words = shlex.split(line)
        if words[0] == "echo":
            monkeypatch.setattr(
                sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(words[1].encode())))
            )
        monkeypatch.setattr(sys, "argv", words[words.index("adloom") :])
        with pytest.raises(SystemExit) as exit:
            main()
        assert exit.value.code == 0, line

    monkeypatch.chdir(tmp_path)
    shell("adloom init .")
    return shell


def test_the_plugin_imports_nothing_else():
    code = "import sys, pytest; old = {*sys.modules}; import adloom.streams.testing\n"
    code += "print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True)
    others = {name for name in loaded.stdout.split() if name.partition(".")[0] not in sys.stdlib_module_names}
    assert {name.partition(".")[0] for name in others} == {"adloom"} and len(others) <= 6


def test_the_python_examples_pass_as_a_users_tests(shell, real_kafka, tmp_path):
    (tmp_path / "test_mine.py").write_text("\n\n".join(examples("replay.md", "python")))
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'temp'}"],
        env=os.environ | {"ADLOOM_TEST_BROKERS": real_kafka},
        capture_output=True,
        text=True,
    )
    assert "3 passed" in run.stdout, run.stdout + run.stderr
    assert not (tmp_path / "data").exists()


def test_the_example_recording_replays(shell):
    (recording,) = examples("replay.md", "json")
    (result,) = replay(map(json.loads, recording.splitlines()))
    assert result["ads"][0]["features"]["user_category_clicks_7d"] == 1


@pytest.mark.parametrize("page", ["releases.md", "replay.md"])
def test_the_commands_run(shell, page, kafka_settings, real_kafka, monkeypatch):
    monkeypatch.setenv("ADLOOM_KAFKA_BROKERS", real_kafka)
    monkeypatch.setenv("ADLOOM_KAFKA_PREFIX", kafka_settings.kafka.prefix)
    if page == "replay.md":
        ensure_topics(load_settings())
    lines = "".join(examples(page, "sh")).splitlines()
    assert lines
    for line in lines:
        shell(line)
