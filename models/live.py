"""The live part of an ad's retrieval bias: a learnt curve over each of some features of the ad alone."""

from collections.abc import Sequence

import msgspec
import numpy as np
import numpy.typing as npt


class LiveTerm(msgspec.Struct, frozen=True):
    """A feature's curve: straight between its knots, level beyond them, and `missing` for a null."""

    feature: str
    knots: list[float]
    heights: list[float]
    missing: float


def live_bias(terms: Sequence[LiveTerm], values: Sequence[np.ndarray]) -> npt.NDArray[np.float32]:
    """The sum of the terms, given each one's values with NaN for null."""
    total = np.zeros(values[0].shape)
    for term, own in zip(terms, values, strict=True):
        total += np.where(np.isnan(own), term.missing, np.interp(own, term.knots, term.heights))
    return total.astype(np.float32)
