"""A search as callers put it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from adloom.models.interface import ExpertQuery
from adloom.operators.index.discounts import Discounts
from adloom.schemas.targeting import Clause

SlotList = np.ndarray | Sequence[int]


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
    capped: SlotList = ()  # the ads whose frequency cap the user has reached
    words: Sequence[str] = ()  # of the request's query, in order
    filter: Clause | None = None
    discounts: Discounts | None = None


class Among(NamedTuple):
    """A search among ads that are known to be eligible."""

    query: ExpertQuery
    k: int
    bitmap: np.ndarray  # by slot
    size: int  # the bits that are set
