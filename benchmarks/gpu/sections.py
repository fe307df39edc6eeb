"""What every section is given, and how it times the device."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from adloom.operators.index.device import INTERPRETED

Figures = Iterator[tuple[str, Any]]  # a name that starts with "ratios." is a ratio

_LEAST_CALLS, _MOST_CALLS, _SECONDS = 3, 200, 1.0


@dataclass(frozen=True)
class Run:
    device: str
    sizes: tuple[int, ...]  # of the index
    batches: tuple[int, ...]
    catalogue: int  # ads with attributes, for whole requests
    checked: int  # the same, for the comparison with the CPU

    @property
    def is_timed(self) -> bool:
        return self.device != INTERPRETED

    def seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        """A call's median time, with the device's work, after two to warm up. Untimed, it runs once."""
        if not self.is_timed:
            work()
            return 1.0
        times: list[float] = []
        while len(times) < 2 + _LEAST_CALLS or (len(times) < _MOST_CALLS and sum(times[2:]) < _SECONDS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[2:]) / repeats


def short(count: int) -> str:
    return f"{count // 10**6}m" if count % 10**6 == 0 else str(count)
