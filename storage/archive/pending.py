"""Rows that have been read from Kafka and are waiting for their file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from adloom.schemas.times import DAY_MS
from adloom.storage.archive.archive import Archive
from adloom.storage.archive.files import file_path, utc_date


@dataclass
class _Draft:
    """One file to be: a run of rows with one schema and one UTC day."""

    schema: pa.Schema
    day: int
    tables: list[pa.Table] = field(default_factory=list)


class Pending:
    """One dataset's rows of one partition, from the offset `start` on."""

    def __init__(self, dataset: str, partition: int, start: int, empty: pa.Table) -> None:
        self.dataset = dataset
        self.partition = partition
        self.start = start
        self.nbytes = 0
        self._empty = empty
        self._drafts: list[_Draft] = []

    def add(self, table: pa.Table) -> None:
        """Rows before `start` are archived already, and are left out."""
        table = table.slice(np.searchsorted(table["offset"].to_numpy(), self.start))
        self.nbytes += table.get_total_buffer_size()
        for day, rows in _by_day(table):
            last = self._drafts[-1] if self._drafts else None
            if last is None or last.day != day or not last.schema.equals(rows.schema, check_metadata=True):
                self._drafts.append(_Draft(rows.schema, day))
            self._drafts[-1].tables.append(rows)

    def flush(self, archive: Archive, end: int, now: int) -> Iterator[int]:
        """Write up to the offset `end`, yielding each file's row count. It can resume after a failure."""
        while self.start < end:
            # Where only markers or another kind were read, the cover must still pass over them.
            draft, *later = self._drafts or [_Draft(self._empty.schema, now // DAY_MS)]
            until = later[0].tables[0]["offset"][0].as_py() if later else end
            path = file_path(self.dataset, utc_date(draft.day * DAY_MS), self.partition, self.start, until)
            archive.write_file(path, draft.schema, draft.tables, brief=True)
            self._drafts, self.start = later, until
            yield sum(map(len, draft.tables))
        self.nbytes = 0


def _by_day(table: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    days = np.clip(table["logged_at"].to_numpy() // DAY_MS, 0, 1_000_000)
    if len(days):
        for first, last in pairwise([0, *(np.flatnonzero(np.diff(days)) + 1), len(days)]):
            yield int(days[first]), table.slice(first, last - first)
