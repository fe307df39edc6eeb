"""The messages that are made of a batch that has passed every stage."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from msgspec.structs import replace
from xxhash import xxh64_intdigest

from adloom.operators.batch import RequestBatch
from adloom.operators.exploration import slot_chance
from adloom.operators.retrievals import Retrieved
from adloom.operators.state import State
from adloom.operators.variants import Variant
from adloom.schemas.decisions import Decision
from adloom.schemas.decisions.payload import BidType
from adloom.schemas.messages import (
    Counts,
    Positions,
    RankedAd,
    ReleaseNumbers,
    Result,
    Retrieval,
)
from adloom.schemas.requests import CheckedRequest
from adloom.schemas.urls import tracking_url

Refusal = Literal["invalid", "expired", "error"]

_NOWHERE, _NO_RELEASES = Positions(), ReleaseNumbers()
_NOT_INHERITED = "attribute {!r} is too long for events to inherit; send it with each of them."


class Answer(NamedTuple):
    result: Result
    served: Result | None = None  # the result with its features, where the request is one of the logged share
    retrieved: Retrieved | None = None

    def retrieval(self) -> Retrieval | None:
        """The record of the candidates. It is only for encoding, and no caller waits for it."""
        if self.retrieved is None:
            return None
        result, ads = self.result, cast(Any, self.retrieved.to_json())
        return Retrieval(result.request_id, result.user_id, result.model_version, ads)


@dataclass(frozen=True)
class Stamp:
    """When, and from what state, a request is answered."""

    now: int
    positions: Positions = _NOWHERE
    releases: ReleaseNumbers = _NO_RELEASES

    def result(self, request: CheckedRequest, version: str, counts: Counts, ads: list[RankedAd]) -> Result:
        return Result(
            request_id=request.request_id,
            user_id=request.user_id,
            timestamp=self.now,
            status="ok",
            model_version=version,
            releases=self.releases,
            positions=self.positions,
            request=request.received,
            counts=counts,
            ads=ads,
            warnings=list(request.warnings),
            degraded=request.degraded,
        )

    def refusal(self, request: CheckedRequest, version: str, status: Refusal, why: str) -> Answer:
        result = self.result(request, version, Counts(), [])
        result.status, result.error = status, why
        return Answer(result)


def answers(state: State, batch: RequestBatch, stamp: Stamp, variant: Variant) -> list[Answer]:
    indexed, failed = len(state.catalog), state.failed_features()
    logged_below = state.settings.feature_store.log_share * 2**64
    made = []
    contexts = [state.context_codec.pack(request.query, request.attributes) for request in batch.requests]
    winners = ranked_ads(state, batch, variant, [packed for packed, _ in contexts])
    for place, (request, ads) in enumerate(zip(batch.requests, winners, strict=True)):
        found, span = batch.found[place], batch.spans[place]
        # Chosen by id, so that a replay logs the same requests.
        is_logged = bool(ads) and xxh64_intdigest(request.request_id.encode()) < logged_below
        with_features = ads
        if ads and (is_logged or request.debug):
            values = features_of(state, batch, place, batch.outcomes[place].rows)
            with_features = [replace(ad, features=row) for ad, row in zip(ads, values, strict=True)]
        counts = Counts(indexed, found.eligible, len(found.slots))
        result = stamp.result(
            request, variant.ranker.version, counts, with_features if request.debug else ads
        )
        result.failed_features, result.arm, result.treatments = failed, variant.arm, variant.treatments
        result.warnings += map(_NOT_INHERITED.format, contexts[place][1])
        served = replace(result, ads=with_features) if is_logged else None
        made.append(Answer(result, served, Retrieved(batch.ads.joined_ids(span), found.scores)))
    return made


def ranked_ads(
    state: State, batch: RequestBatch, variant: Variant, contexts: Sequence[bytes]
) -> list[list[RankedAd]]:
    """Each request's winners, whose decision ids carry its context."""
    rows = np.array([row for outcome in batch.outcomes for row in outcome.rows], np.int64)
    numbers = np.concatenate([found.scores for found in batch.found]), batch.p_click, batch.p_conversion
    winners = zip(
        batch.ads.texts("ad_id", rows),
        batch.ads.texts("campaign_id", rows),
        *(column[rows].tolist() for column in (*numbers, batch.bids.per_click)),
        _pacing_terms(batch, rows),
        strict=False,
    )
    ads, decisions = [], []
    for request, outcome, context in zip(batch.requests, batch.outcomes, contexts, strict=True):
        asked = batch.now, request.request_id, request.user_id
        priced = zip(outcome.ecpm_micros, outcome.price_micros, winners, strict=False)
        for rank, (ecpm, price, winner) in enumerate(priced, 1):
            ad_id, campaign_id, score, p_click, p_conversion, per_click, (steps, ppm) = winner
            bid_type: BidType = "cpc" if per_click else "cpm"
            decisions.append(
                Decision(
                    *asked,
                    ad_id,
                    campaign_id,
                    rank,
                    bid_type,
                    price,
                    variant.arm,
                    test=request.test,
                    personalize=request.personalize,
                    context=context,
                    pace_steps=steps,
                    paced_ppm=ppm,
                    repeat_window_ms=variant.repeat_window_ms if per_click else 0,
                )
            )
            p_conversion = None if math.isnan(p_conversion) else p_conversion
            ads.append(RankedAd(rank, ad_id, campaign_id, "", score, p_click, ecpm, price, p_conversion))
    for ad, decision_id in zip(ads, state.signer.sign_all(decisions), strict=True):
        ad.decision_id = decision_id
    _add_optional_fields(state, batch, rows, ads)
    each = iter(ads)
    by_request = [list(islice(each, len(outcome.rows))) for outcome in batch.outcomes]
    if share := state.settings.exploration.share:
        for request, outcome, own in zip(batch.requests, batch.outcomes, by_request, strict=True):
            for row, ad in zip(outcome.rows, own, strict=True):
                ad.explored = row in batch.explored
                # A slot that is always offered stays only where no new ad can have it.
                kept = 1 - slot_chance(share, request.slots, ad.rank) or 1.0
                ad.propensity = batch.explored.get(row, kept)
    return by_request


def _pacing_terms(batch: RequestBatch, rows: np.ndarray) -> Iterable[tuple[int, int]]:
    """What the pacer needs back from these candidates' events."""
    if batch.paces is None:
        return repeat((0, 0))
    ppm = np.maximum(batch.bids.rates[rows] // 1000, 1) * batch.paces.is_paced[rows]
    return zip(batch.paces.steps[rows].tolist(), ppm.tolist(), strict=True)


def _add_optional_fields(state: State, batch: RequestBatch, rows: np.ndarray, ads: list[RankedAd]) -> None:
    if batch.bids.products.any():
        for ad, product_id in zip(ads, batch.ads.texts("product_id", rows), strict=True):
            ad.product_id = product_id
    if batch.relevance is not None:
        for ad, relevance in zip(ads, batch.relevance[rows].tolist(), strict=True):
            ad.relevance = None if math.isnan(relevance) else relevance
    if public_url := state.settings.http.public_url:
        for ad in ads:
            ad.impression_url = tracking_url(public_url, "impression", ad.decision_id)
            ad.click_url = tracking_url(public_url, "click", ad.decision_id)


def features_of(state: State, batch: RequestBatch, place: int, rows: list[int]) -> list[dict[str, Any]]:
    """Every live feature by name, for these of one request's candidates."""
    named = state.named_features()
    ads = batch.described(state.catalog.rows(batch.ads.slots[rows]), state.settings.attributes, rows)
    counts = np.zeros(len(batch.requests), np.int64)
    counts[place] = len(rows)
    return state.features.serve_candidates(batch.rows, ads, counts, list(named.values())).rows(named)
