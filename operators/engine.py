"""All serving state as a fold over the log, and the stages that answer a request from it.

Workers, replays and explanations all run this class, which is why they agree.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from numpy.typing import NDArray

from adloom.kernels.hashing import hash_string
from adloom.models.interface import BASELINE, ExpertQuery, Model, RequestScorer
from adloom.operators.answers import Answer, Stamp, Trace, ranked_ads, retrieval_message
from adloom.operators.baseline import Baseline
from adloom.operators.features.engine import FeatureEngine
from adloom.operators.features.graph import Graph
from adloom.operators.features.plan import Plan
from adloom.operators.index import AdIndex, Embeddings, Found, Search
from adloom.operators.market.auction import run_auction
from adloom.operators.market.ledger import Blocked, Ledger
from adloom.operators.stopwatch import Stopwatch
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import FEATURE_PREFIX
from adloom.schemas.decisions import Signer
from adloom.schemas.messages import Counts, Positions, ReleaseNumbers
from adloom.schemas.requests import CheckedRequest
from adloom.schemas.settings import Settings

Arrays = Mapping[str, NDArray[Any]]

_BIDDING = ("ad_id", "campaign_id", "advertiser_id", "bid_micros", "bid_type")
_MAX_STALE_RATES = 100_000
_NOWHERE, _NO_RELEASES = Positions(), ReleaseNumbers()


def pinned_graphs(model: Model) -> list[Graph]:
    return [Graph.from_json(graph) for graph in model.features]


class Engine:
    """Not thread-safe: callers hold one lock around every method but `snapshot`."""

    def __init__(
        self,
        settings: Settings,
        features: Mapping[str, Graph] | None = None,
        model: Model | None = None,
        signer: Signer | None = None,
        warm: Iterable[Graph] = (),
        snapshot: Arrays | None = None,
    ) -> None:
        self.settings = settings
        self.signer = signer or Signer.from_settings(settings)
        self.baseline = Baseline()
        self.model: Model = model or self.baseline
        self.graphs = dict(features or {})
        self.awaited: frozenset[str] = frozenset()  # released names whose backfill is not done
        self.pinned = pinned_graphs(self.model)
        self.stopwatch = Stopwatch()

        self.catalog = Catalog(settings.attributes)
        self._candidate_columns = [*_BIDDING, *(field.name for field in settings.attributes.ad_fields())]
        self.features = FeatureEngine(self.with_those_in_use(warm), settings.feature_store)
        self.ledger = Ledger(settings.auction)
        if snapshot is not None:
            self.catalog.restore(unnested("catalog", snapshot))
            self.features.restore(unnested("features", snapshot))
            self.ledger.restore(unnested("ledger", snapshot))
        self.index = AdIndex(self.catalog, settings.retrieval, self.model, device=settings.device)
        # Ads whose click rate has changed since the index last heard; None is all of them.
        self._stale_rates: list[pa.Array] | None = None

    # Folding

    def fold_events(self, events: pa.Table) -> None:
        """The state does not depend on the order of batches, or on the partition that one came from."""
        self.features.fold(events)
        self.ledger.fold_events(events)
        self._mark_stale(events["ad_id"])

    def fold_ads(self, ads: pa.Table) -> None:
        change = self.catalog.apply(ads)
        self.index.update(change)
        self.ledger.fold_ads(ads, change.accepted)
        self._mark_stale(ads["ad_id"])

    def fold_campaigns(self, campaigns: pa.Table) -> None:
        self.ledger.fold_campaigns(campaigns)

    def fold(self, kind: str, table: pa.Table) -> None:
        {"events": self.fold_events, "ads": self.fold_ads, "campaigns": self.fold_campaigns}[kind](table)

    def evict(self, before: int, caught_up: bool = True) -> None:
        """Free what no query from `before` on can see."""
        self.features.evict(before)
        self.ledger.evict(before, caught_up)

    def snapshot(self, lock: AbstractContextManager[Any] | None = None) -> dict[str, NDArray[Any]]:
        """The state, in arrays that will not change. Requests that hold `lock` may be answered meanwhile.

        The index is left out: it follows from the catalogue and the model.
        """
        with lock or nullcontext():  # queries add texts
            features = run_now(self.features.snapshot())
        return {
            **nested("catalog", run_now(self.catalog.snapshot())),
            **nested("features", features),
            **nested("ledger", run_now(self.ledger.snapshot())),
        }

    # Releases

    def with_those_in_use(self, graphs: Iterable[Graph]) -> list[Graph]:
        """`graphs`, and those that serving needs now. The baseline's is kept so that it can always serve."""
        every = [*graphs, *self.graphs.values(), *self.pinned, self.baseline.graph]
        return list({graph.id: graph for graph in every}.values())

    def holds(self, graphs: Iterable[Graph]) -> bool:
        return all(graph.id in self.features.graphs for graph in graphs)

    def use_plan(self, plan: Plan, backfilled: FeatureEngine | None = None) -> None:
        """Hold the plan's features, and any that came into use while it was being made."""
        graphs = self.with_those_in_use(plan.graphs.values())
        self.features.switch(plan if len(graphs) == len(plan.graphs) else graphs, backfilled)

    def use_model(self, model: Model, prepared: Embeddings) -> None:
        """Switch the user tower, the ad vectors and the ranker as one. Its features must be held already."""
        self.index.switch(prepared)
        self.model, self.pinned = model, pinned_graphs(model)
        self._stale_rates = None

    # Answering

    def answer(
        self,
        requests: Sequence[CheckedRequest],
        now: int,
        positions: Positions = _NOWHERE,
        releases: ReleaseNumbers = _NO_RELEASES,
    ) -> list[Answer]:
        """One answer for each request. They share one pass over the index."""
        stamp = Stamp(now, self.model.version, positions, releases)
        traces = iter(self._trace([request for request in requests if request.error is None], now))
        return [
            stamp.refusal(request, "invalid", request.error)
            if request.error
            else self._answer(next(traces), stamp)
            for request in requests
        ]

    def trace(self, request: CheckedRequest, now: int) -> Trace:
        return self._trace([request], now)[0]

    def named_features(self) -> dict[str, str]:
        """The id of each live feature by name, and of any other that the model pins as `name@version`."""
        named = {name: graph.id for name, graph in self.graphs.items()}
        if self.model.version != BASELINE:
            for graph in self.pinned:
                if graph.name in self.awaited or named.setdefault(graph.name, graph.id) != graph.id:
                    named[f"{graph.name}@{graph.id[:8]}"] = graph.id
        return named

    def _trace(self, requests: Sequence[CheckedRequest], now: int) -> list[Trace]:
        if not requests:
            return []
        self.stopwatch.start()
        self._refresh_rates(now)
        rows = [self._request_row(request, now) for request in requests]
        self.stopwatch.lap("features")
        scorers = [self.model.read(row, self.catalog.describe) for row in rows]
        queries = [scorer.query() for scorer in scorers]
        blocked = [self.ledger.blocked(request.user_id, now) for request in requests]
        found = self.index.search(
            [self._search(*each, now) for each in zip(requests, queries, blocked, strict=True)]
        )
        self.stopwatch.lap("retrieval")
        stages = zip(requests, rows, scorers, queries, blocked, found, strict=True)
        return [self._rank(*each) for each in stages]

    def _request_row(self, request: CheckedRequest, now: int) -> pa.Table:
        row = request.query_row(self.settings.attributes, now)
        wanted = self._pinned_columns(per_candidate=False)
        if not wanted:
            return row
        return _beside(row, self.features.serve(row, None, list(wanted.values())).table(wanted))

    def _search(self, request: CheckedRequest, query: ExpertQuery, blocked: Blocked, now: int) -> Search:
        excluded = [*request.exclude, *blocked.ads]
        return Search(
            query,
            now,
            self.settings.retrieval.k,
            attributes=request.attributes,
            candidates=None if request.candidates is None else self.catalog.lookup(request.candidates),
            exclude=self.catalog.lookup(excluded) if excluded else (),
            blocked_campaigns=blocked.campaigns,
        )

    def _rank(
        self,
        request: CheckedRequest,
        row: pa.Table,
        scorer: RequestScorer,
        query: ExpertQuery,
        blocked: Blocked,
        found: Found,
    ) -> Trace:
        candidates = self.catalog.take(found.slots, self._candidate_columns)
        p_click = p_conversion = np.zeros(0, np.float32)
        if len(candidates):
            wanted = self._pinned_columns(per_candidate=True)
            values = self.features.serve(row, candidates, list(wanted.values()))
            candidates = _beside(candidates, values.table(wanted))
            self.stopwatch.lap("features")
            p_click, p_conversion = scorer.rank(candidates)
            self.stopwatch.lap("ranking")
        auction = self.settings.auction
        floor = auction.floor_micros if request.floor_micros is None else request.floor_micros
        outcome = run_auction(candidates, p_click, request.slots, floor, auction)
        self.stopwatch.lap("auction")
        return Trace(
            request=request,
            row=row,
            query=query,
            blocked=blocked,
            found=found,
            candidates=candidates,
            p_click=p_click,
            p_conversion=p_conversion,
            floor_micros=floor,
            outcome=outcome,
        )

    def _answer(self, trace: Trace, stamp: Stamp) -> Answer:
        request = trace.request
        ads = ranked_ads(trace, stamp.now, self.signer)
        # Chosen by id, so that a replay logs the same requests.
        logged = bool(ads) and hash_string(request.request_id) < self.settings.feature_store.log_share * 2**64
        shown = ads
        if ads and (logged or request.debug):
            named = self.named_features()
            winners = trace.candidates.take(trace.outcome.rows)
            rows = self.features.serve(trace.row, winners, list(named.values())).rows(named)
            shown = [replace(ad, features=row) for ad, row in zip(ads, rows, strict=True)]

        counts = Counts(len(self.catalog), trace.found.eligible, len(trace.candidates))
        result = stamp.result(request, counts, shown if request.debug else ads, self._failed_names())
        served = replace(result, ads=shown) if logged else None
        return Answer(result, retrieval_message(trace, stamp.model_version), served)

    def _failed_names(self) -> list[str]:
        failed = self.features.stopped()
        return sorted(name for name, id_ in self.named_features().items() if id_ in failed) if failed else []

    def _pinned_columns(self, per_candidate: bool) -> dict[str, str]:
        return {
            FEATURE_PREFIX + graph.name: graph.id
            for graph in self.pinned
            if graph.per_candidate == per_candidate
        }

    # The baseline's click rates live in the index, as biases, and are brought up to date before a search.

    def _mark_stale(self, ad_ids: pa.ChunkedArray) -> None:
        if self.model.version == BASELINE and self._stale_rates is not None:
            self._stale_rates.append(ad_ids.combine_chunks())
            if sum(map(len, self._stale_rates)) > max(_MAX_STALE_RATES, len(self.catalog)):
                self._stale_rates = None

    def _refresh_rates(self, now: int) -> None:
        if self.model.version != BASELINE or self._stale_rates == []:
            return
        if self._stale_rates is None:
            slots = self.catalog.slots()
        else:
            slots = self.catalog.lookup(pc.unique(pa.chunked_array(self._stale_rates)))
            slots = slots[slots >= 0]
        if len(slots):
            ads = self.catalog.take(slots, ["ad_id", "bid_type"])
            queries = ads.append_column("timestamp", pa.array(np.full(len(ads), now)))
            rates = self.features.values(queries, [self.baseline.graph.id]).column(self.baseline.graph.id)
            self.index.set_bias(slots, self.baseline.bias(rates, ads["bid_type"]))
        self._stale_rates = []


def _beside(left: pa.Table, right: pa.Table) -> pa.Table:
    return pa.Table.from_arrays([*left.columns, *right.columns], [*left.column_names, *right.column_names])
