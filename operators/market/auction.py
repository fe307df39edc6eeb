"""The auction: which candidates get the slots, and what each pays. Money is integer micros throughout."""

from collections import Counter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from adloom.operators.tables.catalog import Catalog
from adloom.schemas.settings.auction import AuctionSettings

BILLION = 10**9
MILLION = 10**6

_CPC = xxh64_intdigest(b"cpc")
_ALONE = 1 << 40  # above every code of an advertiser


class Bids(NamedTuple):
    """The terms on which each candidate enters the auction."""

    micros: NDArray[np.int64]
    per_click: NDArray[np.bool_]  # or else for a thousand impressions
    rates: NDArray[np.int64]  # how often the bid is paid in a billion impressions
    floors: NDArray[np.int64]  # the least eCPM that takes part
    ties: NDArray[np.uint64]  # of two equal eCPMs, the lower of these wins
    owners: NDArray[np.int64]  # the advertiser; without one the campaign; without either, the ad alone

    @classmethod
    def of(cls, catalog: Catalog, slots: NDArray[np.int64], p_click: NDArray[np.floating[Any]]) -> Self:
        """The ads' own bids, with no floor. From here on the arithmetic is exact."""
        ads = catalog.rows(slots)
        micros, types, ids = (ads.held_words(name) for name in ("bid_micros", "bid_type", "ad_id"))
        per_click = types.view(np.uint64) == _CPC
        probability = np.minimum(np.fmax(p_click, 0.0, dtype=np.float64), 1.0)  # fmax also turns NaN to 0
        rates = np.where(per_click, np.rint(probability * BILLION).astype(np.int64), MILLION)
        advertisers, campaigns = ads.codes("advertiser_id"), ads.codes("campaign_id")
        owners = np.where(advertisers, advertisers, np.where(campaigns, -campaigns, slots + _ALONE))
        return cls(micros, per_click, rates, np.zeros(len(slots), np.int64), ids.view(np.uint64), owners)

    def part(self, span: slice) -> "Bids":
        return Bids._make([column[span] for column in self])


class Outcome(NamedTuple):
    """The winners in rank order. A price is in its bid's unit: a click, or a thousand impressions."""

    rows: list[int]
    ecpm_micros: list[int]
    price_micros: list[int]


def run_auction(bids: Bids, slots: int, settings: AuctionSettings) -> Outcome:
    ecpm = ecpm_micros(bids.micros, bids.rates)
    order = np.lexsort((bids.ties, -ecpm))
    line = _Bidders(order[(ecpm >= bids.floors)[order]], bids.owners, settings.slots_per_advertiser)

    outcome = Outcome([], [], [])
    while len(outcome.rows) < slots and (row := line.at(len(outcome.rows))) is not None:
        if settings.pricing == "first":
            price = bids.micros.item(row)
        else:
            rival = line.rival_of(len(outcome.rows))
            to_beat = max(bids.floors.item(row), 0 if rival is None else ecpm.item(rival))
            price = least_bid(to_beat, bids.rates.item(row))
        outcome.rows.append(row)
        outcome.ecpm_micros.append(ecpm.item(row))
        outcome.price_micros.append(price)
    return outcome


def ecpm_micros(bids: NDArray[np.int64], rates: NDArray[np.int64]) -> NDArray[np.int64]:
    """bid x rate / a million, rounded down. The bid is split so that the product fits 64 bits."""
    units, micros = np.divmod(bids, MILLION)
    return units * rates + micros * rates // MILLION


def least_bid(ecpm: int, rate: int) -> int:
    """The lowest bid that reaches an eCPM. An ad that is never paid for can only ever reach 0."""
    return -(-ecpm * MILLION // rate) if rate else 0


class _Bidders:
    """Bidders from best to worst, less those past their advertiser's limit. Read only as far as needed."""

    def __init__(self, order: NDArray[np.intp], owners: NDArray[np.int64], limit: int | None) -> None:
        self._waiting = zip(order.tolist(), owners[order].tolist(), strict=True)
        self._limit = limit
        self._taken: Counter[int] = Counter()
        self._rows: list[int] = []
        self._owners: list[int] = []

    def at(self, place: int) -> int | None:
        while len(self._rows) <= place:
            row, owner = next(self._waiting, (None, 0))
            if row is None:
                return None
            if self._limit is None or self._taken[owner] < self._limit:
                self._taken[owner] += 1
                self._rows.append(row)
                self._owners.append(owner)
        return self._rows[place]

    def rival_of(self, place: int) -> int | None:
        """The best bidder behind a place that belongs to someone else."""
        behind = place + 1
        while (row := self.at(behind)) is not None and self._owners[behind] == self._owners[place]:
            behind += 1
        return row
