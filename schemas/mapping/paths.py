"""A path names a value inside a row: `page.country`, or `items.0.id` for a list's first item."""

from functools import lru_cache
from typing import Any

Route = tuple[str, ...]

_ABSENT = object()


@lru_cache(maxsize=4096)
def routes(path: str) -> tuple[Route, ...]:
    """The sequences of keys that a path can mean, best first, since its last key may itself hold dots."""
    return tuple(tuple(path.split(".", cuts)) for cuts in range(path.count(".") + 1))


def follow(row: Any, path: str) -> Any:
    """The value at the first of the path's routes that the row has, or None."""
    for route in routes(path):
        value = row
        for key in route:
            value = _step(value, key)
        if value is not _ABSENT:
            return value
    return None


def replaced(row: Any, path: str, value: Any) -> Any:
    """A copy of the row with another value at a path through objects, if it has that path."""
    if not isinstance(row, dict):
        return row
    if path in row:
        return row | {path: value}
    outer, _, inner = path.partition(".")
    return row | {outer: replaced(row[outer], inner, value)} if outer in row else row


def pointer(route: Route) -> str:
    """A route as a JSON Pointer."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in route)


def list_index(key: str) -> int | None:
    """The item of a list that a key names, if any."""
    return int(key) if key.isdecimal() and key == str(int(key)) else None


def _step(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return value.get(key, _ABSENT)
    if isinstance(value, list) and (index := list_index(key)) is not None and index < len(value):
        return value[index]
    return _ABSENT
