"""A model in shadow: its ranker scores the ads that a result has, and nothing depends on that."""

import numpy as np

from adloom.models.interface import Floats, Ranker, Requests
from adloom.operators.batch import RequestBatch
from adloom.operators.features.values import WithFeatures
from adloom.operators.request_rows import RequestRows
from adloom.operators.state import State
from adloom.operators.variants import feature_columns, pinned_graphs
from adloom.schemas.messages import Result
from adloom.schemas.requests import CheckedRequest


class Shadow:
    """A ranker, and the features that it reads."""

    def __init__(self, ranker: Ranker) -> None:
        self.ranker, self.graphs = ranker, pinned_graphs(ranker)
        self._request_columns = feature_columns(graph for graph in self.graphs if not graph.per_candidate)
        self._candidate_columns = feature_columns(graph for graph in self.graphs if graph.per_candidate)

    def score(self, state: State, request: CheckedRequest, result: Result) -> tuple[Floats, Floats]:
        """`Ranker.rank` of the result's ads. `state` must be as it was for that result."""
        attributes, catalog, now = state.settings.attributes, state.catalog, result.timestamp
        batch = RequestBatch([request], now, RequestRows([request], attributes, now))
        batch.counts = np.array([len(result.ads)], np.int64)
        if result.ads[0].relevance is not None:
            batch.relevance = np.array([ad.relevance for ad in result.ads])
        slots = catalog.lookup([ad.ad_id for ad in result.ads])
        rows, ads = batch.rows, batch.described(catalog.rows(slots), attributes, slice(None))
        if columns := self._candidate_columns:
            values = state.features.serve_candidates(rows, ads, batch.counts, list(columns.values()))
            ads = WithFeatures(ads, values, columns)
        if columns := self._request_columns:
            rows = WithFeatures(rows, state.features.serve(rows, list(columns.values())), columns)
        return self.ranker.rank(Requests(rows, catalog.describe), ads, batch.counts)
