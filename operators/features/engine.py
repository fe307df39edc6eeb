"""The feature engine, which folds events into windowed aggregates and answers queries from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.hashing import StringBuffers, as_strings, string_buffers
from adloom.operators.features.columns import Arena
from adloom.operators.features.graph import Graph
from adloom.operators.features.kernels.advance import CURSOR_WORDS, JOB, advance, scratch_words
from adloom.operators.features.kernels.words import LOWEST, NULL, Words, address
from adloom.operators.features.plan import Plan, Query
from adloom.operators.features.program import TIME, Frame, dependants
from adloom.operators.features.state import PlanState
from adloom.operators.features.store import FOREVER, Store, window_of
from adloom.operators.features.values import Values
from adloom.operators.tables.keys import KeyTable
from adloom.operators.tasks import Task
from adloom.schemas.rows import ArrowRows, Rows
from adloom.schemas.settings.features import FeatureSettings

_FRAME_WORDS = 1 << 21  # long tables go through in pieces, so memory does not grow with them
_NO_ROWS = pa.table({})


class FeatureEngine:
    """A set of live features and their state. They go by id, so two versions of a name can be live."""

    def __init__(self, graphs: Iterable[Graph], settings: FeatureSettings) -> None:
        self._settings = settings
        self._state = PlanState(Plan(graphs), settings.memory_limit_mb, {}, KeyTable(), LOWEST)

    @property
    def graphs(self) -> Mapping[str, Graph]:
        return self._state.plan.graphs

    @property
    def nbytes(self) -> int:
        return self._state.nbytes

    def fold(self, events: pa.Table) -> None:
        """Count the events. Neither their order nor how they are batched matters."""
        if self._state.stores:
            self.fold_and_query(events, _NO_ROWS, np.zeros(0, np.int64), ())

    def serve(self, requests: Rows, ids: Sequence[str]) -> Values:
        """The features of each request, with no ad."""
        query = self._state.plan.query(ids)
        frame = self._read(query, Frame(query.program, len(requests)), requests)
        return self._values(query, frame.gather(query.slots), frame.arena, frame.failed, [requests])

    def serve_candidates(self, requests: Rows, ads: Rows, counts: Words, ids: Sequence[str]) -> Values:
        """The features of each ad, of which the first `counts[0]` are the first request's, and so on."""
        if len(counts) != len(requests) or counts.sum() != len(ads):  # the kernel checks no bounds
            raise ValueError("counts needs the number of each request's ads")
        query = self._state.plan.query(ids)
        split = query.split
        shared = self._read(split.requests, Frame(split.requests.program, len(requests)), requests)
        frame = Frame(split.candidates.program, len(ads))
        frame.spread(split.given_slots, shared, split.requests.slots, split.given_lists, counts)
        words = self._read(split.candidates, frame, ads).gather(split.candidates.slots)
        return self._values(query, words, frame.arena, shared.failed | frame.failed, [requests, ads])

    def values(self, queries: pa.Table, ids: Sequence[str]) -> Values:
        """The features of each row, from the events so far."""
        return self.fold_and_query(_NO_ROWS, queries, np.zeros(len(queries), np.int64), ids)

    def fold_and_query(self, events: pa.Table, queries: pa.Table, seen: Words, ids: Sequence[str]) -> Values:
        """Fold all the events, answering query i after the first `seen[i]` of them."""
        seen = np.asarray(seen, np.int64)
        if len(seen) != len(queries) or (np.diff(seen, prepend=0, append=len(events)) < 0).any():
            raise ValueError("seen needs a count of events for each query, in ascending order")
        query = self._state.plan.query(ids)
        program = query.program
        words, arena = np.empty((len(query.ids), len(queries)), np.int64), Arena(program.constant_items)
        failed: dict[str, str] = {}
        sizes = (_piece_rows(len(each.slots)) for each in (self._state.plan.events, program))
        for folded, asked in _pieces(len(events), seen, *sizes):
            frame = Frame(program, asked.stop - asked.start, arena)
            if frame.rows:
                frame.load(ArrowRows(queries[asked]))
            self._step(query, events[folded], frame, seen[asked] - folded.start)
            if frame.rows:
                words[:, asked] = frame.gather(query.slots)
            failed |= frame.failed
        return self._values(query, words, arena, failed, [ArrowRows(queries)])

    def evict(self, now: int) -> None:
        """Free what no window holds any more. It is a promise that no later query is earlier than `now`."""
        self._state.evict(int(now))

    def is_warm(self, graph: Graph) -> bool:
        """Whether the state held is all that the graph needs, so that it can serve with no backfill."""
        held, reads = self._state.stores, (node for node in graph.nodes if node.op == "read")
        return all(
            read.inputs[0] in held and not held[read.inputs[0]].lacks(window_of(read)) for read in reads
        )

    def oldest_wanted(self) -> int | None:
        """The time before which no event can change a value. None if any event can."""
        horizon, stores = self._state.horizon, self._state.stores.values()
        if horizon == LOWEST or any(store.span == FOREVER for store in stores):
            return None
        return min((horizon - store.span - store.hop for store in stores), default=horizon)

    def missing(self, graphs: Iterable[Graph] | Plan) -> "FeatureEngine | None":
        """An engine of just the state that these graphs need and this one lacks. Fold history into it."""
        plan, held = _planned(graphs), self._state.stores
        cold = {}
        for id_, reads in plan.reads.items():
            if windows := [w for w in map(window_of, reads) if id_ not in held or held[id_].lacks(w)]:
                cold[id_] = max(windows)
        if not cold:
            return None
        engine = FeatureEngine((), self._settings)
        engine._state = PlanState(
            plan.only(cold), self._settings.memory_limit_mb, {}, KeyTable(), self._state.horizon
        )
        return engine

    def switch(self, graphs: Iterable[Graph] | Plan, backfilled: "FeatureEngine | None" = None) -> None:
        """Serve these graphs from now on, and free the state that none of them needs.

        `backfilled` must have seen exactly the events that this engine has, and must not be used again.
        """
        state = self._state
        stores, horizon = dict(state.stores), state.horizon
        if backfilled is not None:
            new = backfilled._state
            for id_, store in new.stores.items():
                old = stores.get(id_, store)
                kept = stores[id_] = old if old.span > store.span else store  # the backfill may have failed
                kept.too_long, kept.problem = min(old.too_long, store.too_long), store.problem or old.problem
            state.texts.insert(new.texts.take(new.texts.slots()))
            horizon = max(horizon, new.horizon)
        self._state = PlanState(_planned(graphs), state.limit_mb, stores, state.texts, horizon)

    def bytes_in_use(self) -> dict[str, int]:
        """By stateful node, the bytes that its keys and cells take, apart from when its arrays last grew."""
        return {id_: store.bytes_in_use for id_, store in self._state.stores.items()}

    def stopped(self, unreadable: Mapping[str, str] | None = None) -> Mapping[str, str]:
        """The features that are null because of a stopped node, or of these sources."""
        causes = {**self._state.stopped, **(unreadable or {})}
        return self._state.plan.failed(causes) if causes else causes

    def unreadable(self, rows: Rows) -> dict[str, str]:
        """The sources whose columns in such rows are of the wrong type, each with the reason."""
        frame = Frame(self._state.plan.inputs, len(rows))
        frame.load(rows)
        return frame.failed

    def snapshot(self) -> Task[dict[str, NDArray[Any]]]:
        """Copies of the state's arrays. Until the task ends: queries, but no fold, eviction or switch."""
        return self._state.snapshot()

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Replace the state with a snapshot's. `missing` then says what the snapshot lacked."""
        self._state = self._state.restored(arrays)

    def warm(self) -> None:
        """Compile or load every kernel, so that no request or event waits for that."""
        row = ArrowRows(pa.table({"timestamp": [0]}))
        self.serve_candidates(row, row, np.ones(1, np.int64), list(self.graphs))
        Store.warm()
        KeyTable.warm()

    def _values(
        self, query: Query, words: Words, arena: Arena, unreadable: dict[str, str], sources: list[Rows]
    ) -> Values:
        failed = {id_: why for id_, why in self.stopped(unreadable).items() if id_ in query.lines}
        if failed:
            words[[query.lines[id_] for id_ in failed]] = NULL
        return Values(failed, query, words, arena.items[: arena.top], self._state.texts, sources, unreadable)

    def _read(self, query: Query, frame: Frame, rows: Rows) -> Frame:
        frame.load(rows)
        self._step(query, _NO_ROWS, frame, np.zeros(frame.rows, np.int64))
        return frame

    def _step(self, query: Query, events: pa.Table, asked: Frame, seen: Words) -> None:
        """Fold the events and finish the queries' frame."""
        state = self._state
        folded = self._load_events(events)
        ids = _event_ids(events)
        id_addresses = np.array([address(ids.offsets), address(ids.data)], np.int64)
        scratch = np.empty(scratch_words(folded.rows, folded.arena.top), np.int64)
        jobs = query.folding_jobs if folded.rows else query.reading_jobs
        tables = state.addresses, jobs, query.reads, folded.header, id_addresses, asked.header, seen
        cursor = np.zeros(CURSOR_WORDS, np.int64)
        while not advance(*tables, address(scratch), cursor):
            state.make_room(state.plan.states[cursor[JOB]])
        if len(seen):
            asked.run(query.program.after_reads)

    def _load_events(self, events: pa.Table) -> Frame:
        state, plan = self._state, self._state.plan
        frame = Frame(plan.events, len(events))
        if not frame.rows:
            return frame
        frame.load(ArrowRows(events))
        if frame.failed:  # a store that has missed events would be wrong from here on
            failed = dependants(frame.failed, plan.events.nodes)
            for id_ in plan.states:
                for cause in failed.keys() & {*plan.nodes[id_].inputs, TIME.id}:
                    state.give_up(id_, failed[cause])
        for (condition, value), sources in plan.kept_strings.items():
            words = np.broadcast_to(frame[value], frame.rows)
            rows = np.flatnonzero((frame[condition] == 1) & (words != NULL))
            rows = rows[state.texts.lookup_hashes(words[rows]) < 0]
            if len(rows):
                sources.copy(ArrowRows(events), frame.failed, state.texts, rows)
        return frame


def prepare(graphs: Iterable[Graph], *id_lists: Sequence[str]) -> Plan:
    """A plan, built ahead of `missing`, `switch` and each list of ids' first query. It reads no state."""
    plan = Plan(graphs)
    for ids in ((), *id_lists):
        _ = plan.query(ids).split
    return plan


def _planned(graphs: Iterable[Graph] | Plan) -> Plan:
    return graphs if isinstance(graphs, Plan) else Plan(graphs)


def _event_ids(events: pa.Table) -> StringBuffers:
    if "event_id" in events.schema.names:
        return string_buffers(as_strings(events["event_id"]))
    return StringBuffers(np.zeros(len(events) + 1, np.int64), np.zeros(1, np.uint8))


def _piece_rows(slots: int) -> int:
    return min(max(_FRAME_WORDS // slots, 256), 1 << 15)


def _pieces(events: int, seen: Words, max_events: int, max_queries: int) -> Iterator[tuple[slice, slice]]:
    """Runs of events, each with the queries that fall inside it."""
    event = query = 0
    while event < events or query < len(seen):
        event_end = min(event + max_events, events)
        query_end = int(np.searchsorted(seen, event_end, "right"))
        if query_end > query + max_queries:
            query_end = query + max_queries
            event_end = int(seen[query_end - 1])
        yield slice(event, event_end), slice(query, query_end)
        event, query = event_end, query_end
