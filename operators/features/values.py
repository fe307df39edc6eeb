"""The answer to a query: each feature's values, turned into Arrow or Python only when asked for."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.operators.features.columns import to_arrow
from adloom.operators.features.plan import Query
from adloom.operators.tables.keys import KeyTable
from adloom.schemas.rows import NULL, Rows, WordColumn, Words

_NUMBERS = {"int": pa.int64(), "float": pa.float64()}


@dataclass
class Values:
    failed: dict[str, str]  # the features that a failed or stopped node made null, each with the reason
    _query: Query
    _words: Words  # a line for each of the query's features, with a word for each row
    _items: Words
    _texts: KeyTable  # of the strings that state holds
    _sources: Sequence[Rows]  # which have the other strings
    _unreadable: Container[str]

    def __len__(self) -> int:
        return int(self._words.shape[1])

    def column(self, id_: str) -> pa.Array:
        """A feature's value for each row."""
        line = self._query.lines[id_]
        dtype, words = self._query.dtypes[line], self._words[line]
        if dtype not in _NUMBERS:
            return to_arrow(words, dtype, self._items, self._texts_of(id_))
        buffers = [pa.py_buffer(self._valid_bits[line]), pa.py_buffer(words)]
        return pa.Array.from_buffers(_NUMBERS[dtype], len(words), buffers)

    def words(self, id_: str, seed: int = 0) -> WordColumn:
        line = self._query.lines[id_]
        item, is_list = self._query.word_types[line]
        column = WordColumn(item, self._words[line], self._items if is_list else None)
        return self._texts_of(id_).rehashed(column, seed) if seed and item == "string" else column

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

    def _texts_of(self, id_: str) -> KeyTable:
        """A table that has the text of every string of the feature."""
        if not (sources := self._query.texts.get(id_)):
            return self._texts
        hashes = np.concatenate([self._words[self._query.lines[id_]], self._items])
        texts = KeyTable()
        texts.insert(self._texts.take(self._texts.lookup_hashes(hashes)))
        for rows in self._sources:
            sources.copy(rows, self._unreadable, texts)
        return texts

    @cached_property
    def _valid_bits(self) -> NDArray[np.uint8]:
        return np.packbits(self._words != NULL, axis=1, bitorder="little")


class WithFeatures(Rows):
    """Rows with some features beside their own columns."""

    def __init__(self, rows: Rows, values: Values, ids: Mapping[str, str]) -> None:
        """`ids` has each feature by the name of its column."""
        self._rows, self._values, self._ids = rows, values, ids

    def __len__(self) -> int:
        return len(self._rows)

    def column(self, name: str) -> pa.Array | None:
        return self._values.column(self._ids[name]) if name in self._ids else self._rows.column(name)

    def words(self, name: str, seed: int = 0) -> WordColumn | None:
        if name in self._ids:
            return self._values.words(self._ids[name], seed)
        return self._rows.words(name, seed)

    def encoded_by(self, model: object) -> NDArray[np.int32] | None:
        return self._rows.encoded_by(model)
