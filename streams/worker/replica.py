"""A worker's copy of the state, with the positions and releases that it stands at."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.operators.answers import Answer, Refusal, Stamp
from adloom.operators.digests import digest_columns
from adloom.operators.index.device import fault_of
from adloom.operators.index.sampling import Lottery
from adloom.operators.pipeline import answer
from adloom.operators.rivals import warm_rivals
from adloom.operators.shadow import Shadow
from adloom.operators.state import State
from adloom.operators.stopwatch import Stopwatch
from adloom.operators.tasks import Task
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.codecs.log import LogBatch
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.errors import AdloomError
from adloom.schemas.mentions import anonymized
from adloom.schemas.messages import LogPlace, Positions, ReleaseNumbers, WorkerState
from adloom.schemas.requests import CheckedRequest, check_request, degraded
from adloom.schemas.tables import event_schema, without_tests
from adloom.schemas.times import format_time
from adloom.storage.clock import CLOCK_SKEW_MS, now_ms
from adloom.storage.erasures import scrubbed
from adloom.streams.worker import metrics
from adloom.streams.worker.log import Merged

_MOST_UNSETTLED = 4096  # ads, so that the next request has little to catch up on

log = logging.getLogger(__name__)


def _rehearse_folds(state: State) -> None:
    """Fold made-up ads into a spare state, since a worker that starts empty has not written an index yet."""
    spare, decoder = State(state.settings, model=state.model), Decoder(state.settings.attributes)
    for status in ("active", "active", "deleted"):
        spare.fold_ads(
            decoder.decode("ads", [{"ad_id": "a", "campaign_id": "c", "status": status}], now_ms()).table
        )
        spare.settle()


def fold_into(state: State, batch: LogBatch | Merged) -> None:
    state.fold(batch.kind, batch.table)


class Replica:
    """Between two of the owner's steps, `state` has folded exactly `positions`."""

    def __init__(
        self,
        state: State,
        positions: Positions,
        releases: ReleaseNumbers,
        shadow: Shadow | None = None,
        shadow_number: int = 0,
    ) -> None:
        self.state = state
        self.positions = positions
        self.releases = releases
        self.shadow, self.shadow_number = shadow, shadow_number
        self.erased: ErasedUsers | None = None  # who are neither folded nor served as themselves
        self.clean_of = 0  # how many of their erasures the state has been purged of
        self.lag = 0  # records of the log not yet folded
        self.failure: AdloomError | None = None  # why it can answer no more
        self._stopwatch = Stopwatch(time.perf_counter)
        self._taps: list[deque[Merged]] = []
        self._now = 0
        self._log_time = 0  # the newest Kafka timestamp among the last events folded
        self._folded_since_tidy = False

    def digest_columns(self) -> frozenset[str] | None:
        """What a digest must hold to be folded now. A tap takes none. Another thread may ask."""
        return None if self._taps else digest_columns(self.state.features.plan)

    def can_fold(self, batch: Merged) -> bool:
        """A digest may have been read before a release that needs more."""
        if batch.sales is None:
            return True
        columns, declared = self.digest_columns(), event_schema(self.state.settings.attributes).names
        return columns is not None and columns.intersection(declared).issubset(batch.table.schema.names)

    def fold(self, batch: Merged, live: bool) -> None:
        if self.erased:
            batch = batch._replace(table=scrubbed(batch.kind, batch.table, self.erased))
        if (sales := batch.sales) is None:
            fold_into(self.state, batch)
        else:
            self.state.fold_digest(batch.table, sales.without(self.erased) if self.erased else sales)
        self.positions = batch.advance(self.positions)
        self._folded_since_tidy = True
        for tap in self._taps:
            tap.append(batch)
        if batch.kind == "events":
            metrics.events_folded.inc(len(batch.table))
            if sales is None:
                metrics.calibration.observe(without_tests(batch.table), self.state.shard)
            else:
                metrics.events_digested.inc(len(batch.table))
            self._log_time = pc.max(batch.table["received_at"]).as_py() or self._log_time
        if live and len(batch.table) and batch.kind != "campaigns":
            delay = metrics.event_delay if batch.kind == "events" else metrics.ad_delay
            delay.observe((now_ms() - pc.min(batch.table["received_at"]).as_py()) / 1000)
        if live and self.state.unsettled > _MOST_UNSETTLED:
            self.state.settle(self._clock())

    def suppress(self, erased: ErasedUsers) -> None:
        """Stop using these users at once. Purging the state of them takes longer."""
        self.erased = erased
        self.state.ledger.use_stand_ins(erased)

    @property
    def is_clean(self) -> bool:
        return self.erased is None or self.erased.count == self.clean_of

    @contextmanager
    def tap(self) -> Iterator[deque[Merged]]:
        """A queue that gets every batch that is folded from now on."""
        queue: deque[Merged] = deque()
        self._taps.append(queue)
        try:
            yield queue
        finally:
            self._taps = [tap for tap in self._taps if tap is not queue]

    def has_folded(self, place: LogPlace) -> bool:
        return self.positions.events[place.partition] > place.offset

    def answer(self, requests: Sequence[CheckedRequest]) -> list[Answer]:
        """Never raises: a request that fails gets an `error` result, and the others their ads."""
        try:
            return self._answer(list(map(self.erased.checked, requests)) if self.erased else requests)
        except Exception as error:
            if len(requests) > 1:
                return [self.answer([request])[0] for request in requests]
            log.exception("Request %r failed.", requests[0].request_id)
            if fault := fault_of(self.state.index.device):
                self.failure = AdloomError(
                    f'The GPU has failed ({fault}). Start the worker again, or set device = "cpu".'
                )
            return [self.refuse(requests[0], "error", f"{type(error).__name__}: {error}")]

    def refuse(self, request: CheckedRequest, status: Refusal, why: str) -> Answer:
        stamp = Stamp(now_ms(), self.positions, self.releases)
        if self.erased and request.user_id and request.user_id in self.erased:
            why, request = anonymized(why, request.user_id), self.erased.checked(request)
        return stamp.refusal(request, self.state.model.version, status, why)

    def warm(self) -> None:
        """Load or compile every kernel now, so that no request waits for that."""
        state, settings = self.state, self.state.settings
        _rehearse_folds(state)
        state.features.warm()
        state.settle(self._clock())
        for index in state.indexes:
            index.warm()
        state.ledger.warm()
        warm_rivals(state.catalog)
        Lottery.warm()
        fields = {"user_id": "warm-up", "debug": True}
        request = check_request(fields, "warm-up", settings.attributes, settings.retrieval.k)
        answer(state, [request], Stamp(now_ms()))

    @property
    def safe_horizon(self) -> int:
        """The time before which no query will come, here or on a worker that restores this one's snapshot.

        What is evicted is gone, so this clock alone is not enough: the events' own must have got there too.
        """
        return min(self._clock(), self._log_time) - CLOCK_SKEW_MS

    @property
    def is_ahead(self) -> bool:
        """Whether the state was built by a clock that has been set back since, and so lacks the present."""
        return self.state.features.horizon > now_ms()

    def tidy(self) -> Task[None]:
        """Free expired state, and measure what is left."""
        # With no broker the lag reads 0 too, so only a fresh batch shows that the log is current.
        caught_up, self._folded_since_tidy = self._folded_since_tidy and self.lag == 0, False
        yield from self.state.evicting(self.safe_horizon, caught_up)
        state = self.state
        metrics.ads_indexed.set(len(state.catalog))
        metrics.state_bytes.labels("features").set(state.features.nbytes)
        metrics.state_bytes.labels("index").set(sum(index.nbytes for index in state.indexes))
        metrics.state_bytes.labels("ledger").set(state.ledger.nbytes)
        metrics.user_state_bytes.set(state.features.personal_nbytes + state.ledger.caps.personal_nbytes)
        metrics.exploration_share.set(state.settings.exploration.share)
        metrics.measure_delivery(state.ledger.campaigns, self._clock())

    def maintain(self) -> Task[None]:
        """Count what the indexes have read, and do the background work that they are due."""
        self.state.settle(self._clock())
        for index in self.state.indexes:
            searched, read = index.take_counts()
            metrics.ads_searched.inc(searched)
            metrics.ads_read.inc(read)
            yield from index.maintenance() or ()

    def snapshot(self) -> Task[tuple[Positions, dict[str, NDArray[Any]]]]:
        """It must run alone."""
        return self.positions, (yield from self.state.snapshot())

    def describe(self) -> WorkerState:
        state = self.state
        held = state.model.version, state.index.kernel, len(state.catalog), state.ledger.charged_micros()
        return WorkerState(self.positions, self.releases, *held)

    def _answer(self, requests: Sequence[CheckedRequest]) -> list[Answer]:
        self._stopwatch.start()
        if (shard := self.state.shard).of > 1:
            requests = [each if shard.holds(each.user_id) else degraded(each) for each in requests]
        stamp = Stamp(self._clock(), self.positions, self.releases)
        self.state.settle(stamp.now)
        answers = answer(self.state, requests, stamp, self._stopwatch)
        metrics.count_stages(self._stopwatch.seconds, len(requests))
        return answers

    def _clock(self) -> int:
        """The time of a query. It stands still over a small step back, and follows a correction."""
        now = max(now_ms(), self.state.features.horizon)
        if now < self._now - CLOCK_SKEW_MS:
            log.warning("This machine's clock was set back from %s.", format_time(self._now))
            self._now = now
        self._now = max(self._now, now)
        return self._now
