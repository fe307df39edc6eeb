"""Speed against recall: the index beside approximate ones, each with one thread.

A peer holds the ads with the bias as one more dimension. It is asked with every expert's vector, or with
their mixture at the mean ad, and what it finds is scored again by the whole formula in float32.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from numba import njit

from adloom.kernels.intrinsics import prefetch
from adloom.models.interface import ExpertQuery
from benchmarks.harness import note
from benchmarks.retrieval.peers import EagerTorch, recall, selector_of
from benchmarks.retrieval.workload import DIM, EXPERTS, K, Workload, settle

WANTED_RECALL = 0.98
PATIENCE = 25  # a peer is given no more effort once it takes this many times as long as the index

_LISTS, _TRAINED = 1024, 100_000
_BIAS_EMPHASIS = 4  # it changes no score, only how ads are grouped; the peers do far worse at 1, and at 10
_PROBES = (4, 8, 16, 32, 64, 128, 256, 512)
_DEPTHS = (K, 2 * K, 5 * K, 15 * K, 50 * K)  # ads kept for each vector asked
_FAISS = {
    "FAISS IVF": f"IVF{_LISTS},SQ8",
    "FAISS fast-scan": f"IVF{_LISTS},PQ{DIM // 2 + 1}x4fs",
    "FAISS fast-scan of residuals": f"IVF{_LISTS},PQ{DIM // 2 + 1}x4fsr",
    "FAISS HNSW": "HNSW32",
}


class Point(NamedTuple):
    index: str
    setting: str
    ms: float
    recall: float


def measure(folder: Path, ads: int) -> tuple[dict[str, Any], dict[str, float]]:
    work, figures, ratios = Workload(folder, ads, threads=1), {"approximate_ads": ads}, {}
    for prefix, targeted in (("", 0), ("filtered_", 1)):
        catalog, index = work.index()
        work.fill(catalog, index, targeted, ads)
        settle(index)
        if not targeted:
            biases = index.ads.biases[:ads]
            space, exact = (
                _Space(work.vectors, biases, work.searches[0].query),
                EagerTorch(work.vectors, biases),
            )
            peers = list(_peers(space, folder))
        cases = [(search, index.eligible(search)) for search in work.searches]
        truths = [exact.truths(search.query, eligible)[1] for search, eligible in cases]
        ours = partial(_point, "adloom", "", partial(_ask_index, index), cases, truths)
        limit = PATIENCE * ours().ms
        points = [
            point
            for peer in peers
            if peer.filters or not targeted
            for point in _sweep(
                peer, space, cases if targeted else [(s, None) for s, _ in cases], truths, limit
            )
        ]
        # If no setting reaches the recall, the one that comes nearest stands in for it.
        best = max(points, key=lambda point: (min(point.recall, WANTED_RECALL), -point.ms))
        own = ours()
        figures |= {
            f"{prefix}best_ann": f"{best.index}, {best.setting}",
            f"{prefix}best_ann_ms": best.ms,
            f"{prefix}best_ann_recall": best.recall,
            f"{prefix}exact_ms": own.ms,
            f"{prefix}exact_recall": own.recall,
            f"{prefix}curves": _frontiers([own, *points]),
        }
        ratios[f"{prefix}vs_best_ann"] = best.ms / own.ms
    return figures, ratios


class _Space:
    """The ads and queries as the peers take them."""

    def __init__(self, vectors: np.ndarray, biases: np.ndarray, query: ExpertQuery) -> None:
        self.vectors, self.biases, self._mean = vectors, biases, vectors.mean(0)
        self._scale = np.float32(np.linalg.norm(query.weights[:EXPERTS], axis=1).mean() / _BIAS_EMPHASIS)
        self._seen = np.zeros(len(vectors), np.bool_)

    def points(self) -> np.ndarray:
        """Centred, which changes no order, and of an even width, which the 4-bit codes need."""
        biases = (self.biases - self.biases.mean()) / self._scale
        return np.column_stack([self.vectors - self._mean, biases, np.zeros_like(biases)])

    def rows(self, query: ExpertQuery, mixed: bool) -> np.ndarray:
        rows = np.zeros((EXPERTS, DIM + 2), np.float32)
        rows[:, :DIM], rows[:, DIM] = query.weights[:EXPERTS], self._scale
        if not mixed:
            return rows
        weights = np.exp(query.weights[EXPERTS:] @ self._mean + query.offsets[EXPERTS:])
        return (weights / weights.sum() @ rows)[None]

    def best(self, query: ExpertQuery, found: np.ndarray) -> np.ndarray:
        slots, scores = _rescore(
            self.vectors, self.biases, *query, found.ravel().astype(np.int64), self._seen
        )
        return slots[np.argpartition(-scores, K)[:K]] if len(slots) > K else slots


class _Faiss:
    filters = True

    def __init__(self, name: str, space: _Space, folder: Path) -> None:
        file = folder / f"{_FAISS[name]}-{len(space.vectors)}.faiss"
        if not file.exists():
            note(f"building {name} on {len(space.vectors):,} ads, once")
            points, index = (
                space.points(),
                faiss.index_factory(DIM + 2, _FAISS[name], faiss.METRIC_INNER_PRODUCT),
            )
            index.train(points[:: max(len(points) // _TRAINED, 1)])
            index.add(points)
            faiss.write_index(index, f"{file}.part")
            Path(f"{file}.part").rename(file)
        self.name, self._index = name, faiss.read_index(str(file))
        self._graph = isinstance(self._index, faiss.IndexHNSW)
        self.efforts = (1, 2, 4, 8) if self._graph else _PROBES  # times the depth, or lists probed

    def search(self, rows: np.ndarray, effort: int, depth: int, eligible: np.ndarray | None) -> np.ndarray:
        selector = selector_of(eligible)
        if self._graph:
            parameters = faiss.SearchParametersHNSW(efSearch=effort * depth, sel=selector)
        else:
            parameters = faiss.SearchParametersIVF(nprobe=effort, sel=selector)
        return self._index.search(rows, depth, params=parameters)[1]


class _Scann:
    name, filters, efforts = "ScaNN", False, _PROBES

    def __init__(self, space: _Space, folder: Path) -> None:
        from scann import scann_ops_pybind as scann

        saved = folder / f"scann-{len(space.vectors)}"
        if not saved.exists():
            note(f"building ScaNN on {len(space.vectors):,} ads, once")
            builder = scann.builder(space.points(), K, "dot_product").tree(_LISTS, 32, _TRAINED)
            (part := saved.with_suffix(".part")).mkdir(exist_ok=True)
            builder.score_ah(2, anisotropic_quantization_threshold=0.2).build().serialize(str(part), True)
            part.rename(saved)
        self._searcher = scann.load_searcher(str(saved))

    def search(self, rows: np.ndarray, effort: int, depth: int, eligible: None) -> np.ndarray:
        return np.concatenate([self._searcher.search(row, depth, depth, effort)[0] for row in rows])


def _peers(space: _Space, folder: Path) -> Iterator[_Faiss | _Scann]:
    yield from (_Faiss(name, space, folder) for name in _FAISS)
    faiss.omp_set_num_threads(1)
    if find_spec("scann"):
        yield _Scann(space, folder)
    else:
        note("ScaNN is not installed, so it is left out")


def _sweep(
    peer: _Faiss | _Scann, space: _Space, cases: Sequence[Any], truths: Sequence[np.ndarray], limit_ms: float
) -> Iterator[Point]:
    note(f"timing {peer.name}")
    for mixed, depth in product((False, True), _DEPTHS):
        before = 0.0
        for effort in peer.efforts:

            def ask(search: Any, eligible: Any, mixed: bool = mixed, setting: Any = (effort, depth)) -> Any:
                found = peer.search(space.rows(search.query, mixed), *setting, eligible)
                return space.best(search.query, found)

            setting = f"{'the mixture' if mixed else 'each expert'}, effort {effort}, depth {depth}"
            yield (point := _point(peer.name, setting, ask, cases, truths))
            if point.recall >= WANTED_RECALL or point.recall < before + 0.001 or point.ms > limit_ms:
                break
            before = point.recall


def _ask_index(index: Any, search: Any, _: Any) -> np.ndarray:
    return index.search([search])[0].slots


def _point(
    index: str,
    setting: str,
    ask: Callable[..., np.ndarray],
    cases: Sequence[Any],
    truths: Sequence[np.ndarray],
) -> Point:
    ask(*cases[-1])
    finds, seconds = [], []
    for case in cases:
        began = time.thread_time()
        finds.append(ask(*case))
        seconds.append(time.thread_time() - began)
    return Point(index, setting, 1000 * statistics.median(seconds), recall(finds, truths))


def _frontiers(points: Sequence[Point]) -> dict[str, list[tuple[float, float]]]:
    """For each index, the times and recalls of the settings that no quicker one matches."""
    curves: dict[str, list[tuple[float, float]]] = {point.index: [] for point in points}
    for point in sorted(points, key=lambda point: point.ms):
        if not (curve := curves[point.index]) or round(point.recall, 4) > curve[-1][1]:
            curve.append((round(point.ms, 3), round(point.recall, 4)))
    return curves


@njit(fastmath=True)
def _rescore(vectors, biases, weights, offsets, found, seen):
    slots, count, values = np.empty_like(found), 0, np.empty(2 * EXPERTS, np.float32)
    for slot in found:
        if slot >= 0 and not seen[slot]:
            seen[slot], slots[count], count = True, slot, count + 1
    scores = np.empty(count, np.float32)
    for at in range(count):
        slot, ahead = slots[at], slots[min(at + 8, count - 1)]
        prefetch(biases, ahead)
        for column in range(0, DIM, 16):
            prefetch(vectors, ahead * DIM + column)
        for row in range(2 * EXPERTS):
            value = offsets[row]
            for column in range(DIM):
                value += weights[row, column] * vectors[slot, column]
            values[row] = value
        total = mixed = np.float32(0)
        for expert in range(EXPERTS):
            weight = np.exp(values[EXPERTS + expert] - values[EXPERTS])
            total, mixed = total + weight, mixed + weight * values[expert]
        scores[at], seen[slot] = mixed / total + biases[slot], False
    return slots[:count], scores
