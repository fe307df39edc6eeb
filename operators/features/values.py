"""The answer to a query: each feature's values, turned into Arrow only when asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from adloom.operators.features.columns import to_arrow
from adloom.operators.features.graph import Node, arrow_type
from adloom.operators.features.kernels.words import NULL, Words
from adloom.operators.keys import KeyTable


@dataclass(frozen=True)
class Values:
    failed: dict[str, str]  # the features that a failed or stopped node made null, each with the reason
    _rows: int
    _words: Callable[[str], Words]
    _items: Words
    _nodes: Mapping[str, Node]
    _texts: KeyTable

    def __len__(self) -> int:
        return self._rows

    def column(self, id_: str) -> pa.Array:
        """A feature's value for each row."""
        return self._column(id_, self._rows)

    def table(self, ids: Mapping[str, str]) -> pa.Table:
        """A column for each name in `ids`."""
        return pa.table({name: self.column(id_) for name, id_ in ids.items()})

    def request_table(self, ids: Mapping[str, str]) -> pa.Table:
        """One row of features that depend on the request alone."""
        return pa.table({name: self._column(id_, 1) for name, id_ in ids.items()})

    def rows(self, ids: Mapping[str, str]) -> list[dict[str, Any]]:
        """Each row's values by name, ready for JSON."""
        columns = {name: self._python(id_) for name, id_ in ids.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(self._rows)]

    def _python(self, id_: str) -> list[Any]:
        dtype = self._nodes[id_].dtype
        if dtype not in ("int", "float") or id_ in self.failed:
            return list(self.column(id_).to_pylist())
        words = self._words(id_)  # most features are numbers, and for a few rows Arrow is a long way round
        numbers = (words.view(np.float64) if dtype == "float" else words).tolist()
        values = [
            None if word == NULL else value for word, value in zip(words.tolist(), numbers, strict=True)
        ]
        return values if len(values) == self._rows else values * self._rows

    def _column(self, id_: str, rows: int) -> pa.Array:
        dtype = self._nodes[id_].dtype
        if id_ in self.failed:
            return pa.nulls(rows, arrow_type(dtype))
        words = self._words(id_)[:rows]
        return to_arrow(
            words if len(words) == rows else np.repeat(words, rows), dtype, self._items, self._texts
        )
