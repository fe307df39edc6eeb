"""Aggregates as users write them: `events.where(...).by(...).count(window="7d")`."""

from dataclasses import dataclass
from typing import Any

from adloom.operators.features.expressions import Expr


@dataclass(frozen=True, eq=False, repr=False)
class Grouped:
    """Events by key. A query reads the group that its own values of the keys name.

    With no `window` an aggregate covers all time. A window's start moves in steps of `hop`. With an
    `offset` it ends that long ago, and its end moves in the same steps.
    """

    conditions: tuple[Any, ...]
    keys: tuple[Any, ...]

    def __repr__(self) -> str:
        return "events.by(...)"

    def count(self, window: str | None = None, *, hop: str | None = None, offset: str | None = None) -> Expr:
        return self._aggregate("count", 1, window, hop, offset)

    def sum(
        self, value: Any, window: str | None = None, *, hop: str | None = None, offset: str | None = None
    ) -> Expr:
        return self._aggregate("sum", value, window, hop, offset)

    def mean(
        self, value: Any, window: str | None = None, *, hop: str | None = None, offset: str | None = None
    ) -> Expr:
        return self._aggregate("mean", value, window, hop, offset)

    def min(
        self, value: Any, window: str | None = None, *, hop: str | None = None, offset: str | None = None
    ) -> Expr:
        return self._aggregate("min", value, window, hop, offset)

    def max(
        self, value: Any, window: str | None = None, *, hop: str | None = None, offset: str | None = None
    ) -> Expr:
        return self._aggregate("max", value, window, hop, offset)

    def stddev(
        self, value: Any, window: str | None = None, *, hop: str | None = None, offset: str | None = None
    ) -> Expr:
        """The sample standard deviation, which is null for fewer than two values."""
        return self._aggregate("stddev", value, window, hop, offset)

    def quantile(
        self,
        value: Any,
        q: float,
        window: str | None = None,
        *,
        hop: str | None = None,
        offset: str | None = None,
    ) -> Expr:
        """The value that a share `q` of them are below, interpolated as NumPy does, to within 0.8%."""
        return self._aggregate("quantile", value, window, hop, offset, q=q)

    def distinct(
        self, value: Any, window: str | None = None, *, hop: str | None = None, offset: str | None = None
    ) -> Expr:
        """How many different values there are: exact up to 1,024, with a standard error of 3.1% beyond."""
        return self._aggregate("distinct", value, window, hop, offset)

    def last(
        self,
        value: Any,
        n: int | None = None,
        *,
        window: str | None = None,
        hop: str | None = None,
        offset: str | None = None,
    ) -> Expr:
        """The newest value, or with `n` a list of the newest n, newest first."""
        return self._aggregate("last", value, window, hop, offset, n=n)

    def first(
        self, value: Any, window: str | None = None, *, hop: str | None = None, offset: str | None = None
    ) -> Expr:
        """The oldest value."""
        return self._aggregate("first", value, window, hop, offset)

    def top(
        self,
        value: Any,
        n: int | None = None,
        *,
        window: str | None = None,
        hop: str | None = None,
        offset: str | None = None,
    ) -> Expr:
        """The most frequent value, or with `n` a list of the n most frequent. Ties go to the newest.

        It is exact while no tile has over 1,024 different values, and counts a sample of one that has.
        """
        return self._aggregate("top", value, window, hop, offset, n=n)

    def time_since_last(
        self, window: str | None = None, *, hop: str | None = None, offset: str | None = None
    ) -> Expr:
        """Milliseconds from the newest event to the query."""
        return self._aggregate("time_since_last", 1, window, hop, offset)

    def decayed_sum(
        self,
        value: Any = 1,
        *,
        half_life: str,
        window: str | None = None,
        hop: str | None = None,
        offset: str | None = None,
    ) -> Expr:
        """The sum of the values, each halved for every `half_life` of its age."""
        return self._aggregate("decayed_sum", value, window, hop, offset, half_life=half_life)

    def _aggregate(
        self, name: str, value: Any, window: str | None, hop: str | None, offset: str | None, **options: Any
    ) -> Expr:
        operands = value, *self.keys, *self.conditions
        options |= {"window": window, "hop": hop, "offset": offset}
        return Expr("aggregate", *operands, name=name, keys=len(self.keys), **options)


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """The events for which every condition so far is true."""

    conditions: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return "events"

    def where(self, condition: Any) -> "Events":
        return Events((*self.conditions, condition))

    def by(self, *keys: Any) -> Grouped:
        """Group by these keys. With none, all events are one group."""
        return Grouped(self.conditions, keys)


events = Events()
