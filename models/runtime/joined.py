"""A model whose retriever and ranker were trained apart, and so each have their own vocabulary."""

from typing import Any

import pyarrow as pa

from adloom.models.interface import Counts, EmbeddingRows, ExpertQuery, Floats, Model, Requests, Retriever
from adloom.models.runtime.trained import TrainedModel
from adloom.schemas.rows import Rows


class JoinedModel:
    """One model's retriever and another's ranker behind the `Model` interface."""

    def __init__(self, version: str, retrieving: Retriever, ranking: TrainedModel) -> None:
        self.version, self.retrieving, self.ranking = version, retrieving, ranking
        self.dim, self.experts, self.live_terms = retrieving.dim, retrieving.experts, retrieving.live_terms
        self.mean_click_rate, self.retriever_key = retrieving.mean_click_rate, retrieving.retriever_key
        self.expert_names = retrieving.expert_names if isinstance(retrieving, TrainedModel) else []
        by_name = {graph["name"]: graph for graph in (*retrieving.features, *ranking.features)}
        self.features: list[dict[str, Any]] = list(by_name.values())

    def warm(self) -> None:
        for half in trained_halves(self):
            half.warm()

    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        return self.retrieving.embed_ads(ads)

    def encode_ads(self, ads: pa.Table) -> EmbeddingRows:
        return self.retrieving.encode_ads(ads)

    def queries(self, requests: Requests) -> list[ExpertQuery]:
        return self.retrieving.queries(requests)

    def rank(self, requests: Requests, candidates: Rows, counts: Counts) -> tuple[Floats, Floats]:
        return self.ranking.rank(requests, candidates, counts)


StoredModel = TrainedModel | JoinedModel


def retrieving_half(model: Model) -> TrainedModel | None:
    """What holds the model's retriever, unless that is the baseline's."""
    half = model.retrieving if isinstance(model, JoinedModel) else model
    return half if isinstance(half, TrainedModel) else None


def ranking_half(model: Model) -> TrainedModel | None:
    """What holds the model's trained ranker, if it has one."""
    half = model.ranking if isinstance(model, JoinedModel) else model
    return half if isinstance(half, TrainedModel) and half.ranker else None


def trained_halves(model: Model) -> list[TrainedModel]:
    """One, where they were trained together."""
    return list(dict.fromkeys(filter(None, (retrieving_half(model), ranking_half(model)))))
