"""Feature definitions: the `@feature` decorator, and the collection of those in a file."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, overload

from adloom.operators.features.expressions import Expr, Place
from adloom.schemas.errors import AdloomError, quoted

_collected: ContextVar[list["Feature"] | None] = ContextVar("features", default=None)


class DefinitionError(AdloomError):
    """A mistake in a definition, with the line to mend once that is known."""

    def __init__(self, problem: str, place: Place | None = None) -> None:
        super().__init__(problem)
        self.place = place


class Feature(Expr):
    """A named expression. Other features can use it, called or not."""

    def __init__(self, source: Any, name: str | None) -> None:
        super().__init__("feature")
        self.name = name if name is not None else getattr(source, "__name__", "")
        self._source = source
        self._outcome: Any = source
        if callable(source) and not isinstance(source, Expr):
            if code := getattr(source, "__code__", None):
                self.place = Place(code.co_filename, code.co_firstlineno)
            # Run now, so that a function made in a loop sees this turn's variables.
            self._run()

    def __call__(self) -> "Feature":
        return self

    def body(self) -> Any:
        """What the definition returned. Raises DefinitionError if it raised."""
        if isinstance(self._outcome, NameError):  # perhaps a feature defined further down the file
            self._run()
        if isinstance(self._outcome, BaseException):
            raise self._explained(self._outcome)
        if self._outcome is None:
            raise DefinitionError("it returns nothing; add a return statement.", self.place)
        return self._outcome

    def _run(self) -> None:
        try:
            self._outcome = self._source()
        except (Exception, SystemExit) as error:
            self._outcome = error

    def _explained(self, error: BaseException) -> DefinitionError:
        lines = [
            line
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename == self.place.file
        ]
        place = Place(self.place.file, lines[-1]) if lines else self.place
        if isinstance(error, AdloomError):
            return DefinitionError(str(error), place)
        if isinstance(error, AttributeError) and repr(error.obj) == "events":
            problem = f"events have no {error.name!r}; group them first, as in events.by(user.id).count()."
            return DefinitionError(problem, place)
        if isinstance(error, AttributeError) and repr(error.obj) == "events.by(...)":
            aggregates = ", ".join(name for name in vars(type(error.obj)) if not name.startswith("_"))
            cure = "put where() before by()" if error.name == "where" else f"use one of {aggregates}"
            return DefinitionError(f"{error.name!r} is not an aggregate; {cure}.", place)
        return DefinitionError(f"it raised {quoted(error, 300)}; mend that line.", place)


@overload
def feature(source: Callable[[], Any] | Expr, /, *, name: str | None = None) -> Feature: ...
@overload
def feature(*, name: str) -> Callable[[Callable[[], Any]], Feature]: ...
def feature(source: Any = None, /, *, name: str | None = None) -> Any:
    """Define a feature: `@feature`, `@feature(name=...)` or `feature(expression, name=...)`."""
    if isinstance(source, str) and name is None:
        raise AdloomError(f"feature() got the text {source!r}; write feature(name={source!r}).")
    if source is None:
        return lambda function: feature(function, name=name)
    defined = Feature(source, name)
    if (found := _collected.get()) is not None:
        found.append(defined)
    return defined


@contextmanager
def collect() -> Iterator[list[Feature]]:
    """Gather every feature that is defined inside the block, in order."""
    found: list[Feature] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)
