"""The compiler's rule for an aggregate: a node that holds state, and a node that reads a window of it."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from adloom.operators.features.builder import Builder
from adloom.operators.features.definition import DefinitionError
from adloom.operators.features.graph import MAX_ITEMS, SELECTIONS, Node, ancestry, is_list
from adloom.schemas.attributes import CANDIDATE_PREFIX
from adloom.schemas.errors import AdloomError, quoted
from adloom.schemas.times import parse_duration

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
    "quantile": ("histogram", "float"),
    "last": ("last", None),
    "first": ("first", None),
    "top": ("frequent", None),
}
# With an offset, these need state for each tile, since newer events must not displace the window's.
_TILED = {"distinct": "hashes", "last": "newest", "time_since_last": "max"}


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
    key, value = builder.key(keys, "by()"), _value(builder, name, value)
    n, offset = _n(options), _offset(options)
    if offset:
        kind = _TILED.get(name, kind)
        if name == "time_since_last":
            value = builder.number(builder.node("input", "int", params=("timestamp", "event")), name)
    # What only the read needs stays out of the state, which all its reads then share.
    argument = _q(options) if name == "quantile" else n if name == "top" else None
    size = _duration(options, "half_life") if name == "decayed_sum" else n if n and name == "last" else 1
    state = builder.node("state", "state", _filter(builder, conditions), key, value, params=(kind, hop, size))

    if n and is_list(key.dtype):
        raise DefinitionError(f"{name}(n={n}) by a list would be a list of lists; drop n or the list key.")
    dtype = (dtype or value.dtype) + "[]" * bool(n or is_list(key.dtype))
    time = builder.node("input", "int", params=("timestamp",))
    more = (offset, argument) if offset or argument is not None else ()
    return builder.node("read", dtype, state, key, time, params=(name, window, *more))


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
        if name in ("count", "time_since_last", "distinct", *SELECTIONS)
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


def _offset(options: Mapping[str, Any]) -> int:
    if options["offset"] is None:
        return 0
    if options["window"] is None:
        raise DefinitionError(
            f"offset={quoted(options['offset'])} has no window; add one or drop the offset."
        )
    return _duration(options, "offset")


def _n(options: Mapping[str, Any]) -> int | None:
    n = options.get("n")
    if n is not None and (type(n) is not int or not 1 <= n <= MAX_ITEMS):
        raise DefinitionError(f"n={quoted(n)} is out of range; use a whole number from 1 to {MAX_ITEMS}.")
    return n


def _q(options: Mapping[str, Any]) -> float:
    q = options["q"]
    if isinstance(q, bool) or not isinstance(q, Real) or q < 0 or not q <= 1:
        raise DefinitionError(f"q={quoted(q)} is out of range; use a number from 0 to 1, such as 0.95.")
    return abs(float(q))


def _duration(options: Mapping[str, Any], name: str) -> int:
    try:
        ms = parse_duration(options[name])
    except AdloomError as error:
        raise DefinitionError(f"the {name} {error}") from None
    if ms == 0 and name != "offset":
        raise DefinitionError(f'the {name} {quoted(options[name])} is empty; make it at least "1ms".')
    return ms
