"""Which waiting requests are answered next, and which are refused because they cannot be on time."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median

from adloom.models.interface import MAX_BATCH
from adloom.operators.answers import Answer
from adloom.schemas.settings.worker import WorkerSettings
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.streams.worker import metrics
from adloom.streams.worker.job import Job
from adloom.streams.worker.publisher import Publisher
from adloom.streams.worker.replica import Replica

# A wait is only an estimate, and an answer that comes late has cost as much as one on time.
_MARGIN = 1.25
_MOST_ASIDE, _ASIDE_BYTES = 4096, 4096


class Scheduler:
    """The requests that wait for the owner, first come first served."""

    def __init__(
        self,
        settings: WorkerSettings,
        replica: Replica,
        publisher: Publisher,
        on_answered: Callable[[Sequence[Job], Sequence[Answer]], None] = lambda *_: None,
    ) -> None:
        self._deadline, self._deadline_ms = settings.deadline, parse_duration(settings.deadline)
        self._replica, self._publisher, self._on_answered = replica, publisher, on_answered
        self.aside = 0  # held requests that take no place, so that they delay no others
        self._waiting: deque[Job] = deque()
        self._held: list[Job] = []  # until the log is folded as far as their `after`
        # What one request added to the wait, in recent batches. Their median ignores a single stall.
        self._costs_ms: deque[float] = deque(maxlen=15)
        self._cost_ms = 0.0
        self._busy_since: float | None = None
        self._last_batch = 0  # its size, while the queue has not emptied since

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def awaits_log(self) -> bool:
        return bool(self._held)

    def admit(self, job: Job) -> None:
        request, replica = job.request, self._replica
        if request.error:
            self._publisher.publish(job, replica.refuse(request, "invalid", request.error))
        elif request.after and request.after.partition >= len(replica.positions.events):
            why = f"`after` names partition {request.after.partition}, which the log does not have."
            self._publisher.publish(job, replica.refuse(request, "invalid", why))
        elif refusal := self.refusal(job):
            self._turn_away(job, refusal)
        elif not request.after or replica.has_folded(request.after):
            self._waiting.append(job)
        else:
            self._held.append(job)
            if self.aside < _MOST_ASIDE and job.receipt.size <= _ASIDE_BYTES:
                self.aside, job.receipt.is_aside = self.aside + 1, True

    def refusal(self, job: Job, unseen: int = 0) -> Answer | None:
        """The answer to a request that cannot be on time behind those that wait, and `unseen` more."""
        # It may have spent a batch in its socket, and its own batch ends together.
        return self._refusal(job, now_ms(), _MARGIN * (len(self._waiting) + unseen) + 2 * self._last_batch)

    def release_held(self) -> None:
        """Look again at the requests that wait for the log. Call it after folds, and as time passes."""
        held, self._held, self.aside = self._held, [], 0
        for job in held:
            job.receipt.is_aside = False
            self.admit(job)

    def answer_batch(self) -> None:
        """Requests that are already waiting share the stages. None waits for a batch to fill."""
        began, now = self._busy_since or time.perf_counter(), now_ms()
        batch: list[Job] = []
        while self._waiting and len(batch) < MAX_BATCH:
            # A batch ends together, so it takes no more requests than its most hurried one has time for.
            if batch and (len(batch) + 1) * self._cost_ms > min(self._left_ms(job, now) for job in batch):
                break
            if refusal := self._refusal(job := self._waiting.popleft(), now, len(batch)):
                self._turn_away(job, refusal)
            else:
                batch.append(job)
        if batch:
            answers = self._replica.answer([job.request for job in batch])
            for job, answer in zip(batch, answers, strict=True):
                self._publisher.publish(job, answer)
            self._on_answered(batch, answers)
            self._costs_ms.append((time.perf_counter() - began) * 1000 / len(batch))
            self._cost_ms = median(self._costs_ms)
        # With a queue, the time between batches is part of the wait: it goes on folds, HTTP and refusals.
        self._busy_since = time.perf_counter() if self._waiting else None
        self._last_batch = len(batch) if self._waiting else 0

    def _turn_away(self, job: Job, refusal: Answer) -> None:
        job.receipt.is_refused = True
        if job.wanted_until is None:
            self._publisher.publish(job, refusal)
        else:
            self._publisher.hand_back(job, refusal)

    def _refusal(self, job: Job, now: int, ahead: float) -> Answer | None:
        """None if it has time for so many requests before it.

        Its own cost is left out: were every request refused for that, the estimate could never fall.
        """
        left_ms = self._left_ms(job, now)
        if left_ms > ahead * self._cost_ms:
            return None
        allowed_ms = job.request.allowed_ms(self._deadline_ms)
        is_own = allowed_ms < self._deadline_ms
        limit = f"its timeout_ms ({allowed_ms:g})" if is_own else f"worker.deadline ({self._deadline})"
        if left_ms <= 0:
            reason, why = "deadline", f"the request waited longer than {limit}."
        else:
            reason, why = "overload", f"the worker has too many requests to answer this one within {limit}."
        metrics.refusals[reason].inc()
        return self._replica.refuse(job.request, "expired", why)

    def _left_ms(self, job: Job, now: int) -> float:
        due = job.arrived_at + job.request.allowed_ms(self._deadline_ms)
        return (due if job.wanted_until is None else min(due, job.wanted_until)) - now
