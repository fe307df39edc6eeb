"""Releases as the objects that a worker runs."""

import logging
from dataclasses import dataclass

from adloom.models.interface import Model
from adloom.operators.features.graph import Graph
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore, load_model
from adloom.storage.releases import Releases
from adloom.streams.worker import metrics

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
        self._storage = storage
        self._device = device
        self._attributes = settings.attributes
        self._features = FeatureSet(0, {}, [], [])
        self._graphs: dict[tuple[str, int], Graph] = {}

    def features(self) -> FeatureSet:
        """The latest release: the same object until there is another."""
        number = len(self.releases.history("features"))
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
        return len(self.releases.history("model"))

    def model(self, number: int) -> Model:
        release = self.releases.get("model", number) if number else None
        model = load_model(self._storage, release, self._device)
        ModelStore(self._storage).warn_of_mismatch(model.version, self._attributes)
        return model

    def newest_model_that_loads(self) -> tuple[int, Model]:
        for number in range(self.model_number(), 0, -1):
            try:
                return number, self.model(number)
            except AdloomError as error:
                metrics.release_failures.labels("model").inc()
                log.error("Model release %d cannot be used, so an earlier one serves: %s", number, error)
        return 0, self.model(0)
