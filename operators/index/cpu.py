"""Search on the CPU: lays a batch out for one kernel, scans in threads and merges what they kept."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from adloom.operators.index.dots import KERNELS, supported_kernels
from adloom.operators.index.layout import TILE, WORD, Ads, Found, Queries, best_first, round_up, scattered
from adloom.operators.index.masks import Masks
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.index.rules import Rules
from adloom.operators.index.scan import LIST, Heaps, PackedQueries, Scratch, scan
from adloom.operators.index.search import Search, Terms
from adloom.operators.index.threads import Threads
from adloom.operators.tables.columns import Dictionary, aligned_zeros
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.retrieval import RetrievalSettings


def choose_kernel(wanted: str) -> str:
    supported = supported_kernels()
    if wanted == "auto":
        return supported[0]
    if wanted not in supported:
        raise AdloomError(
            f"retrieval.kernel is {wanted!r}, which this CPU cannot run; use auto or {', '.join(supported)}."
        )
    return wanted


class CpuScanner:
    def __init__(self, rules: Rules, campaigns: Dictionary, settings: RetrievalSettings) -> None:
        self.kernel = choose_kernel(settings.kernel)
        self._threads = Threads(settings.threads)
        self._masks = Masks(rules, campaigns, self._threads)

    @property
    def nbytes(self) -> int:
        return self._masks.nbytes

    def warm(self, terms: Terms) -> None:
        self._masks.target([], terms, np.zeros((0, 1), np.uint64))

    def terms_written(self, terms: Terms, slots: np.ndarray) -> None:
        self._masks.written(terms, slots)

    def place(self, ads: Ads, slots: np.ndarray, placed: Ads | None) -> Ads:
        return ads

    def eligible(self, terms: Terms, search: Search) -> np.ndarray:
        return self._masks.of([search], terms).ravel().copy()

    def search(self, ads: Ads, terms: Terms, searches: Sequence[Search]) -> list[Found]:
        queries = quantize_queries([search.query for search in searches])
        masks = self._masks.of(searches, terms)
        return top_k(ads, queries, masks, [search.k for search in searches], self.kernel, self._threads)


def top_k(
    ads: Ads, queries: Queries, masks: np.ndarray, k: Sequence[int], kernel: str, threads: Threads
) -> list[Found]:
    """Each request's best `k` ads among those in its bitmap, which covers whole tiles."""
    spec = KERNELS[kernel]
    starts = queries.codes.sum(axis=-1, dtype=np.int32).ravel() * np.int32(-spec.offset)
    weights, scales, offsets = spec.arrange(queries.codes), queries.scales.ravel(), queries.offsets.ravel()
    sizes = np.array([max(each, 1) for each in k], np.int64)
    requests = PackedQueries(weights, starts, scales, offsets, queries.experts, masks, sizes)
    order = scattered(masks.shape[1] * WORD // TILE)
    kept: list[Heaps] = []

    def work(taken: np.ndarray) -> None:
        heaps = _heaps(len(k), max(*k, 1))
        kept.append(heaps)
        scratch = _scratch(threading.get_ident(), round_up(len(k), WORD), *weights.shape[2:], kernel)
        scan(ads, requests, order, taken, heaps, scratch)

    threads.run(len(order), work)
    scores, ties, slots = (np.concatenate([heaps[i] for heaps in kept], axis=1) for i in range(3))
    found = []
    for r, wanted in enumerate(k):
        eligible = sum(heaps.eligible.item(r) for heaps in kept)
        gated = sum(heaps.gated.item(r) for heaps in kept)
        found.append(Found(*best_first(slots[r], scores[r], ties[r], min(wanted, eligible)), eligible, gated))
    return found


def _heaps(requests: int, k: int) -> Heaps:
    return Heaps(
        np.full((requests, k), -np.inf, np.float32),
        np.zeros((requests, k), np.int64),
        np.zeros((requests, k), np.int64),
        np.zeros(requests, np.int64),
        np.zeros(requests, np.int64),
    )


@lru_cache(maxsize=256)
def _scratch(thread: int, requests: int, padded: int, dim: int, kernel: str) -> Scratch:
    """A thread's working memory. It is kept, since making it takes as long as scanning 50,000 ads."""
    return Scratch(
        block=aligned_zeros((WORD * dim,), KERNELS[kernel].block_dtype),
        scales=aligned_zeros((WORD,), np.float32),
        biases=aligned_zeros((WORD,), np.float32),
        values=aligned_zeros((2 * padded * WORD,), np.float32),
        places=np.arange(3 * LIST, dtype=np.uint32),
        alive=np.zeros((requests, TILE // WORD), np.uint64),
        counts=np.zeros(requests, np.int64),
        group=np.zeros(requests, np.int64),
    )
