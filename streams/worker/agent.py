"""The faust agent that answers requests, and the delivery of its results."""

import asyncio
import logging
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import faust
import msgspec
from aiokafka.errors import MessageSizeTooLargeError, TopicAuthorizationFailedError

from adloom.operators.answers import Answer
from adloom.schemas.errors import AdloomError
from adloom.schemas.requests import CheckedRequest
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.streams.kafka.config import MAX_RECORD_BYTES
from adloom.streams.kafka.topics import Topics
from adloom.streams.worker import metrics
from adloom.streams.worker.feed import Job
from adloom.streams.worker.state import ServingState

# Requests that are already waiting share one pass over the index, up to this many.
_MAX_SHARED = 16
_HOPELESS = (MessageSizeTooLargeError, TopicAuthorizationFailedError)
# Only `debug` over very many features comes near it.
_MAX_RESULT_BYTES = MAX_RECORD_BYTES - (1 << 20)

log = logging.getLogger(__name__)


class RequestAgent:
    """Lives on the event loop. Scoring runs in one other thread, so HTTP and delivery never wait for it."""

    state: ServingState  # set before the first job

    def __init__(self, app: faust.App, settings: Settings) -> None:
        self.pending = 0
        self.failure: BaseException | None = None  # why some request can never be answered
        self._app = app
        self._topics = Topics.of(settings.kafka)
        self._deadline = settings.worker.deadline
        self._deadline_ms = parse_duration(self._deadline)
        self._scorer = ThreadPoolExecutor(1, "scorer")
        self._tasks: set[asyncio.Task[None]] = set()
        self._failing: set[str] = set()
        self._channel: Any = app.channel(maxsize=4 * settings.worker.max_pending)
        app.agent(self._channel, name="answer")(self._answer_requests)
        metrics.pending.set_function(lambda: self.pending)

    def submit(self, job: Job) -> None:
        self.pending += 1
        self._spawn(self._admit(job))

    async def drain(self, timeout_s: float) -> None:
        until = self._app.loop.time() + timeout_s
        while self.pending and not self.failure and self._app.loop.time() < until:
            await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()

    async def _admit(self, job: Job) -> None:
        request, state = job.request, self.state
        if request.after is not None:
            if request.after.partition >= len(state.positions.events):
                why = f"`after` names partition {request.after.partition}, which the log does not have."
                self._finish(job, state.refuse(request, "invalid", why))
                return
            while not state.has_folded(request.after) and not self._is_late(job):
                await asyncio.sleep(0.002)
        await self._channel.put(job)

    async def _answer_requests(self, stream: Any) -> None:
        try:
            await self._answer_in_groups(stream)
        except Exception as error:  # faust would start the agent again, without the jobs that it held
            self.failure = error

    async def _answer_in_groups(self, stream: Any) -> None:
        jobs: list[Job] = []
        async for job in stream:
            jobs.append(job)
            if len(jobs) < _MAX_SHARED and not stream.channel.empty():
                continue
            answers = await self._app.loop.run_in_executor(self._scorer, self._score, jobs)
            for done, answer in zip(jobs, answers, strict=True):
                self._finish(done, answer)
            jobs = []

    def _score(self, jobs: list[Job]) -> list[Answer]:
        late = [job.request.error is None and self._is_late(job) for job in jobs]
        timely = [job.request for job, is_late in zip(jobs, late, strict=True) if not is_late]
        answers = iter(self.state.answer(timely) if timely else ())
        why = f"the request waited longer than worker.deadline ({self._deadline})."
        return [
            self.state.refuse(job.request, "expired", why) if is_late else next(answers)
            for job, is_late in zip(jobs, late, strict=True)
        ]

    def _is_late(self, job: Job) -> bool:
        return now_ms() - job.arrived_at > self._deadline_ms

    def _finish(self, job: Job, answer: Answer) -> None:
        latency_ms = answer.result.latency_ms = now_ms() - job.arrived_at
        result = msgspec.json.encode(answer.result)
        if len(result) > _MAX_RESULT_BYTES:
            answer = self._too_large(job.request)
            result = msgspec.json.encode(answer.result)
        metrics.request_seconds.observe(latency_ms / 1000)
        metrics.count_result(answer.result, job.request.slots)
        if job.on_result:
            job.on_result(answer.result.status, result)
        self._spawn(self._deliver(job, result, answer))

    def _too_large(self, request: CheckedRequest) -> Answer:
        why = f"the result is over {_MAX_RESULT_BYTES >> 20} MB; ask for fewer slots with `debug`."
        return self.state.refuse(request, "error", why)

    async def _deliver(self, job: Job, result: bytes, answer: Answer) -> None:
        key, topics = job.request.request_id.encode(), self._topics
        messages = {topics.results: result}
        for topic, message in (
            (topics.retrievals, answer.retrieval),
            (topics.served_features, answer.served),
        ):
            if message is not None and len(value := msgspec.json.encode(message)) <= _MAX_RESULT_BYTES:
                messages[topic] = value
        await asyncio.gather(*(self._send(topic, key, value) for topic, value in messages.items()))
        self.pending -= 1
        job.delivered.set()

    async def _send(self, topic: str, key: bytes, value: bytes) -> None:
        while True:
            try:
                await self._app.producer.send_and_wait(topic, key, value, None, None, None)
            except Exception as error:
                metrics.delivery_failures.inc()
                if isinstance(cause := error.__cause__ or error, _HOPELESS):
                    self.failure = AdloomError(
                        f"Kafka refuses messages for {topic} ({type(cause).__name__}): "
                        "run `adloom status` to see what to mend."
                    )
                elif topic not in self._failing:
                    log.warning("Delivery to %s fails and is tried until it works: %r", topic, error)
                self._failing.add(topic)
                await asyncio.sleep(1)
            else:
                self._failing.discard(topic)
                return

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._app.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
