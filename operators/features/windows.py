"""The compiler's rule for an aggregate: a node that holds state, and a node that reads a window of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from adloom.operators.features.builder import Builder
from adloom.operators.features.definition import DefinitionError
from adloom.operators.features.graph import Node, ancestry, is_list
from adloom.schemas.attributes import CANDIDATE_PREFIX
from adloom.schemas.errors import AdloomError, quoted
from adloom.schemas.times import parse_duration

MAX_LAST = 1000

# Fields that an event has and a query has not. A query has a time, but `event.timestamp` does not name it.
_EVENT_COLUMNS = frozenset({"type", "value", "position", "event_id"})
_HOPS_MS = [parse_duration(hop) for hop in ("1ms", "1s", "5s", "1m", "5m", "1h", "1d")]

# For each aggregate, the kind of state that it reads and the type of its result.
_AGGREGATES = {
    "count": ("count", "int"),
    "sum": ("sum", "float"),
    "mean": ("sum", "float"),
    "min": ("min", "float"),
    "max": ("max", "float"),
    "stddev": ("moments", "float"),
    "decayed_sum": ("decayed", "float"),
    "distinct": ("distinct", "int"),
    "time_since_last": ("latest", "int"),
    "last": ("last", None),
}


def aggregate(builder: Builder, operands: Sequence[Node], options: Mapping[str, Any]) -> Node:
    name = options["name"]
    value, keys, conditions = operands[0], operands[1 : 1 + options["keys"]], operands[1 + options["keys"] :]
    if any(node.op == "read" for node in ancestry([node.id for node in operands], builder.nodes)):
        raise DefinitionError(f"{name}() takes another aggregate; combine the two outside it, as in a / b.")
    for node in ancestry([node.id for node in operands], builder.nodes):
        if node.op == "input" and node.params[0].startswith(CANDIDATE_PREFIX):
            raise DefinitionError(
                f"{builder.labels[node.id]} is in {name}(), but events have none; use it outside."
            )
    require_query_fields(builder, keys, "cannot be a key", "filter on it with where(...) instead")

    kind, dtype = _AGGREGATES[name]
    window, hop = _window(options)
    key, value, size = builder.key(keys, "by()"), _value(builder, name, value), _size(options)
    state = builder.node("state", "state", _filter(builder, conditions), key, value, params=(kind, hop, size))

    as_list = options.get("n") is not None
    if as_list and is_list(key.dtype):
        raise DefinitionError(f"last(n={size}) by a list would be a list of lists; drop n or the list key.")
    dtype = (dtype or value.dtype) + "[]" * (as_list or is_list(key.dtype))
    time = builder.node("input", "int", params=("timestamp",))
    return builder.node("read", dtype, state, key, time, params=(name, window))


def require_query_fields(builder: Builder, roots: Sequence[Node], problem: str, cure: str) -> None:
    """Refuse nodes that a query could not compute."""
    for node in ancestry([root.id for root in roots], builder.nodes, through_state=False):
        if node.op == "input" and (node.params[0] in _EVENT_COLUMNS or node.params[1:] == ("event",)):
            raise DefinitionError(f"{builder.labels[node.id]} {problem}, since a request has none; {cure}.")


def _filter(builder: Builder, conditions: Sequence[Node]) -> Node:
    for condition in conditions:
        if condition.op == "constant" and condition.dtype == "bool":
            raise DefinitionError(
                f"where() got Python's {builder.describe(condition)}, not a condition on the event; "
                'write one such as event.type == "click" or ~event.value.is_null().'
            )
        if is_list(builder.condition(condition, "where()").dtype):
            raise DefinitionError("where() has a condition for each item of a list; use contains(...).")
    return builder.connect("and", conditions)


def _value(builder: Builder, name: str, value: Node) -> Node:
    if value.dtype not in ("bool", "int", "float", "string"):
        raise DefinitionError(
            f"{name}() needs one value for each event, not {builder.describe(value)}; "
            "to count by the items of a list, make it a key."
        )
    if value.op == "constant" and name not in ("count", "time_since_last", "sum", "decayed_sum"):
        raise DefinitionError(
            f"{name}() got the constant {builder.describe(value)}; pass a field such as ad.id, unquoted."
        )
    return (
        value
        if name in ("count", "time_since_last", "distinct", "last")
        else builder.number(value, f"{name}()")
    )


def _window(options: Mapping[str, Any]) -> tuple[int | None, int | None]:
    if options["window"] is None:
        if options["hop"] is not None:
            raise DefinitionError(f"hop={quoted(options['hop'])} has no window; add one or drop the hop.")
        return None, None
    window = _duration(options, "window")
    if options["hop"] is not None:
        if (hop := _duration(options, "hop")) > window:
            raise DefinitionError(f"hop={quoted(options['hop'])} is longer than the window; shorten it.")
        return window, hop
    return window, max((hop for hop in _HOPS_MS if 12 * hop <= window), default=1)


def _size(options: Mapping[str, Any]) -> int:
    """How many values `last` keeps, or the half-life of a decayed sum."""
    if "half_life" in options:
        return _duration(options, "half_life")
    n = options.get("n")
    if n is not None and (type(n) is not int or not 1 <= n <= MAX_LAST):
        raise DefinitionError(f"n={quoted(n)} is out of range; use a whole number from 1 to {MAX_LAST}.")
    return n or 1


def _duration(options: Mapping[str, Any], name: str) -> int:
    try:
        ms = parse_duration(options[name])
    except AdloomError as error:
        raise DefinitionError(f"the {name} {error}") from None
    if ms == 0:
        raise DefinitionError(f'the {name} {quoted(options[name])} is empty; make it at least "1ms".')
    return ms
