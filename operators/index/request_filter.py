"""The filter that a request brings: a tree of tests on the ads' ids and attributes."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from adloom.operators.index.bitmaps import set_bits
from adloom.operators.index.filters import Filter, Reason, Subject, bitmap_of, failed
from adloom.operators.index.layout import WORD, to_bitmap
from adloom.operators.index.search import Search
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.attributes import AD_PREFIX
from adloom.schemas.targeting import Clause, failing_clause, leaves_of, parts_of

_KEPT_BYTES, _MOST_KEPT = 32 << 20, 1024
_MOST_EDITS = 1024  # batches of them; a leaf that has gone unused through more is tested afresh


@dataclass
class _Leaf:
    """The ads that meet one test, and the slots that were written since that was last right."""

    bitmap: np.ndarray
    stale: list[np.ndarray] = field(default_factory=list)


class RequestFilter(Filter):
    """A leaf is tested on its whole column once. Pages repeat a few, so those are kept and follow edits."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._leaves: OrderedDict[bytes, _Leaf] = OrderedDict()  # the last used is last

    @property
    def nbytes(self) -> int:
        return sum(len(key) + leaf.bitmap.nbytes for key, leaf in self._leaves.items())

    def written(self, slots: np.ndarray, capacity: int) -> None:
        self.capacity = capacity
        for key, leaf in list(self._leaves.items()):
            leaf.stale.append(slots)
            if len(leaf.stale) > _MOST_EDITS:
                del self._leaves[key]

    def bitmap(self, search: Search) -> np.ndarray | None:
        return None if search.filter is None else self._meeting(search.filter)

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        names = (leaf["attribute"] for leaf in leaves_of(search.filter or {}))
        values = {name: subject.ad[self._column(name)] for name in names}
        if clause := failing_clause(search.filter, values):
            yield failed("filter", "the request's filter", clause, "the ad", values)

    def _meeting(self, clause: Clause) -> np.ndarray:
        if "not" in clause:
            return ~self._meeting(clause["not"])
        if "attribute" in clause:
            return self._leaf(clause)
        join = np.bitwise_and if "all" in clause else np.bitwise_or
        bitmap = np.full(self.capacity // WORD, 2**WORD - 1 if "all" in clause else 0, np.uint64)
        for part in parts_of(clause):
            join(bitmap, self._meeting(part), out=bitmap)
        return bitmap

    def _leaf(self, test: Clause) -> np.ndarray:
        catalog, column = self._catalog, self._column(test["attribute"])
        if column == "ad_id":
            return bitmap_of(catalog.lookup(test["in"]), self.capacity)
        if (leaf := self._leaves.pop(key := repr(test).encode(), None)) is None:
            flags = np.zeros(self.capacity, np.bool_)
            flags[: catalog.capacity] = catalog.meeting(column, test)
            leaf = _Leaf(to_bitmap(flags))
            while self._leaves and (len(self._leaves) >= _MOST_KEPT or self.nbytes > _KEPT_BYTES):
                self._leaves.popitem(last=False)
        elif leaf.stale:
            slots, leaf.stale = np.concatenate(leaf.stale), []
            leaf.bitmap = np.pad(leaf.bitmap, (0, self.capacity // WORD - len(leaf.bitmap)))
            set_bits(leaf.bitmap, slots, catalog.meeting(column, test, slots).view(np.uint8))
        self._leaves[key] = leaf
        return leaf.bitmap

    def _column(self, name: str) -> str:
        return AD_PREFIX + name if name in self._catalog.attributes.ad else name
