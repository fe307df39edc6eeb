"""Exploration: a share of the slots goes to ads with little history.

A request that explores draws some of them by lot, and the ranker scores those with its other candidates. They
stay out of the auction, and so move no price. One of them then takes the last slot, by a chance that grows
with its eCPM and with how unsure that is. All chance comes of the request's id.
"""

import math
from bisect import bisect
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from xxhash import xxh64_intdigest

from adloom.operators.batch import Draw, RequestBatch
from adloom.operators.index import AdIndex, Found
from adloom.operators.market.auction import MILLION, Bids, Outcome
from adloom.operators.new_ads import NewAds
from adloom.schemas.requests import CheckedRequest
from adloom.schemas.settings.auction import AuctionSettings

_DRAWN = 8  # from each stratum
_ROOM = 4  # times that, for a draw that comes out large
_FOR_SLOTS, _FOR_LOTS, _FOR_CHOICES = range(1, 4)  # seeds; 0 picks the requests whose features are logged

# A request's place and the slots that it wants, with what `AdIndex.sample` gives it.
Drawing = Iterable[tuple[tuple[int, int], tuple[Found, list[float]]]]


def slot_chance(share: float, slots: int, rank: int) -> float:
    """The chance that a slot is offered to exploration, which takes them from the last one up."""
    return min(max(share * slots - (slots - rank), 0), 1)


def draw_new_ads(batch: RequestBatch, index: AdIndex, new_ads: NewAds) -> Drawing:
    """Start the draws of the requests that explore."""
    exploring, draws = [], []
    for place, request in enumerate(batch.requests):
        if wanted := int(new_ads.settings.share * request.slots + _uniform(request, _FOR_SLOTS)):
            seed = xxh64_intdigest(request.request_id.encode(), _FOR_LOTS)
            lottery = new_ads.lottery(_DRAWN + wanted - 1, seed)
            exploring.append((place, wanted))
            draws.append((replace(batch.searches[place], k=_ROOM * lottery.size), lottery))
    return zip(exploring, index.sample(draws), strict=True) if draws else ()


def add_new_ads(batch: RequestBatch, index: AdIndex, new_ads: NewAds, drawing: Drawing) -> None:
    """Add the drawn ads to the candidates."""
    draws = {}
    for (place, wanted), (drawn, chances) in drawing:
        if not len(drawn.slots):
            continue
        found, slots = batch.found[place], drawn.slots.tolist()
        places = {slot: at for at, slot in enumerate(found.slots.tolist())}
        added = [at for at, slot in enumerate(slots) if slot not in places]
        places |= {slots[at]: len(found.slots) + number for number, at in enumerate(added)}
        batch.found[place] = found.joined(drawn.slots[added], drawn.scores[added])
        impressions = new_ads.impressions[drawn.slots].tolist()
        own_chances = [chances[count > 0] for count in impressions]
        draws[place] = Draw(wanted, [places[slot] for slot in slots], own_chances, impressions)
    if draws:
        batch.draws, batch.bidders = draws, batch.counts
        batch.lay_out(index)


def explore(batch: RequestBatch, settings: AuctionSettings, share: float) -> None:
    """Give drawn ads the last slots of each request that explores."""
    bids, explored = batch.bids, {}
    for place, draw in batch.draws.items():
        request, won, first = batch.requests[place], batch.outcomes[place], batch.spans[place].start
        # A rate that is estimated from n impressions is unsure by about 1 / sqrt(n).
        weights = {
            row: (bids.ecpm_micros(row) + 1) / math.sqrt(1 + impressions)
            for at, impressions in zip(draw.places, draw.impressions, strict=True)
            if (row := first + at) not in won.rows and bids.qualifies(row, settings)
        }
        chosen, kept = Outcome([], [], []), request.slots
        for rank in range(request.slots, request.slots - draw.wanted, -1):
            if not (rows := _fitting(bids, list(weights), won.rows[: rank - 1] + chosen.rows, settings)):
                break
            sums = list(accumulate(weights[row] for row in rows))
            row = rows[bisect(sums, sums[-1] * _uniform(request, _FOR_CHOICES + rank), hi=len(rows) - 1)]
            drawn = draw.chances[draw.places.index(row - first)]
            explored[row] = slot_chance(share, request.slots, rank) * drawn * weights.pop(row) / sums[-1]
            sale = row, bids.ecpm_micros(row), _price(bids, row, won, rank, settings)
            for column, value in zip(chosen, sale, strict=True):
                column.insert(0, value)
            kept = rank - 1
        batch.outcomes[place] = Outcome(*(old[:kept] + new for old, new in zip(won, chosen, strict=True)))
    batch.explored = explored


def _fitting(bids: Bids, rows: list[int], shown: list[int], settings: AuctionSettings) -> list[int]:
    """The rows that may be shown beside those."""
    if products := set(bids.products[shown].tolist()) - {0}:
        rows = [row for row in rows if bids.products[row] not in products]
    if limit := settings.slots_per_advertiser:
        owners = bids.owners[shown].tolist()
        rows = [row for row in rows if owners.count(bids.owners[row]) < limit]
    return rows


def _price(bids: Bids, row: int, won: Outcome, rank: int, settings: AuctionSettings) -> int:
    """As much as the slot would have earned, as far as the ad's bid goes."""
    if settings.pricing == "first":
        return int(bids.micros[row])
    earned = 0
    if rank <= len(won.rows):
        earned = won.price_micros[rank - 1] * int(bids.rates[won.rows[rank - 1]]) // MILLION
    return min(bids.least_price(row, earned, settings), int(bids.micros[row]))


def _uniform(request: CheckedRequest, seed: int) -> float:
    return (xxh64_intdigest(request.request_id.encode(), seed) >> 11) / 2**53
