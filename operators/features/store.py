"""The state of one stateful node: the arrays, their growth and their expiry."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adloom.operators.features.graph import Node
from adloom.operators.features.kernels import layout
from adloom.operators.features.kernels.layout import (
    CAPACITY,
    FLOOR,
    FREE,
    HEAP,
    HOP,
    KEYS,
    OLDEST,
    ROOM,
    TABLE,
    TOP,
    UNIT,
    WANTED,
    WIDTH,
)
from adloom.operators.features.kernels.words import HIGHEST, LOWEST, Words, address
from adloom.schemas.errors import AdloomError

# A lifetime aggregate is a window, and a hop, longer than any time.
FOREVER = 2**50
_LIFETIME_HOP = 2**48

_MIN_ENTRIES, _MIN_HEAP = 8, 16
_SPARE_ENTRIES = 1 << 17


def window_of(read: Node) -> int:
    return int(read.params[1] or FOREVER)


def _entries_for(keys: int) -> int:
    """A small table grows in long steps, which saves time, and a large one in short, which saves memory."""
    return 2 * keys + min(2 * keys, _SPARE_ENTRIES)


class Store:
    """The state store of one aggregate: each key's tiles."""

    def __init__(self, node: Node, span: int) -> None:
        kind, hop, size = node.params
        hop = hop or _LIFETIME_HOP
        # A longer hop leaves more of a cell's first word for its count.
        unit = {"latest": hop, "last": hop, "distinct": 1}.get(kind, 1 << min(13 + hop.bit_length(), 48))
        self.span = span  # the longest window that the state can answer; 0 once it is stopped
        self.too_long = HIGHEST  # the shortest window that it has given up
        self.problem: str | None = None  # and why
        self._header = np.zeros(layout.HEADER_WORDS, np.int64)
        self._header[: FLOOR + 1] = (
            list(layout.KINDS).index(kind),
            layout.KINDS[kind],
            hop,
            unit,
            size,
            LOWEST,
        )
        self.address = address(self._header)
        self._clear()

    @staticmethod
    def warm() -> None:
        """Compile or load the kernel that growth needs."""
        empty = np.zeros(layout.HEADER_WORDS, np.int64)
        layout.copy_store(address(empty), address(empty), False, 0)

    @property
    def hop(self) -> int:
        return int(self._header[HOP])

    @property
    def keys(self) -> int:
        return int(self._header[KEYS])

    @property
    def nbytes(self) -> int:
        """Without the heap's unused end, to which the system gives no memory until it is written."""
        return self._table.nbytes + 8 * int(self._header[TOP] + self._header[WANTED])

    @property
    def bytes_in_use(self) -> int:
        """With the table at its mean load."""
        return int(8 * (self.keys * self._table.shape[1] * 1.6 + self._header[TOP] - 1))

    @property
    def addressable(self) -> bool:
        """Whether references can still reach every cell."""
        longest = self._header[WANTED] // self._header[WIDTH]
        return len(self._heap) <= layout.MAX_HEAP_WORDS and bool(longest <= layout.MAX_CELLS)

    def lacks(self, window: int) -> bool:
        """Whether a backfill would help: the state does not reach so far, and never failed to."""
        return self.span < window < self.too_long

    def make_room(self, limit_bytes: int) -> None:
        """Grow whichever part the last fold stopped for. The heap is full again soon after the limit."""
        if self.keys >= 3 * len(self._table) // 4:
            self._rebuild(_entries_for(self.keys), compact=False)
        needed = int(self._header[TOP] + self._header[WANTED])
        if needed > len(self._heap):
            allowed = min((limit_bytes - self._table.nbytes) // 8, layout.MAX_HEAP_WORDS)
            self._resize_heap(min(4 * needed, max(allowed, needed * 9 // 8)))

    def expire(self, now: int) -> None:
        """Ignore what no window from `now` on can hold, and free it once some is a quarter span too old."""
        if self.span not in (0, FOREVER):
            self._header[FLOOR] = max(self._header[FLOOR], self._threshold(now - self.span))
            if self._header[OLDEST] < self._threshold(now - self.span * 5 // 4):
                self.compact()

    def compact(self) -> None:
        if self.keys == 0:
            return
        self._rebuild(len(self._table), compact=True)
        if 2 * _entries_for(self.keys) < len(self._table):
            self._rebuild(_entries_for(self.keys), compact=False)
        if 8 * self._header[TOP] < len(self._heap):
            self._resize_heap(2 * int(self._header[TOP]))

    def give_up(self, span: int, problem: str) -> None:
        """Answer only windows up to `span` from now on; with 0, none."""
        self.span, self.too_long, self.problem = span, self.span or self.too_long, problem
        if span == 0:
            self._header[FLOOR] = HIGHEST
            self._clear()

    def values(self) -> Words:
        """The value in each cell of a `last` store."""
        entries = self._table[self._table[:, 0] != 0]
        inline = entries[:, 0] & 1 == 1
        references = entries[~inline, 1]
        lengths = references & layout.LENGTH
        within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        return np.concatenate(
            [entries[inline, 2], self._heap[np.repeat(references >> 32, lengths) + 3 * within + 1]]
        )

    def snapshot(self) -> dict[str, NDArray[Any]]:
        header = np.append(self._header, self.span)
        header[[TABLE, HEAP]] = 0
        return {"header": header, "table": self._table.copy(), "heap": self._heap[: self._header[TOP]].copy()}

    @classmethod
    def restore(cls, node: Node, arrays: Mapping[str, NDArray[Any]]) -> "Store":
        header, table, heap = (
            np.array(arrays[name], np.int64, order="C") for name in ("header", "table", "heap")
        )
        store = cls(node, int(header[-1]))
        if (
            header.shape != (layout.HEADER_WORDS + 1,)
            or header[:FLOOR].tolist() != store._header[:FLOOR].tolist()
            or table.shape != (header[CAPACITY], 1 + header[WIDTH])
            or heap.shape != (header[TOP],)
        ):
            raise AdloomError(f"The snapshot of feature node {node.id} is damaged; rebuild it from the log.")
        store._header[:] = header[:-1]
        store._attach(table, heap)
        return store

    def _threshold(self, time: int) -> int:
        return time // self.hop * int(self._header[UNIT])

    def _clear(self) -> None:
        self._header[OLDEST] = HIGHEST
        self._header[KEYS], self._header[TOP], self._header[WANTED:] = 0, 1, 0
        self._attach(self._new_table(0), np.zeros(_MIN_HEAP, np.int64))

    def _new_table(self, entries: int) -> Words:
        return np.zeros((max(entries, _MIN_ENTRIES), 1 + self._header[WIDTH]), np.int64)

    def _attach(self, table: Words, heap: Words) -> None:
        self._table, self._heap = table, heap
        self._header[TABLE], self._header[CAPACITY] = address(table), len(table)
        self._header[HEAP], self._header[ROOM] = address(heap), len(heap)

    def _resize_heap(self, words: int) -> None:
        heap, top = np.zeros(max(words, _MIN_HEAP), np.int64), self._header[TOP]
        heap[:top] = self._heap[:top]
        self._attach(self._table, heap)

    def _rebuild(self, entries: int, compact: bool) -> None:
        old_header, old_arrays = self._header.copy(), (self._table, self._heap)
        self._attach(self._new_table(entries), np.zeros(len(self._heap), np.int64) if compact else self._heap)
        self._header[KEYS] = 0
        if compact:
            self._header[TOP], self._header[OLDEST], self._header[FREE:] = 1, HIGHEST, 0
        scratch = np.empty(layout.COPY_RUN, np.int64)
        layout.copy_store(address(old_header), self.address, compact, address(scratch))
        del old_arrays  # held until here, since the kernel has only their addresses
