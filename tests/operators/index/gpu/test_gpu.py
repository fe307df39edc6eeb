import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest

from adloom.operators.index import AdIndex, Search, resolve_device
from adloom.operators.index.device import INTERPRETED
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.settings.retrieval import RetrievalSettings
from benchmarks.gpu.__main__ import _apart
from tests.needs import IN_CI
from tests.operators.index import cases

pytestmark = pytest.mark.skipif(not (find_spec("triton") or IN_CI), reason="Triton is not installed")

# Runs a module as a machine would that has no installed adloom, and none of these.
BARE = """
import runpy, sys
sys.modules |= dict.fromkeys(
    "aiohttp aiokafka confluent_kafka cryptography duckdb faust fsspec prometheus_client regex rich "
    "safetensors Stemmer typer uvloop".split()
)
sys.meta_path[:] = [each for each in sys.meta_path if "adloom" not in getattr(each, "__module__", "")]
sys.path[:] = [each for each in sys.path if "__editable__" not in each]
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


@pytest.fixture
def run(request):
    def run(*arguments, interpret=False):
        return subprocess.run(
            [sys.executable, "-c", BARE, *arguments],
            cwd=request.config.rootpath,
            env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
            capture_output=True,
            text=True,
        )

    return run


def test_the_interpreter_passes_the_checks(run):
    done = run("tests.operators.index.gpu_checks", interpret=True)
    assert done.returncode == 0, done.stderr


def test_a_gpu_passes_the_checks(run):
    if resolve_device("auto") != "cuda":
        pytest.skip("there is no GPU")
    done = run("tests.operators.index.gpu_checks")
    assert done.returncode == 0, done.stderr


def test_the_benchmark_passes_in_the_interpreter_and_gives_no_speed(run):
    done = run("benchmarks.gpu", "--interpret", "--json")
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    assert list(document["figures"].values()).count("passed") == 5 and not document["ratios"]
    assert [name for name in document["figures"] if "per_s" in name or "_ms" in name] == []


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("end", "said"),
    [
        (lambda: 1 / 0, "failed: ZeroDivisionError: division by zero"),
        (lambda: os._exit(9), "failed: its process died"),
        (lambda: time.sleep(60), "failed: it ran out of time"),
    ],
)
def test_a_section_that_fails_says_so_and_keeps_its_figures(end, said):
    def section():
        yield "figure", 1
        end()

    assert _apart(section, time.monotonic() + 3, found := {}) == said and found == {"figure": 1}


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_with_no_spills_and_round_as_the_cpu_does(capability):
    from benchmarks.gpu.registers import compiled_kernels

    kernels = compiled_kernels(64, 4, capability)
    assert len(kernels) == 10 and [name for name, each in kernels.items() if each.spilled_bytes] == []
    assert kernels["screen"].registers <= 80 and kernels["gate"].registers <= 128
    for ptx in (kernels[name].ptx for name in ("begin", "skip", "screen", "gate")):
        assert not any(fused in ptx for fused in ("fma.rn.f32", ".ftz", "div.full", ".approx"))
    assert all(".s8.s8" in kernels[name].ptx for name in ("skip", "screen", "gate"))


def test_a_new_model_compiles_all_that_a_scan_of_any_size_will_launch(monkeypatch):
    """Triton compiles again for other constants, for an integer that it specialises, and by alignment."""
    from adloom.operators.index.gpu import rounds, scanner

    def launch(kernel, _, *arguments, **constants):
        for parameter, given in zip(kernel.params, arguments, strict=False):
            assert parameter.do_not_specialize if isinstance(given, int) else given.data_ptr() % 16 == 0
        launched.add(
            (kernel.__name__, *(getattr(each, "dtype", int) for each in arguments), *constants.items())
        )

    monkeypatch.setattr(rounds, "launch", launch)
    monkeypatch.setattr(scanner, "compile_kernels", scanner.compile_kernels.__wrapped__)
    catalog, launched = Catalog(cases.ATTRIBUTES), set()
    index = AdIndex(catalog, RetrievalSettings(), cases.HashModel(), INTERPRETED)
    prepared = run_now(index.prepare(cases.HashModel("two", dim=72, experts=3)))
    compiled, query = set(launched), cases.random_query(np.random.default_rng(0), 3, 72)
    index.switch(prepared)
    prepared.clustered = True
    for rows, size, k in ((4096, 1, 1), (20_000, 16, 200), (400_000, 64, 300)):
        prepared.on_device.reserve(rows)
        launched.clear()
        index.search([Search(query, 0, k)] * size)
        assert launched <= compiled
    assert launched == compiled
