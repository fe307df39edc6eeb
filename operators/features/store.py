"""The state of one stateful node: its column and its heap, their growth and their expiry."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.arrays import string_array
from adloom.operators.features.graph import Node, ReadParams
from adloom.operators.features.kernels import layout
from adloom.operators.features.kernels.layout import (
    COLUMN,
    EPOCH,
    FLOOR,
    FREE,
    GROUP,
    HEAPS,
    HOP,
    KEYS,
    MAX_HEAP_WORDS,
    MAX_TIME,
    OLDEST,
    ROOM,
    SIDE,
    TOP,
    UNIT,
    WANTED,
    WIDTH,
)
from adloom.operators.features.kernels.sweep import SWEEP_RUN, sweep_cells
from adloom.operators.features.kernels.words import HIGHEST, Words, address
from adloom.operators.tables.memory import resized
from adloom.schemas.errors import AdloomError

# A lifetime aggregate is a window, and a hop, longer than any time.
FOREVER = 2**50
_LIFETIME_HOP = 2**48

TIMED = ("latest", "last", "first", "newest")  # the kinds whose stamps are times, and not tiles

_MIN_HEAP = 16
_KEY_BYTES = 13  # a key's hash, and its place in an index at its fullest
_NO_HEAP = np.zeros(0, np.int64)


def window_of(read: Node) -> int:
    """How long ago a read's window starts."""
    _, window, offset, _ = ReadParams(*read.params)
    return window + offset if window else FOREVER


def tiling(state: Node) -> tuple[int, int]:
    """A tile's length in milliseconds, and in stamps."""
    kind, hop = state.params[0], state.params[1] or _LIFETIME_HOP
    if kind in TIMED:
        return hop, hop
    # A longer hop leaves more of a cell's first word for its count.
    return hop, 1 if kind in ("distinct", "hashes") else 1 << min(13 + hop.bit_length(), 48)


def damaged(id_: str) -> AdloomError:
    return AdloomError(f"The snapshot of feature node {id_} is damaged; rebuild it from the log.")


def cell_places(references: Words, width: int) -> Words:
    """Where each cell of these blocks starts in its heap."""
    lengths = references & layout.LENGTH
    firsts = (references >> 32 & MAX_HEAP_WORDS - 1) - width * (lengths.cumsum() - lengths)
    places: Words = firsts.repeat(lengths) + width * np.arange(lengths.sum())
    return places


# Given some keys' cells and a number for the key of each: the cells to store in their place, if any.
CellEdit = Callable[[Words, Words], Words | None]


class Store:
    """The state store of one aggregate: each key's tiles, at the key's row in a `StoreGroup`."""

    sweep_due: bool
    swept: int  # the row that the sweep under way has reached
    _column: Words
    _heap: Words
    _old_heap: Words  # which that sweep empties
    _unmoved: int  # at most so many of its words are still to come

    def __init__(self, node: Node, span: int) -> None:
        (kind, _, size), (hop, unit) = node.params, tiling(node)
        self.has_ids = kind in ("last", "first", "newest")  # of events
        self.span = span  # the longest window that the state can answer; 0 once it is stopped
        self.too_long = HIGHEST  # the shortest window that it has given up
        self.problem: str | None = None  # and why
        self._header = np.zeros(layout.HEADER_WORDS, np.int64)
        self._header[:FLOOR] = list(layout.KINDS).index(kind), layout.KINDS[kind], hop, unit, size
        self._header[FLOOR] = 1  # the lowest stamp
        self.address = address(self._header)
        self._clear()

    @property
    def hop(self) -> int:
        return int(self._header[HOP])

    @property
    def keys(self) -> int:
        return int(self._header[KEYS])

    def nbytes(self, rows: int) -> int:
        return self._column[:rows].nbytes + self._old_heap.nbytes + 8 * int(self._header[TOP])

    @property
    def bytes_in_use(self) -> int:
        """What it would take with a key table of its own, so that no store is charged for another's keys."""
        return int(self.keys * (8 * self._header[WIDTH] + _KEY_BYTES) + 8 * (self._header[TOP] - 1))

    def lacks(self, window: int) -> bool:
        """Whether a backfill would help: the state does not reach so far, and never failed to."""
        return self.span < window < self.too_long

    def follow(self, group_address: int, rows: int) -> None:
        """Have an entry for each of a group's rows."""
        self._column = resized(self._column, rows)
        self._header[GROUP], self._header[COLUMN] = group_address, address(self._column)

    def grow_heap(self) -> bool:
        """Make the room that the last fold stopped for. False if references could not reach so far."""
        top, wanted, width = self._header[[TOP, WANTED, WIDTH]].tolist()
        most = MAX_HEAP_WORDS - self._unmoved
        if top + wanted > most or wanted // width > layout.MAX_CELLS:
            return False
        # A large heap grows in short steps, since its size is held to the limit only when it grows.
        self._set_room(min(top + wanted + max(top // 8, min(3 * top, 1 << 17)), most))
        return True

    def expire(self, now: int) -> None:
        """Ignore what no window from `now` on can hold. A quarter span later, a sweep is due."""
        if self.span not in (0, FOREVER):
            self._header[FLOOR] = max(self._header[FLOOR], self._threshold(now - self.span))
            if not self.swept and self._header[OLDEST] < self._threshold(now - self.span * 5 // 4):
                self.sweep_due = True

    def sweep(self, rows: int, budget: int) -> None:
        """Take a step in freeing the expired cells of the first `rows`. The others move to a new heap."""
        header = self._header
        if not self.swept:
            self._old_heap, self._heap = self._heap[: header[TOP]], _NO_HEAP
            self._unmoved = len(self._old_heap)
            header[SIDE], header[TOP], header[OLDEST], header[FREE:] = 1 - header[SIDE], 1, HIGHEST, 0
            self._set_room(_MIN_HEAP)
        top = header[TOP]
        self.swept = sweep_cells(header, self.swept or 1, rows, budget, np.empty(SWEEP_RUN, np.int64))
        self._unmoved -= int(header[TOP] - top)
        header[ROOM] += header[TOP] - top
        if self.swept >= rows:
            self.sweep_due, self.swept, self._old_heap, self._unmoved = False, 0, _NO_HEAP, 0
            self._set_room(int(header[ROOM]))

    def give_up(self, span: int, problem: str) -> None:
        """Answer only windows up to `span` from now on. With 0, none, and it must then leave its group."""
        self.span, self.too_long, self.problem = span, self.span or self.too_long, problem
        if span == 0:
            self._header[FLOOR] = HIGHEST
            self._clear()

    def values(self, end: int, most: int) -> tuple[Words, int]:
        """About `most` of the values kept in the rows just before `end`, and the first of those rows."""
        entries = self._column[:end][-most:][::-1]
        lengths = np.where(entries[:, 0] < 0, entries[:, 0] & layout.LENGTH, 1)
        entries = entries[: lengths.cumsum().searchsorted(most) + 1]
        references, values = entries[entries[:, 0] < 0, 0], [entries[entries[:, 0] > 0, 1]]
        values += (heap[cell_places(own, 3) + 1] for heap, own in self._by_heap(references))
        return np.concatenate(values), min(end, len(self._column)) - len(entries)

    def empty(self, rows: Words) -> None:
        """Drop all cells of these distinct rows. The next sweep leaves their blocks behind."""
        self._header[KEYS] -= np.count_nonzero(self._column[rows, 0])
        self._column[rows] = 0

    def absorb(self, other: "Store", theirs: Words, rows: Words) -> None:
        """Put the entries of another's rows in place of these. Neither may have a sweep under way."""
        header, entries = self._header, other._column[theirs]
        top, end = int(header[TOP]), int(header[TOP] + other._header[TOP])
        if end > MAX_HEAP_WORDS:
            raise AdloomError(
                "an aggregate of the former shards is too large for one worker; use more shards."
            )
        self._set_room(end)
        heap, has_block, is_inline = self._heap[top:end], entries[:, 0] < 0, entries[:, 0] > 0
        heap[:] = other._heap[: end - top]

        def moved(references: Words) -> Words:
            return references + (top << 32) & ~(1 << 26) | int(header[SIDE]) << 26

        if self.has_ids:
            places = cell_places(entries[has_block, 0], 3) + 2
            heap[places], entries[is_inline, 2] = moved(heap[places]), moved(entries[is_inline, 2])
        entries[has_block, 0] = moved(entries[has_block, 0])
        self.empty(rows)
        self._column[rows] = entries
        header[KEYS] += np.count_nonzero(entries[:, 0])
        header[TOP], header[OLDEST] = end, min(header[OLDEST], other._header[OLDEST])

    def wipe_unused(self, rows: slice) -> None:
        """An entry that is no cell still has the other words of one that it was."""
        entries = self._column[rows]
        entries[:, 1:] *= entries[:, :1] > 0

    def edit(
        self, end: int, most: int, edit: CellEdit | None, unwanted: Callable[[pa.Array], Words] | None
    ) -> int:
        """Edit the cells that `values` would read, and overwrite their `unwanted` event ids with stars."""
        entries = self._column[:end][-most:]
        lengths = np.where(entries[:, 0] < 0, entries[:, 0] & layout.LENGTH, 1)
        entries, width = entries[-1 - lengths[::-1].cumsum().searchsorted(most) :], entries.shape[1]
        references = entries[entries[:, 0] < 0, 0]
        inline = np.flatnonzero(entries[:, 0] > 0)
        runs = [(entries.reshape(-1), width * inline, inline)]
        for heap, own in self._by_heap(references):
            runs.append((heap, cell_places(own, width), np.arange(len(own)).repeat(own & layout.LENGTH)))
        for words, starts, keys in (run for run in runs if len(run[1])):
            places = starts[:, None] + np.arange(width)
            if unwanted:
                self._overwrite_ids(words[starts + 2], unwanted)
            if edit and (cells := edit(words[places], keys)) is not None:
                words[places] = cells
        return min(end, len(self._column)) - len(entries)

    def _overwrite_ids(self, references: Words, unwanted: Callable[[pa.Array], Words]) -> None:
        for heap, own in self._by_heap(references):
            text, lengths = heap.view(np.uint8), own & layout.LENGTH
            starts, bounds = 8 * (own >> 32 & MAX_HEAP_WORDS - 1), np.append(0, lengths.cumsum())
            ids = text[(starts - bounds[:-1]).repeat(lengths) + np.arange(bounds[-1])]
            for at in unwanted(string_array(bounds, ids, None)).tolist():
                text[starts[at] : starts[at] + lengths[at]] = ord("*")

    def _by_heap(self, references: Words) -> list[tuple[Words, Words]]:
        is_current = references >> 26 & 1 == self._header[SIDE]
        return [(self._heap, references[is_current]), (self._old_heap, references[~is_current])]

    def snapshot(self, rows: int) -> dict[str, NDArray[Any]]:
        """Copies of the arrays, with an entry for each key. No sweep may be under way."""
        header = np.append(self._header, self.span)
        header[[GROUP, COLUMN, HEAPS, HEAPS + 1]] = 0
        heap = self._heap[: self._header[TOP]]
        return {"header": header, "entries": self._column[1:rows].copy(), "heap": heap.copy()}

    def restore(self, id_: str, arrays: Mapping[str, NDArray[Any]], rows: Words) -> None:
        """Take a snapshot's state, with each entry at the row that its key has now."""
        header, entries, heap = arrays["header"], arrays["entries"], arrays["heap"]
        if (
            header.shape != (layout.HEADER_WORDS + 1,)
            or header[:FLOOR].tolist() != self._header[:FLOOR].tolist()
            or entries.shape != (len(rows), header[WIDTH])
            or heap.shape != (header[TOP],)
        ):
            raise damaged(id_)
        self.span, self._header[FLOOR], self._header[KEYS:] = int(header[-1]), header[FLOOR], header[KEYS:-1]
        self._set_room(len(heap))
        self._column[rows], self._heap[: len(heap)] = entries, heap

    def _threshold(self, time: int) -> int:
        return min(max(time, -MAX_TIME), MAX_TIME) // self.hop * int(self._header[UNIT]) + EPOCH

    def _clear(self) -> None:
        self.sweep_due, self.swept, self._unmoved = False, 0, 0
        self._column = np.zeros((0, self._header[WIDTH]), np.int64)
        self._heap = self._old_heap = _NO_HEAP
        self._header[KEYS:] = 0
        self._header[TOP], self._header[OLDEST] = 1, HIGHEST
        self._set_room(_MIN_HEAP)

    def _set_room(self, words: int) -> None:
        """Let folds fill so much of the heap. Beyond it is the room that a sweep needs."""
        self._heap = resized(self._heap, words + self._unmoved)
        self._header[ROOM], self._header[HEAPS + self._header[SIDE]] = words, address(self._heap)
