"""Random traits that are a function of a seed and an index, so that no population is ever stored."""

import zlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Traits:
    """Seeded random values, by a trait's name and an index."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def uniform(self, trait: str, index: Ints) -> Doubles:
        """In (0, 1), by SplitMix64."""
        salt = zlib.crc32(f"{self._seed}:{trait}".encode()) << 32
        x = (index.astype(np.uint64) + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return np.asarray(((x >> np.uint64(12)).view(np.int64) + 0.5) / 2.0**52)

    def logistic(self, trait: str, index: Ints) -> Doubles:
        """With mean 0 and variance 1."""
        u = self.uniform(trait, index)
        return np.asarray(np.log(u / (1 - u)) * (np.sqrt(3) / np.pi))

    def pick(self, trait: str, index: Ints, choices: int, skew: float = 1.0) -> Ints:
        return skewed(self.uniform(trait, index), choices, skew)


def skewed(uniform: Doubles, choices: int | Ints, skew: float) -> Ints:
    """A choice for each draw. A skew above 1 favours the first."""
    return (uniform**skew * choices).astype(np.int64)


def numbered(prefix: str, numbers: Ints) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "-")


def words(vocabulary: Sequence[str], choices: Ints) -> pa.Array:
    return pa.array(vocabulary).take(choices)


def word_lists(vocabulary: Sequence[str], masks: Ints) -> pa.Array:
    """For each bit mask, the words whose bits are set."""
    distinct = np.flatnonzero(np.bincount(masks))
    lists = pa.array([words_in(vocabulary, mask) for mask in distinct.tolist()], pa.list_(pa.string()))
    return lists.take(distinct.searchsorted(masks))


def words_in(vocabulary: Sequence[str], mask: int) -> list[str]:
    return [word for bit, word in enumerate(vocabulary) if mask >> bit & 1]
