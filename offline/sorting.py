"""Sorting more rows than fit in memory: sorted runs go to disk in blocks, and are merged from there.

DuckDB's own sort takes more CPU time, and fills whatever memory it is allowed.
"""

import io
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

BATCH_ROWS = 32_768
# Small enough for the processor's cache, which makes up for having more runs.
_IN_MEMORY_BYTES = 8 << 20
# The merge holds about a block of each run, so once there are many they get smaller.
_BLOCKS_A_RUN, _MANY_BLOCKS = 64, 1024


class _RunPiece(NamedTuple):
    """A piece of a sorted run: its first row's keys, and its place in the scratch file."""

    first: tuple[Any, ...]
    offset: int
    size: int


def sorted_tables(tables: Iterable[pa.Table], *keys: str) -> Iterator[pa.Table]:
    """The rows of tables that share a schema, in order and in batches."""
    with closing(Sorter(*keys)) as sorter:
        for table in tables:
            sorter.add(table)
        yield from sorter.sorted()


class Sorter:
    """Rows of one schema, to be given in order. Keys have no nulls, and the first is an int64."""

    def __init__(self, *keys: str) -> None:
        self._keys = keys
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._blocks: list[_RunPiece] = []

    def add(self, table: pa.Table) -> None:
        self._held += filter(len, table.to_batches())
        self._held_bytes += table.nbytes
        if self._held and self._held_bytes > _IN_MEMORY_BYTES:
            self._spill()

    def unsorted(self) -> Iterator[pa.Table]:
        """The rows that were added so far."""
        for start in range(0, len(self._blocks), _BLOCKS_A_RUN):
            yield pa.Table.from_batches(map(self._read, self._blocks[start : start + _BLOCKS_A_RUN]))
        if self._held:
            yield pa.Table.from_batches(self._held)

    def sorted(self) -> Iterator[pa.Table]:
        """All rows, once, in batches."""
        for rows in self._merged():
            for start in range(0, len(rows), BATCH_ROWS):
                yield pa.Table.from_batches([rows.slice(start, BATCH_ROWS)])

    def close(self) -> None:
        if self._blocks:
            self._file.close()

    def _spill(self) -> None:
        run, self._held_bytes = _sorted(self._held, self._keys), 0
        if not self._blocks:
            self._file, self._schema = TemporaryFile(prefix="adloom-"), run.schema  # noqa: SIM115
        step = -(-len(run) // (_BLOCKS_A_RUN * (1 if len(self._blocks) < _MANY_BLOCKS else 4)))
        for start in range(0, len(run), step):
            data, offset = run.slice(start, step).serialize(), self._file.seek(0, io.SEEK_END)
            self._blocks.append(_RunPiece(_key(run, self._keys, start), offset, self._file.write(data)))

    def _read(self, block: _RunPiece) -> pa.RecordBatch:
        data = pa.allocate_buffer(block.size)
        self._file.seek(block.offset)
        self._file.readinto(data)
        return pa.ipc.read_record_batch(data, self._schema)

    def _merged(self) -> Iterator[pa.RecordBatch]:
        if self._blocks and self._held:
            self._spill()
        unread = _IN_MEMORY_BYTES
        for block in sorted(self._blocks):
            if unread <= 0 and self._held:
                # No block still to be read has a row before this one's first.
                rows = _sorted(self._held, self._keys)
                ready = bisect_right(range(len(rows)), block.first, key=partial(_key, rows, self._keys))
                yield rows.slice(0, ready)
                self._held.append(rows.slice(ready))
                # So that no row is sorted more than twice, on average.
                unread = max(_IN_MEMORY_BYTES, self._held[0].nbytes)
            self._held.append(self._read(block))
            unread -= block.size
        if self._held:
            yield _sorted(self._held, self._keys)


def _key(rows: pa.RecordBatch, keys: Sequence[str], index: int) -> tuple[Any, ...]:
    return tuple(rows[key][index].as_py() for key in keys)


def _sorted(held: list[pa.RecordBatch], keys: Sequence[str]) -> pa.RecordBatch:
    """The batches as one, in order. It empties the list, to free them."""
    rows = pa.concat_batches(held)
    held.clear()
    order, ties = _order(rows[keys[0]].to_numpy())
    if len(ties) and len(keys) > 1:
        by_keys = pc.sort_indices(rows.select(keys).take(order[ties]), [(key, "ascending") for key in keys])
        order[ties] = order[ties][by_keys.to_numpy()]
    return rows.take(order)


def _order(numbers: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The indices that sort the numbers, and the places in that order of those that have an equal."""
    bits, least = len(numbers).bit_length(), numbers.min()
    if int(numbers.max()) - int(least) < 2 ** (63 - bits):
        # Sorting values is several times faster than sorting indices, so each index rides in its value.
        order = np.sort((numbers - least) << bits | np.arange(len(numbers))) & (2**bits - 1)
    else:
        order = np.argsort(numbers, kind="stable")
    is_same = np.diff(numbers[order]) == 0
    return order, np.flatnonzero(np.append(is_same, False) | np.append(False, is_same))
