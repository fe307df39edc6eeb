"""The batch of requests that passes through the pipeline."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from adloom.models.interface import Counts, Floats, Requests
from adloom.operators.index import AdIndex, Found, Search
from adloom.operators.market.auction import Bids, Outcome
from adloom.operators.market.pacing import Paces
from adloom.operators.request_rows import CandidateRows
from adloom.operators.tables.catalog import AdRows
from adloom.schemas.attributes import Attributes
from adloom.schemas.requests import CheckedRequest
from adloom.schemas.rows import Rows


class Draw(NamedTuple):
    """The ads with little history that were drawn for one request."""

    wanted: int  # slots
    places: list[int]  # among its candidates
    chances: list[float]  # that each had of being drawn
    impressions: list[int]


class RequestBatch:
    """Some requests, and the columns that each stage adds for them in turn.

    A column has an item for each request or for each candidate. Candidates stand request by request: those
    retrieved, best first, then any that were added as rivals, and then any drawn for exploration.
    """

    requests: Sequence[CheckedRequest]
    now: int
    rows: Rows
    watched: int | None = None  # the slot of an ad that is being explained

    # Features
    for_retriever: Requests
    for_ranker: Requests

    # Retrieval
    searches: list[Search]
    found: list[Found]
    counts: Counts  # of each request's candidates
    spans: list[slice]  # of each request's candidates
    ads: AdRows
    bidders: Counts | None = None  # how many of each request's take part in the auction, if not all
    draws: Mapping[int, Draw] = {}  # by the request's place
    relevance: np.ndarray | None = None  # NaN for a request with no query, and None where none has one

    # Ranking
    candidates: Rows  # `described`, with the ranker's features
    p_click: Floats
    p_conversion: np.ndarray

    # The auction
    unpaced: Bids
    bids: Bids
    paces: Paces | None = None  # where any campaign is paced
    outcomes: list[Outcome]
    explored: Mapping[int, float] = {}  # the propensity of each candidate that got a slot by exploration

    def __init__(self, requests: Sequence[CheckedRequest], now: int, rows: Rows) -> None:
        self.requests, self.now, self.rows = requests, now, rows

    def lay_out(self, index: AdIndex) -> None:
        """Make the candidates of `found`."""
        counts = [len(found.slots) for found in self.found]
        self.counts = np.array(counts, np.int64)
        self.spans = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        self.ads = index.rows(np.concatenate([found.slots for found in self.found]))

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
