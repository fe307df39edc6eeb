"""Giving a tape's registers their places in memory. Dead ones are reused, so that a run stays in cache."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

Registers = npt.NDArray[np.int64]


def allocate(steps: Sequence[tuple[Registers, Sequence[Registers]]], kept: Registers) -> Registers:
    """Each register's place, given what each step writes and reads. One step's places are consecutive.

    Every register is written by one step. Those that are `kept` never give up their place.
    """
    last_use = np.zeros(sum(written.size for written, _ in steps), np.int64)
    for time, (written, read) in enumerate(steps):
        for registers in (written, *read):
            last_use[registers] = time
    last_use[kept] = len(steps)

    places, taken = np.zeros_like(last_use), dict[int, int]()  # the end of each run of places, by its start
    ending = defaultdict(list)
    for time, (written, _) in enumerate(steps):
        if written.size:
            start = 0
            for other in sorted(taken):
                if other - start < written.size:
                    start = taken[other]
                else:
                    break
            taken[start] = start + written.size
            places[written.ravel()] = np.arange(start, taken[start])
            ending[last_use[written].max()].append(start)
        for start in ending[time]:
            del taken[start]
    return places
