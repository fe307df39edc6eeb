"""What changes in the simulated marketplace: ads that flare and fade within hours, and drift over days."""

from collections.abc import Callable

import numpy as np

from adloom.offline.simulator.traits import Doubles, Ints, Traits
from adloom.schemas.times import DAY_MS

_SHORTEST_MS, _LONGEST_MS = DAY_MS // 12, DAY_MS // 4
_ADS_PER_FLARE, _MOST_FLARES = 50, 100  # at one time
_NEW_SHARE = 0.3  # of flares, which are of the ad that was created last
_DRIFT_MS = 2 * DAY_MS


class Flares:
    """Flares begin at even steps, each of one ad, and last 2 to 6 hours. An ad's next one ends its last."""

    def __init__(self, traits: Traits, ads: int, existing: Callable[[Ints], Ints]) -> None:
        """`existing` gives the number of ads that there are at each time."""
        self._traits, self._existing = traits, existing
        at_once = min(max(ads // _ADS_PER_FLARE, 1), _MOST_FLARES)
        self._step = (_SHORTEST_MS + _LONGEST_MS) // 2 // at_once
        self._recent = _LONGEST_MS // self._step + 1  # only so many of the latest can still burn

    def heat(self, ads: Ints, time: int | Ints) -> Doubles:
        """0 outside a flare. Within one it rises to 1 in the first quarter, and then fades."""
        ads, times = np.broadcast_arrays(ads, time)
        if not ads.size:
            return np.zeros(ads.shape)
        latest = times // self._step
        flares = np.arange(latest.min() - self._recent, latest.max() + 1)
        # Sorted by ad and then by time, so that one search finds each ad's latest flare.
        keys = np.sort(self._ad_of(flares) * len(flares) + np.arange(len(flares)))
        found = keys[keys.searchsorted(ads * len(flares) + latest - flares[0], "right") - 1]
        flare = flares[found % len(flares)]
        length = _SHORTEST_MS + self._traits.pick("flare length", flare, _LONGEST_MS - _SHORTEST_MS)
        heat = np.interp((times - flare * self._step) / length, [0, 0.25, 1], [0, 1, 0])
        return np.where(found // len(flares) == ads, heat, 0.0)

    def draw(self, random: np.random.Generator, times: Ints) -> Ints:
        """For each time, the ad of some flare that began lately."""
        return self._ad_of(times // self._step - random.integers(0, self._recent, len(times)))

    def _ad_of(self, flares: Ints) -> Ints:
        existing = self._existing(flares * self._step)
        old = (self._traits.uniform("flaring ad", flares) * existing).astype(np.int64)
        return np.where(self._traits.uniform("new flare", flares) < _NEW_SHARE, existing - 1, old)


def drifting(traits: Traits, trait: str, index: Ints, time: int | Ints) -> Doubles:
    """With mean 0 and variance 1. Each index's value moves smoothly to an unrelated one every two days."""
    spell, into = np.divmod(time + traits.pick(f"{trait} phase", index, _DRIFT_MS), _DRIFT_MS)
    old, new = (traits.logistic(trait, index * 1_000_003 + spell + ahead) for ahead in (0, 1))
    angle = into * (np.pi / 2 / _DRIFT_MS)
    return np.asarray(old * np.cos(angle) + new * np.sin(angle))
