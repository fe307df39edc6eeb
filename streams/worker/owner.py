"""The loop that owns a worker's state. Nothing else reads or writes that state, so nothing takes a lock."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from adloom.operators.tasks import T, Task
from adloom.streams.worker.job import Job

# An HTTP request takes this many turns of the event loop from its socket to the queue. With fewer between
# two batches, it would wait out several before its deadline is even known.
_LOOP_TURNS = 4


class Backlog(Protocol):
    """The requests that wait for the owner."""

    def __len__(self) -> int: ...

    def admit(self, job: Job) -> None: ...

    def answer_batch(self) -> None: ...


@dataclass(eq=False)
class _Running:
    """A task that is ready for its next step."""

    task: Task[Any]
    result: asyncio.Future[Any]
    alone: bool
    handed_off: asyncio.Future[Any] | None = None  # its finished work, whose outcome that step receives


Message = Job | _Running


class Owner:
    """Takes turns: empty the queue, give one step to one task, then answer one batch of requests.

    So a request waits for at most one step of slow work, and no flood of requests stops the log's folds.
    While no request waits, `spare` may give a short step that comes before any task's.
    """

    def __init__(
        self,
        queue: asyncio.Queue[Message],
        requests: Backlog,
        spare: Callable[[], Callable[[], None] | None] = lambda: None,
    ) -> None:
        self.submitted = 0  # the places of all jobs
        self.queued = 0  # the jobs that it has not looked at yet
        self._queue, self._requests, self._spare = queue, requests, spare
        self._ready: deque[_Running] = deque()
        self._alone: _Running | None = None

    def submit(self, *jobs: Job) -> None:
        for job in jobs:
            self.submitted, self.queued = self.submitted + job.receipt.places, self.queued + 1
            self._queue.put_nowait(job)

    def start(self, task: Task[T], alone: bool = False) -> asyncio.Future[T]:
        """Run a task. While one runs `alone`, requests are answered and every other task waits."""
        running = _Running(task, asyncio.get_running_loop().create_future(), alone)
        self._queue.put_nowait(running)
        return running.result

    def wake(self) -> None:
        """Take a turn, in which to ask `spare` again."""
        self.start(_nothing())

    async def work(self, first: Message) -> None:
        """Take turns from a message of the queue on, until there is nothing left to do."""
        self._sort(first)
        while True:
            while not self._queue.empty():
                self._sort(self._queue.get_nowait())
            if not self._requests and (step := self._spare()):
                step()
            elif running := self._next_task():
                self._step(running)
            elif not self._requests:
                return
            if self._requests:
                self._requests.answer_batch()
            # Replies leave and requests arrive here.
            for _ in range(_LOOP_TURNS if self._requests or self._ready or self._spare() else 1):
                await asyncio.sleep(0)

    def _sort(self, message: Message) -> None:
        if isinstance(message, Job):
            self.queued -= 1
            self._requests.admit(message)
        else:
            self._ready.append(message)

    def _next_task(self) -> _Running | None:
        for running in self._ready:
            if self._alone in (None, running):
                self._ready.remove(running)
                return running
        return None

    def _step(self, running: _Running) -> None:
        task, done, running.handed_off = running.task, running.handed_off, None
        self._alone = None
        if running.result.cancelled():
            task.close()
            return
        try:
            error = done.exception() if done else None
            work = task.throw(error) if error else task.send(done.result() if done else None)
        except StopIteration as end:
            running.result.set_result(end.value)
        except Exception as failure:
            running.result.set_exception(failure)
        else:
            self._alone = running if running.alone else None
            if work is None:
                self._ready.append(running)
            else:
                handed_off = asyncio.get_running_loop().run_in_executor(None, work)
                handed_off.add_done_callback(partial(self._resume, running))

    def _resume(self, running: _Running, handed_off: asyncio.Future[Any]) -> None:
        running.handed_off = handed_off
        self._queue.put_nowait(running)


def _nothing() -> Task[None]:
    yield from ()
