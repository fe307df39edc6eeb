"""Versions of ads, looked up as of given times."""

from functools import cached_property
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.ad_copies import copied_columns, copy_for, without_bulk

Times: TypeAlias = pa.Array | pa.ChunkedArray | npt.NDArray[np.int64]


class AdHistory:
    """Every version of every ad, as `ad_schema` rows. Of two with one ad and time, the later row holds."""

    def __init__(self, versions: pa.Table) -> None:
        self._versions = versions.combine_chunks()
        self._ids = pc.unique(versions["ad_id"])
        self._times = np.unique(versions["timestamp"].to_numpy())
        self._deleted = pc.equal(versions["status"], "deleted").fill_null(False).to_numpy()
        keys = self._keys(versions["ad_id"], versions["timestamp"])
        self._order = np.argsort(keys, kind="stable")
        self._sorted_keys = keys[self._order]

    def as_of(self, ad_ids: pa.Array | pa.ChunkedArray, times: Times) -> pa.Table:
        """Each ad's row at that time: all null where it was unknown or deleted then."""
        return self._versions.take(self._rows(ad_ids, times))

    def join(self, table: pa.Table) -> pa.Table:
        """Events or queries, with their ad columns set from `ad_id` and `timestamp`."""
        rows, copied = self._rows(table["ad_id"], table["timestamp"]), copied_columns(table.schema)
        for index, field in enumerate(table.schema):
            if field.name in copied:
                table = table.set_column(
                    index, field, copy_for(table, field.name, self._copies[field.name].take(rows))
                )
            elif field.name == "known_ad":
                table = table.set_column(index, field, rows.is_valid())
        return table

    @cached_property
    def _copies(self) -> pa.Table:
        return without_bulk(self._versions).combine_chunks()

    def _rows(self, ad_ids: pa.Array | pa.ChunkedArray, times: Times) -> pa.Array:
        if not len(self._versions):
            return pa.nulls(len(ad_ids), pa.int64())
        keys, span = self._keys(ad_ids, times), len(self._times) + 1
        found = np.searchsorted(self._sorted_keys, keys, side="right") - 1
        rows = self._order[found]
        known = (found >= 0) & (self._sorted_keys[found] // span == keys // span) & ~self._deleted[rows]
        return pa.array(rows, mask=~known)

    def _keys(self, ad_ids: pa.Array | pa.ChunkedArray, times: Times) -> npt.NDArray[np.int64]:
        """One integer that sorts by ad, then by time; negative for an unknown ad."""
        codes = np.asarray(pc.index_in(ad_ids, self._ids).fill_null(-1), np.int64)
        return codes * (len(self._times) + 1) + np.searchsorted(self._times, np.asarray(times), side="right")
