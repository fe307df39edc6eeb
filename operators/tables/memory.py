"""Arrays that grow in place, in reserved address space that takes no memory until it is written."""

import math
import mmap
import resource
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import numpy as np

_HUGE_PAGE = 2**21
_HEADROOM = 4
_SMALL = 2**16  # bytes; a smaller array is copied in microseconds, and so reserves little
_RESERVED = 2**34
_MAX_RESERVATIONS = 2048  # a quarter of a process's address space
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python names from 3.13

_reservations: WeakSet[mmap.mmap] = WeakSet()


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


def resized(array: np.ndarray, rows: int) -> np.ndarray:
    """The array with `rows` rows, for owners of thousands of arrays: a small one takes no page of its own.

    Rows that are cut off must be zeros, and their memory goes back to the system.
    """
    shape = rows, *array.shape[1:]
    size = math.prod(shape) * array.itemsize
    if size < _SMALL:
        copy = np.zeros(shape, array.dtype)
        copy[: len(array)] = array[:rows]
        return copy
    if rows >= len(array) or not isinstance(array.base, mmap.mmap):
        return grown(array[:rows] if rows < len(array) else array, rows)
    if (start := size + -size % mmap.PAGESIZE) < array.nbytes:
        array.base.madvise(mmap.MADV_DONTNEED, start, array.nbytes - start)
    return np.ndarray(shape, array.dtype, array.base)


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    # Under `ulimit -v`, a few reservations would leave no address space for anything else.
    is_unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    reserve = is_unlimited and size >= _SMALL and len(_reservations) < _MAX_RESERVATIONS
    try:
        space = _mapping(max(_HEADROOM * size, _RESERVED * reserve), size)
    except OSError:  # address space has run out, or the system does not overcommit
        space = _mapping(size * 5 // 4, size)
    if reserve:
        _reservations.add(space)
    return np.ndarray(shape, dtype, space)


def _mapping(size: int, used: int) -> mmap.mmap:
    space = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    if size > _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the kernel has none
            # A small array would use little of its first.
            space.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE if used < _HUGE_PAGE else 0)
    return space
