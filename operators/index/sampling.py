"""Drawing ads by lot. An ad's lot comes of its id and not of its slot, so every worker draws the same."""

from typing import Any, NamedTuple

import numpy as np

from adloom.kernels.jit import compiled
from adloom.operators.index.layout import WORD
from adloom.operators.index.placement import count_bits

_LOTS = 2**16


class Lottery(NamedTuple):
    """A draw of about `size` ads from each of some strata."""

    strata: np.ndarray  # a bitmap of slots for each
    lots: np.ndarray  # uint16, by slot
    size: int
    seed: int

    @classmethod
    def warm(cls) -> None:
        """Compile or load the kernels."""
        strata = np.zeros((1, 1), np.uint64)
        cls(strata, np.zeros(WORD, np.uint16), 1, 0).draw(strata, 1)

    def draw(self, strata: np.ndarray, surviving: float) -> tuple[np.ndarray, list[float]]:
        """The bitmap of those drawn from these parts of the strata, and the chance in each.

        Only the share `surviving` of them is expected to be of use.
        """
        drawn, chances = np.zeros(strata.shape[1], np.uint64), []
        for stratum in strata:
            winning = min(max(round(_LOTS * self.size / max(count_bits(stratum) * surviving, 1)), 1), _LOTS)
            _draw(stratum, self.lots, self.seed % _LOTS | 1, self.seed // _LOTS % _LOTS, winning - 1, drawn)
            chances.append(winning / _LOTS)
        return drawn, chances


@compiled
def _draw(stratum: Any, lots: Any, factor: int, offset: int, highest: int, drawn: Any) -> None:
    """An odd factor and an offset shuffle the lots."""
    times, plus = np.uint16(factor), np.uint16(offset)
    for word in range(len(stratum)):
        if stratum[word]:
            own, least = lots[word * WORD : (word + 1) * WORD], np.uint16(_LOTS - 1)
            for lane in range(np.uint64(len(own))):
                least = min(least, np.uint16(own[lane] * times + plus))
            for lane in range(np.uint64(len(own) if least <= highest else 0)):
                wins = np.uint16(own[lane] * times + plus) <= highest
                drawn[word] |= stratum[word] & np.uint64(wins) << lane
