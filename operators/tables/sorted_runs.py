"""A multimap of 64-bit integers that grows by batches, with no Python object for each row."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.hashing import hash_string, hash_strings
from adloom.kernels.jit import compiled

IntRows = NDArray[np.int64]
"""Shape (columns, n). Column 0 is the key."""

# These bound the pause that one insert or one sweep can cause.
_LARGEST_RUN = 1 << 18
_SWEPT_ROWS = 1 << 19


def keys_of(ids: pa.Array | pa.ChunkedArray) -> NDArray[np.int64]:
    return hash_strings(ids).view(np.int64)


def key_of(id_: str) -> int:
    return int(np.uint64(hash_string(id_)).view(np.int64))


class SortedRuns:
    """Immutable runs sorted by key. Small runs merge as they come, so a lookup searches only a few."""

    def __init__(self, columns: int) -> None:
        self._runs: list[IntRows] = []
        self._empty = np.empty((columns, 0), np.int64)
        self._cursor = 0

    @property
    def nbytes(self) -> int:
        return sum(run.nbytes for run in self._runs)

    @staticmethod
    def warm() -> None:
        """Compile or load the kernels."""
        runs = SortedRuns(1)
        for _ in range(2):
            runs.add(np.zeros((1, 1), np.int64))
        runs.lookup(np.zeros(1, np.int64), 0)

    def add(self, rows: IntRows) -> None:
        if not rows.shape[1]:
            return
        run = np.ascontiguousarray(rows.take(rows[0].argsort(), axis=1), np.int64)
        while self._runs and self._runs[-1].shape[1] <= min(2 * run.shape[1], _LARGEST_RUN - run.shape[1]):
            older = self._runs.pop()
            merged = np.empty((len(run), older.shape[1] + run.shape[1]), np.int64)
            _merge(older, run, merged, np.empty(merged.shape[1], np.uint32))
            run = merged
        self._runs.append(run)

    def find(self, key: int) -> IntRows:
        """Every row with this key."""
        found = [self._empty]
        for run in self._runs:
            keys = run[0]
            start = keys.searchsorted(key)
            if start < len(keys) and keys[start] == key:
                found.append(run[:, start : keys.searchsorted(key, "right")])
        return np.concatenate(found, axis=1)

    def lookup(self, keys: NDArray[np.int64], column: int) -> NDArray[np.int64]:
        """For each key, that column of one of its rows, or -1 when it has none."""
        keys, found = np.array(keys, np.int64), np.full(len(keys), -1)
        for run in self._runs:
            _lookup(run, keys, column, found)
        return found

    def sweep(self, wanted: Callable[[IntRows], NDArray[np.bool_]]) -> None:
        """Drop unwanted rows from the next few runs. Repeated calls go round them all."""
        remnants, budget = [], _SWEPT_ROWS
        self._cursor = self._cursor if self._cursor < len(self._runs) else 0
        while budget > 0 and self._cursor < len(self._runs):
            run = self._runs[self._cursor]
            budget -= run.shape[1]
            if not (mask := wanted(run)).all():
                run = self._runs[self._cursor] = np.ascontiguousarray(run.compress(mask, axis=1))
                if run.shape[1] < _LARGEST_RUN // 4:
                    remnants.append(self._runs.pop(self._cursor))
                    continue
            self._cursor += 1
        for run in remnants:
            self.add(run)

    def rows(self) -> IntRows:
        return np.concatenate([self._empty, *self._runs], axis=1)

    def snapshot(self) -> dict[str, IntRows]:
        """The runs themselves. They never change, so even a day of impressions needs no copy."""
        return {str(place): run for place, run in enumerate(self._runs)}

    def restore(self, runs: Mapping[str, IntRows]) -> None:
        self._runs = [runs[str(place)] for place in range(len(runs))]


@compiled
def _lookup(run: IntRows, keys: NDArray[np.int64], column: int, found: NDArray[np.int64]) -> None:
    for i, key in enumerate(keys):
        at, length = 0, run.shape[1]
        while length > 1:
            half = length >> 1
            at, length = at + half * (run[0, at + half] <= key), length - half
        if run[0, at] == key:
            found[i] = run[column, at]


@compiled
def _merge(first: IntRows, second: IntRows, merged: IntRows, places: NDArray[np.uint32]) -> None:
    """Find every row's place with no branch on the keys, which are random; then move a column at a time."""
    one, firsts, seconds = np.uint64(1), np.uint64(first.shape[1]), np.uint64(second.shape[1])
    i = j = np.uint64(0)
    while i < firsts and j < seconds:
        places[i] = places[firsts + j] = i + j
        ahead = np.uint64(first[0, i] <= second[0, j])
        i, j = i + ahead, j + one - ahead
    for rest in range(i, firsts):
        places[rest] = rest + seconds
    for rest in range(j, seconds):
        places[firsts + rest] = rest + firsts
    for column in range(len(merged)):
        for row in range(firsts):
            merged[column, places[row]] = first[column, row]
        for row in range(seconds):
            merged[column, places[firsts + row]] = second[column, row]
