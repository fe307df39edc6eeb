"""The text of the strings that `last`, `first` and `top` keep, since a store holds only their hashes."""

from collections.abc import Iterable

import numpy as np

from adloom.operators.features.kernels.words import HIGHEST
from adloom.operators.features.store import Store
from adloom.operators.tables.keys import KeyTable

_MIN_TEXTS = 4096  # fewer are not worth collecting
_STEP = 2048  # values


class KeptTexts:
    """A table of texts, collected in steps: those still in use are copied to a new one, which takes over."""

    def __init__(self, table: KeyTable, stores: Iterable[Store]) -> None:
        self.tables = [table]  # the one to read and, while it is being filled, the next. Folds write to both
        self._stores, self._kept = list(stores), 0  # how many the last collection left
        self._unvisited: list[Store] = []
        self._end = HIGHEST  # of the rows to visit in the last of those
        self._adopted: tuple[KeyTable | None, int] = None, 0  # another table, and how much has been copied

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    @property
    def is_tidy(self) -> bool:
        return len(self.tables) == 1

    def collect_if_due(self) -> None:
        if len(self.tables[0]) > 2 * self._kept + _MIN_TEXTS:
            self.collect()

    def collect(self) -> None:
        if self.is_tidy:
            self.tables, self._unvisited = [self.tables[0], KeyTable()], list(self._stores)
            self._adopted = None, 0

    def adopt(self, other: "KeptTexts") -> bool:
        """Take a step in copying the texts of stores that are about to join. False if none is left."""
        source = other.tables[0]
        start = self._adopted[1] if self._adopted[0] is source else 0
        slots = np.arange(start, min(start + _STEP, source.capacity))
        for table in self.tables:
            table.insert(source.take(slots))
        self._adopted, self._kept = (source, start + len(slots)), self._kept + len(slots)
        return len(slots) > 0

    def tidy(self) -> None:
        """Take a step. Rows are visited from the last, because a sweep moves a key only to a lower row."""
        old, new = self.tables
        if not self._unvisited:
            self.tables, self._kept = [new], len(new)  # answers already given keep the old table
            return
        hashes, self._end = self._unvisited[-1].values(self._end, _STEP)
        new.insert(old.take(old.lookup_hashes(hashes[new.lookup_hashes(hashes) < 0])))
        if not self._end:
            self._unvisited.pop()
            self._end = HIGHEST
