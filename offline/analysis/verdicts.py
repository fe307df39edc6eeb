"""Why an ad was or was not shown: the first stage that dropped it, in the state that the request saw."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from adloom.models.interface import Retriever
from adloom.operators.answers import features_of
from adloom.operators.batch import RequestBatch
from adloom.operators.market.auction import ecpm_micros, run_auction
from adloom.operators.state import State
from adloom.operators.variants import Variant
from adloom.schemas.messages import MAX_MICROS
from adloom.schemas.targeting import failing_clause
from adloom.schemas.times import format_duration, format_time

Stage = Literal[
    "unanswered",
    "unknown",
    "paused",
    "schedule",
    "targeting",
    "excluded",
    "budget",
    "cap",
    "not_retrieved",
    "below_floor",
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
    if verdict := next(_bars(state, batch, ad), None):
        return verdict
    retrieved = batch.found[0].slots.tolist()
    if slot not in retrieved:
        return _not_retrieved(state, batch, slot)
    return _in_auction(state, batch, ad, retrieved.index(slot))


def _bars(state: State, batch: RequestBatch, ad: dict[str, Any]) -> Iterator[Verdict]:
    """Each thing that makes the ad ineligible, in the order that the stages are documented."""
    request, now, campaign_id = batch.requests[0], batch.now, ad["campaign_id"]
    stopped = campaign_id in batch.blocked[0].campaigns
    campaign = {"campaign_id": campaign_id} | (
        state.ledger.campaigns.describe(campaign_id, now) if stopped else {}
    )
    if ad["status"] == "paused":
        yield Verdict("paused", "paused.", {})
    if stopped and campaign["status"] != "active":
        yield Verdict("paused", f"its campaign {campaign_id!r} was {campaign['status']}.", campaign)

    schedule = {name: ad[name] for name in ("starts_at", "ends_at")}
    if ad["starts_at"] is not None and now < ad["starts_at"]:
        yield Verdict("schedule", f"out of schedule: it starts at {format_time(ad['starts_at'])}.", schedule)
    if ad["ends_at"] is not None and now >= ad["ends_at"]:
        yield Verdict("schedule", f"out of schedule: it ended at {format_time(ad['ends_at'])}.", schedule)

    if (clause := failing_clause(ad["targeting"], request.attributes)) is not None:
        values = {name: request.attributes.get(name) for name in _attributes_in(clause)}
        had = " and ".join(
            f"no {name}" if value is None else f"{name} {_brief(value)}" for name, value in values.items()
        )
        reason = f"its targeting clause {_brief(clause)} failed" + (
            f": the request had {had}." if had else "."
        )
        yield Verdict("targeting", reason, {"clause": clause, "values": values})

    if ad["ad_id"] in request.exclude:
        yield Verdict("excluded", "excluded by the request's `exclude`.", {})
    if request.candidates is not None and ad["ad_id"] not in request.candidates:
        yield Verdict("excluded", "excluded: it was not among the request's `candidates`.", {})

    for period in ("lifetime", "daily") if stopped else ():
        budget, charged = campaign[f"{period}_budget_micros"], campaign[f"{period}_charged_micros"]
        if budget is not None and charged >= budget:
            spent = f"{charged:,} micros of a {period} budget of {budget:,}"
            yield Verdict("budget", f"its campaign {campaign_id!r} had spent {spent}.", campaign)

    if ad["ad_id"] in batch.blocked[0].ads:
        cap = {"impressions": ad["cap_impressions"], "window": format_duration(ad["cap_window_ms"])}
        yield Verdict(
            "cap", f"the user had reached its frequency cap of {cap['impressions']} in {cap['window']}.", cap
        )


def _not_retrieved(state: State, batch: RequestBatch, slot: int) -> Verdict:
    score, cutoff = (
        _variant(state, batch).index.score(batch.searches[0].query, slot).score,
        float(batch.found[0].scores[-1]),
    )
    reason = (
        f"not retrieved: it scored {score:.6g}, and the cut-off for the top {len(batch.found[0].slots):,} "
        f"of {batch.found[0].eligible:,} eligible ads was {cutoff:.6g}"
    )
    tie = " (it lost the tie)" if score == cutoff else ""
    return Verdict("not_retrieved", f"{reason}{tie}.", {"score": score, "cutoff": cutoff})


def _in_auction(state: State, batch: RequestBatch, ad: dict[str, Any], row: int) -> Verdict:
    bids, outcome = batch.bids, batch.outcomes[0]
    ecpm, floor = int(ecpm_micros(bids.micros, bids.rates)[row]), int(bids.floors[row])
    unit = "micros a click" if ad["bid_type"] == "cpc" else "micros a thousand impressions"
    details = {
        "retrieval_score": float(batch.found[0].scores[row]),
        "p_click": float(batch.p_click[row]),
        "bid_type": ad["bid_type"],
        "bid_micros": ad["bid_micros"],
        "ecpm_micros": ecpm,
        "floor_micros": floor,
    }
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
        return row in run_auction(bids, batch.requests[0].slots, settings).rows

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


def _attributes_in(clause: dict[str, Any]) -> Iterator[str]:
    if "attribute" in clause:
        yield clause["attribute"]
    for part in [clause["not"]] if "not" in clause else clause.get("all", clause.get("any", ())):
        yield from _attributes_in(part)


def _brief(value: Any, limit: int = 300) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= limit else f"{text[:limit]}..."
