"""The model that serves until one is trained: each ad's smoothed click rate, discounted by relevance."""

from typing import Any

import numpy as np
import pyarrow as pa

from adloom.models.inputs.columns import numbers_of
from adloom.models.interface import BASELINE, Counts, EmbeddingRows, ExpertQuery, Floats, Requests
from adloom.operators.features import ad, event, events, feature
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.engine import FeatureEngine
from adloom.operators.features.graph import Graph
from adloom.operators.request_rows import RELEVANCE
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.sorted_runs import key_of
from adloom.schemas.attributes import FEATURE_PREFIX, Attributes
from adloom.schemas.rows import ArrowRows, Rows, WordColumn

PRIOR_CLICKS, PRIOR_IMPRESSIONS = 1, 20
_FEATURE = "baseline_click_rate"
_LEAST_RELEVANCE = 0.1
_ANY_TIME = ArrowRows(pa.table({"timestamp": [0]}))


class Baseline:
    """A retriever and a ranker with no weights. Its vectors are zero, so an ad's bias alone retrieves it."""

    version = retriever_key = BASELINE
    live_terms = ()
    dim = 1
    experts = 1
    mean_click_rate = PRIOR_CLICKS / PRIOR_IMPRESSIONS

    def __init__(self) -> None:
        clicks = events.where(event.type == "click").by(ad.id).count()
        impressions = events.where(event.type == "impression").by(ad.id).count()
        rate = (clicks + PRIOR_CLICKS) / (impressions + PRIOR_IMPRESSIONS)
        self.graph = compile_feature(feature(rate, name=_FEATURE), Attributes())

    @property
    def features(self) -> list[dict[str, Any]]:
        return [self.graph.to_json()]

    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        return np.zeros((len(ads), 1), np.float32), np.zeros(len(ads), np.float32)

    def encode_ads(self, ads: pa.Table) -> EmbeddingRows:
        return np.zeros((len(ads), 0), np.int32)

    def queries(self, requests: Requests) -> list[ExpertQuery]:
        return [ExpertQuery(np.zeros((2, 1), np.float32), np.zeros(2, np.float32))] * len(requests.rows)

    def rank(self, requests: Requests, candidates: Rows, counts: Counts) -> tuple[Floats, Floats]:
        p_click = self.probability(candidates.words(FEATURE_PREFIX + _FEATURE), len(candidates))
        if (relevance := candidates.words(RELEVANCE)) is not None:
            p_click *= _discounts(np.nan_to_num(relevance.words.view(np.float64)), counts)
        return p_click, np.full_like(p_click, np.nan)

    def probability(self, rates: WordColumn | None, rows: int) -> Floats:
        values = numbers_of(rates, rows)
        # Clicks can outnumber impressions where a team sends only clicks.
        return np.minimum(np.where(np.isnan(values), self.mean_click_rate, values), 1).astype(np.float32)


def _discounts(relevance: np.ndarray, counts: Counts) -> Floats:
    """The square of each ad's relevance.

    An eligible ad has none only where ads have no text, and nothing is known of it. It then loses at most
    half beside one with a keyword.
    """
    requests = np.repeat(np.arange(len(counts)), counts)
    known = np.bincount(requests, relevance > 0, len(counts))
    mild = np.where(known[requests] > 0, (1 + relevance) / 2, 1)
    return np.where((known == counts)[requests], np.maximum(relevance, _LEAST_RELEVANCE) ** 2, mild).astype(
        np.float32
    )


class BaselineBiases:
    """The baseline's click rates as an index holds them, which is in its ads' biases."""

    def __init__(self, baseline: Baseline, catalog: Catalog, features: FeatureEngine) -> None:
        self._baseline, self._catalog, self._features = baseline, catalog, features

    def of(self, slots: np.ndarray) -> Floats:
        """What turns the index's eCPM at the mean click rate into each ad's own. A cpm bid needs nothing."""
        baseline, ads = self._baseline, self._catalog.rows(slots)
        rates = lifetime_values(self._features, ads, baseline.graph)
        lift = baseline.probability(rates, len(ads)).astype(np.float64) / baseline.mean_click_rate
        return np.where(ads.held_words("bid_type") != key_of("cpm"), np.log(lift), 0).astype(np.float32)


def lifetime_values(features: FeatureEngine, ads: Rows, graph: Graph) -> WordColumn | None:
    """A feature of the ad alone, over all time."""
    return features.serve_candidates(_ANY_TIME, ads, np.array([len(ads)]), [graph.id]).words(graph.id)
