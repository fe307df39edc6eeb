"""The part of the ads' retrieval biases that follows their own features.

Windows slide, so a feature changes with no event. Each ad's are therefore read as of the end of its current
period. The periods' ends are spread by a hash of the ad, so a few ads are due at a time, and a bias is still
a function of the state and the time alone.
"""

import numpy as np
import pyarrow as pa

from adloom.models.inputs.columns import numbers_of
from adloom.models.interface import Floats, Retriever
from adloom.models.live import live_bias
from adloom.operators.features.engine import FeatureEngine
from adloom.operators.features.graph import Graph, Node, ReadParams, ancestry
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.memory import grown
from adloom.operators.tables.stale_ads import StaleAds
from adloom.schemas.attributes import CANDIDATE_PREFIX
from adloom.schemas.rows import ArrowRows

_PHASES = 256
_PERIOD_MS = (5_000, 300_000)  # a twelfth of the shortest window, within these
_NO_SLOTS = np.zeros(0, np.int64)


def can_move_bias(graph: Graph) -> bool:
    """Whether it is a number that only an ad's own events, its edits and time can change."""
    nodes = {node.id: node for node in graph.nodes}
    needed = ancestry([graph.id], nodes, through_state=False)
    reads = [node for node in needed if node.op == "read"]

    def is_by_ad(key: Node) -> bool:
        parts = map(nodes.__getitem__, key.inputs if key.op == "key" else ())
        return key.params == ("ad_id",) or any(map(is_by_ad, parts))

    def is_own(node: Node) -> bool:
        if node.op == "input" and node.params != ("timestamp",):
            return node.reads_ad and not node.params[0].startswith(CANDIDATE_PREFIX)
        return node.op not in ("hour", "weekday")

    is_number = graph.dtype in ("int", "float") and not graph.categorical
    return (
        is_number
        and bool(reads)
        and all(map(is_own, needed))
        and all(is_by_ad(nodes[r.inputs[1]]) for r in reads)
    )


def live_graphs(model: Retriever) -> list[Graph]:
    """The features of its live terms, in their order."""
    named = {graph["name"]: graph for graph in model.features}
    return [Graph.from_json(named[term.feature]) for term in model.live_terms]


class LiveBiases:
    """Makes each model's `LiveBias`. `now` is the latest known time, for a model that is being prepared."""

    def __init__(self, catalog: Catalog, features: FeatureEngine) -> None:
        self.catalog, self.features, self.now = catalog, features, 0

    def __call__(self, model: Retriever) -> "LiveBias | None":
        return LiveBias(self, model) if model.live_terms else None


class LiveBias:
    """One model's live terms, and which ads' may have changed."""

    def __init__(self, shared: LiveBiases, model: Retriever) -> None:
        self._shared, self._terms = shared, model.live_terms
        graphs = live_graphs(model)
        self._ids = [graph.id for graph in graphs]
        reads = (ReadParams(*node.params) for graph in graphs for node in graph.nodes if node.op == "read")
        period = min([_PERIOD_MS[1], *(read.window // 12 for read in reads if read.window)])
        self._step_ms = max(period, _PERIOD_MS[0]) // _PHASES
        self._tick: int | None = None
        self._phases = np.zeros(0, np.uint8)  # by slot
        self.stale = StaleAds(shared.catalog)

    @property
    def now(self) -> int:
        return self._shared.now

    def due(self, now: int) -> np.ndarray:
        """The slots whose terms may not be those of this time. The caller must ask for them all."""
        tick, before = now // self._step_ms, self._tick
        if tick == before:
            return self.stale.take() if self.stale.count else _NO_SLOTS
        self._tick = tick
        if before is None or abs(tick - before) >= _PHASES:
            self.stale.mark_all()
            return self.stale.take()
        has_ended = self._phases - np.uint8((min(tick, before) + 1) % _PHASES) < abs(tick - before)
        slots = np.flatnonzero(has_ended[: self._shared.catalog.capacity])
        return np.union1d(slots, self.stale.take()) if self.stale.count else slots

    def of(self, slots: np.ndarray, now: int) -> Floats:
        catalog, following = self._shared.catalog, now // self._step_ms + 1
        ads = catalog.rows(slots)
        self._phases = grown(self._phases, catalog.capacity)
        phases = self._phases[slots] = ads.held_words("ad_id").astype(np.uint8)
        ends = (following + (phases.astype(np.int64) - following) % _PHASES) * self._step_ms
        times = ArrowRows(pa.table({"timestamp": ends}))
        values = self._shared.features.serve_candidates(times, ads, np.ones(len(ads), np.int64), self._ids)
        return live_bias(self._terms, [numbers_of(values.words(id_), len(ads)) for id_ in self._ids])
