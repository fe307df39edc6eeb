"""A multimap of 64-bit integers that grows by batches, with no Python object for each row."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from adloom.kernels.arrays import null_mask
from adloom.kernels.hashing import as_strings, hash_bytes, hash_strings, string_buffers
from adloom.kernels.intrinsics import items_at
from adloom.kernels.jit import compiled, inlined

IntRows = NDArray[np.int64]
"""Shape (columns, n). Column 0 is the key."""

Wanted = Callable[[IntRows], NDArray[np.bool_]]

# This bounds the pause that one insert or one sweep can cause.
_LARGEST_RUN = 1 << 17
_ADDRESS, _LENGTH, _LATEST = range(3)  # a run's entry in the directory
_MOVES_A_ROW = 8  # beyond this, a full sort is quicker than insertion
_FEW_ROWS = 1024  # room for this many spans costs less than counting them first
_ZERO = pa.scalar(0, pa.int64())


def keys_of(ids: pa.Array | pa.ChunkedArray, rows: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
    """Each id's key, or that of some rows. A null has 0."""
    if rows is None:
        return hash_strings(ids).view(np.int64)
    strings, keys = as_strings(ids), np.empty(len(rows), np.uint64)
    _hash_rows(*string_buffers(strings), rows, keys)
    if strings.null_count:
        keys[null_mask(strings)[rows]] = 0
    return keys.view(np.int64)


def key_of(id_: str) -> int:
    return (xxh64_intdigest(id_.encode()) + 2**63) % 2**64 - 2**63


def numbers_of(column: pa.ChunkedArray) -> NDArray[np.int64]:
    """A column of integers, with 0 for a null."""
    numbers: NDArray[np.int64] = (column.fill_null(_ZERO) if column.null_count else column).to_numpy()
    return numbers


class SortedRuns:
    """Immutable runs sorted by their first `ordered` columns.

    Small runs merge as they come, so a lookup searches only a few.
    """

    def __init__(self, columns: int, ordered: int = 1) -> None:
        self._ordered = ordered
        self._runs: list[IntRows] = []
        self._directory = np.empty((0, 3), np.int64)  # the runs, as compiled code reads them
        self._empty = np.empty((columns, 0), np.int64)
        self._wanted: Wanted | None = None
        self._cursor = self._added = 0

    @property
    def nbytes(self) -> int:
        return sum(run.nbytes for run in self._runs)

    @staticmethod
    def warm() -> None:
        """Compile or load the kernels."""
        runs = SortedRuns(2, ordered=2)
        for _ in range(2):
            runs.add(np.zeros((2, 1), np.int64))
        runs.spans(0)
        keys_of(pa.array([""]), np.zeros(1, np.int64))
        runs.holds(runs.find(0)[0], np.zeros(2, np.int64))

    def add(self, rows: IntRows, chosen: NDArray[np.bool_] | None = None) -> None:
        """Add all rows, or the chosen. It carries on any sweep, fast enough to outpace what is added."""
        order = np.arange(rows.shape[1]) if chosen is None else np.flatnonzero(chosen)
        if not len(order):
            return
        self._push(self._in_order(rows.take(order[rows[0, order].argsort()], axis=1)))
        self._added += len(order)
        if self._wanted and self._added >= _LARGEST_RUN // 8:
            self.sweep(self._wanted)

    def find(self, key: int) -> IntRows:
        """Every row with this key."""
        bounds = np.empty((2, len(self._runs)), np.int64)
        if not (count := _locate(self._directory, key, bounds)):
            return self._empty
        rows = np.empty((len(self._empty), count), np.int64)
        _gather(self._directory, bounds, rows)
        return rows

    def spans(self, key: int) -> NDArray[np.int64]:
        """The key's rows, unread: a span for each run and value of column 1, which must be ordered.

        Each has that value, the number of rows, their address, and the distance in items from one of
        their columns to the next. The addresses are valid until the runs change.
        """
        bounds = np.empty((2, len(self._runs)), np.int64)
        count = _locate(self._directory, key, bounds)
        if count > _FEW_ROWS:
            count = _split(self._directory, bounds, np.empty((0, 4), np.int64))
        spans = np.empty((count, 4), np.int64)
        return spans[: _split(self._directory, bounds, spans)] if count else spans

    def holds(self, keys: NDArray[np.int64], times: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each key has a row. `times` is that row's last column, which rules out older runs."""
        found = np.zeros(len(keys), np.bool_)
        _holds(self._directory, np.array(keys, np.int64), np.array(times, np.int64), found)
        return found

    def sweep(self, wanted: Wanted) -> None:
        """Drop unwanted rows from the next few runs. Repeated calls go round them all."""
        remnants, budget = [], _LARGEST_RUN // 2
        self._wanted, self._added = wanted, 0
        self._cursor = self._cursor if self._cursor < len(self._runs) else 0
        while budget > 0 and self._cursor < len(self._runs):
            run = self._runs[self._cursor]
            budget -= run.shape[1]
            if not (mask := wanted(run)).all():
                run = np.ascontiguousarray(run.compress(mask, axis=1))
                if run.shape[1] < _LARGEST_RUN // 4:
                    remnants.append(run)
                    self._replace(self._cursor, self._cursor + 1, [])
                    continue
                self._replace(self._cursor, self._cursor + 1, [run])
            self._cursor += 1
        for run in remnants:
            if run.shape[1]:
                self._push(run)

    def removing(self, find: Callable[[IntRows], NDArray[np.int64]]) -> Iterator[IntRows]:
        """Take out the rows at the places that `find` gives for each run, and yield them a step at a time.

        Between the steps, rows that `find` does not want may be added and any may be swept.
        """
        clean: dict[int, IntRows] = {}  # held, so that no new run has one's address
        while left := [at for at, run in enumerate(self._runs) if id(run) not in clean]:
            removed, budget = [self._empty], _LARGEST_RUN
            while left and budget > 0:
                run = self._runs[at := left.pop()]
                budget -= run.shape[1]
                if len(places := find(run)):
                    removed.append(run[:, places])
                    run = np.ascontiguousarray(np.delete(run, places, axis=1))
                    self._replace(at, at + 1, [run] if run.shape[1] else [])
                clean[id(run)] = run
            yield np.concatenate(removed, axis=1)
            if not left:  # runs that came since are made of clean ones
                return

    def rows(self) -> IntRows:
        return np.concatenate([self._empty, *self._runs], axis=1)

    def snapshot(self) -> dict[str, IntRows]:
        """The runs themselves. They never change, so even a day of impressions needs no copy."""
        return {str(place): run for place, run in enumerate(self._runs)}

    def restore(self, runs: Mapping[str, IntRows]) -> None:
        held = [self._in_order(runs[str(place)]) for place in range(len(runs))]
        self._replace(0, len(self._runs), held)

    def _in_order(self, rows: IntRows) -> IntRows:
        """A run, from rows that are sorted by their key."""
        run = np.require(rows, np.int64, ["C", "W"])
        if self._ordered > 1 and not _order_ties(run, self._ordered):
            return run.take(np.lexsort(run[: self._ordered][::-1]), axis=1)
        return run

    def _push(self, run: IntRows) -> None:
        kept = len(self._runs)
        while kept and self._runs[kept - 1].shape[1] <= min(2 * run.shape[1], _LARGEST_RUN - run.shape[1]):
            older = self._runs[kept := kept - 1]
            merged = np.empty((len(run), older.shape[1] + run.shape[1]), np.int64)
            _merge(older, run, self._ordered, merged, np.empty(merged.shape[1], np.uint32))
            run = merged
        self._replace(kept, len(self._runs), [run])

    def _replace(self, start: int, stop: int, runs: list[IntRows]) -> None:
        entries = np.array([(run.ctypes.data, run.shape[1], run[-1].max()) for run in runs], np.int64)
        parts = self._directory[:start], entries.reshape(-1, 3), self._directory[stop:]
        self._runs[start:stop], self._directory = runs, np.concatenate(parts)


@compiled
def _hash_rows(offsets: Any, data: Any, rows: Any, keys: Any) -> None:
    for at, row in enumerate(rows):
        keys[at] = hash_bytes(data, len(data), offsets[row], offsets[row + 1], np.uint64(0))


@inlined
def first_above(items: Any, start: int, stop: int, value: int) -> int:
    """The first place in sorted items with more than `value`, or `stop`. It is quickest near `start`."""
    step = 1
    while start + step <= stop and items[start + step - 1] <= value:
        start, step = start + step, 2 * step
    while step > 1:
        step >>= 1
        if start + step <= stop and items[start + step - 1] <= value:
            start += step
    return start


@inlined
def _is_after(first: IntRows, i: Any, second: IntRows, j: Any, ordered: int) -> bool:
    """Whether one row sorts after another of the same key."""
    for column in range(1, ordered):
        if first[column, i] != second[column, j]:
            return bool(first[column, i] > second[column, j])
    return False


@compiled
def _order_ties(run: IntRows, ordered: int) -> bool:
    """Sort each key's rows by insertion. Returns False, with the work half done, where that takes long."""
    moves = _MOVES_A_ROW * run.shape[1]
    for at in range(1, run.shape[1]):
        while at and run[0, at - 1] == run[0, at] and _is_after(run, at - 1, run, at, ordered):
            for column in range(1, len(run)):
                run[column, at - 1], run[column, at] = run[column, at], run[column, at - 1]
            at, moves = at - 1, moves - 1
        if moves < 0:
            return False
    return True


@compiled
def _split(directory: Any, bounds: Any, spans: Any) -> int:
    """Count the spans within the bounds, and write those that there is room for."""
    count = 0
    for run in range(len(directory)):
        address, length, start = directory[run, _ADDRESS], directory[run, _LENGTH], bounds[0, run]
        values = items_at(address + 8 * length, np.int64)
        while start < bounds[1, run]:
            stop = first_above(values, start + 1, bounds[1, run], values[start])
            if count < len(spans):
                spans[count, 0], spans[count, 1] = values[start], stop - start
                spans[count, 2], spans[count, 3] = address + 8 * start, length
            start, count = stop, count + 1
    return count


@compiled
def _locate(directory: Any, key: int, bounds: Any) -> int:
    """Count the key's rows, and note their bounds. The runs are bisected in step, so cache misses overlap."""
    starts, lengths, longest = bounds[0], bounds[1], 0
    for run in range(len(directory)):
        starts[run], lengths[run] = 0, directory[run, _LENGTH]
        longest = max(longest, lengths[run])
    while longest > 1:
        longest -= longest >> 1
        for run in range(len(directory)):
            keys, half = items_at(directory[run, _ADDRESS], np.int64), lengths[run] >> 1
            starts[run] += half * (keys[starts[run] + half] < key)
            lengths[run] -= half
    count = 0
    for run in range(len(directory)):
        keys = items_at(directory[run, _ADDRESS], np.int64)
        start = starts[run] + (keys[starts[run]] < key)
        stop = first_above(keys, start, directory[run, _LENGTH], key)
        bounds[0, run], bounds[1, run], count = start, stop, count + stop - start
    return count


@compiled
def _gather(directory: Any, bounds: Any, rows: Any) -> None:
    row = 0
    for run in range(len(directory)):
        held = items_at(directory[run, _ADDRESS], np.int64)
        for at in range(bounds[0, run], bounds[1, run]):
            for column in range(len(rows)):
                rows[column, row] = held[column * directory[run, _LENGTH] + at]
            row += 1


@compiled
def _holds(directory: Any, keys: Any, times: Any, found: Any) -> None:
    for run in range(len(directory)):
        held = items_at(directory[run, _ADDRESS], np.int64)
        for i, key in enumerate(keys):
            if times[i] <= directory[run, _LATEST]:
                at, length = 0, directory[run, _LENGTH]
                while length > 1:
                    half = length >> 1
                    at, length = at + half * (held[at + half] <= key), length - half
                found[i] |= held[at] == key


@compiled
def _merge(
    first: IntRows, second: IntRows, ordered: int, merged: IntRows, places: NDArray[np.uint32]
) -> None:
    """Find every row's place with no branch on the keys' order, which is random; then move each column."""
    one, firsts, seconds = np.uint64(1), np.uint64(first.shape[1]), np.uint64(second.shape[1])
    i = j = np.uint64(0)
    while i < firsts and j < seconds:
        places[i] = places[firsts + j] = i + j
        ahead = np.uint64(first[0, i] <= second[0, j])
        if ordered > 1 and first[0, i] == second[0, j]:
            ahead = np.uint64(not _is_after(first, i, second, j, ordered))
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
