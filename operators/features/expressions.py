"""Expressions as users write them.

They only record what was written and where. Every check waits for the compiler, so that a mistake in a shared
expression fails the features that use it and not the whole file.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from adloom.schemas.errors import AdloomError


class Place(NamedTuple):
    """A source location."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller() -> Place:
    """The nearest line of the stack that is outside this package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


def _binary(op: str, swapped: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def apply(self: "Expr", other: Any) -> "Expr":
        return Expr(op, other, self) if swapped else Expr(op, self, other)

    return apply


def _listed(values: Any) -> Any:
    """A copy, so that a list changed later by a loop does not change the feature."""
    is_collection = isinstance(values, Iterable) and not isinstance(values, Expr | str | bytes)
    return list(values) if is_collection else values


class Expr:
    """A value computed for an event or a query. Null in gives null out, as in SQL."""

    __array_ufunc__ = None  # so that `numpy_number * expression` is ours

    def __init__(self, op: str, *operands: Any, **options: Any) -> None:
        self.op, self.operands, self.options, self.place = op, operands, options, caller()

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("modulo"), _binary("modulo", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> "Expr":  # type: ignore[override]
        return Expr("equal", self, other)

    def __ne__(self, other: object) -> "Expr":  # type: ignore[override]
        return ~Expr("equal", self, other)

    def __invert__(self) -> "Expr":
        return Expr("not", self)

    def __neg__(self) -> "Expr":
        return Expr("subtract", 0, self)

    def __abs__(self) -> "Expr":
        return Expr("greatest", self, -self)

    def __bool__(self) -> NoReturn:
        raise AdloomError(
            "Python's and, or, not, in and if cannot look into an expression; "
            "write (a) & (b), (a) | (b), ~(a), is_in(...) or when(...), with each comparison in parentheses."
        )

    def __iter__(self) -> NoReturn:
        raise AdloomError("Python cannot look into an expression; use contains(...) or is_in(...).")

    def __getitem__(self, place: Any) -> "Expr":
        """A list's item, counted from 0 or back from -1. It is null past either end."""
        return Expr("item", place, self)

    def index(self, value: Any) -> "Expr":
        """Where a list first holds the value, counted from 0, or null."""
        return Expr("index", value, self)

    def words(self) -> "Expr":
        """A text's distinct stemmed words, in order."""
        return Expr("words", self)

    def is_in(self, values: "Iterable[Any] | Expr") -> "Expr":
        """Whether the value is one of `values`. A list matches when any of its items does."""
        return Expr("contains", _listed(values), self)

    def contains(self, value: Any) -> "Expr":
        """Whether this list holds the value, or any item of another list."""
        return Expr("contains", self, value)

    def is_null(self) -> "Expr":
        return Expr("is_null", self)

    def fill_null(self, value: Any) -> "Expr":
        return Expr("fill_null", self, value)

    def log1p(self) -> "Expr":
        return Expr("log1p", self)

    def clip(self, low: Any = None, high: Any = None) -> "Expr":
        """The value, kept between the bounds. None leaves a side open."""
        raised = self if low is None else Expr("greatest", self, low)
        return raised if high is None else Expr("least", raised, high)

    def bucketize(self, boundaries: Iterable[float]) -> "Expr":
        """How many of the ascending `boundaries` are at most the value."""
        return Expr("bucketize", self, _listed(boundaries))

    def length(self) -> "Expr":
        """The number of items in a list, or of distinct words in a text."""
        return Expr("length", self)

    def sum(self) -> "Expr":
        """The sum of a list's items. Like `mean`, `min` and `max`, it skips nulls."""
        return Expr("list_sum", self)

    def mean(self) -> "Expr":
        return Expr("list_mean", self)

    def min(self) -> "Expr":
        return Expr("list_min", self)

    def max(self) -> "Expr":
        return Expr("list_max", self)


class Fields:
    """The fields of `ad`, `user`, `context`, `event` or `candidate`, as `ad.category` or `ad["category"]`."""

    def __init__(self, owner: str) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Expr:
        return Expr("field", owner=self._owner, name=name)

    def __getattr__(self, name: str) -> Expr:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> NoReturn:
        raise AdloomError(f"{self!r} is not a list; name one of its fields.")

    def __repr__(self) -> str:
        return self._owner


ad, context, event, user = Fields("ad"), Fields("context"), Fields("event"), Fields("user")
candidate = Fields("candidate")
query = Expr("query")


def when(condition: Expr, then: Any, otherwise: Any = None) -> Expr:
    """`then` where the condition is true, and `otherwise` where it is false or null."""
    return Expr("when", condition, then, otherwise)


def log1p(value: Any) -> Expr:
    """log(1 + value), which is null from -1 down."""
    return Expr("log1p", value)


def overlap(first: Any, second: Any) -> Expr:
    """How many distinct words two texts share, or how many distinct items two lists do."""
    return Expr("overlap", _listed(first), _listed(second))


def cross(*values: Any, buckets: int = 1 << 20) -> Expr:
    """The values hashed together into a category from 0 to `buckets` - 1."""
    return Expr("cross", *values, buckets=buckets)


def hour(timezone: str = "UTC") -> Expr:
    """The hour, 0 to 23, of the query; inside an aggregate, of the event."""
    return Expr("hour", timezone=timezone)


def weekday(timezone: str = "UTC") -> Expr:
    """The day, Monday 0 to Sunday 6, of the query; inside an aggregate, of the event."""
    return Expr("weekday", timezone=timezone)
