"""Simulated targeting: a pool of audiences, each as a tree and as arrays that test many users at once."""

from typing import Any

import numpy as np
import pyarrow as pa

from adloom.offline.simulator.people import People
from adloom.offline.simulator.traits import Flags, Ints, Traits, words_in
from adloom.offline.simulator.vocabulary import ATTRIBUTES, CATEGORIES, COUNTRIES, DEVICES, SEGMENTS, STAFF
from adloom.schemas.targeting import check_targeting

POOL = 20_000
EVERYONE = -1
_ANY_DEVICE = (1 << len(DEVICES)) - 1


class Audiences:
    """The pool of audiences that ads target.

    Each is some countries, an age range or some segments, and perhaps devices. One user in ten fits.
    """

    def __init__(self, traits: Traits) -> None:
        pool = np.arange(POOL)

        def mask(trait: str, choices: int, draws: int) -> Ints:
            bits = [1 << traits.pick(f"{trait} {draw}", pool, choices) for draw in range(draws)]
            return np.asarray(np.bitwise_or.reduce(bits))

        self._countries = mask("countries", len(COUNTRIES), 3)
        self._segments = mask("segments", len(CATEGORIES), 2)
        some_devices = mask("devices", len(DEVICES), 2)
        self._devices = np.where(traits.uniform("by device", pool) < 0.3, some_devices, _ANY_DEVICE)
        self._youngest = 18 + traits.pick("youngest", pool, 35)
        self._oldest = self._youngest + 8 + traits.pick("age span", pool, 22)
        self._no_staff = traits.uniform("no staff", pool) < 0.5
        self._json: dict[int, str | None] = {EVERYONE: None}

    def admit(self, audiences: Ints, people: People, rows: Ints) -> Flags:
        """Whether each audience holds the user at that row."""
        age, segments = people.age[rows], people.segments[rows]
        in_range = (self._youngest[audiences] <= age) & (age <= self._oldest[audiences])
        fits = (
            (self._countries[audiences] >> people.country[rows] & 1 == 1)
            & (self._devices[audiences] >> people.device[rows] & 1 == 1)
            & (in_range | (self._segments[audiences] & segments != 0))
            & ~(self._no_staff[audiences] & (segments >> STAFF == 1))
        )
        return np.asarray(fits | (audiences == EVERYONE))

    def targeting(self, audiences: Ints) -> pa.Array:
        """Canonical JSON, or null for everyone."""
        distinct = np.flatnonzero(np.bincount(audiences - EVERYONE)) + EVERYONE
        for audience in set(distinct.tolist()) - self._json.keys():
            self._json[audience] = check_targeting(self._tree(audience), ATTRIBUTES)
        texts = pa.array([self._json[audience] for audience in distinct.tolist()], pa.string())
        return texts.take(distinct.searchsorted(audiences))

    def _tree(self, audience: int) -> dict[str, Any]:
        ages = {"attribute": "age", "range": [int(self._youngest[audience]), int(self._oldest[audience])]}
        segments = {"attribute": "segments", "in": words_in(SEGMENTS, int(self._segments[audience]))}
        clauses: list[dict[str, Any]] = [
            {"attribute": "country", "in": words_in(COUNTRIES, int(self._countries[audience]))},
            {"any": [ages, segments]},
        ]
        if self._devices[audience] != _ANY_DEVICE:
            clauses.append({"attribute": "device", "in": words_in(DEVICES, int(self._devices[audience]))})
        if self._no_staff[audience]:
            clauses.append({"not": {"attribute": "segments", "in": ["staff"]}})
        return {"all": clauses}
