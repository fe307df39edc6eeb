"""Arrays that grow in place, in reserved address space that takes no memory until it is written."""

import itertools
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


class _Space(mmap.mmap):
    """The address space of one array."""

    start: int  # the array's offset in it


_reservations: WeakSet[_Space] = WeakSet()
# A table's columns would all reach a new huge page at the same row, and its clearing would add up to a stall.
_start_pages = itertools.count(0, 197)


def grown(array: np.ndarray, rows: int, unit: int = 1) -> np.ndarray:
    """The array with zeros added, until it has `rows` and is a multiple of `unit` long.

    One that came from here or from `growable` is copied only while it is small, and on passing 16 GiB.
    """
    if rows <= len(array):
        return array
    shape = (-(-rows // unit) * unit, *array.shape[1:])
    space = array.base
    if isinstance(space, _Space) and space.start + math.prod(shape) * array.itemsize <= len(space):
        return np.ndarray(shape, array.dtype, space, space.start)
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
    if rows >= len(array) or not isinstance(space := array.base, _Space):
        return grown(array[:rows] if rows < len(array) else array, rows)
    if (start := size + -size % mmap.PAGESIZE) < array.nbytes:
        space.madvise(mmap.MADV_DONTNEED, space.start + start, array.nbytes - start)
    return np.ndarray(shape, array.dtype, space, space.start)


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    # Under `ulimit -v`, a few reservations would leave no address space for anything else.
    is_unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    reserve = is_unlimited and size >= _SMALL and len(_reservations) < _MAX_RESERVATIONS
    try:
        space = _mapping(max(_HEADROOM * size, _RESERVED * reserve))
    except OSError:  # address space has run out, or the system does not overcommit
        space = _mapping(size * 5 // 4)
    if reserve:
        _reservations.add(space)
    return np.ndarray(shape, dtype, space, space.start)


def _mapping(size: int) -> _Space:
    start = next(_start_pages) * mmap.PAGESIZE % _HUGE_PAGE if size > _HUGE_PAGE else 0
    space = _Space(-1, start + size, mmap.MAP_PRIVATE | _NO_RESERVE)
    space.start = start
    if size > _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the kernel has none
            space.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)  # not the first, of which a small array uses little
    return space
