"""Reading stored history forwards, a stretch at a time."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.schemas.tables import conform

END = 2**63 - 1
_STRETCH_ROWS = 65_536


class Cursor:
    """A place in tables whose `clock` column never decreases. One stretch of rows is held at a time."""

    def __init__(self, tables: Iterable[pa.Table], clock: str, schema: pa.Schema) -> None:
        self._clock_name, self._schema = clock, schema
        self._stretches: deque[Iterator[tuple[pa.Table, NDArray[np.int64]]]] = deque()
        self.end = 0  # the offset up to which it has been given tables
        self.extend(tables, 0)
        self._rows = schema.empty_table()
        self._clock: NDArray[np.int64] = np.empty(0, np.int64)

    def extend(self, tables: Iterable[pa.Table], end: int) -> None:
        stretches = (stretch for table in tables for stretch in _sliced(table))
        self._stretches.append(
            (conform(each, self._schema), each[self._clock_name].to_numpy()) for each in stretches
        )
        self.end = end

    def reach(self) -> int:
        """Every unread row with a clock below this is in the stretch held. END once all are read."""
        while not len(self._clock) and self._stretches:
            if stretch := next(self._stretches[0], None):
                self._rows, self._clock = stretch
            else:
                self._stretches.popleft()
        return int(self._clock[-1]) if len(self._clock) else END

    def upcoming(self) -> int:
        """The clock of the next unread row. END once all are read."""
        return END if self.reach() == END else int(self._clock[0])

    def take(self, limit: int) -> tuple[pa.Table, NDArray[np.int64]]:
        """Remove the rows of the stretch held whose clock is below `limit`; gives them and their clocks."""
        count = int(np.searchsorted(self._clock, limit))
        taken = self._rows.slice(0, count), self._clock[:count]
        self._rows, self._clock = self._rows.slice(count), self._clock[count:]
        return taken

    def until(self, limit: int) -> Iterator[pa.Table]:
        """Remove every row whose clock is below `limit`."""
        while self.upcoming() < limit:
            yield self.take(limit)[0]


def _sliced(table: pa.Table) -> Iterator[pa.Table]:
    for start in range(0, len(table), _STRETCH_ROWS):
        yield table.slice(start, _STRETCH_ROWS)
