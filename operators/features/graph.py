"""A compiled feature: every node it needs, each with an id that depends only on what it computes."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import pyarrow as pa

from adloom.schemas.attributes import AD_PREFIX, CANDIDATE_PREFIX
from adloom.schemas.errors import AdloomError, check_format, quoted
from adloom.schemas.targeting import AD_ID_FIELDS
from adloom.schemas.words import source_of

_ID_SCHEME = 1  # hashed into every id, so state is never reused across schemes
FORMAT = 2  # of the JSON. A graph is written as 1 unless a reader of that would get it wrong

MAX_ITEMS = 1000  # in the list that an aggregate gives

# The aggregates that give some of their events' own values.
SELECTIONS = ("last", "first", "top")

# Operations that read a column of the table.
SOURCES = frozenset({"input", "hour", "weekday"})

# Each operation, by its number of inputs.
ARITY = {
    **dict.fromkeys([*SOURCES, "constant"], 0),
    **dict.fromkeys(["float", "floor", "log1p", "not", "is_null"], 1),
    **dict.fromkeys(["length", "any", "list_sum", "list_mean", "list_min", "list_max"], 1),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "modulo", "power", "least", "greatest"], 2),
    **dict.fromkeys(["equal", "less", "less_equal", "and", "or", "fill_null"], 2),
    **dict.fromkeys(["contains", "one_of", "bucketize", "key", "bucket", "overlap", "item", "index"], 2),
    "when": 3,
    "state": 3,  # of condition, key and value; its parameters are kind, hop and size
    "read": 3,  # of state, key and time; its parameters are those of `ReadParams`
}

_ARROW = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "string": pa.string()}


class Node(NamedTuple):
    """One operation of a feature's graph. Its id is a hash of what it computes."""

    id: str
    op: str
    dtype: str
    params: tuple[Any, ...]
    inputs: tuple[str, ...]

    @property
    def operands(self) -> tuple[str, ...]:
        """The inputs that are computed for the same row. A read's state is fed by other rows."""
        return self.inputs[1:] if self.op == "read" else self.inputs

    @property
    def reads_ad(self) -> bool:
        column = source_of(self.params[0]) if self.op == "input" else ""
        return column in AD_ID_FIELDS or column.startswith((AD_PREFIX, CANDIDATE_PREFIX))


class ReadParams(NamedTuple):
    """A read's parameters. A node has the last two only if it uses one, since they enter its id."""

    name: str
    window: int | None
    offset: int = 0
    argument: float | None = None  # a quantile's q, or the n of `top`


@lru_cache(1 << 16)
def make_node(op: str, dtype: str, params: tuple[Any, ...] = (), inputs: tuple[str, ...] = ()) -> Node:
    text = json.dumps([_ID_SCHEME, op, dtype, params, inputs], separators=(",", ":"))
    return Node(blake2b(text.encode(), digest_size=8).hexdigest(), op, dtype, params, inputs)


def is_list(dtype: str) -> bool:
    """Whether values are lists of any length, as opposed to single values and `float[N]` vectors."""
    return dtype.endswith("[]")


def item_type(dtype: str) -> str:
    return dtype.removesuffix("[]")


def arrow_type(dtype: str) -> pa.DataType:
    if is_list(dtype):
        return pa.list_(_ARROW[item_type(dtype)])
    return _ARROW.get(dtype, pa.list_(pa.float32()))


def ancestry(roots: Iterable[str], nodes: Mapping[str, Node], through_state: bool = True) -> list[Node]:
    """The roots and all that they need, each after its inputs."""
    ordered: dict[str, Node] = {}
    stack = list(roots)[::-1]
    while stack:
        node = nodes[stack[-1]]
        waiting = [id_ for id_ in (node.inputs if through_state else node.operands) if id_ not in ordered]
        if waiting:
            stack += waiting[::-1]
        else:
            ordered[stack.pop()] = node
    return list(ordered.values())


@dataclass(frozen=True)
class Graph:
    """A compiled feature: its name and its nodes."""

    name: str
    nodes: tuple[Node, ...]  # each after its inputs, so the root is last

    @cached_property
    def id(self) -> str:
        return self.nodes[-1].id

    @property
    def dtype(self) -> str:
        return self.nodes[-1].dtype

    @property
    def arrow_type(self) -> pa.DataType:
        return arrow_type(self.dtype)

    @cached_property
    def per_candidate(self) -> bool:
        """Whether the value depends on the ad, and not on the request alone."""
        needed = ancestry([self.id], {node.id: node for node in self.nodes}, through_state=False)
        return any(node.reads_ad for node in needed)

    @cached_property
    def categorical(self) -> bool:
        """Whether values name categories, and are not magnitudes."""
        found: set[str] = set()
        for node in self.nodes:
            passes_on = node.op in ("fill_null", "when", "item", "state")
            passes_on |= node.op == "read" and node.params[0] in SELECTIONS
            carried = {
                "when": node.inputs[1:],
                "item": node.inputs[1:],
                "state": node.inputs[2:],
                "read": node.inputs[:1],
            }
            if node.op in ("hour", "weekday", "bucketize", "bucket") or (
                passes_on and not found.isdisjoint(carried.get(node.op, node.inputs))
            ):
                found.add(node.id)
        return self.id in found or item_type(self.dtype) in ("string", "bool")

    def to_json(self) -> dict[str, Any]:
        nodes = [
            {**node._asdict(), "params": list(node.params), "inputs": list(node.inputs)}
            for node in self.nodes
        ]
        reads = (node.params for node in self.nodes if node.op == "read")
        format_ = FORMAT if any(params[2:] or params[0] in ("first", "top") for params in reads) else 1
        return {"format": format_, "name": self.name, "id": self.id, "dtype": self.dtype, "nodes": nodes}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Graph":
        """The graph, after checking that every id is the hash of its node."""
        what = f"The graph of feature {quoted(document.get('name'))}"
        check_format(what, document.get("format"), FORMAT)
        nodes: dict[str, Node] = {}
        try:
            for held in document["nodes"]:
                node = make_node(held["op"], held["dtype"], tuple(held["params"]), tuple(held["inputs"]))
                if node.op not in ARITY:
                    raise AdloomError(f"{what} uses the operation {quoted(node.op)}; upgrade adloom.")
                known = sum(id_ in nodes for id_ in node.inputs)
                if node.id != held["id"] or not known == len(node.inputs) == ARITY[node.op]:
                    raise ValueError(node.id)
                nodes[node.id] = node
            graph = cls(document["name"], tuple(nodes.values()))
            if graph.id != document["id"]:
                raise ValueError(graph.id)
        except (LookupError, TypeError, ValueError):
            raise AdloomError(f"{what} is damaged; release the feature again.") from None
        return graph
