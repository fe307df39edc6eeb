"""The auction: which candidates get the slots, and what each pays. Money is integer micros throughout."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from adloom.kernels.jit import compiled, inlined
from adloom.operators.tables.catalog import AdRows
from adloom.operators.tables.sorted_runs import key_of
from adloom.schemas.settings.auction import AuctionSettings

BILLION = 10**9
MILLION = 10**6
BARRED = 2**63 - 1  # a floor that no bid reaches

_CPM = key_of("cpm")
_ALONE = 1 << 40  # above every code of an advertiser

Ints = NDArray[np.int64]


class Bids(NamedTuple):
    """The terms on which each candidate enters the auction."""

    micros: Ints
    per_click: NDArray[np.bool_]  # or else for a thousand impressions
    rates: Ints  # how often the bid is paid in a billion impressions
    floors: Ints  # the least eCPM that takes part
    ties: NDArray[np.uint64]  # of two equal eCPMs, the lower of these wins
    owners: Ints  # the advertiser; without one the campaign; without either, the ad alone
    products: Ints  # of which each wins at most one slot; 0 is none

    @classmethod
    def of(cls, ads: AdRows, p_click: NDArray[np.floating[Any]]) -> Self:
        """The ads' own bids, with no floor. From here on the arithmetic is exact."""
        micros, types, ids = map(ads.held_words, ("bid_micros", "bid_type", "ad_id"))
        rates, floors, owners = np.zeros((3, len(ads)), np.int64)
        bids = cls(micros, types != _CPM, rates, floors, ids.view(np.uint64), owners, ads.codes("product_id"))
        codes = ads.codes("advertiser_id"), ads.codes("campaign_id")
        _complete(bids, p_click.astype(np.float64), *codes, ads.slots)
        return bids

    def take(self, rows: list[int]) -> "Bids":
        columns: list[Any] = [column[rows] for column in self]
        return Bids(*columns)

    def ecpm_micros(self, row: int) -> int:
        return int(self.micros[row]) * int(self.rates[row]) // MILLION

    def least_price(self, row: int, ecpm: int, settings: AuctionSettings) -> int:
        """The lowest price that reaches an eCPM, the floor and the least price of a click."""
        return _price(ecpm, int(self.floors[row]), int(self.rates[row]), self._least_bid(row, settings))

    def qualifies(self, row: int, settings: AuctionSettings) -> bool:
        """Whether it takes part at all."""
        least = self._least_bid(row, settings)
        return _qualifies(int(self.micros[row]), self.ecpm_micros(row), int(self.floors[row]), least)

    def _least_bid(self, row: int, settings: AuctionSettings) -> int:
        return settings.min_cpc_micros if self.per_click[row] else 0


class Outcome(NamedTuple):
    """The winners in rank order, by their rows among the batch's bids.

    A price is in its bid's unit: a click, or a thousand impressions.
    """

    rows: list[int]
    ecpm_micros: list[int]
    price_micros: list[int]


def run_auctions(
    bids: Bids, counts: Ints, slots: Sequence[int], settings: AuctionSettings, bidders: Ints | None = None
) -> list[Outcome]:
    """An auction for each request. The first `counts[0]` bids are the first request's, and so on.

    Of each request's, all take part, or else the first so many `bidders`.
    """
    size = len(bids.micros)
    room, won, ends = np.empty((4, size), np.int64), np.empty((3, size), np.int64), np.array(slots, np.int64)
    rules = (
        min(settings.slots_per_advertiser or size, size),
        settings.pricing == "first",
        settings.min_cpc_micros,
    )
    _run_all(bids, counts, counts if bidders is None else bidders, ends, rules, room, won)
    bounds = [0, *ends.tolist()]
    rows, ecpms, prices = won[:, : bounds[-1]].tolist()
    return [Outcome(rows[i:j], ecpms[i:j], prices[i:j]) for i, j in pairwise(bounds)]


@compiled
def _complete(bids: Bids, p_click: Any, advertisers: Any, campaigns: Any, slots: Any) -> None:
    for row, p in enumerate(p_click):
        probability = min(p, 1.0) if p > 0 else 0.0  # and so 0 for NaN
        bids.rates[row] = np.rint(probability * BILLION) if bids.per_click[row] else MILLION
        bids.owners[row] = owner_of(advertisers[row], campaigns[row], slots[row])


@compiled
def _run_all(bids: Bids, counts: Any, entered: Any, ends: Any, rules: Any, room: Any, won: Any) -> None:
    """`ends` comes with each request's slots, and leaves with the end of its winners in `won`."""
    ecpm, heap, line, displaced = room[0], room[1], room[2], room[3]
    limit, first_price, least_cpc = rules
    start = end = 0
    for request, count in enumerate(counts):
        bidders = 0
        for row in range(start, start + entered[request]):
            ecpm[row] = _ecpm(bids.micros[row], bids.rates[row])
            heap[bidders] = row
            least = least_cpc * bids.per_click[row]
            bidders += _inlined_qualifies(bids.micros[row], ecpm[row], bids.floors[row], least)
        lined_up = _line_up(bids, ecpm, heap[:bidders], ends[request], limit, line, displaced)
        winners, to_beat = min(lined_up, ends[request]), 0
        for place in range(lined_up - 1, -1, -1):
            row = line[place]
            # The rival is the best bidder behind that belongs to someone else.
            if place + 1 < lined_up and bids.owners[line[place + 1]] != bids.owners[row]:
                to_beat = ecpm[line[place + 1]]
            if place < winners:
                rival, least = max(to_beat, displaced[place]), least_cpc * bids.per_click[row]
                price = _inlined_price(rival, bids.floors[row], bids.rates[row], least)
                won[0, end + place], won[1, end + place] = row, ecpm[row]
                won[2, end + place] = bids.micros[row] if first_price else price
        start, end = start + count, end + winners
        ends[request] = end


@inlined
def owner_of(advertiser: int, campaign: int, slot: int) -> int:
    """From the codes of an ad's ids."""
    return advertiser or -campaign or slot + _ALONE


@inlined
def _line_up(bids: Bids, ecpm: Any, heap: Any, slots: int, limit: int, line: Any, displaced: Any) -> int:
    """Lists bidders from the best on, up to the last winner's rival.

    It leaves out those past their owner's limit, and those whose product has won. The best of these that is
    someone else's is that winner's rival too, and its eCPM goes in `displaced`.
    """
    for parent in range(len(heap) // 2 - 1, -1, -1):
        _sift_down(heap, parent, ecpm, bids.ties)
    count = 0
    for left in range(len(heap) - 1, -1, -1):
        row, heap[0] = heap[0], heap[left]
        _sift_down(heap[:left], 0, ecpm, bids.ties)
        taken = 0
        for earlier in line[: count if count >= limit else 0]:
            taken += bids.owners[earlier] == bids.owners[row]
        same = -1
        for place in range(min(count, slots) if bids.products[row] else 0):
            same = place if bids.products[line[place]] == bids.products[row] else same
        if taken < limit and same >= 0 and bids.owners[line[same]] != bids.owners[row]:
            displaced[same] = max(displaced[same], ecpm[row])
        if taken < limit and same < 0:
            line[count], displaced[count], count = row, 0, count + 1
            if count > slots and bids.owners[row] != bids.owners[line[slots - 1]]:
                break
    return count


@inlined
def _sift_down(heap: Any, parent: int, ecpm: Any, ties: Any) -> None:
    while parent < len(heap) // 2:
        child = 2 * parent + 1
        if child + 1 < len(heap) and _beats(heap[child + 1], heap[child], ecpm, ties):
            child += 1
        if not _beats(heap[child], heap[parent], ecpm, ties):
            break
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


@inlined
def _beats(row: int, other: int, ecpm: Any, ties: Any) -> Any:
    return ecpm[row] > ecpm[other] or (ecpm[row] == ecpm[other] and ties[row] < ties[other])


@inlined
def _ecpm(bid: int, rate: int) -> int:
    """bid x rate / a million, rounded down. The bid is split so that the product fits 64 bits."""
    return bid // MILLION * rate + bid % MILLION * rate // MILLION


def _qualifies(bid: int, ecpm: int, floor: int, least: int) -> bool:
    return (ecpm >= floor) & (bid >= least)


def _price(ecpm: int, floor: int, rate: int, least: int) -> int:
    """The lowest bid from `least` up that reaches an eCPM and the floor. It is split as in `_ecpm`.

    An ad that is never paid for can only reach 0.
    """
    ecpm = max(ecpm, floor)
    return max(ecpm // rate * MILLION - -(ecpm % rate) * MILLION // rate if rate else 0, least)


# Python cannot call an inlined function, and `Bids` has the same rules as the kernel.
_inlined_qualifies, _inlined_price = inlined(_qualifies), inlined(_price)
