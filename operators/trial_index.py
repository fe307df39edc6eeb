"""The index of a model on trial, which is built beside the live one while that serves."""

import numpy as np

from adloom.models.interface import Retriever
from adloom.operators.index import AdIndex
from adloom.operators.tasks import Task

_STEP = 256  # ads, whose targeting is compiled in one step


class TrialIndex(AdIndex):
    """An index that starts without the catalogue's ads. It must follow every edit from its start."""

    _is_made = False

    def fill(self, model: Retriever) -> Task[None]:
        """Take in the ads in short steps, and then serve `model`."""
        slots = self._catalog.slots()
        for first in range(0, len(slots), _STEP):
            yield None
            self._write(slots[:0], slots[first : first + _STEP])  # the filters alone; `prepare` embeds
        self.switch((yield from self.prepare(model)))

    def _write(self, slots: np.ndarray, removed: np.ndarray) -> None:
        super()._write(slots if self._is_made else slots[:0], removed)
        self._is_made = True
