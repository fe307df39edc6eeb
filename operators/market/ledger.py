"""The ledger: budgets and frequency caps, as integer folds that stand apart from features."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from adloom.operators.market.campaigns import Campaigns
from adloom.operators.market.frequency_caps import FrequencyCaps
from adloom.operators.market.pacing import Pacer
from adloom.operators.market.repeats import RepeatedClicks
from adloom.operators.market.sales import Sales, sales_of
from adloom.operators.tables.sorted_runs import SortedRuns
from adloom.operators.tasks import Task
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.shards import WHOLE, Shard
from adloom.schemas.tables import without_tests
from adloom.schemas.times import parse_duration

log = logging.getLogger(__name__)


class Blocked(NamedTuple):
    campaigns: frozenset[str]
    ads: list[str]


class Ledger:
    """Campaign budgets and frequency caps. If either fold misses an event, all that it guards is blocked.

    Caps are those of the shard's users. Charges are everybody's, repeats too, since budgets depend on them.
    """

    def __init__(self, settings: AuctionSettings, shard: Shard = WHOLE) -> None:
        self.campaigns = Campaigns(settings)
        self.caps = FrequencyCaps(parse_duration(settings.cap_memory), shard)
        self.failed: set[str] = set()

    @property
    def nbytes(self) -> int:
        return self.campaigns.nbytes + self.caps.nbytes

    @staticmethod
    def warm() -> None:
        """Compile or load the kernels."""
        SortedRuns.warm()
        FrequencyCaps.warm()
        RepeatedClicks.warm()
        Pacer.warm()

    def fold_events(self, events: pa.Table) -> None:
        events = without_tests(events)
        self._count("budgets", lambda: self.campaigns.fold_sales(sales_of(events)))
        self._count("caps", lambda: self.caps.fold_events(events))

    def fold_sales(self, sales: Sales) -> None:
        """In place of events that are all of other shards' users."""
        self._count("budgets", lambda: self.campaigns.fold_sales(sales))

    def fold_ads(self, ads: pa.Table, accepted: pa.Table) -> None:
        """`ads` is a batch as logged, and `accepted` those of its rows that the catalogue took."""
        self.caps.fold_ads(ads, accepted)

    def fold_campaigns(self, campaigns: pa.Table) -> None:
        self.campaigns.fold_campaigns(campaigns)

    def blocked(self, user_id: str | None, now: int) -> Blocked:
        """What may not be shown to the user at that time. It only reads."""
        return Blocked(
            self.campaigns.limited() if "budgets" in self.failed else self.campaigns.stopped(now),
            self.caps.capped_ads().to_pylist() if "caps" in self.failed else self.caps.reached(user_id, now),
        )

    def charged_micros(self) -> dict[str, int]:
        """Each campaign's lifetime charges, not capped at its budget. "" holds the ads with no campaign."""
        return self.campaigns.charged_micros()

    def evict(self, now: int, caught_up: bool = True) -> None:
        """Free some of what no query from `now` on can need. The catalogue must be current."""
        self.caps.evict(now)
        # A partition that is behind may still repeat an old decision.
        if caught_up:
            self.campaigns.evict(now)

    def use_stand_ins(self, erased: ErasedUsers) -> None:
        """From here on, these users' events must come with their stand-ins. No charge changes."""
        self.campaigns.erase(erased)

    def erasing(self, erased: ErasedUsers) -> Task[None]:
        """`use_stand_ins`, and then forget their impressions in short steps."""
        self.use_stand_ins(erased)
        yield from self.caps.erasing(erased)

    def snapshot(self) -> Task[dict[str, NDArray[Any]]]:
        """The state as arrays. Until the task ends the ledger may be read, and not changed."""
        if self.failed:
            raise AdloomError(
                f"counting {min(self.failed)} failed, so no snapshot is kept; restart the worker."
            )
        return (yield from self.campaigns.snapshot()) | (yield from self.caps.snapshot())

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.campaigns.restore(arrays)
        self.caps.restore(arrays)

    def _count(self, name: str, fold: Callable[[], None]) -> None:
        try:
            if name not in self.failed:
                fold()
        except Exception:
            log.exception("counting %s failed; their ads are not served until a restart", name)
            self.failed.add(name)
