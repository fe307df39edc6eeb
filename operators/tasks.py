"""Slow work that is cut into steps, so that the one owner of the state can answer requests between them.

A task is a generator. Its own code runs on the owner, which may fold the log or answer requests wherever
it yields. `yield None` is such a pause. `yield from elsewhere(work)` also hands `work` to another thread,
so `work` must read nothing that the owner writes.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

T = TypeVar("T")

Task: TypeAlias = Generator[Callable[[], Any] | None, Any, T]


def elsewhere(work: Callable[..., T], *arguments: Any) -> Task[T]:
    """The result of `work(*arguments)`, computed away from the owner. What it raises is raised here."""
    return cast(T, (yield partial(work, *arguments)))


def run_now(task: Task[T]) -> T:
    """Run a whole task in this thread, where nothing is waiting."""
    outcome: Any = None
    error: Exception | None = None
    try:
        while True:
            work = task.throw(error) if error else task.send(outcome)
            try:
                outcome, error = work() if work else None, None
            except Exception as raised:
                error = raised
    except StopIteration as end:
        return cast(T, end.value)
    finally:
        task.close()
