"""One model's scores on the test rows: its probabilities, and where it puts the clicked ads."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from adloom.models.interface import Describe, Model, Requests
from adloom.models.nn.retriever import AdVectors, score_all, score_pairs
from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.metrics import RankingMetrics, ranking_metrics
from adloom.operators.baseline import PRIOR_CLICKS, PRIOR_IMPRESSIONS
from adloom.operators.tables.keys import KeyTable
from adloom.schemas.rows import ArrowRows, Rows

CUTOFFS = (10, 50, 200)

# Recall scores every ad for a click, so a large catalogue is tried on an even sample of the clicks.
_MAX_SCORES = 400_000_000
_MIN_CLICKS = 2000
_SCORES_AT_ONCE = 500_000
_ROWS_AT_ONCE = 1024

Array = npt.NDArray[Any]
# From some clicks' rows and their ads' places in the catalogue to every ad's score for each.
Scorer = Callable[[pa.Table, Tensor], Tensor]


class RetrievalMetrics(msgspec.Struct, frozen=True):
    """Retrieval quality. `recall[k]` is the share of clicks whose ad is in the top k of all `ads`."""

    clicks: int
    ads: int
    recall: dict[str, float]
    ndcg_at_10: float | None


class Slice(msgspec.Struct, frozen=True):
    """The ranking and retrieval metrics of some test rows."""

    ranking: RankingMetrics | None
    retrieval: RetrievalMetrics


class Scores(Slice, frozen=True):
    """A model's metrics on all test rows.

    `new_ads` have no row before the test. `gate_shares` are the experts' mean weights on clicked ads.
    """

    conversion: RankingMetrics | None
    new_ads: Slice
    gate_shares: dict[str, float]


class Evaluator:
    """An evaluator on one catalogue: `ads` as `Labels.ads` gives them, with `clicks` test clicks."""

    def __init__(self, ads: pa.Table, clicks: int) -> None:
        self._ads = ads
        self._slots = KeyTable()
        self._slots.insert(ads["ad_id"])  # each ad's slot is its row
        self._is_new = ads["rows"].to_numpy() == 0
        self._stride = max(math.ceil(clicks / max(_MAX_SCORES // len(ads), _MIN_CLICKS)), 1)

    def popularity(self, tables: Iterable[pa.Table]) -> Scores:
        return self._evaluate(tables, None, _fixed(self._ads["clicks"].to_numpy()))

    @torch.inference_mode()
    def model(self, model: Model, tables: Iterable[pa.Table]) -> Scores:
        if not isinstance(model, TrainedModel):
            clicks, impressions = self._ads["clicks"].to_numpy(), self._ads["impressions"].to_numpy()
            return self._evaluate(
                tables, model, _fixed((clicks + PRIOR_CLICKS) / (impressions + PRIOR_IMPRESSIONS))
            )
        experts = _Experts(model, self._ads, self._describe)
        scores = self._evaluate(tables, model if model.ranker else None, experts)
        return msgspec.structs.replace(scores, gate_shares=experts.shares())

    def _evaluate(self, tables: Iterable[pa.Table], ranker: Model | None, scorer: Scorer) -> Scores:
        predictions, ranks = [np.empty((0, 5), np.float32)], [np.empty((0, 2))]
        for table in tables:
            if ranker is not None:
                predictions += [
                    self._predict(ranker, rows) for rows in _cut(table.filter(table["shown"]), _ROWS_AT_ONCE)
                ]
            clicks = table.filter(table["clicked"])
            clicks = clicks.take(np.arange(0, len(clicks), self._stride))
            ranks += [
                self._rank(scorer, rows) for rows in _cut(clicks, max(_SCORES_AT_ONCE // len(self._ads), 16))
            ]
        p_click, clicked, p_conversion, converted, new_row = np.concatenate(predictions).T
        rank, new_click = np.concatenate(ranks).T
        known, new = np.isfinite(converted + p_conversion), new_row > 0
        return Scores(
            ranking=_ranking(p_click, clicked),
            retrieval=self._retrieval(rank),
            conversion=_ranking(p_conversion[known], converted[known]),
            new_ads=Slice(_ranking(p_click[new], clicked[new]), self._retrieval(rank[new_click > 0])),
            gate_shares={},
        )

    def _predict(self, model: Model, rows: pa.Table) -> Array:
        pairs, counts = ArrowRows(rows), np.ones(len(rows), np.int64)
        p_click, p_conversion = model.rank(Requests(pairs, self._describe), pairs, counts)
        clicked, converted = (rows[name].cast(pa.float32()).to_numpy() for name in ("clicked", "converted"))
        return np.stack(
            [p_click, clicked, p_conversion, converted, self._is_new[self._places(rows["ad_id"])]], 1
        )

    def _rank(self, scorer: Scorer, clicks: pa.Table) -> Array:
        """Each clicked ad's place from 0, where ties count half, and whether the ad is new."""
        targets = torch.from_numpy(self._places(clicks["ad_id"]))
        scores = scorer(clicks, targets).cpu()
        own = scores.gather(1, targets.unsqueeze(1))
        before = clicks["clicked_before"].combine_chunks()
        scores[pc.list_parent_indices(before).to_numpy().copy(), self._places(before.flatten())] = -math.inf
        scores.scatter_(1, targets.unsqueeze(1), -math.inf)
        rank = ((scores - own).sign_().sum(1) + len(self._ads)) / 2
        return np.stack([rank.numpy(), self._is_new[targets.numpy()]], 1)

    def _describe(self, hashes: Array) -> Rows:
        slots = self._slots.lookup_hashes(hashes)
        return ArrowRows(self._ads.take(pa.array(slots, mask=slots < 0)))

    def _places(self, ad_ids: pa.Array | pa.ChunkedArray) -> Array:
        return self._slots.lookup(ad_ids)

    def _retrieval(self, rank: Array) -> RetrievalMetrics:
        if not len(rank):
            return RetrievalMetrics(0, len(self._ads), {}, None)
        recall = {str(k): float((rank < k).mean()) for k in CUTOFFS}
        return RetrievalMetrics(
            len(rank), len(self._ads), recall, float(((rank < 10) / np.log2(rank + 2)).mean())
        )


class _Experts:
    """The retriever as a `Scorer`, which notes the gate's weights as it goes."""

    def __init__(self, model: TrainedModel, ads: pa.Table, describe: Describe) -> None:
        self._model, self._describe = model, describe
        self._ads = AdVectors(
            *(torch.from_numpy(part).to(model.retriever.table.device) for part in model.embed_ads(ads))
        )
        self._shares = torch.zeros(model.experts)

    def __call__(self, clicks: pa.Table, targets: Tensor) -> Tensor:
        requests = self._model.reference.encode(Requests(ArrowRows(clicks), self._describe))
        queries = self._model.retriever.encode_requests(*requests)
        clicked = AdVectors(self._ads.vectors[targets], self._ads.biases[targets])
        self._shares += score_pairs(queries, clicked)[1].sum(0).cpu()
        return score_all(queries, self._ads)

    def shares(self) -> dict[str, float]:
        shares = (self._shares / self._shares.sum().clamp(min=1)).tolist()
        return {f"{i + 1} {name}": shares[i] for i, name in enumerate(self._model.retriever.expert_names)}


def _fixed(scores: Array) -> Scorer:
    row = torch.tensor(scores, dtype=torch.float32)
    return lambda clicks, _: row.repeat(len(clicks), 1)


def _ranking(probabilities: Array, labels: Array) -> RankingMetrics | None:
    return ranking_metrics(probabilities, labels) if len(labels) else None


def _cut(table: pa.Table, rows: int) -> list[pa.Table]:
    return [table.slice(start, rows) for start in range(0, len(table), rows)]
