"""What every kernel reads and returns: quantized ads, quantized queries, bitmaps and the top k."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

LINE = 64  # vectors are padded with zeros to whole cache lines
ROWS = 4  # experts are padded to a multiple of this
TILE = 4096  # ads that a thread takes at a time: they stay in its L2 cache for a whole batch of requests
WORD = 64  # ads in a word of a bitmap, and that the CPU scores at a time
BLOCK = 16  # ads that share a bound
SECTION = 16 * BLOCK  # ads that share a wider bound
GROUP = 8  # requests whose targeting is evaluated together, one bit of a byte each

EARLIEST, LATEST = -(2**63), 2**63 - 1


class Ads(NamedTuple):
    """The quantized ads: a row for each slot, and a whole number of tiles."""

    codes: np.ndarray  # int8 [n, d]; the vector is codes * scale
    scales: np.ndarray  # float32 [n]
    biases: np.ndarray  # float32 [n]
    ties: np.ndarray  # int64 [n]; of two equal scores, the lower tie wins

    @classmethod
    def empty(cls, dim: int) -> "Ads":
        floats = np.zeros(0, np.float32)
        return cls(np.zeros((0, round_up(dim, LINE)), np.int8), floats, floats, np.zeros(0, np.int64))


class Balls(NamedTuple):
    """For each block or section, a ball that holds its ads' vectors, and their greatest bias."""

    codes: np.ndarray  # int8 [n, d]; the centre is codes * scale
    scales: np.ndarray  # float32 [n]
    biases: np.ndarray  # float32 [n]
    radii: np.ndarray  # float32 [n]

    @classmethod
    def empty(cls, dim: int) -> "Balls":
        codes, floats, *_ = Ads.empty(dim)
        return cls(codes, floats, floats, floats)


class Queries(NamedTuple):
    """A batch of requests. Axis 1 is logits, then gates; axis 2 is experts, the last repeated as padding."""

    codes: np.ndarray  # int8 [requests, 2, padded experts, d]
    scales: np.ndarray  # float32 [requests, 2, padded experts]
    offsets: np.ndarray  # float32 [requests, 2, padded experts]
    experts: int


class Found(NamedTuple):
    """The best eligible ads of one request, best first."""

    slots: np.ndarray  # int64
    scores: np.ndarray  # float32
    eligible: int
    # The work that it took, which varies with thread timing and with how the ads lie.
    gated: int = 0  # ads whose best logit reached the running k-th score
    read: int = 0  # ads whose vectors were read
    bounded: int = 0  # blocks whose centres were

    def joined(self, slots: np.ndarray, scores: np.ndarray) -> "Found":
        """With more ads after its own."""
        return self._replace(slots=np.append(self.slots, slots), scores=np.append(self.scores, scores))


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@lru_cache(maxsize=4)
def scattered(parts: int) -> np.ndarray:
    """An order whose every start is a fair sample, so the cut-off settles early even if ads came sorted."""
    return np.argsort(np.arange(parts) * (math.sqrt(5) - 1) / 2 % 1)


def best_first(
    slots: np.ndarray, scores: np.ndarray, ties: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((ties, -scores))[:k]
    return slots[order], scores[order]


def to_bitmap(flags: np.ndarray) -> np.ndarray:
    """Booleans as uint64 words along the last axis, lowest bit first."""
    return np.packbits(flags, axis=-1, bitorder="little").view(np.uint64)


def from_bitmap(words: np.ndarray) -> np.ndarray:
    return np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little").view(np.bool_)
