import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from adloom.operators.index import resolve_device
from tests.needs import IN_CI

pytestmark = pytest.mark.skipif(not (find_spec("triton") or IN_CI), reason="Triton is not installed")

RESULTS = [
    "top_k_equals_the_reference",
    "the_index_follows_edits_and_models",
    "a_query_finds_what_it_does_on_the_cpu",
]


@pytest.fixture
def check(request, tmp_path):
    def run(names, interpret):
        done = subprocess.run(
            [sys.executable, "-m", "tests.operators.index.gpu_checks", *names],
            cwd=request.config.rootpath,
            env=os.environ | {"TRITON_INTERPRET": str(int(interpret)), "TRITON_CACHE_DIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr

    return run


def test_the_interpreter_gives_the_references_results(check):
    check(RESULTS, interpret=True)


def test_the_kernels_compile_for_ampere_and_hopper(check):
    check(["the_kernels_compile"], interpret=False)


def test_a_gpu_gives_the_references_results(check):
    if resolve_device("auto") != "cuda":
        pytest.skip("there is no GPU")
    check(RESULTS, interpret=False)
