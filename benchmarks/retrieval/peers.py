"""What the index is measured against: a plain read, FAISS, and the formula in eager torch."""

import statistics
from collections.abc import Callable, Iterable, Sequence

import faiss
import numpy as np
import torch
from numba import njit

from adloom.kernels.intrinsics import fetch_add, prefetch
from adloom.models.interface import ExpertQuery
from adloom.operators.index.layout import TILE, Ads, from_bitmap
from adloom.operators.index.threads import Threads
from benchmarks.retrieval.workload import DIM, EXPERTS, K

_PART = 4 * TILE * DIM // 8  # words that a thread reads at a time


def plain_reads(ads: Ads, count: int, threads: int) -> dict[str, Callable[[], object]]:
    """Ways to read the bytes that a scan reads, doing nothing with them. The quickest is the limit."""
    columns = [column[:count].reshape(-1).view(np.int64) for column in (ads.codes, ads.scales, ads.biases)]
    pool = Threads(threads)

    def read(kernel: Callable[[np.ndarray, np.ndarray], int]) -> Callable[[], object]:
        def work(taken: np.ndarray) -> None:
            for column, counter in zip(columns, counters, strict=True):
                kernel(column, counter)

        def run() -> None:
            counters[:] = 0
            pool.run(len(columns[0]) // _PART, work)

        counters = np.zeros((len(columns), 1), np.int64)
        return run

    return {"sum": read(_sum), "prefetched sum": read(_prefetched_sum)}


@njit(nogil=True)
def _sum(words, taken):
    total = 0
    while True:
        part = words[fetch_add(taken) * _PART :][:_PART]
        if not len(part):
            return total
        for at in range(len(part)):
            total += part[at]


@njit(nogil=True)
def _prefetched_sum(words, taken):
    total = 0
    while True:
        part = words[fetch_add(taken) * _PART :][:_PART]
        if not len(part):
            return total
        for start in range(0, len(part), 128):
            for line in range(start + 512, start + 640, 8):
                prefetch(part, line)
            piece = part[start : start + 128]
            for at in range(len(piece)):
                total += piece[at]


class EagerTorch:
    """The whole formula on float32 vectors, which is also the truth that recall is measured against."""

    def __init__(self, vectors: np.ndarray, biases: np.ndarray) -> None:
        self._vectors, self._biases = map(torch.from_numpy, (vectors, biases))

    def search(self, query: ExpertQuery) -> np.ndarray:
        return self._scores(query).topk(K).indices.numpy()

    def truths(self, query: ExpertQuery, eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best of all ads, and of those in a bitmap."""
        scores = self._scores(query)
        slots = np.flatnonzero(from_bitmap(eligible))
        return scores.topk(K).indices.numpy(), slots[scores[slots].topk(min(K, len(slots))).indices.numpy()]

    @torch.inference_mode()
    def _scores(self, query: ExpertQuery) -> torch.Tensor:
        weights, offsets = map(torch.from_numpy, query)
        logits, gates = torch.addmm(offsets[:, None], weights, self._vectors.T).chunk(2)
        return (gates.softmax(0) * logits).sum(0) + self._biases


class Faiss:
    """An exhaustive FAISS index that searches the experts' vectors. It is spared the gate and the bias."""

    def __init__(self, vectors: np.ndarray, int8: bool) -> None:
        self._index = (
            faiss.IndexScalarQuantizer(DIM, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT)
            if int8
            else faiss.IndexFlatIP(DIM)
        )
        self._index.train(vectors[:200_000])
        self._index.add(vectors)

    def search(
        self, query: ExpertQuery, eligible: np.ndarray | None = None, blas: bool = False
    ) -> np.ndarray:
        faiss.cvar.distance_compute_blas_threshold = 1 if blas else 2**30
        selector = selector_of(eligible)
        parameters = selector and faiss.SearchParameters(sel=selector)
        return self._index.search(query.weights[:EXPERTS], K, params=parameters)[1]


def recall(finds: Iterable[np.ndarray], truths: Sequence[np.ndarray]) -> float:
    return statistics.mean(
        float(np.isin(true, found).mean()) for found, true in zip(finds, truths, strict=True)
    )


def selector_of(eligible: np.ndarray | None) -> faiss.IDSelector | None:
    return None if eligible is None else faiss.IDSelectorBitmap(eligible.view(np.uint8))
