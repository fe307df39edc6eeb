"""Time spent in each stage of answering. No result depends on it."""

from collections import defaultdict
from collections.abc import Callable


class Stopwatch:
    """Sums laps by stage. Operators own no clock, so it stands still until it is given one."""

    def __init__(self, clock: Callable[[], float] = float) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._clock = clock
        self._last = 0.0

    def start(self) -> None:
        self.seconds.clear()
        self._last = self._clock()

    def lap(self, stage: str) -> None:
        now = self._clock()
        self.seconds[stage] += now - self._last
        self._last = now
