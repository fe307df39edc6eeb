"""A search as callers put it, and the per-ad facts that decide who is eligible for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from adloom.models.interface import ExpertQuery
from adloom.operators.tables.columns import Dictionary, grown

SlotList = np.ndarray | Sequence[int]

GROUP = 8  # requests whose targeting is evaluated together, one bit of a byte each


@dataclass(frozen=True)
class Search:
    """What one request asks of the index. Slots come from `Catalog.lookup`; -1 is ignored."""

    query: ExpertQuery
    now: int
    k: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    candidates: SlotList | None = None
    exclude: SlotList = ()
    blocked_campaigns: frozenset[str] = frozenset()


class Terms(NamedTuple):
    """What eligibility reads of each slot's ad. A free slot, a paused ad and a row of zeros never run."""

    starts: np.ndarray  # int64, inclusive
    ends: np.ndarray  # int64, exclusive
    campaigns: np.ndarray  # int32: the catalogue's code
    rules: np.ndarray  # int32: the catalogue's code for the targeting

    @classmethod
    def empty(cls) -> "Terms":
        return cls(*(np.zeros(0, dtype) for dtype in (np.int64, np.int64, np.int32, np.int32)))


def known(slots: SlotList, capacity: int) -> np.ndarray:
    given = np.asarray(slots, np.int64)
    return given[(given >= 0) & (given < capacity)]


class BlockedCampaigns:
    """A set of campaign ids as a flag for each code. The set seldom changes, so the last one is kept."""

    def __init__(self, campaigns: Dictionary) -> None:
        self._campaigns = campaigns
        self._ids: frozenset[str] = frozenset()
        self.flags = np.zeros(1, np.bool_)

    def use(self, ids: frozenset[str]) -> bool:
        """Flag these campaigns, and say whether they differ from the last."""
        changed = [] if ids is self._ids else list(ids ^ self._ids)
        self._ids = ids
        if changed:
            self.flags[self._campaigns.lookup(pa.array(changed, pa.string()))] ^= True
            self.flags[0] = False  # the code of no campaign, and of an unknown one
        return bool(changed)

    def recode(self, written: np.ndarray) -> None:
        """Call with the campaign codes of ads that were written: each may stand for a new campaign."""
        self.flags, codes = grown(self.flags, self._campaigns.size), np.unique(written)
        names = self._campaigns.take(codes).to_pylist() if self._ids else None
        self.flags[codes] = [name in self._ids for name in names] if names else False
