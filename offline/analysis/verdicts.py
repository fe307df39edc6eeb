"""Why an ad was or was not shown: the first stage that dropped it, in the state that the request saw."""

from bisect import bisect_left
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from adloom.models.interface import Retriever
from adloom.operators.answers import features_of
from adloom.operators.batch import RequestBatch
from adloom.operators.index import Subject
from adloom.operators.market.auction import BARRED, run_auctions
from adloom.operators.state import State
from adloom.operators.variants import Variant
from adloom.schemas.messages import MAX_MICROS

Stage = Literal[
    "unanswered",
    "unknown",
    "paused",
    "schedule",
    "targeting",
    "filter",
    "query",
    "excluded",
    "budget",
    "cap",
    "not_retrieved",
    "below_min_p_click",
    "below_floor",
    "duplicate",
    "outbid",
    "shown",
]


class Verdict(NamedTuple):
    stage: Stage
    reason: str
    details: dict[str, Any]


def judge(state: State, batch: RequestBatch, ad_id: str) -> Verdict:
    """`batch` is the trace of one request over `state`."""
    slot = int(state.catalog.lookup([ad_id])[0])
    if slot < 0:
        return Verdict("unknown", "unknown then: it had not reached the worker yet, or had been deleted.", {})
    ad = state.catalog.take([slot]).to_pylist()[0]
    if verdict := _ruled_out(state, batch, slot, ad):
        return verdict
    retrieved = batch.found[0].slots.tolist()
    if slot not in retrieved:
        return _not_retrieved(state, batch, slot)
    return _in_auction(state, batch, ad, retrieved.index(slot))


def _ruled_out(state: State, batch: RequestBatch, slot: int, ad: dict[str, Any]) -> Verdict | None:
    """The first of the filters' reasons, in the order that the stages are documented."""
    search, name = batch.searches[0], ad["campaign_id"]
    campaign = state.ledger.campaigns.describe(name, batch.now) if name in search.blocked_campaigns else {}
    reasons = _variant(state, batch).index.reasons(search, Subject(slot, ad, campaign))
    verdicts = (Verdict(cast(Stage, stage), text, details) for stage, text, details in reasons)
    return min(verdicts, key=lambda verdict: get_args(Stage).index(verdict.stage), default=None)


def _not_retrieved(state: State, batch: RequestBatch, slot: int) -> Verdict:
    index, search, found = _variant(state, batch).index, batch.searches[0], batch.found[0]
    places = f"the top {len(found.slots):,} of {found.eligible:,} eligible ads"
    score, cutoff = index.score(search.query, slot).score, float(found.scores[-1])
    if (lacking := index.tier(search, slot)) > index.tier(search, int(found.slots[-1])):
        reason = f"not retrieved: it lacks {lacking} of the query's words, and {places} had more of them."
        return Verdict("not_retrieved", reason, {"score": score, "words_lacking": lacking})
    reason = f"not retrieved: it scored {score:.6g}, and the cut-off for {places} was {cutoff:.6g}"
    tie = " (it lost the tie)" if score == cutoff else ""
    return Verdict("not_retrieved", f"{reason}{tie}.", {"score": score, "cutoff": cutoff})


def _in_auction(state: State, batch: RequestBatch, ad: dict[str, Any], row: int) -> Verdict:
    bids, outcome = batch.bids, batch.outcomes[0]
    ecpm, floor = bids.ecpm_micros(row), int(bids.floors[row])
    unit = "micros a click" if ad["bid_type"] == "cpc" else "micros a thousand impressions"
    details = {
        "retrieval_score": float(batch.found[0].scores[row]),
        "p_click": float(batch.p_click[row]),
        "bid_type": ad["bid_type"],
        "bid_micros": ad["bid_micros"],
        "ecpm_micros": ecpm,
        "floor_micros": floor,
    }
    if batch.relevance is not None:
        details["relevance"] = float(batch.relevance[row])
    if floor == BARRED:
        del details["floor_micros"]
        details["min_p_click"] = least = _variant(state, batch).auction.min_p_click
        reason = f"its p_click of {details['p_click']:.4g} was below auction.min_p_click, {least:g}."
        return Verdict("below_min_p_click", reason, details)
    bidding = (
        f"bidding {ad['bid_micros']:,} {unit} at p_click {details['p_click']:.4g}, its eCPM was {ecpm:,}"
    )
    if row in outcome.rows:
        place = outcome.rows.index(row)
        price = outcome.price_micros[place]
        details |= {"rank": place + 1, "price_micros": price} | _inputs(state, batch, row)
        return Verdict("shown", f"shown at rank {place + 1} for {price:,} {unit}: {bidding}.", details)

    details["winning_bid_micros"] = winning = _winning_bid(state, batch, row)
    cure = "No bid would have won." if winning is None else f"A bid of {winning:,} would have won."
    if ecpm < floor:
        return Verdict("below_floor", f"below the floor of {floor:,}: {bidding}. {cure}", details)
    for winner in outcome.rows if bids.products[row] else ():
        if bids.products[winner] == bids.products[row]:
            details["shown_ad_id"] = shown = batch.ads.texts("ad_id", np.array([winner]))[0]
            reason = f"the ad {shown!r} of the same product won with an eCPM of {bids.ecpm_micros(winner):,}"
            return Verdict("duplicate", f"{reason}: {bidding}. {cure}", details)
    limit = _variant(state, batch).auction.slots_per_advertiser
    by_own = len(outcome.rows) < batch.requests[0].slots or ecpm > outcome.ecpm_micros[-1]
    details["last_ecpm_micros"] = last = outcome.ecpm_micros[-1]
    by_whom = f" by its advertiser's own ads, which may take {limit} of the slots"
    by_whom = by_whom if by_own else f" for the last slot by an eCPM of {last:,}"
    return Verdict("outbid", f"outbid{by_whom}: {bidding}. {cure}", details)


def _winning_bid(state: State, batch: RequestBatch, row: int) -> int | None:
    """The least bid that takes a slot among the same candidates, found by running the auction itself."""
    bids, settings = batch.bids._replace(micros=batch.bids.micros.copy()), _variant(state, batch).auction

    def wins(bid: int) -> bool:
        bids.micros[row] = bid
        return row in run_auctions(bids, batch.counts, [batch.requests[0].slots], settings)[0].rows

    bid = bisect_left(range(MAX_MICROS + 1), True, key=wins)
    return bid if bid <= MAX_MICROS else None


def _inputs(state: State, batch: RequestBatch, row: int) -> dict[str, Any]:
    index = _variant(state, batch).index
    weights = index.score(batch.searches[0].query, int(batch.found[0].slots[row])).weights
    return {
        "features": features_of(state, batch, 0, [row])[0],
        "experts": dict(zip(_expert_names(index.model), weights, strict=True)),
    }


def _expert_names(model: Retriever) -> list[str]:
    """Numbered, since two experts may read the same towers."""
    names = getattr(model, "expert_names", None) or [model.version] * model.experts
    return [f"{number}: {name}" for number, name in enumerate(names, 1)]


def _variant(state: State, batch: RequestBatch) -> Variant:
    return state.variant_for(batch.requests[0].user_id)
