"""The stages that answer requests. Each reads the state, and adds its columns to one batch.

No request's result depends on what shares its batch.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from adloom.models.interface import Requests
from adloom.operators.answers import Answer, Stamp, answers
from adloom.operators.batch import RequestBatch
from adloom.operators.exploration import add_new_ads, draw_new_ads, explore
from adloom.operators.features.values import WithFeatures
from adloom.operators.index import Search
from adloom.operators.market.auction import Bids, run_auctions
from adloom.operators.policies import Pacing
from adloom.operators.request_rows import RequestRows
from adloom.operators.rivals import add_rivals
from adloom.operators.state import State
from adloom.operators.stopwatch import Stopwatch
from adloom.operators.variants import Variant
from adloom.schemas.requests import CheckedRequest
from adloom.schemas.words import words_of


def answer(
    state: State, requests: Sequence[CheckedRequest], stamp: Stamp, stopwatch: Stopwatch | None = None
) -> list[Answer]:
    """One answer for each request, in order."""
    stopwatch = stopwatch or Stopwatch()
    answered: dict[int, Answer] = {}
    places: defaultdict[Variant, list[int]] = defaultdict(list)
    for place, request in enumerate(requests):
        if request.error:
            answered[place] = stamp.refusal(request, state.model.version, "invalid", request.error)
        else:
            places[state.variant_for(request.user_id)].append(place)
    for variant, own in places.items():
        batch = _new_batch(state, [requests[place] for place in own], stamp.now)
        _run_stages(state, variant, batch, stopwatch)
        answered.update(zip(own, answers(state, batch, stamp, variant), strict=True))
        stopwatch.lap("results")
    return [answered[place] for place in range(len(requests))]


def trace(state: State, request: CheckedRequest, now: int, watched: int | None = None) -> RequestBatch:
    """What each stage makes of one request. The ad in the slot `watched` is scored even if it cannot bid."""
    batch = _new_batch(state, [request], now)
    batch.watched = watched
    return _run_stages(state, state.variant_for(request.user_id), batch, Stopwatch())


def _new_batch(state: State, requests: Sequence[CheckedRequest], now: int) -> RequestBatch:
    if not state.is_settled:
        raise RuntimeError("State.settle must be called between a fold and a request")
    return RequestBatch(requests, now, RequestRows(requests, state.settings.attributes, now))


def _run_stages(state: State, variant: Variant, batch: RequestBatch, stopwatch: Stopwatch) -> RequestBatch:
    for name, stage in _STAGES:
        stage(state, variant, batch)
        stopwatch.lap(name)
    return batch


def _request_features(state: State, variant: Variant, batch: RequestBatch) -> None:
    def with_features(columns: Mapping[str, str]) -> Requests:
        rows = batch.rows
        if columns:
            rows = WithFeatures(rows, state.features.serve(rows, list(columns.values())), columns)
        return Requests(rows, variant.index.describe)

    batch.for_retriever = batch.for_ranker = with_features(variant.retriever_columns)
    if variant.ranker_columns != variant.retriever_columns:
        batch.for_ranker = with_features(variant.ranker_columns)


def _searches(state: State, variant: Variant, batch: RequestBatch) -> None:
    lookup, queries = state.catalog.lookup, variant.index.model.queries(batch.for_retriever)
    blocks = [state.ledger.blocked(request.user_id, batch.now) for request in batch.requests]
    discounts = pacer.discounts(batch.now) if (pacer := state.ledger.campaigns.pacer) else None
    batch.searches = [
        Search(
            query,
            batch.now,
            state.settings.retrieval.k,
            attributes=request.attributes,
            candidates=None if request.candidates is None else lookup(request.candidates),
            exclude=lookup(request.exclude) if request.exclude else (),
            blocked_campaigns=blocked.campaigns,
            capped=state.capped_slots() if request.degraded else lookup(blocked.ads) if blocked.ads else (),
            words=words_of(request.query, state.settings.search.language) if request.query else (),
            filter=request.filter,
            discounts=discounts,
        )
        for request, query, blocked in zip(batch.requests, queries, blocks, strict=True)
    ]


def _scan(state: State, variant: Variant, batch: RequestBatch) -> None:
    drawing = draw_new_ads(batch, variant.index, state.new_ads) if state.new_ads else ()
    batch.found = variant.index.search(batch.searches)
    batch.lay_out(variant.index)
    add_rivals(batch, variant.index, variant.auction)
    if state.new_ads:
        add_new_ads(batch, variant.index, state.new_ads, drawing)
    if batch.watched is not None and batch.watched not in batch.found[0].slots:
        score = variant.index.score(batch.searches[0].query, batch.watched).score
        batch.found[0] = batch.found[0].joined(np.array([batch.watched]), np.array([score], np.float32))
        batch.bidders = batch.counts if batch.bidders is None else batch.bidders
        batch.lay_out(variant.index)


def _relevance(state: State, variant: Variant, batch: RequestBatch) -> None:
    for search, found, span in zip(batch.searches, batch.found, batch.spans, strict=True):
        if search.words:
            batch.relevance = np.full(len(batch.ads), np.nan) if batch.relevance is None else batch.relevance
            batch.relevance[span] = variant.index.relevance(search, found.slots)


def _candidate_features(state: State, variant: Variant, batch: RequestBatch) -> None:
    batch.candidates = ads = batch.described(batch.ads, state.settings.attributes, slice(None))
    if columns := variant.candidate_columns:
        values = state.features.serve_candidates(batch.rows, ads, batch.counts, list(columns.values()))
        batch.candidates = WithFeatures(ads, values, columns)


def _rank(state: State, variant: Variant, batch: RequestBatch) -> None:
    batch.p_click, batch.p_conversion = variant.ranker.rank(batch.for_ranker, batch.candidates, batch.counts)


def _auction(state: State, variant: Variant, batch: RequestBatch) -> None:
    bids = Bids.of(batch.ads, batch.p_click)
    for policy in variant.policies:
        bids = policy(batch, bids)
    batch.unpaced, batch.bids = bids, Pacing(state.ledger.campaigns.pacer)(batch, bids)
    slots = [request.slots for request in batch.requests]
    batch.outcomes = run_auctions(batch.bids, batch.counts, slots, variant.auction, batch.bidders)
    if batch.draws:
        explore(batch, variant.auction, state.settings.exploration.share)


# Each with the name that its time is counted under.
_STAGES = (
    ("features", _request_features),
    ("retrieval", _searches),
    ("retrieval", _scan),
    ("retrieval", _relevance),
    ("features", _candidate_features),
    ("ranking", _rank),
    ("auction", _auction),
)
