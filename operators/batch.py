"""The batch of requests that passes through the pipeline."""

from collections.abc import Sequence

from adloom.models.interface import Counts, Floats, Requests
from adloom.operators.index import Found, Search
from adloom.operators.market.auction import Bids, Outcome
from adloom.operators.tables.catalog import AdRows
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

    # Ranking
    candidates: Rows  # `ads`, with the ranker's features
    p_click: Floats
    p_conversion: Floats

    # The auction
    bids: Bids
    outcomes: list[Outcome]

    def __init__(self, requests: Sequence[CheckedRequest], now: int, rows: Rows) -> None:
        self.requests, self.now, self.rows = requests, now, rows
