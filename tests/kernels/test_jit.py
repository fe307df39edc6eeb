"""The cache of compiled kernels heals itself."""

import runpy

import pytest

KERNEL = """
from adloom.kernels.jit import compiled

@compiled
def double(x):
    return 2 * x
"""

DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
}


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Start as a new process would, and say whether the kernel had to be compiled."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "kernel.py").write_text(KERNEL)

    def start(value=21):
        double = runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["double"]
        assert double(value) == 2 * value
        return not double.stats.cache_hits

    return start


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_once(compiles, tmp_path, suffix, damage):
    assert compiles()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_the_file_of_another_signature_is_not_run(compiles, tmp_path):
    assert compiles(21) and compiles(0.25)
    whole, fraction = sorted(tmp_path.rglob("*.nbc"))
    fraction.write_bytes(whole.read_bytes())
    assert compiles(0.25)


def test_a_cache_that_cannot_be_written_stops_nothing(compiles, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("numba.core.caching.os.replace", full)
    assert [compiles(), compiles()] == [True, True]
