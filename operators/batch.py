"""The batch of requests that passes through the pipeline."""

from collections.abc import Sequence

import numpy as np

from adloom.models.interface import Counts, Floats, Requests
from adloom.operators.index import Found, Search
from adloom.operators.market.auction import Bids, Outcome
from adloom.operators.request_rows import CandidateRows
from adloom.operators.tables.catalog import AdRows
from adloom.schemas.attributes import Attributes
from adloom.schemas.requests import CheckedRequest
from adloom.schemas.rows import Rows


class RequestBatch:
    """Some requests, and the columns that each stage adds for them in turn.

    A column has an item for each request or for each candidate. Candidates stand request by request, best
    retrieved first.
    """

    requests: Sequence[CheckedRequest]
    now: int
    rows: Rows

    # Features
    for_retriever: Requests
    for_ranker: Requests

    # Retrieval
    searches: list[Search]
    found: list[Found]
    counts: Counts  # of each request's candidates
    spans: list[slice]  # of each request's candidates
    ads: AdRows
    relevance: np.ndarray | None = None  # NaN for a request with no query, and None where none has one

    # Ranking
    candidates: Rows  # `described`, with the ranker's features
    p_click: Floats
    p_conversion: Floats

    # The auction
    bids: Bids
    outcomes: list[Outcome]

    def __init__(self, requests: Sequence[CheckedRequest], now: int, rows: Rows) -> None:
        self.requests, self.now, self.rows = requests, now, rows

    def described(self, ads: AdRows, attributes: Attributes, rows: list[int] | slice) -> Rows:
        """The ads of some candidates, with what their requests add to them."""
        if self.relevance is None and not any(request.candidate_attributes for request in self.requests):
            return ads
        said = None
        if any(request.candidate_attributes for request in self.requests):
            owners = np.repeat(np.arange(len(self.requests)), self.counts)[rows].tolist()
            ids = ads.texts("ad_id", np.arange(len(ads)))
            given = [request.candidate_attributes or {} for request in self.requests]
            said = [given[owner].get(ad_id, {}) for owner, ad_id in zip(owners, ids, strict=True)]
        relevance = np.full(len(ads), np.nan) if self.relevance is None else self.relevance[rows]
        return CandidateRows(ads, attributes, said, relevance)
