"""Merged nodes as a flat list of instructions over consecutive slots."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from adloom.operators.features.arrow_sources import ArrowSources
from adloom.operators.features.columns import constant_words
from adloom.operators.features.graph import SOURCES, Node, ReadParams, ancestry, is_list, make_node
from adloom.operators.features.kernels.evaluate import OPERATIONS
from adloom.operators.features.kernels.words import LIST_BITS, NULL

TIME = make_node("input", "int", ("timestamp",))
GIVEN = "given"  # the operation of a node whose words another program has computed

_CODES = {name: code for code, name in enumerate(OPERATIONS)}

# How many of an operation's first operands are taken item by item, where that is not all of them.
_ITEMWISE = {
    **dict.fromkeys(["is_null", "length", "any", "list_sum", "list_mean", "list_min", "list_max"], 0),
    "overlap": 0,
    **dict.fromkeys(["contains", "one_of", "bucketize", "item", "index"], 1),
}


class Program:
    """Everything that the roots need for one row. Constants have the first slots, and the roots the next."""

    def __init__(self, roots: Sequence[str], nodes: Mapping[str, Node]) -> None:
        self.nodes = ancestry(roots, nodes, through_state=False)
        self.sources = [node for node in self.nodes if node.op in SOURCES]
        self._arrow_sources: ArrowSources | None = None
        self.reads = [node for node in self.nodes if node.op == "read"]
        sizes = {node.id: list_size(node, nodes) for node in self.reads if is_list(node.dtype)}
        listed = {node.id: node for node in [*(size for size in sizes.values() if size), *self.nodes]}

        varies: dict[str, bool] = {}
        after_reads: set[str] = set()
        for node in listed.values():
            varies[node.id] = node.op in (*SOURCES, GIVEN) or any(varies[id_] for id_ in node.operands)
            if node.op == "read" or not after_reads.isdisjoint(node.operands):
                after_reads.add(node.id)
        order = sorted(dict.fromkeys([*roots, *varies]), key=varies.__getitem__)
        self.slots = {id_: slot for slot, id_ in enumerate(order)}
        self.row_slots = sum(varies.values())  # which have a word for each row
        self._load_constants([node for node in listed.values() if node.op == "constant"])

        before: list[tuple[int, ...]] = []
        after: list[tuple[int, ...]] = []
        for node in self.nodes:
            if node.id in sizes:
                size = sizes[node.id]
                slot = self.slots[size.id if size else node.inputs[1]]
                before.append((_CODES["reserve"], self.slots[node.id], slot, slot, slot, int(size is None)))
            elif node.op in _CODES:
                (after if node.id in after_reads else before).append(self._instruction(node, nodes))
        self.before_reads, self.after_reads = (
            np.array(each, np.int64).reshape(-1, 6) for each in (before, after)
        )

    def sources_in(self, schema: pa.Schema) -> ArrowSources:
        """How to read tables of this schema. It seldom changes, so the answer is kept."""
        sources = self._arrow_sources
        if sources is None or not sources.schema.equals(schema):
            sources = self._arrow_sources = ArrowSources(schema, self.sources, self.slots)
        return sources

    def _instruction(self, node: Node, nodes: Mapping[str, Node]) -> tuple[int, ...]:
        slots = [self.slots[id_] for id_ in node.inputs]
        itemwise = node.inputs[: _ITEMWISE.get(node.op, 3)]
        lists = sum(is_list(nodes[id_].dtype) << bit for bit, id_ in enumerate(itemwise))
        if len(slots) == 1:
            lists *= 3  # the second operand repeats the first, so it is a list too
        return _CODES[node.op], self.slots[node.id], *[*slots, slots[0], slots[0]][:3], lists

    def _load_constants(self, constants: Sequence[Node]) -> None:
        self.constants = np.full(len(self.slots) - self.row_slots, NULL)
        lists, top = [np.zeros(1, np.int64)], 1
        singles = defaultdict(list)
        for node in constants:
            if is_list(node.dtype):
                # `one_of` searches the words, and `bucketize` only counts, so any list may be sorted.
                words = np.sort(constant_words(list(node.params), node.dtype))
                self.constants[self.slots[node.id]] = top << LIST_BITS | len(words)
                lists.append(words)
                top += len(words)
            else:
                singles[node.dtype].append(node)
        for dtype, group in singles.items():
            words = constant_words([node.params[0] for node in group], dtype)
            self.constants[[self.slots[node.id] for node in group]] = words
        self.constant_items = np.concatenate(lists)


def dependants(causes: Mapping[str, str], nodes: Iterable[Node]) -> dict[str, str]:
    """The failed nodes and all that depend on them, each with the reason. Nodes come after their inputs."""
    failed = dict(causes)
    for node in nodes:
        for id_ in node.operands:
            if id_ in failed:
                failed[node.id] = failed[id_]
    return failed


def list_size(read: Node, nodes: Mapping[str, Node]) -> Node | None:
    """The constant that bounds the length of a read's list. None for one value, or one for each key."""
    state, key, _ = (nodes[id_] for id_ in read.inputs)
    if is_list(key.dtype) or not is_list(read.dtype):
        return None
    return make_node("constant", "int", (ReadParams(*read.params).argument or state.params[2],))
