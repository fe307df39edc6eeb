"""What one request went through, and the messages that are made of it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import pyarrow as pa

from adloom.models.interface import ExpertQuery, Floats
from adloom.operators.index import Found
from adloom.operators.market.auction import Outcome
from adloom.operators.market.ledger import Blocked
from adloom.schemas.decisions import Decision, Signer
from adloom.schemas.messages import (
    Counts,
    Positions,
    RankedAd,
    ReleaseNumbers,
    Result,
    Retrieval,
    RetrievedAd,
)
from adloom.schemas.requests import CheckedRequest


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Every stage's values for one request."""

    request: CheckedRequest
    row: pa.Table  # the query row, with the model's request-only features
    query: ExpertQuery
    blocked: Blocked
    found: Found
    candidates: pa.Table  # the retrieved ads, best first, with the model's per-candidate features
    p_click: Floats
    p_conversion: Floats
    floor_micros: int
    outcome: Outcome


class Answer(NamedTuple):
    result: Result
    retrieval: Retrieval | None = None
    served: Result | None = None  # the result with its features, where the request is one of the logged share


@dataclass(frozen=True)
class Stamp:
    """When, and from what state, a request is answered."""

    now: int
    model_version: str
    positions: Positions
    releases: ReleaseNumbers

    def result(
        self, request: CheckedRequest, counts: Counts, ads: list[RankedAd], failed: list[str]
    ) -> Result:
        return Result(
            request_id=request.request_id,
            user_id=request.user_id,
            timestamp=self.now,
            status="ok",
            model_version=self.model_version,
            releases=self.releases,
            positions=self.positions,
            request=request.received,
            counts=counts,
            ads=ads,
            failed_features=failed,
        )

    def refusal(
        self, request: CheckedRequest, status: Literal["invalid", "expired", "error"], why: str
    ) -> Answer:
        result = self.result(request, Counts(), [], [])
        result.status, result.error = status, why
        return Answer(result)


def retrieval_message(trace: Trace, model_version: str) -> Retrieval:
    ads = list(map(RetrievedAd, trace.candidates["ad_id"].to_pylist(), trace.found.scores.tolist()))
    return Retrieval(trace.request.request_id, trace.request.user_id, model_version, ads)


def ranked_ads(trace: Trace, now: int, signer: Signer) -> list[RankedAd]:
    request, outcome = trace.request, trace.outcome
    columns = [trace.candidates[name] for name in ("ad_id", "campaign_id", "bid_type")]
    ads = []
    for index, row in enumerate(outcome.rows):
        ad_id, campaign_id, bid_type = (column[row].as_py() for column in columns)
        rank, price = index + 1, outcome.price_micros[index]
        decision = Decision(
            now, request.request_id, request.user_id, ad_id, campaign_id, rank, bid_type, price
        )
        p_conversion = float(trace.p_conversion[row])
        ads.append(
            RankedAd(
                rank=rank,
                ad_id=ad_id,
                campaign_id=campaign_id,
                decision_id=signer.sign(decision),
                retrieval_score=float(trace.found.scores[row]),
                p_click=float(trace.p_click[row]),
                p_conversion=None if math.isnan(p_conversion) else p_conversion,
                ecpm_micros=outcome.ecpm_micros[index],
                price_micros=price,
            )
        )
    return ads
