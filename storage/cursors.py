"""Reading stored history forwards, a stretch at a time."""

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
        self._stretches = (
            (conform(stretch, schema), stretch[clock].to_numpy())
            for table in tables
            for stretch in _sliced(table)
        )
        self._rows = schema.empty_table()
        self._clock: NDArray[np.int64] = np.empty(0, np.int64)

    def reach(self) -> int:
        """Every unread row with a clock below this is in the stretch held. END once all are read."""
        if not len(self._clock):
            self._rows, self._clock = next(self._stretches, (self._rows, self._clock))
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
