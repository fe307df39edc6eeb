"""The best ads that a scan has met, and the cut-off that they set.

An ad that reaches the cut-off is only appended. When a list is a quarter longer than k, it is cut back with
no branch on a score. That costs a fraction of what a heap's mispredicted branches do.
"""

from typing import Any, NamedTuple

import numpy as np

from adloom.kernels.jit import compiled, inlined, outlined
from adloom.operators.index.layout import LATEST, WORD

# The columns of `Leaders.counts`. The last three are the work done, as in `Found`.
SIZE, CUTOFF_TIE, ELIGIBLE, GATED, READ, BOUNDED = range(6)

_BISECTIONS = 9

_at = np.uint64  # so that Numba adds no test for a negative index


class Leaders(NamedTuple):
    """One thread's lists, one for each request."""

    scores: np.ndarray  # float32 [requests, room]
    ties: np.ndarray
    rows: np.ndarray
    cutoffs: np.ndarray  # float32 [requests]: a score that k of the listed ads reach
    counts: np.ndarray  # int64 [requests, 6]

    @classmethod
    def empty(cls, requests: int, k: int) -> "Leaders":
        shape = requests, k + k // 4 + WORD
        lists = np.empty(shape, np.float32), np.empty(shape, np.int64), np.empty(shape, np.int64)
        leaders = cls(*lists, np.empty(requests, np.float32), np.empty((requests, 6), np.int64))
        _clear(leaders.cutoffs, leaders.counts)
        return leaders


@inlined
def offer(leaders: Leaders, request: int, score: float, tie: int, row: int) -> None:
    """List an ad. `trim` must follow at least every 64."""
    at = _at(request), _at(leaders.counts[_at(request), SIZE])
    leaders.scores[at], leaders.ties[at], leaders.rows[at] = score, tie, row
    leaders.counts[_at(request), SIZE] += 1


@inlined
def trim(leaders: Leaders, request: int, k: int) -> None:
    """Raise the cut-off, if there is none yet or enough ads have come since."""
    if leaders.counts[request, SIZE] >= (k + k // 4 if leaders.cutoffs[request] > -np.inf else k):
        _keep_about(leaders, request, k)


@compiled
def merge(leaders: Leaders, other: Leaders, k: np.ndarray) -> None:
    """Take in another thread's lists."""
    for request in range(len(k)):
        for at in range(other.counts[request, SIZE]):
            ad = request, at
            offer(leaders, request, other.scores[ad], other.ties[ad], other.rows[ad])
            trim(leaders, request, k[request])
        for count in range(ELIGIBLE, BOUNDED + 1):
            leaders.counts[request, count] += other.counts[request, count]


@compiled
def finish(leaders: Leaders, k: np.ndarray, slots: np.ndarray) -> None:
    """Start each list with its best k, best first. Rows become their `slots`, unless that is empty."""
    for request in range(len(k)):
        if leaders.counts[request, SIZE] > k[request]:
            _keep_best(leaders, request, k[request])
        rows = leaders.rows[request, : leaders.counts[request, SIZE]]
        for at in range(len(rows) if len(slots) else 0):
            rows[at] = slots[rows[at]]
        _sort(leaders.scores[request], leaders.ties[request], rows)


@compiled
def _clear(cutoffs: np.ndarray, counts: np.ndarray) -> None:
    cutoffs[:], counts[:] = -np.inf, 0
    counts[:, CUTOFF_TIE] = LATEST


@outlined
def _keep_about(leaders: Leaders, request: int, k: int) -> None:
    """Keep the best k and a few more, by bisection on the score. Equal scores take the exact selection."""
    scores, ties, rows = leaders.scores[request], leaders.ties[request], leaders.rows[request]
    size = _at(leaders.counts[request, SIZE])
    low, high = leaders.cutoffs[request], np.float32(-np.inf)
    for at in range(size):
        high = max(high, scores[at])
    for _ in range(_BISECTIONS):
        middle, count = (low + high) * np.float32(0.5), np.int32(0)
        for at in range(size):
            count = np.int32(count + (scores[at] >= middle))
        low, high = (middle, high) if count >= k else (low, middle)
    kept = _at(0)
    for at in range(size):
        scores[kept], ties[kept], rows[kept] = scores[at], ties[at], rows[at]
        kept += _at(scores[at] >= low)
    leaders.counts[request, SIZE] = kept
    if low == leaders.cutoffs[request] or kept > k + k // 8:
        _keep_best(leaders, request, k)
    else:
        leaders.cutoffs[request], leaders.counts[request, CUTOFF_TIE] = low, LATEST


@outlined
def _keep_best(leaders: Leaders, request: int, k: int) -> None:
    """Quickselect."""
    scores, ties, counts = leaders.scores[request], leaders.ties[request], leaders.counts[request]
    start, stop = 0, counts[SIZE]
    while start < k:
        pivot = _partition(scores, ties, leaders.rows[request], start, stop, (start + stop) // 2)
        if pivot < k:
            start = pivot + 1
        else:
            stop = pivot
    leaders.cutoffs[request], counts[CUTOFF_TIE], counts[SIZE] = scores[k - 1], ties[k - 1], k


@inlined
def _sort(scores: np.ndarray, ties: np.ndarray, rows: np.ndarray) -> None:
    """Quicksort. It needs no stack, since a pivot is marked by a negative row until the sort reaches it."""
    start = 0
    while start < len(rows):
        stop = start
        while stop < len(rows) and rows[stop] >= 0:
            stop += 1
        while stop - start > 1:
            stop = _partition(scores, ties, rows, start, stop, (start + stop) // 2)
            rows[stop] = ~rows[stop]
        if stop < len(rows):
            rows[stop] = ~rows[stop]
        start = stop + 1


@inlined
def _partition(
    scores: np.ndarray, ties: np.ndarray, rows: np.ndarray, start: int, stop: int, pivot: int
) -> int:
    """Put the pivot in its place, with the better ads before it, and return that place."""
    last, place = _at(stop - 1), _at(start)
    _swap(scores, ties, rows, _at(pivot), last)
    score, tie = scores[last], ties[last]
    for at in range(_at(start), last):
        is_better = (scores[at] > score) | (scores[at] == score) & (ties[at] < tie)
        _swap(scores, ties, rows, at, place)
        place += _at(is_better)
    _swap(scores, ties, rows, last, place)
    return int(np.int64(place))


@inlined
def _swap(scores: np.ndarray, ties: np.ndarray, rows: np.ndarray, here: Any, there: Any) -> None:
    scores[here], scores[there] = scores[there], scores[here]
    ties[here], ties[there] = ties[there], ties[here]
    rows[here], rows[there] = rows[there], rows[here]
