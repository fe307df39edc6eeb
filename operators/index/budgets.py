"""The filter of campaigns that are stopped, by their status or by a budget."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from adloom.operators.index.bitmaps import set_bits, spread
from adloom.operators.index.filters import Reason, StandingFilter, Subject
from adloom.operators.index.layout import WORD
from adloom.operators.index.search import Search
from adloom.operators.index.threads import Threads
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.memory import grown


class Budgets(StandingFilter):
    """No ad of a search's blocked campaigns is eligible. The set seldom changes, so the last one is kept."""

    def __init__(self, catalog: Catalog, threads: Threads) -> None:
        self._catalog, self._threads = catalog, threads
        self._blocked: frozenset[str] = frozenset()
        self._flags = np.zeros(1, np.uint8)  # by the catalogue's code: 1 for a blocked campaign
        self._codes = np.zeros(0, np.int32)  # each ad's campaign
        self._stopped = np.zeros(0, np.uint64)

    @property
    def nbytes(self) -> int:
        return self._flags.nbytes + self._codes.nbytes + self._stopped.nbytes

    def written(self, slots: np.ndarray, capacity: int) -> None:
        campaigns = self._catalog.texts("campaign_id")
        self._codes, self._stopped = grown(self._codes, capacity), grown(self._stopped, capacity // WORD)
        self._flags = grown(self._flags, campaigns.dictionary.size)
        self._codes[slots] = codes = campaigns.codes[slots + 1]
        if self._blocked:  # each of the codes may stand for a new campaign
            distinct = np.unique(codes)
            names = campaigns.dictionary.take(distinct).to_pylist()
            self._flags[distinct] = [name in self._blocked for name in names]
            set_bits(self._stopped, slots, self._flags[codes])

    def stands(self, search: Search) -> bool:
        if search.blocked_campaigns is not self._blocked and search.blocked_campaigns != self._blocked:
            return False
        self._blocked = search.blocked_campaigns  # so that an equal set is compared only once
        return True

    def bitmap(self, search: Search) -> np.ndarray | None:
        if not self.stands(search):
            self._blocked = search.blocked_campaigns
            ids = pa.array(list(self._blocked), pa.string())
            self._flags[:] = 0
            self._flags[self._catalog.texts("campaign_id").dictionary.lookup(ids)] = 1
            self._flags[0] = 0  # the code of no campaign, and of an unknown one
            spread(self._codes, self._flags, self._stopped[None], self._threads)
        return ~self._stopped if self._blocked else None

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        name = subject.ad["campaign_id"]
        if name not in search.blocked_campaigns:
            return
        campaign = {"campaign_id": name, **subject.campaign}
        reasons = []
        if campaign["status"] != "active":
            reasons.append(Reason("paused", f"its campaign {name!r} was {campaign['status']}.", campaign))
        for period in ("lifetime", "daily"):
            budget, charged = campaign[f"{period}_budget_micros"], campaign[f"{period}_charged_micros"]
            if budget is not None and charged >= budget:
                spent = f"{charged:,} micros of a {period} budget of {budget:,}"
                reasons.append(Reason("budget", f"its campaign {name!r} had spent {spent}.", campaign))
        yield from reasons or [Reason("budget", f"its campaign {name!r} was stopped.", campaign)]
