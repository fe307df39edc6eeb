"""Threads that share one piece of compiled work."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

_MOST_BY_DEFAULT = 8  # by then a scan has used up the memory's bandwidth
_PARTS_PER_THREAD = 8  # fewer do not repay waking a thread

_this_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


class Threads:
    """A pool whose threads take parts from a shared counter, so a busy core delays only what it has begun."""

    def __init__(self, count: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.count = count or min(cores, _MOST_BY_DEFAULT)
        self._ids: list[int] = []
        self._pool = ThreadPoolExecutor(max(self.count - 1, 1), "adloom-scan", _enrol, (self._ids,))

    def run(self, parts: int, work: Callable[[np.ndarray], None]) -> None:
        """Call `work(counter)` in this thread and, if there are enough parts, in others."""
        counter, wanted = np.zeros(1, np.int64), min(self.count, parts // _PARTS_PER_THREAD)
        if wanted <= 1:
            return work(counter)
        self._keep_helpers_off_this_core()
        helpers = [self._pool.submit(work, counter) for _ in range(1, wanted)]
        try:
            work(counter)
        finally:
            errors = [helper.exception() for helper in helpers if not helper.cancel()]
        for error in filter(None, errors):
            raise error

    def _keep_helpers_off_this_core(self) -> None:
        """Pin the helpers elsewhere: in a virtual machine, Linux may leave a thread on its waker's core."""
        if _this_core and (others := os.sched_getaffinity(0) - {_this_core()}):
            with suppress(OSError):  # a sandbox may forbid it
                for helper in self._ids:
                    os.sched_setaffinity(helper, others)


def _enrol(ids: list[int]) -> None:
    ids.append(threading.get_native_id())
