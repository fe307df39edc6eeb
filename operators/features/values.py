"""The answer to a query: each feature's values, turned into Arrow or Python only when asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.operators.features.columns import to_arrow
from adloom.operators.features.kernels.words import NULL, Words
from adloom.operators.features.plan import Query
from adloom.operators.tables.keys import KeyTable

_NUMBERS = {"int": pa.int64(), "float": pa.float64()}


@dataclass(frozen=True)
class Values:
    failed: dict[str, str]  # the features that a failed or stopped node made null, each with the reason
    _query: Query
    _words: Words  # a line for each of the query's features, with a word for each row
    _items: Words
    _texts: KeyTable

    def __len__(self) -> int:
        return int(self._words.shape[1])

    def column(self, id_: str) -> pa.Array:
        """A feature's value for each row."""
        line = self._query.lines[id_]
        dtype, words = self._query.dtypes[line], self._words[line]
        if dtype not in _NUMBERS:
            return to_arrow(words, dtype, self._items, self._texts)
        buffers = [pa.py_buffer(self._valid_bits[line]), pa.py_buffer(words)]
        return pa.Array.from_buffers(_NUMBERS[dtype], len(words), buffers)

    def table(self, ids: Mapping[str, str]) -> pa.Table:
        """A column for each name in `ids`."""
        return pa.Table.from_arrays([self.column(id_) for id_ in ids.values()], list(ids))

    def rows(self, ids: Mapping[str, str]) -> list[dict[str, Any]]:
        """Each row's values by name, ready for JSON."""
        query, words = self._query, self._words
        # Most features are numbers, and those become Python objects all at once.
        cells = np.empty(words.shape, object)
        cells[query.int_lines] = words[query.int_lines]
        cells[query.float_lines] = words[query.float_lines].view(np.float64)
        cells[words == NULL] = None
        for id_ in query.other_ids:
            cells[query.lines[id_]] = np.fromiter(self.column(id_).to_pylist(), object, len(self))
        return [dict(zip(ids, row, strict=True)) for row in cells[query.lines_of(ids)].T.tolist()]

    @cached_property
    def _valid_bits(self) -> NDArray[np.uint8]:
        return np.packbits(self._words != NULL, axis=1, bitorder="little")
