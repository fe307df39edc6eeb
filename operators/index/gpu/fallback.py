"""What `device = "auto"` does when the index outgrows the GPU."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar
from weakref import WeakSet

import numpy as np
import torch

from adloom.models.runtime.gpu.graphs import release_memory
from adloom.operators.index.cpu import CpuScanner
from adloom.operators.index.embeddings import Embeddings
from adloom.operators.index.gpu.scanner import GpuScanner
from adloom.operators.index.layout import Found
from adloom.operators.index.search import Among, Search

T = TypeVar("T")

log = logging.getLogger(__name__)


class FallbackScanner:
    """The GPU's until its memory runs out, and then the CPU's, which finds the same in the host's copy."""

    def __init__(self, gpu: GpuScanner, cpu: CpuScanner) -> None:
        self.kernel, self._cpu = gpu.kernel, cpu
        self._scanner: GpuScanner | CpuScanner = gpu
        self._mirrored: WeakSet[Embeddings] = WeakSet()

    @property
    def nbytes(self) -> int:
        return self._scanner.nbytes

    def warm(self, dim: int, experts: int, skipping: bool) -> None:
        self._scanner.warm(dim, experts, skipping)

    def terms_written(self, slots: np.ndarray) -> None:
        self._tried(lambda: self._scanner.terms_written(slots))

    def place(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        self._tried(lambda: self._scanner.place(embeddings, slots), embeddings)

    def rebias(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        self._tried(lambda: self._scanner.rebias(embeddings, slots), embeddings)

    def search(self, embeddings: Embeddings, searches: Sequence[Search]) -> Iterable[Found]:
        return self._tried(lambda: self._scanner.search(embeddings, searches), embeddings)

    def search_among(self, embeddings: Embeddings, searches: Sequence[Among]) -> Iterable[Found]:
        return self._tried(lambda: self._scanner.search_among(embeddings, searches), embeddings)

    def _tried(self, call: Callable[[], T], *mirrored: Embeddings) -> T:
        self._mirrored.update(mirrored)
        try:
            return call()
        except torch.OutOfMemoryError as error:
            log.warning("Retrieving on the CPU from now on, since the index outgrew the GPU: %s", str(error))
        self._scanner, self.kernel = self._cpu, self._cpu.kernel
        for embeddings in self._mirrored:
            embeddings.on_device = None
        release_memory()
        return call()
