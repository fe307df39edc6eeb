"""A comparison of two versions' answers to the same traffic.

The recorded users reacted to what was really shown, so nothing here says which version would earn more.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
from msgspec import Struct

from adloom.offline.features.verify import agree
from adloom.operators.features.graph import Graph
from adloom.schemas.messages import DeadLetter, RankedAd, Result
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from adloom.streams.playback.recording import Recording, read_recording
from adloom.streams.playback.replay import Replay
from adloom.streams.playback.replay_setup import Features

SCORES = ("retrieval_score", "p_click", "ecpm_micros", "price_micros")
_EXAMPLES = 10


class Shift(Struct):
    """A score's change, after minus before, over the ads that both versions showed for one request."""

    mean: float
    mean_absolute: float
    p05: float
    p50: float
    p95: float


class ChangedWinner(Struct):
    """A request whose first ad changed."""

    request_id: str
    before: str | None
    after: str | None


class MovedFeature(Struct):
    """How often a feature's value changed, and by how much."""

    name: str
    compared: int
    moved: int
    mean_absolute_shift: float | None  # over the numbers that moved


class Comparison(Struct):
    """The differences between two versions' results."""

    model_before: str | None
    model_after: str | None
    requests: int
    changed_winners: int
    changed_rankings: int
    overlap: float | None  # the mean share of a result's ads that both showed
    examples: list[ChangedWinner]
    score_shifts: dict[str, Shift]
    features_moved: list[MovedFeature]
    features_added: list[str]
    features_removed: list[str]


def compare(
    recording: Recording,
    settings: Settings,
    features: Features = None,
    model: str | None = None,
    from_history: bool = False,
    on_dead_letter: Callable[[DeadLetter], None] | None = None,
    progress: Callable[[int], None] | None = None,
) -> Comparison:
    """Before is what is released, or as written if nothing ever was. After is what `replay` would run."""
    releases = Releases(Storage(settings))
    live = {name: Graph.from_json(graph) for name, graph in releases.features().items()}
    latest = releases.latest("settings")
    served = releases.settings_at(latest.number if latest else 0, settings)
    # Features may have been released on attributes that were declared since a worker last started.
    served = served.model_copy(update={"attributes": settings.attributes})
    version = partial(Replay, from_history=from_history, debug=True)
    before = version(served, features=live if releases.latest("features") else None)
    after = version(settings, features=features, model=model)
    first, second = tee(read_recording(recording))
    tally = _Tally()
    for pair in zip(before.play(first, lambda _: None), after.play(second, on_dead_letter), strict=True):
        tally.add(*pair)
        if progress:
            progress(tally.requests)
    return tally.summary()


class _Tally:
    """The running counts of a comparison."""

    def __init__(self) -> None:
        self.requests = self._winners = self._rankings = 0
        self._models: tuple[str | None, str | None] = (None, None)
        self._examples: list[ChangedWinner] = []
        self._overlaps = array("d")
        self._shifts = {score: array("d") for score in SCORES}
        self._names: tuple[set[str], set[str]] = (set(), set())
        self._compared: Counter[str] = Counter()
        self._moved: Counter[str] = Counter()
        self._distances: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, before: Result, after: Result) -> None:
        self.requests += 1
        self._models = before.model_version, after.model_version
        old, new = ({ad.ad_id: ad for ad in result.ads} for result in (before, after))
        self._rankings += list(old) != list(new)
        if (was := next(iter(old), None)) != (now := next(iter(new), None)):
            self._winners += 1
            if len(self._examples) < _EXAMPLES:
                self._examples.append(ChangedWinner(before.request_id, was, now))
        shared = [ad_id for ad_id in old if ad_id in new]
        if old or new:
            self._overlaps.append(len(shared) / max(len(old), len(new)))
        for names, result in zip(self._names, (before, after), strict=True):
            names.update(name for ad in result.ads[:1] for name in ad.features or () if "@" not in name)
        for ad_id in shared:
            self._add_ad(old[ad_id], new[ad_id])

    def _add_ad(self, before: RankedAd, after: RankedAd) -> None:
        for score, shifts in self._shifts.items():
            shifts.append(getattr(after, score) - getattr(before, score))
        old, new = before.features or {}, after.features or {}
        for name in old.keys() & new.keys():
            self._compared[name] += 1
            if not agree(old[name], new[name]):
                self._moved[name] += 1
                if _is_number(old[name]) and _is_number(new[name]):
                    self._distances[name].append(abs(new[name] - old[name]))

    def summary(self) -> Comparison:
        old, new = self._names
        return Comparison(
            *self._models,
            requests=self.requests,
            changed_winners=self._winners,
            changed_rankings=self._rankings,
            overlap=_mean(self._overlaps),
            examples=self._examples,
            score_shifts={score: _shift(shifts) for score, shifts in self._shifts.items() if shifts},
            features_moved=sorted(self._features_moved(), key=lambda each: (-each.moved, each.name)),
            features_added=sorted(new - old),
            features_removed=sorted(old - new),
        )

    def _features_moved(self) -> Iterator[MovedFeature]:
        for name, moved in self._moved.items():
            yield MovedFeature(name, self._compared[name], moved, _mean(self._distances[name]))


def _shift(shifts: "array[float]") -> Shift:
    quantiles = np.quantile(shifts, [0.05, 0.5, 0.95]).tolist()
    return Shift(float(np.mean(shifts)), float(np.mean(np.abs(shifts))), *quantiles)


def _mean(values: "array[float]") -> float | None:
    return float(np.mean(values)) if values else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
