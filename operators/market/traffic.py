"""The shape of a day's traffic, forecast from the week before it."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from adloom.operators.market.days import QUARTER_MS, QUARTERS_A_DAY, local_time

WEEK = 7 * QUARTERS_A_DAY
NOT_TRAFFIC = "void", "conversion"  # types of event, which are often sent in nightly batches
_DIGITS = 6  # binary ones, to which a count is rounded, so that a late event seldom changes a plan
_FLAT = 0.02  # the part of a plan that ignores the forecast, so that no hour gets nothing
_LEAST_HOURS = 6  # with traffic; a day with fewer was a trial or an outage, and is left out
_SAME_WEEKDAY = 3  # its weight among the seven days

Doubles = NDArray[np.float64]


def by_quarter(times: NDArray[np.int64]) -> NDArray[np.int64]:
    """A line of quarters, and a line of how many of the times are in each."""
    if len(times) and (first := times.min() // QUARTER_MS) == times.max() // QUARTER_MS:
        return np.array([[first], [len(times)]])
    return np.stack(np.unique(times // QUARTER_MS, return_counts=True))


class Traffic:
    """The number of events in each quarter of an hour."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}
        self._plans: dict[tuple[range, str], Doubles] = {}

    def fold(self, counts: NDArray[np.int64]) -> bool:
        """Add the counts of `by_quarter`. It tells whether a plan that was given out may have changed."""
        planned_from = max((day.start for day, _ in self._plans), default=0)
        is_changed = False
        for quarter, count in counts.T.tolist():
            before = self.counts.get(quarter, 0)
            self.counts[quarter] = before + count
            is_changed |= quarter < planned_from and _rounded(before) != _rounded(before + count)
        if is_changed:
            self._plans.clear()
        return is_changed

    def plan(self, day: range, timezone: str) -> Doubles:
        """The share of the day's traffic that is expected before each of its quarters, and 1 at its end."""
        if (plan := self._plans.get((day, timezone))) is None:
            weights = self._forecast(day.start, timezone)[_clock(day, timezone)]
            weights = (1 - _FLAT) * weights + _FLAT * (weights.mean() or 1)
            plan = np.append(0, weights.cumsum())
            plan = self._plans[day, timezone] = plan / plan[-1]
        return plan

    def evict(self, oldest: int) -> None:
        """No plan will be asked for a day that starts before this quarter."""
        for quarter in [quarter for quarter in self.counts if quarter < oldest - WEEK]:
            del self.counts[quarter]
        self._plans = {key: plan for key, plan in self._plans.items() if key[0].start >= oldest}

    def _forecast(self, start: int, timezone: str) -> Doubles:
        """The mean count at each time on the local clock. Times from before any traffic get the others'."""
        week = range(start - WEEK, start)
        counts = np.array([_rounded(self.counts.get(quarter, 0)) for quarter in week], np.float64)
        is_shaped = np.count_nonzero(counts.reshape(7, 24, 4).sum(2), axis=1) >= _LEAST_HOURS
        counts *= (weights := is_shaped.repeat(QUARTERS_A_DAY))
        weights = (
            weights * (counts.cumsum() > 0) * np.where(np.arange(WEEK) < QUARTERS_A_DAY, _SAME_WEEKDAY, 1)
        )
        sums, seen = (np.bincount(_clock(week, timezone), each) for each in (counts * weights, weights))
        means: Doubles = sums / np.maximum(seen, 1)
        return np.where(seen > 0, means, means.sum() / max(np.count_nonzero(seen), 1))


@lru_cache(maxsize=1024)
def _clock(quarters: range, timezone: str) -> NDArray[np.int64]:
    """Each quarter's place on the local clock, which shoppers keep to across summer time."""
    times = (local_time(quarter, timezone) for quarter in quarters)
    return np.array([4 * time.hour + time.minute // 15 for time in times])


def _rounded(count: int) -> int:
    dropped = max(count.bit_length() - _DIGITS, 0)
    return count >> dropped << dropped
