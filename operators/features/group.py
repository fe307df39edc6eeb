"""The stores that count the same events by the same key, and the one key table that they share."""

import numpy as np

from adloom.operators.features.kernels.layout import HEADER_WORDS
from adloom.operators.features.kernels.rows import (
    GROUP_WORDS,
    INDEX,
    KEY_RUN,
    LAST_ROW,
    MASK,
    ROW_KEYS,
    ROW_LIMIT,
    add_keys,
    find_keys,
)
from adloom.operators.features.kernels.sweep import sweep_cells, sweep_keys
from adloom.operators.features.kernels.words import Words, address
from adloom.operators.features.store import Store
from adloom.operators.tables.hash_index import HashIndex
from adloom.operators.tables.memory import resized

SWEEP_BUDGET = 1 << 17  # the work of one step, in units of a few nanoseconds
_MIN_KEYS, _MAX_MOVED = 256, 2048  # in one step


class StoreGroup:
    """A key table, and the stores that have an entry for each of its rows.

    Stores with different conditions share none, or a rare event's column would be as long as any.
    """

    def __init__(self, inputs: tuple[str, ...] = ()) -> None:
        self.inputs = inputs  # the ids of its condition and its key
        self.stores: dict[str, Store] = {}
        self._header = np.zeros(GROUP_WORDS, np.int64)
        self._address = address(self._header)
        self._index = HashIndex()
        self._keys = np.zeros(1, np.int64)
        self._noted = 0  # the last row that the index has counted
        self._swept = 0  # the row that the search for empty ones has reached; 0 if none is under way
        self._reserve(0)
        self._resize(1)

    @staticmethod
    def warm() -> None:
        """Compile or load the kernels that growth and eviction need."""
        group = StoreGroup()
        group.add(np.ones(1, np.int64))
        group.remove(np.ones(1, np.int64))
        group._sweep_keys()
        sweep_cells(np.zeros(HEADER_WORDS, np.int64), 0, 0, 0, group.keys)

    @property
    def rows(self) -> int:
        """How many are in use, with row 0, which no key has."""
        return int(self._header[LAST_ROW]) + 1

    @property
    def nbytes(self) -> int:
        """Without the arrays' unused ends, to which the system gives no memory until they are written."""
        stores = sum(store.nbytes(self.rows) for store in self.stores.values())
        return self.keys.nbytes + self._index.nbytes + stores

    @property
    def keys(self) -> Words:
        return self._keys[1 : self.rows]

    @property
    def is_tidy(self) -> bool:
        return not self._swept and not any(store.sweep_due for store in self.stores.values())

    def join(self, id_: str, store: Store) -> None:
        """Take in an empty store."""
        self.stores[id_] = store
        store.follow(self._address, len(self._keys))

    def drop(self, id_: str) -> None:
        del self.stores[id_]
        self._look_for_empty_rows()

    def grow(self, keys: int) -> None:
        """Make room for some of these keys. The steps are short, since limits are held only after one."""
        step = min(max(keys, _MIN_KEYS), self.rows // 2 + 8)
        self._allow(min(self._reserve(step), max(step, self.rows // 8)))

    def add(self, keys: Words) -> Words:
        """The row of each of a snapshot's keys."""
        self._reserve(len(keys))
        self._allow(len(keys))
        rows = np.empty(len(keys), np.int64)
        add_keys(self._header, np.array(keys, np.int64), rows, np.empty(KEY_RUN, np.int64))
        self._allow(0)
        return rows

    def remove(self, keys: Words) -> None:
        """Empty these keys' entries. `compact` then frees their cells and their rows."""
        rows = np.empty(len(keys), np.int64)
        find_keys(self._header, np.array(keys, np.int64), rows)
        for store in self.stores.values():
            store.empty(np.unique(rows[rows > 0]))

    def compact(self) -> None:
        """Have the next steps of `tidy` leave no trace of what was freed. None may be under way."""
        self._swept = 1
        for store in self.stores.values():
            store.sweep_due = store.span > 0

    def tidy(self) -> None:
        """Take a step in freeing the expired cells of each store, and then the keys that have none."""
        if due := [store for store in self.stores.values() if store.sweep_due]:
            store = max(due, key=lambda each: each.swept)  # one at a time, since it has two heaps meanwhile
            store.sweep(self.rows, SWEEP_BUDGET)
            if not store.sweep_due:
                self._look_for_empty_rows()
        elif self._swept:
            self._sweep_keys()

    def _look_for_empty_rows(self) -> None:
        fullest = max((store.keys for store in self.stores.values()), default=0)
        if 8 * fullest < 7 * (self.rows - 1):
            self._swept = 1

    def _sweep_keys(self) -> None:
        stores = np.array([store.address for store in self.stores.values()], np.int64)
        moved = np.empty(min(self.rows, _MAX_MOVED), np.int64)
        self._reserve(len(moved))
        self._swept, count = sweep_keys(self._header, stores, self._swept or 1, SWEEP_BUDGET, moved)
        self._index.add(self.keys, moved[:count] - 1)
        self._noted = self._header[ROW_LIMIT] = self.rows - 1
        self._resize(self.rows)
        if self._swept >= self.rows:
            self._swept = 0
            self._reserve(0)  # a much smaller index may do now

    def _reserve(self, keys: int) -> int:
        """Make room in the index for so many more keys. Returns the room, which may be more."""
        self._index.note(self.rows - 1 - self._noted)
        self._noted = self.rows - 1
        self._header[ROW_LIMIT] = self._noted
        try:
            return self._index.reserve(self.keys, keys)
        finally:
            entries = self._index.entries
            self._header[INDEX], self._header[MASK] = address(entries), len(entries) - 1

    def _allow(self, keys: int) -> None:
        """Let the kernels add so many keys, for which the index has room."""
        if self.rows + keys > len(self._keys):
            self._resize(4 * (self.rows + keys))
        self._header[ROW_LIMIT] = self.rows + keys - 1

    def _resize(self, rows: int) -> None:
        for store in self.stores.values():  # first, since memory may run out on the way
            store.follow(self._address, rows)
        self._keys = resized(self._keys, rows)
        self._header[ROW_KEYS] = address(self._keys)
