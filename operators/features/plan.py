"""The shared plan: live graphs merged by node id, and the tables that drive the kernels."""

from collections import ChainMap, defaultdict, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa

from adloom.operators.features.graph import SOURCES, Graph, Node, ReadParams, is_list, item_type, make_node
from adloom.operators.features.kernels.jobs import AGE, END_READ, LIST, MEAN, PLAIN, QUERY_KEY, READ_WORDS
from adloom.operators.features.kernels.words import Words
from adloom.operators.features.program import GIVEN, TIME, Program, dependants, list_size
from adloom.operators.features.scopes import is_personal
from adloom.operators.features.store import TIMED, tiling, window_of
from adloom.operators.tables.keys import KeyTable
from adloom.schemas.rows import Rows, WordType
from adloom.schemas.words import source_of

_MAX_QUERIES = 16  # lists of ids whose tables are kept
_SELECTING = (
    "last",
    "first",
    "newest",
    "frequent",
)  # kinds that keep events' values, and use their ids


class Plan:
    """The execution plan of some features. It holds no state, so it can be built while another serves."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        self.graphs: dict[str, Graph] = {}
        self.nodes = {TIME.id: TIME}
        for graph in graphs:
            self.graphs[graph.id] = graph
            self.nodes.update({node.id: node for node in graph.nodes})
        self.reads: dict[str, list[Node]] = defaultdict(list)  # by the id of the state that they read
        for node in self.nodes.values():
            if node.op == "read":
                self.reads[node.inputs[0]].append(node)
        # How far back each stateful node must remember.
        self.spans = {id_: max(map(window_of, reads)) for id_, reads in self.reads.items()}
        self.states = sorted(self.spans, key=lambda id_: self.nodes[id_].inputs)
        self._queries: deque[Query] = deque(maxlen=_MAX_QUERIES)
        self._failures: deque[tuple[Mapping[str, str], dict[str, str]]] = deque(maxlen=_MAX_QUERIES)

    def query(self, ids: Sequence[str]) -> "Query":
        """The tables for these features, made at the first call."""
        # Lists of the same strings compare by address alone, where a hash would visit each of thousands.
        asked = ids if isinstance(ids, list) else list(ids)
        for query in self._queries:
            if query.asked == asked:
                return query
        self._queries.append(Query(asked, self))
        return self._queries[-1]

    def failed(self, causes: Mapping[str, str]) -> Mapping[str, str]:
        """The features that depend on these failed nodes. Those seldom change, so the answer is kept."""
        for known, features in self._failures:
            if known == causes:
                return features
        failed = dependants(causes, self.nodes.values())
        self._failures.append((causes, {id_: why for id_, why in failed.items() if id_ in self.graphs}))
        return self._failures[-1][1]

    def only(self, spans: Mapping[str, int]) -> "Plan":
        """A plan that keeps these stateful nodes, each so far back, and serves nothing."""
        part = Plan(())
        part.nodes, part.reads, part.spans = self.nodes, self.reads, dict(spans)
        part.states = [id_ for id_ in self.states if id_ in spans]
        return part

    @cached_property
    def personal(self) -> "Plan":
        """The part that a shard keeps only for its own users."""
        own = (id_ for id_ in self.states if is_personal(self.nodes[id_], self.nodes))
        return self.only({id_: self.spans[id_] for id_ in own})

    @cached_property
    def common(self) -> "Plan":
        """The part that every shard keeps whole."""
        return self.only({id_: span for id_, span in self.spans.items() if id_ not in self.personal.spans})

    @cached_property
    def columns(self) -> set[str]:
        """Those of events that a fold reads."""
        read = {source_of(node.params[0]) for node in self.events.sources}
        return read | {"decision_status", *["event_id"] * self.keeps_ids}

    @cached_property
    def events(self) -> Program:
        """What is computed for each event: every store's condition, key, value and stamp."""
        states = [self.nodes[id_] for id_ in self.spans]
        stamps = {node.id: node for state in states for node in _stamp_nodes(state)}
        inputs = (id_ for state in states for id_ in state.inputs)
        return Program([TIME.id, *inputs, *stamps], self.nodes | stamps)

    @cached_property
    def inputs(self) -> Program:
        """What reads every column that a feature does, and computes nothing."""
        return Program([id_ for id_, node in self.nodes.items() if node.op == "input"], self.nodes)

    @cached_property
    def jobs(self) -> Words:
        """A job for each store, with no reads yet."""
        jobs = np.zeros((len(self.states), END_READ + 1), np.int64)
        for number, id_ in enumerate(self.states):
            inputs = *self.nodes[id_].inputs, TIME.id, _stamp_nodes(self.nodes[id_])[-1].id
            key = self.nodes[inputs[1]]
            jobs[number, :QUERY_KEY] = (
                number,
                is_list(key.dtype),
                *(self.events.slots[each] for each in inputs),
            )
        return jobs

    @cached_property
    def kept_strings(self) -> dict[tuple[str, str], "TextSources"]:
        """For each condition and string that a store keeps, where its text comes from."""
        kept = [self.nodes[id_].inputs for id_ in self.spans if self.keeps_strings(id_)]
        return {(condition, value): TextSources([value], self.nodes) for condition, _, value in kept}

    @cached_property
    def keeps_ids(self) -> bool:
        """Whether some store orders or samples events by their ids."""
        return any(self.nodes[id_].params[0] in _SELECTING for id_ in self.spans)

    def keeps_strings(self, state: str) -> bool:
        node = self.nodes[state]
        return node.params[0] in _SELECTING and self.nodes[node.inputs[2]].dtype == "string"


class TextSources:
    """The columns and constants that can become some nodes' text. Kernels see a string as its hash."""

    def __init__(self, roots: Iterable[str], nodes: Mapping[str, Node]) -> None:
        found: dict[str, Node] = {}
        stack = list(roots)
        while stack:
            node = nodes[stack.pop()]
            # A read's text is already with the state.
            if item_type(node.dtype) == "string" and node.op != "read" and node.id not in found:
                found[node.id] = node
                stack += node.operands
        self.columns = {node.id: node.params[0] for node in found.values() if node.op == "input"}
        self.constants = pa.array(
            [node.params[0] for node in found.values() if node.op == "constant"], pa.string()
        )

    def __bool__(self) -> bool:
        return bool(self.columns or len(self.constants))

    def copy(self, source: Rows, failed: Container[str], texts: KeyTable, rows: Words | None = None) -> None:
        """Put the strings of the sources that did not fail, of these rows or of all, into `texts`."""
        for id_, name in self.columns.items():
            if id_ not in failed and (column := source.column(name)) is not None:
                chosen = column if rows is None else column.take(rows)
                texts.insert(chosen.flatten() if hasattr(chosen, "value_lengths") else chosen)
        if len(self.constants):
            texts.insert(self.constants)


class Query:
    """The part of the plan that some features need."""

    def __init__(self, ids: Sequence[str], plan: Plan, nodes: Mapping[str, Node] | None = None) -> None:
        self.ids, self._plan = list(dict.fromkeys(ids)), plan
        self.program = Program([*self.ids, TIME.id], plan.nodes if nodes is None else nodes)

        # An answer has a line for each feature.
        self.lines = {id_: line for line, id_ in enumerate(self.ids)}
        self.slots = np.array([self.program.slots[id_] for id_ in self.ids], np.int64)
        self.dtypes = [plan.nodes[id_].dtype for id_ in self.ids]
        self.word_types = [(cast(WordType, each.partition("[")[0]), is_list(each)) for each in self.dtypes]
        dtypes = np.array(self.dtypes, str)
        self.int_lines, self.float_lines = np.flatnonzero(dtypes == "int"), np.flatnonzero(dtypes == "float")
        self.other_ids = [self.ids[line] for line in np.flatnonzero((dtypes != "int") & (dtypes != "float"))]
        strings = (id_ for id_ in self.other_ids if item_type(plan.nodes[id_].dtype) == "string")
        self.texts = {id_: sources for id_ in strings if (sources := TextSources([id_], plan.nodes))}
        self.asked, self._asked_lines = list(ids), np.array([self.lines[id_] for id_ in ids], np.int64)

        by_state: dict[str, list[Node]] = defaultdict(list)
        for node in self.program.reads:
            by_state[node.inputs[0]].append(node)
        slots = self.program.slots
        reads: list[tuple[int, ...]] = []
        self.folding_jobs = plan.jobs.copy()
        for job, state in zip(self.folding_jobs, plan.states, strict=True):
            if group := by_state.get(state):
                job[QUERY_KEY:] = (
                    slots[group[0].inputs[1]],
                    slots[TIME.id],
                    len(reads),
                    len(reads) + len(group),
                )
                reads += [(slots[node.id], *_read_words(node, plan.nodes)) for node in group]
        self.reads = np.array(reads, np.int64).reshape(-1, READ_WORDS)
        self.reading_jobs = self.folding_jobs[self.folding_jobs[:, END_READ] > 0]

    @cached_property
    def split(self) -> "SplitQuery":
        return SplitQuery(self, self._plan)

    def lines_of(self, named: Mapping[str, str]) -> Words:
        ids = list(named.values())
        return self._asked_lines if ids == self.asked else np.array([self.lines[i] for i in ids], np.int64)


class SplitQuery:
    """A query in two parts, so that what a request alone decides is computed once for all its candidates."""

    def __init__(self, query: Query, plan: Plan) -> None:
        of_ad, of_request = set[str](), set[str]()
        wanted = {TIME.id, *query.ids}
        for node in query.program.nodes:
            if node.reads_ad or not of_ad.isdisjoint(node.operands):
                of_ad.add(node.id)
                wanted.update(node.operands)
            elif node.op in SOURCES or not of_request.isdisjoint(node.operands):
                of_request.add(node.id)
        nodes = [plan.nodes[id_] for id_ in sorted(wanted & of_request)]
        nodes.sort(key=lambda node: "[" not in node.dtype)
        given = {node.id: node._replace(op=GIVEN, inputs=()) for node in nodes}
        self.requests = Query(list(given), plan)
        self.candidates = Query(query.ids, plan, ChainMap(given, plan.nodes))
        self.given_slots = np.array([self.candidates.program.slots[id_] for id_ in given], np.int64)
        self.given_lists = sum("[" in node.dtype for node in nodes)  # which come first


def _stamp_nodes(state: Node) -> list[Node]:
    """The constants of an event's stamp, and then the stamp. Stores that tile time alike share it."""
    scale = (1, 1) if state.params[0] in TIMED else tiling(state)
    hop, unit = (make_node("constant", "int", (each,)) for each in scale)
    return [hop, unit, make_node("stamp", "int", (), (TIME.id, hop.id, unit.id))]


def _read_words(read: Node, nodes: Mapping[str, Node]) -> tuple[int, int, int, int]:
    """A read's window, offset, mode and argument, as the kernels take them."""
    name, _, offset, argument = ReadParams(*read.params)
    if size := list_size(read, nodes):
        return window_of(read), offset, LIST, size.params[0]
    mode = MEAN if name == "mean" else AGE if name == "time_since_last" and offset else PLAIN
    return window_of(read), offset, mode, int(np.float64(argument or 0).view(np.int64))
