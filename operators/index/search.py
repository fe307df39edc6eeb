"""A search as callers put it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from adloom.models.interface import ExpertQuery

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
