"""Labelled rows with their point-in-time features, kept in local files for the passes that follow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.features.point_in_time import features_at
from adloom.offline.training.labels import Labels, Split
from adloom.operators.features.graph import Graph
from adloom.schemas.attributes import FEATURE_PREFIX
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration

# progress(completed, total, description)
Progress = Callable[[float, float, str], None]


def no_progress(completed: float, total: float, description: str) -> None:
    """For callers that show none."""


class FeatureRows:
    """Labelled rows from the part `first` on, with the values of `graphs`, which may repeat a name."""

    def __init__(
        self,
        settings: Settings,
        labels: Labels,
        graphs: Sequence[Graph],
        folder: Path,
        first: Split = Split.TRAIN,
        progress: Progress = no_progress,
    ) -> None:
        self._paths: dict[Split, list[Path]] = {part: [] for part in Split}
        distinct = {_label(graph): replace(graph, name=_label(graph)) for graph in graphs}
        delay_ms = parse_duration(settings.training.delay)
        done, total = 0, labels.count(f"part >= {first.value}")
        for table in features_at(settings, list(distinct.values()), labels.tables(first), delay_ms):
            for part in Split:
                if rows := table.filter(pc.equal(table["part"], part.value)):
                    self._paths[part].append(_write(rows, folder / f"{part.name}-{done}.arrow"))
            done += len(table)
            progress(done, total, "Computing features")

    def tables(self, part: Split, graphs: Sequence[Graph]) -> Iterator[pa.Table]:
        """In time order, with a `feature__NAME` column for each of these graphs."""
        names = {FEATURE_PREFIX + _label(graph): FEATURE_PREFIX + graph.name for graph in graphs}
        for path in self._paths[part]:
            with pa.OSFile(str(path)) as file:
                table = pa.ipc.open_stream(file).read_all()
            yield table.rename_columns(names)


def _label(graph: Graph) -> str:
    return f"{graph.name} ({graph.id})"


def _write(table: pa.Table, path: Path) -> Path:
    with pa.ipc.new_stream(
        str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
    ) as writer:
        writer.write_table(table.combine_chunks())
    return path
