"""A sample of the queries that an index is asked, to fit its metric to."""

from collections.abc import Sequence

import numpy as np

from adloom.operators.index.quantize import finite
from adloom.operators.index.search import Search

_SIZE = 256
_LATER_STRIDE = 256  # clustering costs about 5,000 searches, so it must not follow every change of traffic


class QuerySample:
    """It is first full after the first few searches, and from then on it spans many."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self._stride, self._skipped = 1, 0

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= _SIZE

    def add(self, searches: Sequence[Search]) -> None:
        if not self.is_full:
            for search in searches[self._skipped :: self._stride]:
                weights = search.query.weights
                self._rows.append(finite(weights[: len(weights) // 2]))
            self._skipped = (self._skipped - len(searches)) % self._stride

    def take(self, dim: int) -> np.ndarray:
        """The experts' logit rows, padded to that width. The next sample starts."""
        rows, self._rows, self._stride = np.concatenate(self._rows), [], _LATER_STRIDE
        return np.pad(rows, ((0, 0), (0, dim - rows.shape[1])))
