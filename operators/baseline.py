"""The model that serves until one is trained: each ad's smoothed click rate, discounted by relevance."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.models.interface import BASELINE, Counts, EmbeddingRows, ExpertQuery, Floats, Requests
from adloom.operators.features import ad, event, events, feature
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.engine import FeatureEngine
from adloom.operators.index import AdIndex
from adloom.operators.request_rows import RELEVANCE
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.attributes import FEATURE_PREFIX, Attributes
from adloom.schemas.rows import Rows, WordColumn

PRIOR_CLICKS, PRIOR_IMPRESSIONS = 1, 20
_FEATURE = "baseline_click_rate"
_LEAST_RELEVANCE = 0.1
_MAX_STALE = 100_000


class Baseline:
    """A retriever and a ranker with no weights. Its vectors are zero, so an ad's bias alone retrieves it."""

    version = BASELINE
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
        values = np.full(rows, np.nan) if rates is None else rates.words.view(np.float64)
        # Clicks can outnumber impressions where a team sends only clicks.
        return np.minimum(np.where(np.isnan(values), self.mean_click_rate, values), 1).astype(np.float32)


def _discounts(relevance: np.ndarray, counts: Counts) -> Floats:
    """The square of each ad's relevance. Where none of a request's has any, its query tells nothing."""
    requests = np.repeat(np.arange(len(counts)), counts)
    is_told = np.bincount(requests, relevance, len(counts))[requests] > 0
    return np.where(is_told, np.maximum(relevance, _LEAST_RELEVANCE) ** 2, 1).astype(np.float32)


class BaselineBiases:
    """The baseline's click rates as an index holds them, which is in its ads' biases."""

    def __init__(self, baseline: Baseline, catalog: Catalog, features: FeatureEngine) -> None:
        self.stale = 0  # about how many ads' rates have changed since the indexes last heard
        self._baseline, self._catalog, self._features = baseline, catalog, features
        self._indexes: list[AdIndex] = []
        self._ids: list[pa.Array] | None = []  # of those ads; None is all of them

    def follow(self, indexes: list[AdIndex]) -> None:
        """Keep these indexes up to date, and no others."""
        self._indexes, self._ids = indexes, None if indexes else []
        self.stale = len(self._catalog) + 1 if indexes else 0

    def mark(self, ad_ids: pa.ChunkedArray) -> None:
        if not self._indexes:
            return
        self.stale += len(ad_ids)
        if self.stale > max(_MAX_STALE, len(self._catalog)):
            self._ids = None
        if self._ids is not None:
            self._ids += ad_ids.chunks

    def refresh(self) -> None:
        if not self.stale:
            return
        if self._ids is None:
            slots = self._catalog.slots()
        else:
            slots = self._catalog.lookup(pc.unique(pa.chunked_array(self._ids)))
            slots = slots[slots >= 0]
        if len(slots):
            biases = self.of(slots)
            for index in self._indexes:
                index.set_bias(slots, biases)
        self.stale, self._ids = 0, []

    def of(self, slots: np.ndarray) -> Floats:
        """What turns the index's eCPM at the mean click rate into each ad's own. A cpm bid needs nothing."""
        baseline, ads = self._baseline, self._catalog.take(slots, ["ad_id", "bid_type"])
        # The rate is over all time, so the query's time does not matter.
        queries = ads.append_column("timestamp", pa.array(np.zeros(len(ads), np.int64)))
        rates = self._features.values(queries, [baseline.graph.id]).words(baseline.graph.id)
        lift = baseline.probability(rates, len(ads)).astype(np.float64) / baseline.mean_click_rate
        per_click = pc.equal(ads["bid_type"], "cpc").to_numpy(zero_copy_only=False)
        return np.where(per_click, np.log(lift), 0).astype(np.float32)
