"""Merged nodes as a flat list of instructions over consecutive slots, and one run of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from adloom.operators.features.arrow_sources import ArrowSources
from adloom.operators.features.columns import Arena, constant_words, source_words
from adloom.operators.features.graph import SOURCES, Node, ancestry, is_list, make_node
from adloom.operators.features.kernels.evaluate import (
    ARENA,
    ARENA_ROOM,
    ARENA_TOP,
    OPERATIONS,
    evaluate,
    gather,
    scatter,
    select,
)
from adloom.operators.features.kernels.words import LIST_BITS, NULL, Words, address
from adloom.schemas.rows import ArrowRows, Rows

TIME = make_node("input", "int", ("timestamp",))
GIVEN = "given"  # the operation of a node whose words another program has computed

_CODES = {name: code for code, name in enumerate(OPERATIONS)}

# How many of an operation's first operands are taken item by item, where that is not all of them.
_ITEMWISE = {
    **dict.fromkeys(["is_null", "length", "any", "list_sum", "list_mean", "list_min", "list_max"], 0),
    **dict.fromkeys(["contains", "one_of", "bucketize"], 1),
}


class Program:
    """Everything that the roots need for one row. Constants have the first slots."""

    def __init__(self, roots: Iterable[str], nodes: Mapping[str, Node]) -> None:
        self.nodes = ancestry(roots, nodes, through_state=False)
        self.sources = [node for node in self.nodes if node.op in SOURCES]
        self._arrow_sources: ArrowSources | None = None
        self.reads = [node for node in self.nodes if node.op == "read"]
        sizes = {node.id: _list_size(node, nodes) for node in self.reads if is_list(node.dtype)}
        listed = {node.id: node for node in [*(size for size in sizes.values() if size), *self.nodes]}

        varies: dict[str, bool] = {}
        after_reads: set[str] = set()
        for node in listed.values():
            varies[node.id] = node.op in (*SOURCES, GIVEN) or any(varies[id_] for id_ in node.operands)
            if node.op == "read" or not after_reads.isdisjoint(node.operands):
                after_reads.add(node.id)
        self.slots = {id_: slot for slot, id_ in enumerate(sorted(varies, key=varies.__getitem__))}
        self.constant_slots = len(varies) - sum(varies.values())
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
        self.constants = np.full(self.constant_slots, NULL)
        arena = Arena(np.zeros(1, np.int64))
        singles = defaultdict(list)
        for node in constants:
            if is_list(node.dtype):
                # `one_of` searches the words, and `bucketize` only counts, so any list may be sorted.
                words = np.sort(constant_words(list(node.params), node.dtype))
                self.constants[self.slots[node.id]] = arena.add(words) << LIST_BITS | len(words)
            else:
                singles[node.dtype].append(node)
        for dtype, group in singles.items():
            words = constant_words([node.params[0] for node in group], dtype)
            self.constants[[self.slots[node.id] for node in group]] = words
        self.constant_items = arena.items[: arena.top]


def dependants(causes: Mapping[str, str], nodes: Iterable[Node]) -> dict[str, str]:
    """The failed nodes and all that depend on them, each with the reason. Nodes come after their inputs."""
    failed = dict(causes)
    for node in nodes:
        for id_ in node.operands:
            if id_ in failed:
                failed[node.id] = failed[id_]
    return failed


def _list_size(read: Node, nodes: Mapping[str, Node]) -> Node | None:
    """The constant that bounds the length of a list read, or None where its key's length does."""
    state, key, _ = (nodes[id_] for id_ in read.inputs)
    return None if is_list(key.dtype) else make_node("constant", "int", (state.params[2],))


class Frame:
    """The words of one run of a program. Which nodes failed is held apart, in `failed`."""

    def __init__(self, program: Program, rows: int, arena: Arena | None = None) -> None:
        shared = program.constant_slots
        self.program, self.rows, self.shared = program, rows, shared
        self.arena = arena or Arena(program.constant_items)
        self.words = np.empty(shared + (len(program.slots) - shared) * rows, np.int64)
        self.words[:shared] = program.constants
        self.header = np.array([address(self.words), shared, rows, 0, 0, 0], np.int64)
        self.failed: dict[str, str] = {}

    def __getitem__(self, id_: str) -> Words:
        """A node's words: one for each row, or one for them all."""
        slot = self.program.slots[id_]
        start = self.shared + (slot - self.shared) * self.rows
        return self.words[slot : slot + 1] if slot < self.shared else self.words[start : start + self.rows]

    def gather(self, slots: Words) -> Words:
        """A copy of these slots, each as a line with a word for every row."""
        lines = np.empty((len(slots), self.rows), np.int64)
        gather(self.header, slots, lines)
        return lines

    def spread(self, slots: Words, source: "Frame", its_slots: Words, lists: int, counts: Words) -> None:
        """Fill these slots from the source's, `counts[i]` rows from row i. The first `lists` are lists."""
        lines = source.gather(its_slots)
        if lists:
            lines[:lists] = self.arena.adopt(lines[:lists], source.arena.items[: source.arena.top])
        scatter(self.header, slots, lines, counts)

    def select(self, condition: str, value: str) -> tuple[Words, Words]:
        """The rows that meet the condition and have a value, and those values."""
        slots, (rows, words) = self.program.slots, np.empty((2, self.rows), np.int64)
        count = select(self.header, slots[condition], slots[value], rows, words)
        return rows[:count], words[:count]

    def load(self, rows: Rows, sources: Sequence[Node] | None = None) -> None:
        """Read the sources, and compute all that needs no state."""
        for node in self.program.sources if sources is None else sources:
            try:
                self[node.id][:] = source_words(rows, node, self.arena)
            except (TypeError, pa.ArrowException) as error:
                self[node.id][:] = NULL
                self.failed[node.id] = f"the column {node.params[0]!r} cannot be read: {error}"
        self.run(self.program.before_reads)
        self._show_arena()

    def load_table(self, table: pa.Table) -> None:
        """`load` for a table, which is quicker."""
        sources, arena, row = self.program.sources_in(table.schema), self.arena, 0
        for batch in table.to_batches():
            self._show_arena()
            while len(batch) and not sources.read(batch, self.header, row):
                arena.reserve(len(arena.items) + 4 * len(batch))
                self._show_arena()
            arena.top, row = int(self.header[ARENA_TOP]), row + len(batch)
        self.load(ArrowRows(table), sources.others)

    def run(self, instructions: Words) -> None:
        done = 0
        while done < len(instructions):
            self._show_arena()
            done = evaluate(instructions, done, self.header)
            self.arena.top = int(self.header[ARENA_TOP])
            if done < len(instructions):
                self.arena.reserve(2 * len(self.arena.items))  # the unfinished instruction starts again

    def _show_arena(self) -> None:
        header, arena = self.header, self.arena
        header[ARENA], header[ARENA_TOP], header[ARENA_ROOM] = (
            address(arena.items),
            arena.top,
            len(arena.items),
        )
