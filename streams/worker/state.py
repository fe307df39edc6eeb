"""The engine with the positions and releases that it stands at, and the locks that guard them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.operators.answers import Answer, Stamp
from adloom.operators.engine import Engine
from adloom.operators.stopwatch import Stopwatch
from adloom.schemas.codecs.log import LogBatch
from adloom.schemas.messages import LogPlace, Positions, ReleaseNumbers
from adloom.schemas.requests import CheckedRequest
from adloom.storage.clock import now_ms
from adloom.streams.worker import metrics
from adloom.streams.worker.log import advanced

# Another worker may restore this one's snapshot, and its clock may be behind by this much.
CLOCK_SKEW_MS = 60_000

log = logging.getLogger(__name__)


def fold_into(engine: Engine, batch: LogBatch) -> None:
    engine.fold(batch.kind, batch.table)


class _Locks:
    """A change takes both. A snapshot only keeps changes out, so requests go on while it copies."""

    def __init__(self) -> None:
        self.changing, self.answering = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        self.changing.acquire()
        self.answering.acquire()

    def __exit__(self, *_: object) -> None:
        self.answering.release()
        self.changing.release()


class ServingState:
    """Whoever holds `lock`, or either part of it, sees an engine that has folded exactly `positions`."""

    def __init__(self, engine: Engine, positions: Positions, releases: ReleaseNumbers) -> None:
        self.lock = _Locks()
        self.engine = engine
        self.positions = positions
        self.releases = releases
        self.lag = 0  # records of the log not yet folded
        self._calibration = metrics.LiveCalibration()
        self._stopwatch = Stopwatch(time.perf_counter)
        self._taps: list[deque[LogBatch]] = []
        self._now = 0
        self._folded_since_tidy = False

    def fold(self, batch: LogBatch, live: bool) -> None:
        with self.lock:
            fold_into(self.engine, batch)
            self.positions = advanced(self.positions, batch)
            self._folded_since_tidy = True
            for tap in self._taps:
                tap.append(batch)
        if batch.kind == "events":
            metrics.events_folded.inc(len(batch.table))
            self._calibration.observe(batch.table)
        if live and len(batch.table) and batch.kind != "campaigns":
            delay = metrics.event_delay if batch.kind == "events" else metrics.ad_delay
            delay.observe((now_ms() - pc.min(batch.table["received_at"]).as_py()) / 1000)

    @contextmanager
    def tap(self) -> Iterator[tuple[Positions, deque[LogBatch]]]:
        """The positions now, and a queue that gets every batch folded after them."""
        queue: deque[LogBatch] = deque()
        with self.lock:
            self._taps.append(queue)
            positions = self.positions
        try:
            yield positions, queue
        finally:
            with self.lock:
                self._taps = [tap for tap in self._taps if tap is not queue]

    def has_folded(self, place: LogPlace) -> bool:
        return self.positions.events[place.partition] > place.offset

    def answer(self, requests: Sequence[CheckedRequest]) -> list[Answer]:
        """Never raises: a request that fails gets an `error` result, and the others their ads."""
        try:
            return self._answer(requests)
        except Exception as error:
            if len(requests) > 1:
                return [self.answer([request])[0] for request in requests]
            log.exception("Request %r failed.", requests[0].request_id)
            return [self.refuse(requests[0], "error", f"{type(error).__name__}: {error}")]

    def refuse(
        self, request: CheckedRequest, status: Literal["invalid", "expired", "error"], why: str
    ) -> Answer:
        stamp = Stamp(now_ms(), self.engine.model.version, self.positions, self.releases)
        return stamp.refusal(request, status, why)

    def tidy(self) -> None:
        """Free expired state, and measure what is left."""
        with self.lock:
            engine = self.engine
            # With no broker the lag reads 0 too, so only a fresh batch shows that the log is current.
            engine.evict(self._clock() - CLOCK_SKEW_MS, caught_up=self._folded_since_tidy and self.lag == 0)
            self._folded_since_tidy = False
            sizes = {
                "features": engine.features.nbytes,
                "index": engine.index.nbytes,
                "ledger": engine.ledger.nbytes,
            }
            metrics.ads_indexed.set(len(engine.catalog))
        for part, size in sizes.items():
            metrics.state_bytes.labels(part).set(size)

    def snapshot(self) -> tuple[Positions, dict[str, NDArray[Any]]]:
        with self.lock.changing:
            return self.positions, self.engine.snapshot(self.lock.answering)

    def describe(self) -> dict[str, Any]:
        with self.lock.answering:
            return {
                "positions": self.positions,
                "releases": self.releases,
                "model_version": self.engine.model.version,
                "kernel": self.engine.index.kernel,
                "ads": len(self.engine.catalog),
                "spend": self.engine.ledger.charged_micros(),
            }

    def _answer(self, requests: Sequence[CheckedRequest]) -> list[Answer]:
        with self.lock.answering:
            self.engine.stopwatch = self._stopwatch
            self._stopwatch.start()
            answers = self.engine.answer(requests, self._clock(), self.positions, self.releases)
        for stage, seconds in self._stopwatch.seconds.items():
            for _ in requests:
                metrics.stage_seconds.labels(stage).observe(seconds / len(requests))
        for answer in answers:
            self._calibration.remember(answer.result)
        return answers

    def _clock(self) -> int:
        # Eviction relies on query times that never go back.
        self._now = max(self._now, now_ms())
        return self._now
