"""A simulated marketplace with trained models, and its state in this process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import release_model, train
from adloom.operators.answers import Stamp
from adloom.operators.pipeline import answer
from adloom.operators.state import State
from adloom.operators.tasks import run_now
from adloom.schemas.messages import Result
from adloom.schemas.requests import parse_request
from adloom.schemas.settings import Settings, load_settings
from adloom.streams.playback.replay_setup import replay_state
from benchmarks.harness import note

_ADS_AT_ONCE = 20_000


def simulator(ads: int, seed: int) -> Simulator:
    """With no targeting or caps, which the peer does not have."""
    return Simulator(seed, ads=ads, targeted=0, capped=0, searches=0.8)


def trained_project(
    folder: Path, sim: Simulator, impressions: int, overrides: Mapping[str, Any] | None = None
) -> Settings:
    """The default models, trained on the simulator's history. A project that is there is used again."""
    root = folder / "trained"
    if not root.exists():
        note("training the default models")
        torch.set_num_threads(1)
        settings = make_project(folder / "training", sim, impressions, overrides)
        release_features(settings)
        train(settings)
        release_model(settings, force=True)
        settings.path("").rename(root)
    return load_settings(root, {"retrieval.threads": 1, "device": "cpu"})


def loaded_state(settings: Settings, sim: Simulator, impressions: int) -> State:
    note(f"loading {sim.ad_count:,} ads")
    state, _ = replay_state(settings, None, None)
    for start in range(0, sim.ad_count, _ADS_AT_ONCE):
        state.fold_ads(sim.ads(start, min(start + _ADS_AT_ONCE, sim.ad_count)))
    for events in sim.history(impressions):
        state.fold_events(events)
    tend(state)
    return state


def tend(state: State) -> None:
    """What a worker does between requests."""
    state.settle()
    while task := state.index.maintenance():
        run_now(task)


def whole_request(state: State, body: bytes, now: int) -> Result:
    """From a request's JSON to that of its result and its record."""
    request = parse_request(body, "", state.settings.attributes, state.settings.retrieval.k)
    (answered,) = answer(state, [request], Stamp(now))
    msgspec.json.encode(answered.result)
    msgspec.json.encode(answered.retrieval())
    return answered.result


def searches(sim: Simulator, count: int, slots: int) -> list[dict[str, Any]]:
    return [request for request in sim.requests(2 * count, slots) if "query" in request][:count]
