"""The graph builder: typed nodes in canonical form, so that equivalent expressions get the same id."""

import math
from collections.abc import Sequence
from functools import reduce
from numbers import Integral, Real
from typing import Any

from adloom.operators.features.definition import DefinitionError
from adloom.operators.features.expressions import Expr
from adloom.operators.features.graph import Node, is_list, item_type, make_node
from adloom.schemas.errors import quoted

MAX_CONSTANTS = 100_000  # in one list

_COMMUTATIVE = frozenset({"add", "multiply", "least", "greatest", "equal", "overlap"})
_NUMERIC = ("bool", "int", "float")


class Builder:
    """The nodes of one feature, and the typing rules that every operation shares."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.labels: dict[str, str] = {}  # how errors name a node, where the user has a name for it

    def node(self, op: str, dtype: str, *inputs: Node, params: tuple[Any, ...] = ()) -> Node:
        ids = [node.id for node in inputs]
        node = make_node(op, dtype, params, tuple(sorted(ids) if op in _COMMUTATIVE else ids))
        self.nodes[node.id] = node
        return node

    def each(self, op: str, dtype: str, *inputs: Node) -> Node:
        """An operation on single values, applied item by item where an input is a list."""
        return self.node(op, dtype + "[]" * any(is_list(node.dtype) for node in inputs), *inputs)

    def constant(self, value: Any, dtype: str) -> Node:
        return self.node("constant", dtype, params=(value,))

    def literal(self, value: Any) -> Node:
        """A Python value as a constant. None has no type until it meets a value that has one."""
        if not isinstance(value, list):
            return self.constant(*_plain(value))
        if len(value) > MAX_CONSTANTS:
            raise DefinitionError(f"a list has {len(value):,} values; keep it to {MAX_CONSTANTS:,}.")
        if any(isinstance(item, Expr) for item in value):
            raise DefinitionError("a list holds fields; pass them one by one, as in by(user.id, ad.id).")
        items = [_plain(item) for item in value]
        dtypes = {dtype for _, dtype in items}
        dtype = "float" if dtypes == {"int", "float"} else dtypes.pop() if len(dtypes) == 1 else "null"
        if dtype == "null":
            raise DefinitionError(f"{quoted(value)} is empty or mixes types; list strings or numbers.")
        values = tuple(float(item) if dtype == "float" else item for item, _ in items)
        return self.node("constant", dtype + "[]", params=values)

    def describe(self, node: Node) -> str:
        if node.op == "constant":
            return quoted(list(node.params) if is_list(node.dtype) else node.params[0])
        return f"{self.labels.get(node.id, 'a value')} ({node.dtype})"

    def number(self, node: Node, use: str) -> Node:
        """The node as float."""
        if item_type(node.dtype) not in _NUMERIC:
            raise DefinitionError(f"{use} needs numbers, not {self.describe(node)}; pass a number.")
        if item_type(node.dtype) == "float":
            return node
        if node.op == "constant":
            dtype = "float" + "[]" * is_list(node.dtype)
            return self.node("constant", dtype, params=tuple(map(float, node.params)))
        return self.each("float", "float", node)

    def condition(self, node: Node, use: str) -> Node:
        if item_type(node.dtype) != "bool":
            raise DefinitionError(
                f"{use} needs a condition, not {self.describe(node)}; "
                "compare it with something, and put each comparison in parentheses."
            )
        return node

    def alike(self, first: Node, second: Node, use: str) -> tuple[Node, Node]:
        """Both nodes with items of one type."""
        if first.dtype == "null" or second.dtype == "null":
            typed = second if first.dtype == "null" else first
            if item_type(typed.dtype) in (*_NUMERIC, "string"):
                null = self.constant(None, item_type(typed.dtype))
                return (null, second) if typed is second else (first, null)
        types = {item_type(first.dtype), item_type(second.dtype)}
        if types == {"int", "float"}:
            return self.number(first, use), self.number(second, use)
        if len(types) == 1 and types <= {*_NUMERIC, "string"}:
            return first, second
        raise DefinitionError(
            f"{use} cannot mix {self.describe(first)} with {self.describe(second)}; give both one type."
        )

    def connect(self, op: str, conditions: Sequence[Node]) -> Node:
        """`and` or `or` of the conditions, the same however they were ordered and nested."""
        terms, stack = {}, list(conditions)
        while stack:
            node = stack.pop()
            if node.op == op:
                stack += [self.nodes[id_] for id_ in node.inputs]
            else:
                terms[node.id] = node
        ordered = [terms[id_] for id_ in sorted(terms)] or [self.constant(op == "and", "bool")]
        return reduce(lambda left, right: self.each(op, "bool", left, right), ordered)

    def key(self, parts: Sequence[Node], use: str) -> Node:
        """One 64-bit hash of the parts, in any order; a list of them where a part is a list."""
        for part in parts:
            if item_type(part.dtype) not in (*_NUMERIC, "string") or part.op == "constant":
                raise DefinitionError(
                    f"{use} cannot take {self.describe(part)}; pass a field such as user.id."
                )
        if sum(is_list(part.dtype) for part in set(parts)) > 1:
            raise DefinitionError(f"{use} has more than one list; keep one.")
        ordered = sorted(set(parts), key=lambda part: (is_list(part.dtype), part.id))
        return reduce(lambda key, part: self.each("key", "int", key, part), ordered, self.constant(0, "int"))


def _plain(value: Any) -> tuple[Any, str]:
    if value is None:
        return None, "null"
    if isinstance(value, bool):
        return value, "bool"
    if isinstance(value, str) and not any("\ud800" <= letter <= "\udfff" for letter in value):
        return str(value), "string"
    if isinstance(value, Integral):
        if -(2**63) <= int(value) < 2**63:
            return int(value), "int"
    elif isinstance(value, Real) and math.isfinite(value):
        return float(value) + 0.0, "float"  # the addition turns -0.0 into 0.0
    raise DefinitionError(
        f"{quoted(value)} is not a value; use a field such as ad.id, an aggregate such as "
        "events.by(ad.id).count(), a string or a finite 64-bit number."
    )
