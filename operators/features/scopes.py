"""Whose state an aggregate holds. Erasure and anything that parts users go by these marks alone.

A mark follows from the graph and enters no node's id, so features that are released already have theirs.
"""

from collections.abc import Iterable, Mapping
from enum import Enum

from adloom.operators.features.graph import Graph, Node, ancestry, item_type, make_node

USER_ID = make_node("input", "string", ("user_id",))

Nodes = Mapping[str, Node]


class Scope(Enum):
    """The mark of a `state` node."""

    USER = "user"
    """`user.id` is a part of its key. A user's entries come of their own events, and only they read them."""
    MIXED = "mixed"
    """Anybody may read it, but its key or its values are made of user ids: `by(ad.id).distinct(user.id)`."""
    GLOBAL = "global"
    """It counts everybody's events, and keeps nothing of whose they were."""


def is_personal(state: Node, nodes: Nodes) -> bool:
    return USER_ID in key_parts(state, nodes)


def scope_of(state: Node, nodes: Nodes) -> Scope:
    if is_personal(state, nodes):
        return Scope.USER
    return Scope.MIXED if USER_ID in ancestry(state.inputs[1:], nodes) else Scope.GLOBAL


def scopes(graphs: Iterable[Graph]) -> dict[str, Scope]:
    """The mark of each `state` node of these features, by its id."""
    nodes = {node.id: node for graph in graphs for node in graph.nodes}
    return {id_: scope_of(node, nodes) for id_, node in nodes.items() if node.op == "state"}


def key_parts(state: Node, nodes: Nodes) -> list[Node]:
    """What an aggregate is `by`, in the order in which the parts are hashed."""
    parts, key = [], nodes[state.inputs[1]]
    while key.op == "key":
        key, part = (nodes[id_] for id_ in key.inputs)
        parts.append(part)
    return parts[::-1]


def text_columns(node: Node, nodes: Nodes) -> set[str]:
    """The columns whose text can become the node's value, through aggregates too."""
    seen, stack = dict[str, Node](), [node]
    while stack:
        if (node := stack.pop()).id not in seen and item_type(node.dtype) in ("string", "state"):
            seen[node.id] = node
            carried = {"state": node.inputs[2:], "read": node.inputs[:1]}.get(node.op, node.inputs)
            stack += (nodes[id_] for id_ in carried)
    return {node.params[0] for node in seen.values() if node.op == "input"}


def gives_user_ids(graph: Graph) -> bool:
    return "user_id" in text_columns(graph.nodes[-1], {node.id: node for node in graph.nodes})
