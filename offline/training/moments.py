"""The catalogue as it stood at some clicks: which ads there were, and their own features' values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.models.training.metrics import Array
from adloom.offline.features.point_in_time import PointInTime
from adloom.offline.training.ad_lifetimes import AdLifetimes
from adloom.operators.baseline import Baseline
from adloom.operators.features import ad, event, events, feature
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.graph import Graph
from adloom.schemas.attributes import FEATURE_PREFIX, Attributes
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.schemas.words import source_of

TRENDING = {
    window: compile_feature(
        feature(events.where(event.type == "click").by(ad.id).count(window=window), name="trending"),
        Attributes(),
    )
    for window in ("15m", "1h", "6h", "1d")
}

_MOST_VALUES = 10_000_000
_MOST_SCORES = 400_000_000  # since recall scores every ad for a click
_LEAST_MOMENTS, _LEAST_CLICKS = 16, 4000
_MOMENT_MS = 300_000
_QUERIES_AT_ONCE = 65_536


@dataclass(frozen=True)
class Moments:
    """`of_click` has each click's moment, or -1 for one that is left out. The others are [moments, ads]."""

    of_click: Array
    present: Array
    values: dict[str, Array]  # by the feature's id, with NaN for null


class MomentReader:
    """Reads `graphs`, and those of the baseline and of trending, at times that never go back."""

    def __init__(self, settings: Settings, graphs: Iterable[Graph]) -> None:
        every = (*graphs, Baseline().graph, *TRENDING.values())
        self._graphs = list({graph.id: replace(graph, name=graph.id) for graph in every}.values())
        self._features = PointInTime(settings, self._graphs, parse_duration(settings.training.delay))
        self._lifetimes = AdLifetimes(self._features.history)
        inputs = (node for graph in self._graphs for node in graph.nodes if node.reads_ad)
        self._columns = {source_of(node.params[0]) for node in inputs}

    def refresh(self) -> None:
        """Take in what has been archived since."""
        self._features.refresh()
        self._lifetimes.refresh()

    def read(self, click_times: Array, ads: pa.Table, effort: float = 1) -> Moments:
        """`ads` as `Labels.ads` gives them. Less `effort` takes fewer moments."""
        most = int(effort * _MOST_VALUES / max(len(self._graphs), 10) / len(ads))
        of_click, times = _grouped(click_times, max(most, _LEAST_MOMENTS), _MOST_SCORES // len(ads))
        shape, own = (len(times), len(ads)), ads.select(self._columns.intersection(ads.schema.names))
        present = np.zeros(shape, np.bool_)
        values = {graph.id: np.zeros(shape, np.float32) for graph in self._graphs}
        for start in range(0, present.size, _QUERIES_AT_ONCE):
            cells = np.arange(start, min(start + _QUERIES_AT_ONCE, present.size))
            at, rows = times[cells // len(ads)], cells % len(ads)
            found = self._features.at(own.take(rows).append_column("timestamp", pa.array(at)))
            span = slice(start, start + len(cells))
            present.ravel()[span] = self._lifetimes.present(
                found["ad_id"], at, ads["first_row_at"].to_numpy()[rows]
            )
            for id_, held in values.items():
                held.ravel()[span] = pc.cast(found[FEATURE_PREFIX + id_], pa.float32(), safe=False).to_numpy()
        return Moments(of_click, present, values)


def _grouped(times: Array, most_moments: int, most_clicks: int) -> tuple[Array, Array]:
    """Evenly spread runs of clicks, each with the time of its first.

    A run lasts about five minutes, and longer only where there would be too few clicks otherwise.
    """
    if not (count := len(times)):
        return times, times
    stride = math.ceil(count / most_moments)
    typical = int(np.median(times.searchsorted(times + _MOMENT_MS) - np.arange(count)))
    size = max(min(typical, most_clicks // most_moments), math.ceil(_LEAST_CLICKS / most_moments))
    runs, places = np.divmod(np.arange(count), stride)
    distinct, of_run = np.unique(times[::stride], return_inverse=True)
    return np.where(places < size, of_run[runs], -1), distinct
