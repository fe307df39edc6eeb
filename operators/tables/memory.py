"""Arrays that grow in place, in reserved address space that takes no memory until it is written."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np

_HUGE_PAGE = 2**21
_HEADROOM = 4
_SMALL = 2**16  # bytes; a smaller array is copied in microseconds, and so reserves little
_RESERVED = 2**34  # a process has address space for 8,192 of these
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python names from 3.13


def grown(array: np.ndarray, rows: int, unit: int = 1) -> np.ndarray:
    """The array with zeros added, until it has `rows` and is a multiple of `unit` long.

    One that came from here or from `growable` is copied only while it is small, and on passing 16 GiB.
    """
    if rows <= len(array):
        return array
    shape = (-(-rows // unit) * unit, *array.shape[1:])
    if isinstance(array.base, mmap.mmap) and math.prod(shape) * array.itemsize <= len(array.base):
        return np.ndarray(shape, array.dtype, array.base)
    larger = _zeros(shape, array.dtype)
    larger[: len(array)] = array
    return larger


def growable(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """A copy of the array that `grown` extends in place."""
    copy = _zeros(array.shape, dtype or array.dtype)
    copy[:] = array
    return copy


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    try:
        space = _mapping(max(_HEADROOM * size, _RESERVED if size >= _SMALL else 0))
    except OSError:  # address space is limited, as by `ulimit -v`
        space = _mapping(size * 5 // 4)
    return np.ndarray(shape, dtype, space)


def _mapping(size: int) -> mmap.mmap:
    space = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    if size > _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the kernel has none
            space.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)  # not the first, of which a small array uses little
    return space
