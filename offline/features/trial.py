"""Trying features on the newest events in the archive, before any worker has to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adloom.operators.features.engine import FeatureEngine
from adloom.operators.features.graph import Graph
from adloom.schemas.errors import quoted
from adloom.schemas.settings import Settings
from adloom.schemas.tables import conform, event_schema
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments

SAMPLE_EVENTS = 50_000
_QUERIES = 1_000


@dataclass(frozen=True)
class Sample:
    """The newest events of history."""

    events: pa.Table  # in time order
    total_events: int  # in all of history; estimated from file sizes for the log


class TrialResult(NamedTuple):
    """A trial's error or note for one feature."""

    error: str | None = None
    note: str | None = None


def sample_history(settings: Settings) -> Sample:
    storage, schema = Storage(settings), event_schema(settings.attributes)
    logged, logged_total = _newest_logged(Archive(storage), schema)
    imported, imported_total = _newest_imported(Segments(storage), settings, SAMPLE_EVENTS - len(logged))
    return Sample(pa.concat_tables([imported, logged]).sort_by("timestamp"), logged_total + imported_total)


def try_features(settings: Settings, graphs: Sequence[Graph], sample: Sample) -> dict[str, TrialResult]:
    """Fold the sample and ask for each feature at some of its events; gives a result for each name."""
    try:
        return _try_together(settings, graphs, sample.events)
    except Exception as error:
        if len(graphs) == 1:
            return {graphs[0].name: TrialResult(error=_failure(graphs[0], repr(error)))}
    # Halving finds the one at fault without running thousands alone.
    middle = len(graphs) // 2
    return try_features(settings, graphs[:middle], sample) | try_features(settings, graphs[middle:], sample)


def _try_together(settings: Settings, graphs: Sequence[Graph], events: pa.Table) -> dict[str, TrialResult]:
    engine = FeatureEngine(graphs, settings.feature_store)
    if not len(events):
        return dict.fromkeys((graph.name for graph in graphs), TrialResult())
    rows = np.unique(np.linspace(0, len(events) - 1, _QUERIES).astype(np.int64))
    values = engine.fold_and_query(events, events.take(rows), rows + 1, [graph.id for graph in graphs])
    reasons = {**values.failed, **engine.stopped()}
    results = {}
    for graph in graphs:
        if graph.id in reasons:
            results[graph.name] = TrialResult(error=_failure(graph, reasons[graph.id]))
        elif (column := values.column(graph.id)).null_count == len(rows):
            results[graph.name] = TrialResult(note=f"always null on {len(events):,} recent events")
        elif len(rows) == _QUERIES and column[1:].equals(column[:-1]):
            results[graph.name] = TrialResult(note=f"always {quoted(column[0].as_py())} on recent events")
        else:
            results[graph.name] = TrialResult()
    return results


def _failure(graph: Graph, reason: str) -> str:
    return f"Feature {graph.name!r} failed on a sample of the archive: {reason}"


def _newest_logged(archive: Archive, schema: pa.Schema) -> tuple[pa.Table, int]:
    files = archive.files("events")
    partitions = {file.partition for file in files}
    tables, rows, size = [schema.empty_table()], 0, 0
    for partition in sorted(partitions):
        wanted = -(-SAMPLE_EVENTS // len(partitions))
        for file in reversed([file for file in files if file.partition == partition]):
            held = schema.empty_table()
            for table in archive.read("events", partition, file.start, file.end):
                held = _last(pa.concat_tables([held, conform(table, schema)]), wanted)
                rows += len(table)
            tables.append(held)
            size, wanted = size + file.size, wanted - len(held)
            if not wanted:
                break
    return pa.concat_tables(tables), rows * sum(file.size for file in files) // max(size, 1)


def _newest_imported(segments: Segments, settings: Settings, wanted: int) -> tuple[pa.Table, int]:
    schema = event_schema(settings.attributes)
    parts = sorted((part for s in segments.select("events") for part in s.parts), key=lambda part: part.end)
    total, newest = sum(part.rows for part in parts), schema.empty_table()
    while parts and len(newest) < wanted:
        tables = (conform(table, schema) for table in segments.read([parts.pop()]))
        newest = _last(pa.concat_tables([*tables, newest]), wanted)
    return segments.ad_history(settings.attributes).join(newest) if len(newest) else newest, total


def _last(table: pa.Table, count: int) -> pa.Table:
    return table.slice(max(0, len(table) - count))
