import subprocess
import sys

SCRIPT = """
import logging
from adloom.kernels.jit import compiled
from adloom.streams.compile_notice import announce_compiling

@compiled
def double(x):
    return 2 * x

logging.basicConfig(level=logging.INFO)
announce_compiling()
assert (double(1), double(1.5)) == (2, 3)
"""


def test_compiling_is_announced_once_and_loading_from_the_cache_is_not(tmp_path):
    (script := tmp_path / "start.py").write_text(SCRIPT)
    runs = [subprocess.run([sys.executable, script], capture_output=True, check=True) for _ in range(2)]
    assert [run.stderr.count(b"Compiling kernels") for run in runs] == [1, 0]
