"""Scoring answered requests with the model in shadow, in time that no request wants."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from adloom.operators.answers import Answer
from adloom.schemas.messages import Result
from adloom.schemas.requests import CheckedRequest
from adloom.storage.shadow_scores import ScoreWriter
from adloom.streams.worker import metrics
from adloom.streams.worker.job import Job
from adloom.streams.worker.replica import Replica

_MOST_WAITING = 256  # requests
_MOST_UNWRITTEN = 65_536  # ads

log = logging.getLogger(__name__)

Row = tuple[Any, ...]


class ShadowQueue:
    """The requests that wait for the shadow. One is dropped once the log has been folded past it.

    Later features could hold the very click that the shadow is to predict.
    """

    def __init__(self, replica: Replica, writer: ScoreWriter) -> None:
        self._replica, self._writer = replica, writer
        self._waiting: deque[tuple[CheckedRequest, Result]] = deque()
        self._rows: list[Row] = []
        self._writing = asyncio.Lock()
        self._failed_release = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, jobs: Sequence[Job], answers: Sequence[Answer]) -> None:
        if self._replica.shadow is None:
            return
        live = self._replica.state.model.version
        for job, (result, *_) in zip(jobs, answers, strict=True):
            if result.ads and result.model_version == live and not (job.request.test or result.degraded):
                request = erased.checked(job.request) if (erased := self._replica.erased) else job.request
                self._waiting.append((request, result))
        while len(self._waiting) > _MOST_WAITING:
            self._waiting.popleft()
            metrics.shadowed["dropped"].inc()

    def score_next(self) -> None:
        replica, state, shadow = self._replica, self._replica.state, self._replica.shadow
        while self._waiting:
            request, result = self._waiting.popleft()
            is_current = result.positions is replica.positions and len(self._rows) < _MOST_UNWRITTEN
            if shadow and is_current and state.holds(shadow.graphs):
                break
            metrics.shadowed["dropped"].inc()
        else:
            return
        try:
            p_click, p_conversion = shadow.score(state, request, result)
        except Exception:
            metrics.shadowed["failed"].inc()
            if self._failed_release != replica.shadow_number:
                self._failed_release = replica.shadow_number
                log.exception("The shadow failed on request %r.", request.request_id)
            return
        shared = replica.shadow_number, shadow.ranker.version, result.request_id, result.timestamp
        for ad, *scores in zip(result.ads, p_click.tolist(), p_conversion.tolist(), strict=True):
            self._rows.append((*shared, ad.ad_id, *scores))
        metrics.shadowed["scored"].inc()

    async def flush(self) -> None:
        """Write the scores so far. What cannot be written waits for the next time."""
        async with self._writing:
            for rows in [list(run) for _, run in groupby(self._rows, itemgetter(0))]:
                try:
                    await asyncio.to_thread(self._writer.write, rows)
                except OSError as error:
                    metrics.shadow_write_failures.inc()
                    log.warning("The shadow's scores cannot be written to data_dir: %s", error)
                    return
                del self._rows[: len(rows)]
