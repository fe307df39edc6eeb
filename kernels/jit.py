"""How every kernel is compiled."""

import inspect
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile a function that Python calls. It cannot allocate, and so counts no references."""
    # Numba's cache goes by the name and watches one file, but a kernel has its helpers compiled into it.
    function.__qualname__ += f"_{_checksum(Path(inspect.getfile(function)).parent):08x}"
    return cast(Function, njit(cache=True, nogil=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compile a function into its compiled callers."""
    return cast(Function, njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def outlined(function: Function) -> Function:
    """A helper that stays a call, so that a large and seldom used one does not crowd its caller's loop."""
    return cast(Function, njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@cache
def _checksum(package: Path) -> int:
    files = (file for folder in (package, Path(__file__).parent) for file in sorted(folder.glob("*.py")))
    return zlib.crc32(b"".join(map(Path.read_bytes, files)))
