"""A file of Debezium's envelopes, as the rows that they hold."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from adloom.offline.importing.files.rows import CellBatch, RowReader, text_array
from adloom.schemas.mapping.cells import as_cell
from adloom.schemas.mapping.changes import DELETED, ENVELOPE_KEYS, Row, opened


class ChangeRows:
    """A reader that opens the envelopes which another reader gives. See `opened` for `lift`."""

    def __init__(self, envelopes: RowReader, lift: bool) -> None:
        self.envelopes, self._lift = envelopes, lift
        self.unit, self.separator = envelopes.unit, envelopes.separator
        self.open_ended, self.skipped = envelopes.open_ended, envelopes.skipped
        first = next((rows for _, rows in self._opened()), [])
        self.columns = list(dict.fromkeys([*(name for row in first for name in row), DELETED]))

    def batches(self, wanted: Sequence[str]) -> Iterator[CellBatch]:
        for batch, rows in self._opened():
            columns = ([row.get(name) for row in rows] for name in wanted)
            texts = ([None if value is None else as_cell(value) for value in each] for each in columns)
            yield replace(batch, cells=[text_array(each, {}) for each in texts])

    def _opened(self) -> Iterator[tuple[CellBatch, list[Row]]]:
        names = self.envelopes.columns
        for batch in self.envelopes.batches(names):
            rows = zip(*(cells.to_pylist() for cells in batch.cells), strict=True)
            yield batch, [opened(dict(map(_parsed, names, row)), self._lift) for row in rows]


def _parsed(name: str, cell: str | None) -> tuple[str, Any]:
    if cell is not None and name in ENVELOPE_KEYS:
        with suppress(ValueError, RecursionError):
            return name, json.loads(cell)
    return name, cell
