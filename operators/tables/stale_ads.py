"""Ads that need another look, gathered so that many cost one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.operators.tables.catalog import Catalog

_MOST_IDS = 100_000


class StaleAds:
    """A set of ad ids, which becomes all of them once that is cheaper."""

    def __init__(self, catalog: Catalog) -> None:
        self.count = 0  # about how many
        self._catalog = catalog
        self._ids: list[pa.Array] | None = []  # None is all

    def mark(self, ad_ids: pa.ChunkedArray) -> None:
        self.count += len(ad_ids)
        if self.count > max(_MOST_IDS, len(self._catalog)):
            self._ids = None
        if self._ids is not None:
            self._ids += ad_ids.chunks

    def mark_slots(self, slots: np.ndarray) -> None:
        self.mark(pa.chunked_array([self._catalog.rows(slots).column("ad_id")]))

    def mark_all(self) -> None:
        self.count, self._ids = len(self._catalog) + 1, None

    def take(self) -> np.ndarray:
        """The slots of those that the catalogue holds. None is stale afterwards."""
        ids, self._ids, self.count = self._ids, [], 0
        if ids is None:
            return self._catalog.slots()
        slots = self._catalog.lookup(pc.unique(pa.chunked_array(ids)))
        return slots[slots >= 0]
