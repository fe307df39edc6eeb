"""Releases as the objects that a worker runs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from adloom.models.interface import BASELINE, Model
from adloom.operators.features.graph import Graph
from adloom.operators.index.device import with_room
from adloom.operators.shadow import Shadow
from adloom.operators.variants import Arms
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import load_arms, load_shadow
from adloom.storage.models import ModelStore, load_model
from adloom.storage.releases import ReleaseKind, Releases
from adloom.streams.worker import metrics

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FeatureSet:
    number: int
    live: dict[str, Graph]
    replaced: list[tuple[Graph, int]]  # each with the time until which it stays warm
    changed: list[Graph]  # those that this release itself made live

    def warm(self, now: int) -> list[Graph]:
        return [graph for graph, until in self.replaced if now < until]


class ReleaseLoader:
    def __init__(self, settings: Settings, storage: Storage, device: str) -> None:
        self.releases = Releases(storage)
        self.keep_warm_ms = parse_duration(settings.feature_store.keep_warm)
        self.trained_at: dict[str, int] = {}  # of the models that were loaded, by version
        self._storage = storage
        self._device, self._falls_back = device, settings.device == "auto"
        self._attributes = settings.attributes
        self._features = FeatureSet(0, {}, [], [])
        self._graphs: dict[tuple[str, int], Graph] = {}

    def features(self) -> FeatureSet:
        """The latest release: the same object until there is another."""
        number = self.releases.count("features")
        if number == self._features.number:
            return self._features
        features, graphs, now = FeatureSet(number, {}, [], []), {}, now_ms()
        for name, versions in self.releases.feature_versions(number).items():
            for version in versions:
                until = None if version.replaced_at is None else version.replaced_at + self.keep_warm_ms
                if until is not None and until <= now:
                    continue
                key = name, version.release
                graph = graphs[key] = self._graphs.get(key) or Graph.from_json(version.graph)
                if until is None:
                    features.live[name] = graph
                else:
                    features.replaced.append((graph, until))
                if version.release == number:
                    features.changed.append(graph)
        self._features, self._graphs = features, graphs
        return features

    def model_number(self) -> int:
        return self.releases.count("model")

    def experiments_number(self) -> int:
        return self.releases.count("experiments")

    def shadow_number(self) -> int:
        return self.releases.count("shadows")

    def model(self, number: int) -> Model:
        release = self.releases.get("model", number) if number else None
        return self._noted(self._load(partial(load_model, self._storage, release)))

    def arms(self, number: int, held: Model | None = None) -> Arms:
        arms = self._load(partial(load_arms, self._storage, self.releases, number, held=held))
        if arms.model and arms.model is not held:
            self._noted(arms.model)
        return arms

    def shadow(self, number: int) -> Shadow | None:
        model = self._load(partial(load_shadow, self._storage, self.releases, number))
        return Shadow(self._noted(model)) if model else None

    def newest_that_loads(self, kind: ReleaseKind, load: Callable[[int], T]) -> tuple[int, T]:
        for number in range(self.releases.count(kind), 0, -1):
            try:
                return number, load(number)
            except AdloomError as error:
                metrics.release_failures.labels(kind).inc()
                log.error("Release %d (%s) cannot be used, so an earlier one serves: %s", number, kind, error)
        return 0, load(0)

    def _load(self, load: Callable[[str], T]) -> T:
        return with_room(load, self._device) if self._falls_back else load(self._device)

    def _noted(self, model: Model) -> Model:
        if model.version != BASELINE:
            store = ModelStore(self._storage)
            store.warn_of_mismatch(model.version, self._attributes)
            self.trained_at[model.version] = store.card(model.version).trained_at
        return model
