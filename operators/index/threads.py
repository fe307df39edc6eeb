"""Threads that share one piece of compiled work."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

_MOST_BY_DEFAULT = 8  # by then a scan has used up the memory's bandwidth
_PARTS_PER_THREAD = 8  # fewer do not repay waking a thread


class Threads:
    """Each thread takes parts from a shared counter, so a busy core delays nothing that it has not begun."""

    def __init__(self, count: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.count = count or min(cores, _MOST_BY_DEFAULT)
        self._pool = ThreadPoolExecutor(max(self.count - 1, 1), thread_name_prefix="adloom-scan")

    def needed_for(self, parts: int) -> int:
        return max(1, min(self.count, parts // _PARTS_PER_THREAD))

    def run(self, parts: int, work: Callable[[np.ndarray], None]) -> None:
        """Call `work(counter)` in this thread and, if there are enough parts, in others."""
        counter = np.zeros(1, np.int64)
        helpers = [self._pool.submit(work, counter) for _ in range(1, self.needed_for(parts))]
        try:
            work(counter)
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()
