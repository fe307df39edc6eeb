"""Point-in-time feature values, from the operators that serve them and only what had arrived.

History and queries are both read once, forwards, so neither has to fit in memory.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.operators.features.engine import FeatureEngine
from adloom.operators.features.graph import Graph
from adloom.operators.features.store import window_of
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.attributes import FEATURE_PREFIX
from adloom.schemas.codecs.log import IMPORTED
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.schemas.settings import Settings
from adloom.schemas.tables import conform, query_schema
from adloom.schemas.targeting import AD_ID_FIELDS
from adloom.storage.ad_history import AdHistory
from adloom.storage.cursors import END, Cursor
from adloom.storage.data_dir import Storage
from adloom.storage.history import History
from adloom.storage.positions import FoldCache, extent

log = logging.getLogger(__name__)

Ints = NDArray[np.int64]

_MAX_TIMELINES = 8


def features_at(
    settings: Settings,
    graphs: Sequence[Graph],
    queries: Iterable[pa.Table],
    delay_ms: int = 0,
    fill_ads: bool = False,
) -> Iterator[pa.Table]:
    """`PointInTime.at` of each table."""
    return map(PointInTime(settings, graphs, delay_ms, fill_ads).at, queries)


def _beside(left: pa.Table, right: pa.Table) -> pa.Table:
    return pa.Table.from_arrays(left.columns + right.columns, schema=pa.schema([*left.schema, *right.schema]))


class PointInTime:
    """The passes over history that answer queries: one by time, and one for each worker's positions.

    A query sees the live events logged before it, and the imported ones more than `delay_ms` before it. One
    with `positions` sees exactly what a result with those saw instead. `fill_ads` sets the ad's columns from
    `ad_id`, as the ad was then.
    """

    def __init__(
        self, settings: Settings, graphs: Sequence[Graph], delay_ms: int = 0, fill_ads: bool = False
    ) -> None:
        self.settings, self.graphs, self.delay_ms, self.fill_ads = settings, graphs, delay_ms, fill_ads
        self.history = History(Storage(settings), settings.attributes)
        self._by_positions: FoldCache[_Timeline] = FoldCache(_MAX_TIMELINES)
        self._latest, self._refreshes = -END, 0

    def at(self, table: pa.Table) -> pa.Table:
        """The queries with a `feature__NAME` column for each graph. `timestamp` must never decrease."""
        if table["timestamp"].null_count:
            raise AdloomError("a query has no timestamp; give each the time that its features are wanted at.")
        times = table["timestamp"].to_numpy()
        if np.any(times[:1] < self._latest) or np.any(times[1:] < times[:-1]):
            raise AdloomError("the queries are not in time order; sort them by timestamp.")
        if self._latest == -END and len(times):
            self._warn_of_expired_events(int(times[0]))
        self._latest = int(times.max(initial=self._latest))
        found = self._answer(table)
        return _beside(table.drop_columns([n for n in found.schema.names if n in table.schema.names]), found)

    def refresh(self) -> None:
        """Let later queries see the events that have been archived since."""
        self._refreshes += 1

    @cached_property
    def _by_time(self) -> "_Timeline":
        return _Timeline(self, self.history.segments.live(), "logged_at")

    def _warn_of_expired_events(self, first_query: int) -> None:
        """Workers keep counting the events that retention has deleted. A fold of the archive cannot."""
        oldest = {file.partition: file for file in reversed(self.history.archive.files("events"))}
        date = max((file.date for file in oldest.values() if file.start), default=None)
        if date is None:
            return
        kept_ms = first_query - int(datetime.fromisoformat(f"{date}T00:00Z").timestamp() * 1000)
        reads = ((graph.name, node) for graph in self.graphs for node in graph.nodes if node.op == "read")
        if short := sorted({name for name, read in reads if window_of(read) > kept_ms}):
            log.warning(
                "Events from before %s have expired from the archive, so these features may count less here "
                "than they did when served: %s. Keep events longer, or shorten their windows.",
                date,
                ", ".join(short),
            )

    def _answer(self, table: pa.Table) -> pa.Table:
        queries = conform(table, query_schema(self.settings.attributes))
        if "positions" not in table.schema.names or table["positions"].null_count == len(table):
            return self._at_times(queries)
        return self._at_either(queries, table["positions"].to_pylist())

    def _at_times(self, queries: pa.Table) -> pa.Table:
        self._by_time.reach_on(self._refreshes)
        times = queries["timestamp"].to_numpy()
        limits = dict.fromkeys(self._by_time.events, times) | {IMPORTED: times - self.delay_ms}
        return self._by_time.answer(queries, limits, times)

    def _at_positions(self, timeline: "_Timeline", queries: pa.Table, positions: list[Positions]) -> pa.Table:
        timeline.reach_on(self._refreshes)
        limits = {IMPORTED: np.full(len(queries), END)}
        for p in timeline.events.keys() - {IMPORTED}:
            limits[p] = np.array([at.events[p] if p < len(at.events) else 0 for at in positions])
        return timeline.answer(queries, limits, np.array([at.catalog for at in positions]))

    def _at_either(self, queries: pa.Table, column: list[dict[str, Any] | None]) -> pa.Table:
        positions = {
            row: Positions(at["catalog"], tuple(at["events"]), tuple(at["imports"]))
            for row, at in enumerate(column)
            if at is not None
        }
        order = [row for row in range(len(column)) if row not in positions]
        parts = [self._at_times(queries.take(order))] if order else []
        chains = self._chained(positions, queries["timestamp"].to_pylist())
        while chains:
            timeline, rows = chains.popitem()
            parts.append(self._at_positions(timeline, queries.take(rows), [positions[row] for row in rows]))
            order += rows
        found = pa.concat_tables(parts)
        return found.take(np.argsort(order)) if found.num_columns else found

    def _chained(self, positions: Mapping[int, Positions], times: list[int]) -> dict["_Timeline", list[int]]:
        chains: dict[_Timeline, list[int]] = {}
        for row in sorted(positions, key=lambda row: (times[row], extent(positions[row]))):
            at = positions[row]
            self.history.require(at)
            held = self._by_positions.take(at)
            timeline = held[0] if held else _Timeline(self, at.imports, "offset")
            self._by_positions.put(timeline, at)
            chains.setdefault(timeline, []).append(row)
        return chains


class _Timeline:
    """One forward pass over history, whose log is read by `clock`: `logged_at` or `offset`."""

    def __init__(self, shared: PointInTime, imports: Sequence[int], clock: str) -> None:
        self._shared = shared
        self.events = shared.history.event_cursors(imports, clock)
        self._imports, self._clock = imports, clock
        self._columns = {FEATURE_PREFIX + graph.name: graph.id for graph in shared.graphs}
        self._warned: set[str] = set()
        self._refreshes = 0

    def reach_on(self, refreshes: int) -> None:
        if refreshes != self._refreshes:
            self._shared.history.extend_cursors(self.events, self._clock)
            self._refreshes = refreshes

    @cached_property
    def _engine(self) -> FeatureEngine:
        return FeatureEngine(self._shared.graphs, self._shared.settings.feature_store)

    @cached_property
    def _ads(self) -> "_AdTimeline":
        return _AdTimeline(self._shared.history, self._imports, self._clock)

    def answer(self, queries: pa.Table, limits: Mapping[int, Ints], catalog_limits: Ints) -> pa.Table:
        """The new columns. Query i sees the rows of a source whose clock is below limits[source][i]."""
        found = queries.select([])
        if self._shared.fill_ads:
            queries = self._ads.fill(queries, catalog_limits)
            found = queries.select(self._ads.columns)
        if not self._columns:
            return found
        return _beside(found, pa.concat_tables(list(self._values(queries, limits)) or [self._no_values()]))

    def _no_values(self) -> pa.Table:
        return pa.schema({FEATURE_PREFIX + g.name: g.arrow_type for g in self._shared.graphs}).empty_table()

    def _values(self, queries: pa.Table, limits: Mapping[int, Ints]) -> Iterator[pa.Table]:
        sources = [(cursor, limits[source]) for source, cursor in self.events.items()]
        count, done = len(queries), 0
        while done < count:
            # Queries before `ready` need nothing beyond the stretches that the cursors hold.
            ready = min(int(np.searchsorted(limit, cursor.reach(), "right")) for cursor, limit in sources)
            events, first_seen_by = _take(sources, min(ready, count - 1))
            self._engine.evict(queries["timestamp"][done].as_py())
            if ready == done:
                self._engine.fold(events)
                continue
            seen = np.searchsorted(first_seen_by, np.arange(done, ready), "right")
            ids = list(self._columns.values())
            values = self._engine.fold_and_query(events, queries.slice(done, ready - done), seen, ids)
            self._warn(values.failed)
            yield values.table(self._columns)
            done = ready

    def _warn(self, failed: Mapping[str, str]) -> None:
        for graph in self._shared.graphs:
            if graph.id in failed and graph.name not in self._warned:
                self._warned.add(graph.name)
                log.warning("feature %r is null from here on: %s", graph.name, failed[graph.id])


def _take(sources: list[tuple[Cursor, Ints]], query: int) -> tuple[pa.Table, Ints]:
    """The held events that a query sees, in the order of the first query to see each, and that query."""
    tables, firsts = [], []
    for cursor, limits in sources:
        rows, clocks = cursor.take(int(limits[query]))
        tables.append(rows)
        firsts.append(np.searchsorted(limits, clocks, "right"))
    events, first = pa.concat_tables(tables), np.concatenate(firsts)
    if np.all(first[:-1] <= first[1:]):
        return events, first
    order = np.argsort(first, kind="stable")
    return events.take(order), first[order]


class _AdTimeline:
    """Ads as they were: in the log's catalogue, or else as imported."""

    def __init__(self, history: History, imports: Sequence[int], clock: str) -> None:
        attributes = history.attributes
        self.columns = [*AD_ID_FIELDS[1:], *(field.name for field in attributes.ad_fields())]
        self._imported: AdHistory = history.segments.ad_history(attributes, imports)
        self._catalog = Catalog(attributes)
        self._log = history.ad_cursor(clock)

    def fill(self, queries: pa.Table, limits: Ints) -> pa.Table:
        ad_ids = queries["ad_id"].combine_chunks()
        ads = self._imported.as_of(ad_ids, queries["timestamp"].to_numpy())
        if len(queries):
            logged = pa.concat_tables(self._logged(ad_ids, limits))
            rows = np.arange(len(queries)) + len(queries) * pc.is_null(logged["ad_id"]).to_numpy()
            ads = pa.concat_tables([logged.select(self.columns), ads.select(self.columns)]).take(rows)
        for name in self.columns:
            index = queries.schema.get_field_index(name)
            queries = queries.set_column(index, queries.field(index), ads[name])
        return queries

    def _logged(self, ad_ids: pa.Array, limits: Ints) -> Iterator[pa.Table]:
        start = 0
        while start < len(ad_ids):
            for ads in self._log.until(int(limits[start])):
                self._catalog.apply(ads)
            stop = int(np.searchsorted(limits, self._log.upcoming(), "right"))
            yield self._catalog.take(self._catalog.lookup(ad_ids[start:stop]))
            start = stop
