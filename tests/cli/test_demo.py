"""The demo as a user runs it, with a broker of its own."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest


@pytest.fixture
def demo(kafka_jars, tmp_path):
    command = [sys.executable, "-P", "-m", "adloom.cli", "demo", "--json"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "process_group": 0}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **options) as process:
        yield process
        process.terminate()


def children_once_it_says(demo, words):
    said = ""
    for line in demo.stderr:
        if words in line:
            return psutil.Process(demo.pid).children(recursive=True)
        assert "raise that" not in line
        said += line
    pytest.fail(f"The demo ended before it said {words!r}:\n{said}")


def test_it_shows_everything_and_leaves_nothing(demo, tmp_path):
    children = children_once_it_says(demo, "Ranked ads")
    story, figures = demo.stderr.read(), demo.stdout.read()
    assert demo.wait() == 0, story
    figures = json.loads(figures)
    assert (figures["broker"], figures["model_version"]) == ("apache-kafka", "v1")
    assert figures["kernel"] in ("avx512-vnni", "avx512", "avx2", "portable", "triton")
    assert figures["results"] == figures["requests"] > 400
    assert figures["click_changed_ranking"] and "brand-new" in story
    assert children and not psutil.wait_procs(children, timeout=10)[1]
    assert not list(tmp_path.glob("adloom*"))


def test_ctrl_c_leaves_nothing(demo, tmp_path):
    children = children_once_it_says(demo, "Training")
    os.killpg(demo.pid, signal.SIGINT)
    assert "Traceback" not in demo.stderr.read()
    assert demo.wait() == 130
    assert children and not psutil.wait_procs(children, timeout=10)[1]
    assert not list(tmp_path.glob("adloom*"))
