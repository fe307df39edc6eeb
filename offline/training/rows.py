"""Labelled rows with their point-in-time features, kept in local files for the passes that follow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.features.point_in_time import PointInTime
from adloom.offline.training.labels import Labels, Split
from adloom.operators.baseline import Baseline
from adloom.operators.features.graph import Graph
from adloom.schemas.attributes import FEATURE_PREFIX
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration

# progress(completed, total, description)
Progress = Callable[[float, float, str], None]


def no_progress(completed: float, total: float, description: str) -> None:
    """For callers that show none."""


class FeatureRows:
    """Labelled rows in time order, with the columns that a `row_features` has added."""

    def __init__(self, tables: Iterable[pa.Table], folder: Path) -> None:
        self._paths: dict[Split, list[Path]] = {part: [] for part in Split}
        self._click_times = {part: [np.zeros(0, np.int64)] for part in Split}
        for number, table in enumerate(tables):
            for part in Split:
                if rows := table.filter(pc.equal(table["part"], part.value)):
                    self._paths[part].append(_write(rows, folder / f"{part.name}-{number}.arrow"))
                    self._click_times[part].append(rows["timestamp"].filter(rows["clicked"]).to_numpy())

    def tables(self, part: Split, graphs: Sequence[Graph]) -> Iterator[pa.Table]:
        """In time order, with a `feature__NAME` column for each of these graphs."""
        names = {FEATURE_PREFIX + _label(graph): FEATURE_PREFIX + graph.name for graph in graphs}
        for path in self._paths[part]:
            with pa.OSFile(str(path)) as file:
                table = pa.ipc.open_stream(file).read_all()
            yield table.rename_columns(names)

    def click_times(self, part: Split) -> npt.NDArray[np.int64]:
        return np.concatenate(self._click_times[part])


def row_features(settings: Settings, graphs: Iterable[Graph]) -> PointInTime:
    """For the baseline's feature and these, which may repeat a name."""
    distinct = {_label(graph): replace(graph, name=_label(graph)) for graph in (*graphs, Baseline().graph)}
    return PointInTime(settings, list(distinct.values()), parse_duration(settings.training.delay))


def feature_rows(
    settings: Settings,
    labels: Labels,
    graphs: Sequence[Graph],
    folder: Path,
    first: Split = Split.TRAIN,
    progress: Progress = no_progress,
) -> FeatureRows:
    """The rows from the part `first` on."""
    features, total = row_features(settings, graphs), labels.count(f"part >= {first.value}")

    def tables() -> Iterator[pa.Table]:
        done = 0
        for table in labels.tables(first):
            yield features.at(table)
            progress(done := done + len(table), total, "Computing features")

    return FeatureRows(tables(), folder)


def _label(graph: Graph) -> str:
    return f"{graph.name} ({graph.id})"


def _write(table: pa.Table, path: Path) -> Path:
    with pa.ipc.new_stream(
        str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
    ) as writer:
        writer.write_table(table.combine_chunks())
    return path
