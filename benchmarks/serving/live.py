"""A request's CPU time with a newly trained model, beside that model with no live terms and the release's."""

import time
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.compute as pc

from adloom.models.interface import Model
from adloom.models.runtime.trained import TrainedModel
from adloom.offline.simulator import Simulator
from adloom.offline.training import train
from adloom.operators.state import State
from adloom.schemas.settings import Settings, load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore
from benchmarks.harness import time_in_turns
from benchmarks.in_memory import tend, whole_request
from benchmarks.quality.retrieval import simulated_project
from benchmarks.released import train_with_release
from benchmarks.serving.sides import IMPRESSIONS, SHORT_FIT

_REQUESTS, _BETWEEN_FOLDS, _GAP_MS, _IMPRESSIONS_A_SECOND = 200, 10, 10, 300


def measure_live(folder: Path, ads: int, turns: int) -> tuple[dict[str, Any], dict[str, float]]:
    root = simulated_project(folder / "live", Simulator(flares=0.3), IMPRESSIONS, 0).root
    settings = load_settings(root, {"retrieval.threads": 1, "device": "cpu", **SHORT_FIT})
    train_with_release(settings)
    old, new = map(ModelStore(Storage(settings)).load, ["v1", train(settings).version])
    assert new.live_terms, "the model got no live terms to time"
    still = TrainedModel(
        "v2", msgspec.structs.replace(new.config, live_terms=()), new.encoder, new.retriever, new.ranker
    )
    sides = {
        name: _Side(settings, model, ads)
        for name, model in (("released", old), ("still", still), ("live", new))
    }
    seconds = time_in_turns({name: side.serve for name, side in sides.items()}, turns, time.process_time)
    figures = {f"{name}_model_ms": 1000 * spent / _REQUESTS for name, spent in seconds.items()}
    ratios = {
        "live_bias_cost": seconds["live"] / seconds["still"],
        "new_model_cost": seconds["live"] / seconds["released"],
    }
    return figures, ratios


class _Side:
    """A request every 10 ms. Events are folded ten times a second, and that is timed too."""

    def __init__(self, settings: Settings, model: Model, ads: int) -> None:
        self._sim = sim = Simulator(ads=ads, days=1 / 48, flares=0.3)
        self._events, self._now = sim.events(1800 * _IMPRESSIONS_A_SECOND), sim.end - 300_000
        self._state = State(settings, model=model)
        self._state.fold_ads(sim.ads())
        self._state.fold_events(self._events.filter(pc.field("timestamp") < self._now))
        self._times = self._events["timestamp"].to_numpy()
        self._bodies = list(map(msgspec.json.encode, sim.requests(_REQUESTS)))
        for _ in range(3):  # for the index to fit the queries
            self.serve()
            tend(self._state)

    def serve(self) -> None:
        for first in range(0, _REQUESTS, _BETWEEN_FOLDS):
            start, end = self._times.searchsorted([self._now, self._now + _GAP_MS * _BETWEEN_FOLDS])
            self._state.fold_events(self._events[start:end])
            for body in self._bodies[first : first + _BETWEEN_FOLDS]:
                self._now += _GAP_MS
                self._state.settle(self._now)
                whole_request(self._state, body, self._now)
