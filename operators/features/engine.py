"""The feature engine, which folds events into windowed aggregates and answers queries from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.kernels.hashing import as_strings, string_buffers
from adloom.operators.features.erasure import GroupKeys, KeySearch, entangled, erase
from adloom.operators.features.frame import Frame
from adloom.operators.features.graph import Graph
from adloom.operators.features.group import StoreGroup
from adloom.operators.features.inheritance import Inheritance, Strays
from adloom.operators.features.kernels.advance import (
    CURSOR_WORDS,
    JOB,
    PLACED,
    UNPLACED,
    advance,
    scratch_words,
)
from adloom.operators.features.kernels.answer import look_up
from adloom.operators.features.kernels.frames import FRAME_WORDS
from adloom.operators.features.kernels.jobs import READ_WORDS
from adloom.operators.features.kernels.rows import KEY_RUN
from adloom.operators.features.kernels.words import LOWEST, NULL, Words, address
from adloom.operators.features.plan import Plan, Query
from adloom.operators.features.program import TIME, dependants
from adloom.operators.features.state import PlanState
from adloom.operators.features.store import FOREVER, window_of
from adloom.operators.features.values import Values
from adloom.operators.tables.keys import KeyTable
from adloom.operators.tables.users import held_rows
from adloom.operators.tasks import Task, elsewhere, run_now
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.rows import ArrowRows, Rows
from adloom.schemas.settings.features import FeatureSettings
from adloom.schemas.shards import WHOLE, Shard
from adloom.schemas.tables import is_test

_PIECE_WORDS = 1 << 21  # long tables go through in pieces, so memory does not grow with them
_NO_ROWS = pa.table({})
_NO_WORDS, _NO_READS = np.zeros(0, np.int64), np.zeros((0, READ_WORDS), np.int64)
_NO_FRAME, _NO_IDS = np.zeros(FRAME_WORDS, np.int64), np.zeros(2, np.int64)


class FeatureEngine:
    """A set of live features and their state. They go by id, so two versions of a name can be live.

    Aggregates that have the user in their key count only the users of `shard`.
    """

    def __init__(self, graphs: Iterable[Graph], settings: FeatureSettings, shard: Shard = WHOLE) -> None:
        self.shard, self._settings, self._strays = shard, settings, Strays()
        self._state = PlanState(Plan(graphs), settings.memory_limit_mb, (), KeyTable(), LOWEST)

    @property
    def plan(self) -> Plan:
        return self._state.plan

    @property
    def graphs(self) -> Mapping[str, Graph]:
        return self._state.plan.graphs

    @property
    def nbytes(self) -> int:
        return self._state.nbytes + self._strays.nbytes

    @property
    def personal_nbytes(self) -> int:
        """The part of `nbytes` that is under users' keys."""
        groups = {self._state.group_of[id_] for id_ in self._state.plan.personal.states}
        return sum(group.nbytes for group in groups) + self._strays.nbytes

    def fold(self, events: pa.Table) -> None:
        """Count the events. Neither their order nor how they are batched matters."""
        plan = self._state.plan
        if self.shard == WHOLE or len(own := held_rows(events["user_id"], self.shard)) == len(events):
            return self._fold(plan, events)
        self.fold_common(events)
        if plan.personal.spans:
            self._fold(plan.personal, _columns_for(plan.personal, events).take(own))

    def fold_common(self, events: pa.Table) -> None:
        """Count the events in the aggregates that every shard keeps whole."""
        self._fold(self.plan.common, _columns_for(self.plan.common, events))

    def serve(self, requests: Rows, ids: Sequence[str]) -> Values:
        """The features of each request, with no ad."""
        query = self._state.plan.query(ids)
        frame = self._read(query, Frame(query.program, len(requests)), requests)
        return self._values(query, frame.roots(query.slots), frame.items, frame.failed, [requests])

    def serve_candidates(self, requests: Rows, ads: Rows, counts: Words, ids: Sequence[str]) -> Values:
        """The features of each ad, of which the first `counts[0]` are the first request's, and so on."""
        query = self._state.plan.query(ids)
        split = query.split
        shared = self._read(split.requests, Frame(split.requests.program, len(requests)), requests)
        frame = Frame(split.candidates.program, len(ads))
        frame.spread(split.given_slots, shared, split.requests.slots, split.given_lists, counts)
        words = self._read(split.candidates, frame, ads).roots(split.candidates.slots)
        return self._values(query, words, frame.items, shared.failed | frame.failed, [requests, ads])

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
        words, frame = np.empty((len(query.ids), len(queries)), np.int64), Frame(program, 0)
        failed: dict[str, str] = {}
        sizes = (_piece_rows(len(each.slots)) for each in (self._state.plan.events, program))
        for folded, asked in _pieces(len(events), seen, *sizes):
            frame = Frame(program, asked.stop - asked.start, frame)
            if frame.rows:
                frame.load_table(queries[asked])
            if folded.stop > folded.start:
                jobs, seen_here = query.folding_jobs, seen[asked] - folded.start
                self._step(self._state.plan, jobs, query.reads, events[folded], frame.words, seen_here)
            else:
                self._look_up(query, frame)
            if frame.rows:
                frame.run(program.after_reads)
                words[:, asked] = frame.roots(query.slots)
            failed |= frame.failed
        return self._values(query, words, frame.items, failed, [ArrowRows(queries)])

    @property
    def horizon(self) -> int:
        """The earliest time that a query may have, since eviction has freed what earlier ones need."""
        return self._state.horizon

    def evict(self, now: int) -> None:
        """Free what no window holds any more. It is a promise that no later query is earlier than `now`."""
        run_now(self.evicting(now))

    def evicting(self, now: int) -> Task[None]:
        """`evict` in short steps, between which the engine may be used in any way."""
        self._state.expire(int(now))
        while self._state.tidy():
            yield None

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
        return self._empty(plan, cold)

    def adopting(self, backfilled: "FeatureEngine") -> Task[None]:
        """Copy a backfill's strings so far in short steps, which leaves `switch` little to do."""
        while self._state.texts.adopt(backfilled._state.texts):
            yield None

    def switch(self, graphs: Iterable[Graph] | Plan, backfilled: "FeatureEngine | None" = None) -> None:
        """Serve these graphs from now on, and free the state that none of them needs.

        `backfilled` must have seen exactly the events that this engine has, and must not be used again.
        """
        state = self._state
        groups, texts, horizon = state.groups, state.texts.tables[0], state.horizon
        if backfilled is not None:
            new = backfilled._state
            for id_ in new.stores.keys() & state.stores.keys():
                old, store = state.stores[id_], new.stores[id_]
                kept, loser = (old, new) if old.span > store.span else (store, state)  # a backfill may fail
                kept.too_long, kept.problem = min(old.too_long, store.too_long), store.problem or old.problem
                loser.group_of[id_].drop(id_)
            run_now(self.adopting(backfilled))
            groups, horizon = groups + new.groups, max(horizon, new.horizon)
        self._state = PlanState(_planned(graphs), state.limit_mb, groups, texts, horizon)

    def erasing(self, erased: ErasedUsers, found: GroupKeys) -> Task[None]:
        """Edit these users out, in short steps between which the engine may be used in any way."""
        state = None
        while state is not self._state:  # a switch starts it again
            for _ in erase(state := self._state, erased, found):
                yield None
                if state is not self._state:
                    break

    def entangled(self, since: int | None, users: Words) -> tuple["FeatureEngine | None", KeySearch]:
        """What `erasing` needs help with, where events from before `since` have expired.

        That is an engine of the stores to fold again, for `take_over`, and a search of the others' keys.
        """
        state = self._state
        kept, expired = entangled(state, since)
        fresh = self._empty(state.plan, {id_: state.stores[id_].span for id_ in kept})
        return fresh, KeySearch(state, expired, users)

    def take_over(self, refolded: "FeatureEngine") -> None:
        """`switch`, to the same features."""
        self.switch(self._state.plan, refolded)

    def drop_stores_of(self, other: "FeatureEngine") -> None:
        """Free the stores that another engine has too, which `missing` then names."""
        for id_ in other._state.stores:
            self._state.drop(id_)

    def inheriting(self, shard: Shard, extent: int, since: int | None) -> Inheritance:
        """Begin to become another shard. Others `add_to` this, and `inherit` ends it.

        `missing` then names the stores that are better folded again.
        """
        self.shard = shard
        return Inheritance(self._state, self._strays, shard, extent, since)

    def add_to(self, inheritance: Inheritance) -> None:
        inheritance.add(self._state, self._strays)

    def inherit(self, inheritance: Inheritance) -> None:
        self._strays = inheritance.finish()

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
        arrays = yield from self._state.snapshot()
        if self._strays.nbytes:
            arrays |= yield from elsewhere(self._strays.snapshot, self._state.groups)
        return arrays

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Replace the state with a snapshot's. `missing` then says what the snapshot lacked."""
        self._state, self._strays = self._state.restored(arrays), Strays(arrays)

    def warm(self) -> None:
        """Compile or load every kernel, so that no request or event waits for that."""
        row = ArrowRows(pa.table({"timestamp": [0]}))
        self.serve_candidates(row, row, np.ones(1, np.int64), list(self.graphs))
        no_time = pa.table({"timestamp": pa.nulls(1, pa.int64())})  # such an event counts nowhere
        self._step(plan := self._state.plan, plan.jobs, _NO_READS, no_time, _NO_FRAME, _NO_WORDS)
        self._load_events(plan, no_time).select(TIME.id, TIME.id)
        StoreGroup.warm()
        KeyTable.warm()

    def _empty(self, plan: Plan, spans: Mapping[str, int]) -> "FeatureEngine | None":
        if not spans:
            return None
        engine, limit_mb = FeatureEngine((), self._settings, self.shard), self._settings.memory_limit_mb
        engine._state = PlanState(plan.only(spans), limit_mb, (), KeyTable(), self._state.horizon)
        return engine

    def _values(
        self, query: Query, words: Words, items: Words, unreadable: dict[str, str], sources: list[Rows]
    ) -> Values:
        failed = {}
        if unreadable or self._state.stopped:
            failed = {id_: why for id_, why in self.stopped(unreadable).items() if id_ in query.lines}
            words[[query.lines[id_] for id_ in failed]] = NULL
        return Values(failed, query, words, items, self._state.texts.tables[0], sources, unreadable)

    def _read(self, query: Query, frame: Frame, rows: Rows) -> Frame:
        frame.load(rows)
        self._look_up(query, frame)
        frame.run(query.program.after_reads)
        return frame

    def _look_up(self, query: Query, asked: Frame) -> None:
        if asked.rows and len(query.reads):
            scratch = np.empty(KEY_RUN + asked.rows, np.int64)
            look_up(self._state.addresses, query.reading_jobs, query.reads, asked.words, scratch)

    def _fold(self, plan: Plan, events: pa.Table) -> None:
        size = _piece_rows(len(plan.events.slots))
        for start in range(0, len(events) if plan.spans else 0, size):
            piece = events if len(events) <= size else events.slice(start, size)
            self._step(plan, plan.jobs, _NO_READS, piece, _NO_FRAME, _NO_WORDS)

    def _step(
        self, plan: Plan, jobs: Words, reads: Words, events: pa.Table, asked: Words, seen: Words
    ) -> None:
        """Fold the events into the stores of the plan, or of a part of it, and make the reads of `asked`."""
        state = self._state
        folded = self._load_events(plan, events)
        self._strays.claim(plan, folded)
        ids, id_addresses = _event_ids(events) if plan.keeps_ids else (None, _NO_IDS)
        scratch = np.empty(scratch_words(folded.rows, len(folded.items), len(seen)), np.int64)
        tables = state.addresses_of(plan), jobs, reads, folded.words, id_addresses, asked, seen
        cursor = np.zeros(CURSOR_WORDS, np.int64)
        while not advance(*tables, scratch, cursor):
            if not state.make_room(plan.states[cursor[JOB]], int(cursor[UNPLACED])):
                cursor[PLACED] = 0  # the store has left its group
        del ids  # held until here, since the kernel has only their addresses
        state.hold_to_limit()

    def _load_events(self, plan: Plan, events: pa.Table) -> Frame:
        state = self._state
        if (tests := is_test(events)) is not None:  # with no time they count nowhere, and keep their rows
            times = pc.if_else(tests, None, events["timestamp"])
            events = events.set_column(events.schema.get_field_index("timestamp"), "timestamp", times)
        frame = Frame(plan.events, len(events))
        frame.load_table(events)
        if frame.failed:  # a store that has missed events would be wrong from here on
            failed = dependants(frame.failed, plan.events.nodes)
            for id_ in plan.states:
                for cause in failed.keys() & {*plan.nodes[id_].inputs, TIME.id}:
                    state.give_up(id_, failed[cause])
        for (condition, value), sources in plan.kept_strings.items():
            rows, words = frame.select(condition, value)
            for texts in state.texts.tables if len(rows) else ():
                if len(new := rows[texts.lookup_hashes(words) < 0]):
                    sources.copy(ArrowRows(events), frame.failed, texts, new)
        return frame


def prepare(graphs: Iterable[Graph], *id_lists: Sequence[str], shard: Shard = WHOLE) -> Plan:
    """A plan, built ahead of `missing`, `switch` and each list of ids' first query. It reads no state."""
    plan = Plan(graphs)
    for ids in ((), *id_lists):
        _ = plan.query(ids).split
    if shard != WHOLE:
        _ = plan.common.jobs, plan.personal.jobs
    return plan


def _planned(graphs: Iterable[Graph] | Plan) -> Plan:
    return graphs if isinstance(graphs, Plan) else Plan(graphs)


def _columns_for(plan: Plan, events: pa.Table) -> pa.Table:
    return events.select([name for name in events.schema.names if name in plan.columns])


def _event_ids(events: pa.Table) -> tuple[object, Words]:
    """What holds the ids, and the addresses of their offsets and bytes."""
    if (ids := ArrowRows(events).column("event_id")) is None:
        offsets = np.zeros(len(events) + 1, np.int64)
        return offsets, np.array([address(offsets), 0])
    offsets, text = string_buffers(as_strings(ids))
    return (offsets, text), np.array([address(offsets), text.ctypes.data])


def _piece_rows(slots: int) -> int:
    return min(max(_PIECE_WORDS // slots, 256), 1 << 15)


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
