"""The auction: which candidates get the slots, and what each pays. Money is integer micros throughout."""

from collections import Counter
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.hashing import hash_string, hash_strings
from adloom.schemas.settings.auction import AuctionSettings

BILLION = 10**9
MILLION = 10**6


class Outcome(NamedTuple):
    """The winners in rank order. A price is in its bid's unit: a click, or a thousand impressions."""

    rows: list[int]
    ecpm_micros: list[int]
    price_micros: list[int]


def run_auction(
    candidates: pa.Table,
    p_click: NDArray[np.floating[Any]],
    slots: int,
    floor_micros: int,
    settings: AuctionSettings,
) -> Outcome:
    bids = candidates["bid_micros"].to_numpy()
    rates = charge_rates(candidates, p_click)
    ecpm = ecpm_micros(bids, rates)
    order = np.lexsort((hash_strings(candidates["ad_id"]), -ecpm))
    line = _Bidders(candidates, order[ecpm[order] >= floor_micros], settings.slots_per_advertiser)

    outcome = Outcome([], [], [])
    while len(outcome.rows) < slots and (row := line.at(len(outcome.rows))) is not None:
        if settings.pricing == "first":
            price = int(bids[row])
        else:
            rival = line.rival_of(len(outcome.rows))
            price = least_bid(floor_micros if rival is None else int(ecpm[rival]), int(rates[row]))
        outcome.rows.append(row)
        outcome.ecpm_micros.append(int(ecpm[row]))
        outcome.price_micros.append(price)
    return outcome


def charge_rates(candidates: pa.Table, p_click: NDArray[np.floating[Any]]) -> NDArray[np.int64]:
    """How often each bid is paid in a billion impressions. From here on the arithmetic is exact."""
    per_click = hash_strings(candidates["bid_type"]) == _cpc()
    probability = np.minimum(np.fmax(p_click, 0.0, dtype=np.float64), 1.0)  # fmax also turns NaN to 0
    return np.where(per_click, np.rint(probability * BILLION).astype(np.int64), MILLION)


def ecpm_micros(bids: NDArray[np.int64], rates: NDArray[np.int64]) -> NDArray[np.int64]:
    """bid x rate / a million, rounded down. The bid is split so that the product fits 64 bits."""
    units, micros = np.divmod(bids, MILLION)
    return units * rates + micros * rates // MILLION


def least_bid(ecpm: int, rate: int) -> int:
    """The lowest bid that reaches an eCPM. An ad that is never paid for can only ever reach 0."""
    return -(-ecpm * MILLION // rate) if rate else 0


@cache
def _cpc() -> np.uint64:
    return np.uint64(hash_string("cpc"))


class _Bidders:
    """Bidders from best to worst, less those past their advertiser's limit. Read only as far as needed."""

    def __init__(self, candidates: pa.Table, order: NDArray[np.intp], limit: int | None) -> None:
        self._advertisers = candidates["advertiser_id"]
        self._campaigns = candidates["campaign_id"]
        self._waiting = iter(order.tolist())
        self._limit = limit
        self._taken: Counter[object] = Counter()
        self._rows: list[int] = []
        self._owners: list[object] = []

    def at(self, place: int) -> int | None:
        while len(self._rows) <= place:
            row = next(self._waiting, None)
            if row is None:
                return None
            owner = self._owner(row)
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

    def _owner(self, row: int) -> object:
        """The advertiser; without one the campaign; without either, the ad stands alone."""
        if (advertiser := self._advertisers[row].as_py()) is not None:
            return advertiser
        if (campaign := self._campaigns[row].as_py()) is not None:
            return ("campaign", campaign)
        return row
