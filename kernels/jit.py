"""How every kernel is compiled."""

import inspect
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import njit
from numba.core.caching import FunctionCache, IndexDataCacheFile

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It cannot allocate, and so counts no references."""
    # Numba's cache goes by the name and watches one file, but a kernel has its helpers compiled into it.
    function.__qualname__ += f"_{_checksum(Path(inspect.getfile(function)).parent):08x}"
    kernel = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no folder can be written, so each start compiles
        kernel._cache = _CheckedCache(function)
    return cast(Function, kernel)


def inlined(function: Function) -> Function:
    """Compile a function into its compiled callers."""
    return cast(Function, njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def outlined(function: Function) -> Function:
    """A helper that stays a call, so that a large and seldom used one does not crowd its caller's loop."""
    return cast(Function, njit(no_cpython_wrapper=True, **_OPTIONS)(function))


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """A kernel's cache files, each behind a checksum. One that is damaged or stale counts as absent."""

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk only slows the next start
            super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        # Processes that compile at once can give one file's name to two signatures.
        held = super().load(key)
        return held[1] if held and held[0] == key else None

    def _save_index(self, overloads: Any) -> None:
        self._save_data(self._index_name, overloads)

    def _load_index(self) -> Any:
        return self._load_data(self._index_name) or {}

    def _save_data(self, name: str, data: Any) -> None:
        pickled = self._dump(data)
        with self._open_for_write(self._data_path(name)) as file:
            file.write(self._seal(pickled) + pickled)

    def _load_data(self, name: str) -> Any:
        try:
            held = Path(self._data_path(name)).read_bytes()
        except OSError:
            return None
        return pickle.loads(held[4:]) if held[:4] == self._seal(held[4:]) else None

    def _seal(self, pickled: bytes) -> bytes:
        made_by = repr((numba.__version__, self._source_stamp)).encode()
        return zlib.crc32(pickled, zlib.crc32(made_by)).to_bytes(4, "little")


class _CheckedCache(FunctionCache):  # type: ignore[misc]
    """Numba's own cache would raise at an emptied file, and run the machine code of a damaged one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)


@cache
def _checksum(package: Path) -> int:
    files = (file for folder in (package, Path(__file__).parent) for file in sorted(folder.glob("*.py")))
    return zlib.crc32(b"".join(map(Path.read_bytes, files)))
