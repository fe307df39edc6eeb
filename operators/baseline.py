"""The model that serves until one is trained: each ad's smoothed click rate."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.models.interface import BASELINE, Describe, ExpertQuery, Floats, RequestScorer
from adloom.operators.features import ad, event, events, feature
from adloom.operators.features.compiler import compile_feature
from adloom.schemas.attributes import FEATURE_PREFIX, Attributes

PRIOR_CLICKS, PRIOR_IMPRESSIONS = 1, 20
_FEATURE = "baseline_click_rate"


class Baseline:
    """A `Model` with no weights. Its vectors are zero, so an ad's bias alone retrieves it."""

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

    def read(self, request: pa.Table, describe: Describe | None = None) -> RequestScorer:
        return self  # every request is alike to it

    def query(self) -> ExpertQuery:
        return ExpertQuery(np.zeros((2, 1), np.float32), np.zeros(2, np.float32))

    def rank(self, candidates: pa.Table) -> tuple[Floats, Floats]:
        p_click = self._probability(candidates[FEATURE_PREFIX + _FEATURE])
        return p_click, np.full_like(p_click, np.nan)

    def bias(self, rates: pa.Array, bid_types: pa.ChunkedArray) -> Floats:
        """What turns the index's eCPM at the mean click rate into the ad's own. A cpm bid needs nothing."""
        per_click = pc.equal(bid_types, "cpc").to_numpy(zero_copy_only=False)
        lift = self._probability(rates).astype(np.float64) / self.mean_click_rate
        return np.where(per_click, np.log(lift), 0).astype(np.float32)

    def _probability(self, rates: pa.Array | pa.ChunkedArray) -> Floats:
        # Clicks can outnumber impressions where a team sends only clicks.
        values = rates.fill_null(self.mean_click_rate).to_numpy(zero_copy_only=False)
        return np.asarray(np.minimum(values, 1), np.float32)
