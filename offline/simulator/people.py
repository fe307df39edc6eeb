"""Simulated users: who they are, and what they care about as time passes."""

import numpy as np
import pyarrow as pa

from adloom.offline.simulator.traits import Ints, Traits, word_lists, words
from adloom.offline.simulator.vocabulary import (
    CATEGORIES,
    COUNTRIES,
    DEVICES,
    PLACEMENTS,
    SEGMENTS,
    STAFF,
    TAGS,
)
from adloom.schemas.times import DAY_MS

# Besides one lasting interest, a user has two that move on after this long.
_DRIFT_MS = (4 * DAY_MS, 20 * DAY_MS)


class People:
    """The traits of some users, as arrays. `segments` is a bit mask."""

    def __init__(self, traits: Traits, users: Ints) -> None:
        self._traits, self._users = traits, users
        self.country = traits.pick("country", users, len(COUNTRIES), skew=1.5)
        self.device = traits.pick("device", users, len(DEVICES), skew=2)
        self.age = 16 + traits.pick("age", users, 60, skew=1.3)
        self.lasting_interest = traits.pick("lasting interest", users, len(CATEGORIES))
        self.favourite_tag = traits.pick("favourite tag", users, len(TAGS))
        self.click_bias = traits.logistic("eagerness", users)

        # Segments are imperfect: most users have the true one, and some have one that says nothing.
        true = (traits.uniform("in true segment", users) < 0.7) << self.lasting_interest
        noise = (traits.uniform("in noise", users) < 0.5) << traits.pick("noise", users, len(CATEGORIES))
        self.segments = true | noise | (traits.uniform("staff", users) < 0.02) << STAFF

    def interests(self, time: int | Ints) -> Ints:
        """Three rows of categories, from the most fleeting to the lasting one."""
        drifting = []
        for period in _DRIFT_MS:
            spell = (time + self._traits.pick(f"phase {period}", self._users, period)) // period
            drifting.append(
                self._traits.pick(f"interest {period}", self._users * 1_000_003 + spell, len(CATEGORIES))
            )
        return np.stack([*drifting, self.lasting_interest])

    def context(self, placements: Ints) -> dict[str, pa.Array]:
        return {
            "country": words(COUNTRIES, self.country),
            "device": words(DEVICES, self.device),
            "placement": words(PLACEMENTS, placements),
            "age": pa.array(self.age),
            "segments": word_lists(SEGMENTS, self.segments),
        }
