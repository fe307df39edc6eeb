"""Rivals: where one advertiser or product takes the retrieved places, others are fetched to bid as well."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from adloom.kernels.jit import compiled, inlined
from adloom.operators.batch import RequestBatch
from adloom.operators.index import AdIndex, Found, Search
from adloom.operators.market.auction import owner_of
from adloom.operators.tables.catalog import AdRows, Catalog
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.targeting import Clause

_LEAST_FETCHED = 16
_MOST_ROUNDS = 16  # each is a search, and finds an ad for at least one more slot


def add_rivals(batch: RequestBatch, index: AdIndex, settings: AuctionSettings) -> None:
    """Add them to the candidates of the requests that are crowded, which share each round's search."""
    places: Iterable[int] = range(len(batch.requests))
    for _ in range(_MOST_ROUNDS):
        searches = {}
        for place in places:
            found, search, slots = batch.found[place], batch.searches[place], batch.requests[place].slots
            if found.eligible > len(found.slots) and _is_crowded(
                batch.ads, batch.spans[place], slots, search.k, settings
            ):
                searches[place] = _for_others(search, found, index.rows(found.slots), slots, settings)
        if not searches:
            return
        places = []
        for place, more in zip(searches, index.search(list(searches.values())), strict=True):
            if len(more.slots):
                batch.found[place] = batch.found[place].joined(more.slots, more.scores)
                places.append(place)
        batch.lay_out(index)


def warm_rivals(catalog: Catalog) -> None:
    """Compile or load the kernel."""
    _is_crowded(catalog.rows(np.zeros(0, np.int64)), slice(0, 0), 1, 1, AuctionSettings())


def _is_crowded(ads: AdRows, span: slice, slots: int, k: int, settings: AuctionSettings) -> bool:
    """Whether these ads are too alike to fill the slots, or to leave the last winner a rival."""
    has_rivals = settings.pricing == "second"
    ids = ads.codes("advertiser_id"), ads.codes("campaign_id"), ads.slots, ads.codes("product_id")
    # Rivals that win a slot set no price for those behind them.
    rivals = min(slots, max(k // 4, 1)) if has_rivals else 0
    limit, line = min(settings.slots_per_advertiser or k, k), np.empty(min(slots + has_rivals, k), np.int64)
    return not _has_enough(ids, span.start, span.stop, rivals, limit, line)


def _for_others(search: Search, found: Found, ads: AdRows, slots: int, settings: AuctionSettings) -> Search:
    """The search again, without the ads found or the advertisers and products that crowd them."""
    every = np.arange(len(ads))
    advertisers, campaigns, products = (
        ads.texts(f"{name}_id", every) for name in ("advertiser", "campaign", "product")
    )
    owners = Counter(
        ("advertiser_id", advertiser) if advertiser else ("campaign_id", campaign)
        for advertiser, campaign in zip(advertisers, campaigns, strict=True)
    )
    most = min(settings.slots_per_advertiser or len(ads), len(ads) // 2 + 1)
    crowding = [(field, id_) for (field, id_), count in owners.items() if id_ and count >= most]
    crowding += [("product_id", id_) for id_, count in Counter(products).items() if id_ and count > 1]
    left_out = [
        {"attribute": field, "in": ids}
        for field in ("advertiser_id", "campaign_id", "product_id")
        if (ids := sorted(id_ for each, id_ in crowding if each == field))
    ]
    others: Clause = {"not": {"any": left_out}}
    return replace(
        search,
        k=max(slots + 1, _LEAST_FETCHED),
        exclude=np.append(np.asarray(search.exclude, np.int64), found.slots),
        filter={"all": [search.filter, others]} if search.filter else others,
    )


@compiled
def _has_enough(ids: Any, start: int, stop: int, rivals: int, limit: int, line: Any) -> bool:
    """Whether the ads could fill `line`, and no owner leaves fewer than `rivals` of them to others."""
    products, count = ids[3], 0
    for row in range(start, stop):
        if count == len(line):
            break
        taken, is_repeat = 0, False
        for earlier in line[: count if count >= limit or products[row] else 0]:
            taken += _owner(ids, earlier) == _owner(ids, row)
            is_repeat |= products[row] != 0 and products[earlier] == products[row]
        if taken < limit and not is_repeat:
            line[count], count = row, count + 1
    # Boyer and Moore's vote finds the only owner that can have most of the ads.
    leader = lead = others = 0
    for row in range(start, stop):
        leader = leader if lead else _owner(ids, row)
        lead += 1 if _owner(ids, row) == leader else -1
    for row in range(start, stop):
        if others < rivals and _owner(ids, row) != leader:
            is_repeat = False  # offers of one product price only each other
            for earlier in range(start, row if products[row] else start):
                is_repeat |= products[earlier] == products[row]
            others += not is_repeat
    return count == len(line) and others >= rivals


@inlined
def _owner(ids: Any, row: int) -> int:
    return owner_of(ids[0][row], ids[1][row], ids[2][row])
