"""Simulated titles and queries, in made-up words that follow Zipf's law, and their true relevance."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.simulator.traits import Doubles, Ints, Traits
from adloom.offline.simulator.vocabulary import CATEGORIES
from adloom.schemas.words import DEFAULT_LANGUAGE, words_of

NONE = -1
_KINDS_PER_CATEGORY, _DESCRIPTORS = 100, 20_000
_KINDS = _KINDS_PER_CATEGORY * len(CATEGORIES)  # the first words name these, and the others describe
_FOR = _KINDS + _DESCRIPTORS
_LEAST_DESCRIBED, _MOST_DESCRIBED = 3, 8
_ACCESSORY_EVERY = 5  # of the kinds, by popularity
_QUERY_DESCRIPTORS = (0.25, 0.35, 0.25, 0.15)  # the shares of queries with 0 to 3 of them
_MISREMEMBERED = 0.15  # of a query's descriptors, which the title that it came from lacks


class Titles:
    """Some ads' titles: descriptors and a kind of product. An accessory's also names what it is for."""

    def __init__(self, traits: Traits, ads: Ints) -> None:
        rank, category = _zipf(traits.uniform("kind", ads), _KINDS_PER_CATEGORY), ads % len(CATEGORIES)
        host = _zipf(traits.uniform("host", ads), _KINDS_PER_CATEGORY)
        host -= _is_accessory(host)
        self.kind = rank * len(CATEGORIES) + category
        self.host = np.where(_is_accessory(rank), host * len(CATEGORIES) + category, NONE)
        self.count = _LEAST_DESCRIBED + traits.pick(
            "descriptors", ads, _MOST_DESCRIBED - _LEAST_DESCRIBED + 1
        )
        drawn = [_descriptors(traits.uniform(f"descriptor {place}", ads)) for place in range(_MOST_DESCRIBED)]
        self.descriptors = np.where(
            np.arange(_MOST_DESCRIBED) < self.count[:, None], np.stack(drawn, 1), NONE
        )

    def texts(self) -> pa.Array:
        link = np.where(self.host == NONE, NONE, _FOR)
        return pc.utf8_title(_spelled(np.column_stack([self.descriptors, self.kind, link, self.host])))


class Searches(NamedTuple):
    """What some searches ask for. A row with no `kind` is no search."""

    kind: Ints
    descriptors: Ints  # a row for each, with NONE in its unused places

    @classmethod
    def like(cls, titles: Titles, random: np.random.Generator) -> "Searches":
        """A search by someone who has each title in mind."""
        rows, most = len(titles.kind), len(_QUERY_DESCRIPTORS) - 1
        places = (random.integers(0, titles.count)[:, None] + np.arange(most)) % titles.count[:, None]
        chosen = np.take_along_axis(titles.descriptors, places, 1)
        chosen = np.where(
            random.random(chosen.shape) < _MISREMEMBERED, _descriptors(random.random(chosen.shape)), chosen
        )
        counts = random.choice(most + 1, (rows, 1), p=_QUERY_DESCRIPTORS)
        return cls(titles.kind, np.where(np.arange(most) < counts, chosen, NONE))

    @classmethod
    def read(cls, query: str | None) -> "Searches":
        """One search, from its text. Its last kind of product is the one that is meant."""
        words = [_numbers().get(word, NONE) for word in words_of(query or "", DEFAULT_LANGUAGE)]
        kinds, descriptors = [w for w in words if 0 <= w < _KINDS], [w for w in words if _KINDS <= w < _FOR]
        return cls(np.array(kinds[-1:] or [NONE]), np.array([descriptors], np.int64))

    def texts(self) -> pa.Array:
        """The kind is in the plural in about half of them."""
        texts = _spelled(np.column_stack([self.descriptors, self.kind]))
        endings = pc.if_else((self.descriptors.sum(1) + self.kind) % 2 == 0, "s", "")
        return pc.if_else(self.kind == NONE, None, pc.binary_join_element_wise(texts, endings, ""))

    def relevance(self, titles: Titles) -> Doubles:
        """0 for another kind of product, or else the share of the words that hold. NaN with no search."""
        wanted = self.descriptors != NONE
        held = (self.descriptors[:, :, None] == titles.descriptors[:, None, :]).any(2) & wanted
        share = (titles.kind == self.kind) * (1 + held.sum(1)) / (1 + wanted.sum(1))
        return np.where(self.kind == NONE, np.nan, share)


def _is_accessory(rank: Ints) -> Ints:
    return np.asarray(rank % _ACCESSORY_EVERY == _ACCESSORY_EVERY - 1, np.int64)


def _zipf(uniform: Doubles, choices: int) -> Ints:
    ranks: Ints = np.power(choices + 1, uniform).astype(np.int64) - 1
    return ranks


def _descriptors(uniform: Doubles) -> Ints:
    return _KINDS + _zipf(uniform, _DESCRIPTORS)


def _spelled(words: Ints) -> pa.Array:
    present = words != NONE
    offsets = np.append(0, present.sum(1).cumsum()).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, _spellings().take(words[present])), " ")


@cache
def _spellings() -> pa.Array:
    """No stemmer's rule ends in these letters, so each word is its own stem."""
    consonants, vowels = "bdfgklmnprstvwzh", "aeiou"
    every = ["".join(each) for each in product(consonants, vowels, consonants, vowels, "kbpm")]
    return pa.array([*(every[number * 7919 % len(every)] for number in range(_FOR)), "for"])


@cache
def _numbers() -> dict[str, int]:
    return {word: number for number, word in enumerate(_spellings().to_pylist())}
