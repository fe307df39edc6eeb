"""Why an ad was or was not shown: the first stage that dropped it, in the state that the request saw."""

import math
from bisect import bisect_left
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from adloom.models.interface import Retriever
from adloom.operators.answers import features_of
from adloom.operators.batch import RequestBatch
from adloom.operators.index import Subject
from adloom.operators.market.auction import BARRED, run_auctions
from adloom.operators.pipeline import trace
from adloom.operators.policies import scaled
from adloom.operators.state import State
from adloom.schemas.messages import MAX_MICROS
from adloom.schemas.requests import CheckedRequest

Stage = Literal[
    "unanswered",
    "erased",
    "unknown",
    "paused",
    "schedule",
    "targeting",
    "filter",
    "query",
    "excluded",
    "budget",
    "cap",
    "paced",
    "not_retrieved",
    "below_min_p_click",
    "below_floor",
    "duplicate",
    "outbid",
    "shown",
]
STAGES: tuple[Stage, ...] = get_args(Stage)
ELIGIBLE_STAGES = STAGES[STAGES.index("paced") :]

_UNITS = {"cpc": "a click", "cpm": "a thousand impressions", "cpa": "a conversion"}


class Verdict(NamedTuple):
    stage: Stage
    reason: str
    details: dict[str, Any]


def judge(state: State, request: CheckedRequest, now: int, ad_id: str) -> Verdict:
    slot = int(state.catalog.lookup([ad_id])[0])
    if slot < 0:
        return Verdict("unknown", "unknown then: it had not reached the worker yet, or had been deleted.", {})
    case = _Case(state, trace(state, request, now, slot), slot)
    verdict = case.ruled_out() or case.in_the_running()
    if verdict.stage == "cap" and request.degraded:
        reason = "it has a frequency cap, which could not be checked, as the user's shard had no worker."
        return verdict._replace(reason=reason)
    return verdict


class _Case:
    """One ad in the trace of one request, which scored it whether or not it was retrieved."""

    def __init__(self, state: State, batch: RequestBatch, slot: int) -> None:
        self._state, self._batch, self._slot = state, batch, slot
        self._variant = state.variant_for(batch.requests[0].user_id)
        self._ad = state.catalog.take([slot]).to_pylist()[0]
        self._search, self._found, self._outcome = batch.searches[0], batch.found[0], batch.outcomes[0]
        self._row = self._found.slots.tolist().index(slot)
        self._bidders = int((batch.counts if batch.bidders is None else batch.bidders)[0])
        self._last = min(self._search.k, self._found.eligible) - 1  # the last place of the top k

    def ruled_out(self) -> Verdict | None:
        """The first of the filters' reasons, in the order that the stages are documented."""
        name, campaigns = self._ad["campaign_id"], self._state.ledger.campaigns
        campaign = campaigns.describe(name, self._batch.now) if name in self._search.blocked_campaigns else {}
        reasons = self._variant.index.reasons(self._search, Subject(self._slot, self._ad, campaign))
        verdicts = (Verdict(cast(Stage, stage), text, details) for stage, text, details in reasons)
        return min(verdicts, key=lambda verdict: STAGES.index(verdict.stage), default=None)

    def in_the_running(self) -> Verdict:
        batch, row, ad, pacer = self._batch, self._row, self._ad, self._state.ledger.campaigns.pacer
        details = {
            "retrieval_score": float(self._found.scores[row]),
            "p_click": float(batch.p_click[row]),
            "bid_type": ad["bid_type"],
            "bid_micros": ad["bid_micros"],
            "ecpm_micros": batch.bids.ecpm_micros(row),
            "winning_bid_micros": self._winning_bid(),
        }
        if (floor := int(batch.unpaced.floors[row])) != BARRED:
            details["floor_micros"] = floor
        if batch.relevance is not None:
            details["relevance"] = float(batch.relevance[row])
        if ad["bid_type"] == "cpa":
            details["p_conversion"] = float(batch.p_conversion[row])
        if ad["campaign_id"] in pacer:
            details["pacing"] = pacer.describe(ad["campaign_id"], batch.now)
        if row in self._outcome.rows:
            return self._shown(details)
        is_held_back = batch.bids.micros[row] < batch.unpaced.micros[row] or batch.bids.floors[row] > floor
        if is_held_back and ad["bid_micros"] >= _or_infinity(details["winning_bid_micros"]):
            return self._paced(details)
        return self._lost(details) if row < self._bidders else self._not_retrieved(details)

    def _shown(self, details: dict[str, Any]) -> Verdict:
        batch, row, index = self._batch, self._row, self._variant.index
        place = self._outcome.rows.index(row)
        weights = index.score(self._search.query, self._slot).weights
        details |= {
            "rank": place + 1,
            "price_micros": (price := self._outcome.price_micros[place]),
            "features": features_of(self._state, batch, 0, [row])[0],
            "experts": dict(zip(_expert_names(index.model), weights, strict=True)),
        }
        how = ""
        if row in batch.explored:
            details |= {"explored": True, "propensity": batch.explored[row]}
            how = f" by exploration, with a chance of {batch.explored[row]:.3g},"
        unit = _UNITS["cpc" if batch.bids.per_click[row] else "cpm"]
        reason = f"shown at rank {place + 1}{how} for {price:,} micros {unit}: {_bidding(details)}."
        return Verdict("shown", reason, details)

    def _paced(self, details: dict[str, Any]) -> Verdict:
        pacing = details["pacing"]
        spent = (
            f"{pacing['charged_micros']:,} micros charged today and {pacing['on_screen_micros']:,} expected "
            f"from ads on screen, against a plan of {pacing['planned_micros']:,} so far"
        )
        what = f"lowered its bid to {int(self._batch.bids.micros[self._row]):,}"
        what = what if pacing["left_micros"] else "held it back"
        return Verdict(
            "paced", f"its own bid would have won, and pacing {what}: its campaign had {spent}.", details
        )

    def _not_retrieved(self, details: dict[str, Any]) -> Verdict:
        places = f"the top {self._last + 1:,} of {self._found.eligible:,} eligible ads"
        score, cutoff = details["retrieval_score"], float(self._found.scores[self._last])
        details["score"] = score
        if lacking := self._words_lacking():
            reason = f"not retrieved: it lacks {lacking} of the query's words, and {places} had more of them."
            return Verdict("not_retrieved", reason, details | {"words_lacking": lacking})
        reason = f"not retrieved: it scored {score:.6g}, and the cut-off for {places} was {cutoff:.6g}"
        tie = " (it lost the tie)" if score == cutoff else ""
        return Verdict("not_retrieved", f"{reason}{tie}. {_cure(details)}", details | {"cutoff": cutoff})

    def _lost(self, details: dict[str, Any]) -> Verdict:
        batch, row, outcome, auction = self._batch, self._row, self._outcome, self._variant.auction
        bids, ecpm, rest = batch.bids, details["ecpm_micros"], f"{_bidding(details)}. {_cure(details)}"
        if "floor_micros" not in details:
            details["min_p_click"] = least = auction.min_p_click
            reason = f"its p_click of {details['p_click']:.4g} was below auction.min_p_click, {least:g}."
            return Verdict("below_min_p_click", reason, details)
        if ecpm < details["floor_micros"]:
            return Verdict("below_floor", f"below the floor of {details['floor_micros']:,}: {rest}", details)
        if bids.floors[row] == BARRED:
            return Verdict("paced", f"its campaign's budget was taken up by ads on screen: {rest}", details)
        if not bids.qualifies(row, auction):
            reason = f"below the least price of a click, {auction.min_cpc_micros:,}: {rest}"
            return Verdict("below_floor", reason, details | {"min_cpc_micros": auction.min_cpc_micros})
        for winner in outcome.rows if bids.products[row] else ():
            if bids.products[winner] == bids.products[row] and winner not in batch.explored:
                details["shown_ad_id"] = shown = batch.ads.texts("ad_id", np.array([winner]))[0]
                reason = (
                    f"the ad {shown!r} of the same product won with an eCPM of {bids.ecpm_micros(winner):,}"
                )
                return Verdict("duplicate", f"{reason}: {rest}", details)
        slots = batch.requests[0].slots
        (auctioned,) = run_auctions(bids, batch.counts, [slots], auction, batch.bidders)
        details["last_ecpm_micros"] = last = auctioned.ecpm_micros[-1]
        if row in auctioned.rows:
            return Verdict("outbid", f"its slot went to exploration: {rest}", details | {"displaced": True})
        by_whom = f" for the last slot by an eCPM of {last:,}"
        if len(auctioned.rows) < slots or ecpm > last:
            by_whom = (
                f" by its advertiser's own ads, which may take {auction.slots_per_advertiser} of the slots"
            )
        return Verdict("outbid", f"outbid{by_whom}: {rest}", details)

    def _words_lacking(self) -> int:
        """How many of the query's words it lacks, where that is more than any ad of the top k does."""
        index, last = self._variant.index, int(self._found.slots[self._last])
        lacking = index.tier(self._search, self._slot)
        return lacking if lacking > index.tier(self._search, last) else 0

    def _winning_bid(self) -> int | None:
        """The least bid in the ad's own unit that is retrieved and takes a slot, were it not paced."""
        batch, row = self._batch, self._row
        per_click = float(batch.p_conversion[row]) if self._ad["bid_type"] == "cpa" else 1.0
        rows = [row, *(other for other in range(self._bidders) if other != row)]
        bids = batch.bids.take(rows)
        bids.floors[0] = batch.unpaced.floors[row]
        slots, counts = batch.requests[0].slots, np.array([len(rows)])
        if len(self._outcome.rows) == slots:  # or else exploration took only slots that were empty
            slots -= len(batch.explored.keys() - {row})

        def wins(bid: int) -> bool:
            bids.micros[:1] = scaled(np.array([bid]), np.array([per_click]))
            return 0 in run_auctions(bids, counts, [slots], self._variant.auction)[0].rows

        bid = (
            max(bisect_left(range(MAX_MICROS + 1), True, key=wins), self._retrieving_bid())
            if slots
            else math.inf
        )
        return int(bid) if bid <= MAX_MICROS else None

    def _retrieving_bid(self) -> float:
        """The bid with which it would reach the top k. For an ad that was a bidder anyway, 0."""
        if self._row < self._bidders:
            return 0
        weight = self._state.settings.retrieval.bid_weight
        if not weight or self._words_lacking():
            return math.inf
        gap = float(self._found.scores[self._last]) - float(self._found.scores[self._row])
        gap -= self._variant.index.discount_of(self._slot)
        factor = math.exp(min(gap / weight + 1e-5, 50))  # a little more, for rounding and for a tie
        return float(math.ceil(max(self._ad["bid_micros"], 1) * factor))


def _bidding(details: dict[str, Any]) -> str:
    text = f"bidding {details['bid_micros']:,} micros {_UNITS[details['bid_type']]}"
    if (multiplier := details.get("pacing", {}).get("multiplier", 1)) < 1:
        text += f", paced to {multiplier:.1%},"
    text += f" at p_click {details['p_click']:.4g}"
    if "p_conversion" in details:
        text += f" and p_conversion {details['p_conversion']:.4g}"
    return f"{text}, its eCPM was {details['ecpm_micros']:,}"


def _cure(details: dict[str, Any]) -> str:
    winning = details["winning_bid_micros"]
    return "No bid would have won." if winning is None else f"A bid of {winning:,} would have won."


def _or_infinity(bid: int | None) -> float:
    return math.inf if bid is None else bid


def _expert_names(model: Retriever) -> list[str]:
    """Numbered, since two experts may read the same towers."""
    names = getattr(model, "expert_names", None) or [model.version] * model.experts
    return [f"{number}: {name}" for number, name in enumerate(names, 1)]
