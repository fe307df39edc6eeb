"""The filter of status and schedule."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from adloom.kernels.jit import compiled
from adloom.operators.index.filters import Reason, StandingFilter, Subject
from adloom.operators.index.layout import EARLIEST, LATEST, WORD
from adloom.operators.index.search import Search
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.memory import grown
from adloom.schemas.times import format_time


class Schedule(StandingFilter):
    """An ad runs while it is active, from its start to just before its end. A free slot never does."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._times = np.zeros((0, 2), np.int64)  # each ad's start and end
        self._running = np.zeros(0, np.uint64)
        self._fresh = np.zeros((0, 2), np.int64)  # the times between which each word of that is right
        self._all_fresh = (0, 0)

    @property
    def nbytes(self) -> int:
        return self._times.nbytes + self._running.nbytes + self._fresh.nbytes

    def written(self, slots: np.ndarray, capacity: int) -> None:
        self._times = grown(self._times, capacity)
        self._running = grown(self._running, capacity // WORD)
        self._fresh = grown(self._fresh, capacity // WORD)
        ads = self._catalog.take(slots, ["ad_id", "status", "starts_at", "ends_at"])
        idle = pc.or_(ads["ad_id"].is_null(), pc.equal(ads["status"], "paused").fill_null(False)).to_numpy()
        self._times[slots, 0] = np.where(idle, LATEST, ads["starts_at"].fill_null(EARLIEST).to_numpy())
        self._times[slots, 1] = ads["ends_at"].fill_null(LATEST).to_numpy()
        self._fresh[slots // WORD], self._all_fresh = 0, (0, 0)

    def stands(self, search: Search) -> bool:
        return self._all_fresh[0] <= search.now < self._all_fresh[1]

    def bitmap(self, search: Search) -> np.ndarray:
        if not self.stands(search):
            self._all_fresh = _refresh(self._times, search.now, self._fresh, self._running)
        return self._running

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        start, end = subject.ad["starts_at"], subject.ad["ends_at"]
        schedule = {"starts_at": start, "ends_at": end}
        if subject.ad["status"] == "paused":
            yield Reason("paused", "paused.", {})
        if start is not None and search.now < start:
            yield Reason("schedule", f"out of schedule: it starts at {format_time(start)}.", schedule)
        if end is not None and search.now >= end:
            yield Reason("schedule", f"out of schedule: it ended at {format_time(end)}.", schedule)


@compiled
def _refresh(times: np.ndarray, now: int, fresh: np.ndarray, running: np.ndarray) -> tuple[int, int]:
    """Rebuild the words in which an ad was written, began or ended. Return the times when all are right."""
    all_since, all_until = EARLIEST, LATEST
    for word in range(len(running)):
        since, until = fresh[word, 0], fresh[word, 1]
        if not since <= now < until:
            on, since, until = np.int64(0), EARLIEST, LATEST
            for lane in range(WORD):
                slot = np.uint64(word * WORD + lane)
                start, end = times[slot, 0], times[slot, 1]
                on |= np.int64((start <= now) & (now < end)) << lane
                since = max(since, start if start <= now else EARLIEST, end if end <= now else EARLIEST)
                until = min(until, start if start > now else LATEST, end if end > now else LATEST)
            running[word], fresh[word, 0], fresh[word, 1] = on, since, until
        all_since, all_until = max(all_since, since), min(all_until, until)
    return all_since, all_until
