"""One model's scores on the test rows: its probabilities, and where it puts the clicked ads."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from adloom.models.interface import Describe, Model, Requests
from adloom.models.live import live_bias
from adloom.models.nn.retriever import AdVectors, score_all, score_pairs
from adloom.models.runtime.joined import retrieving_half
from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.metrics import Array, RankingMetrics, ranking_metrics
from adloom.offline.training.moments import TRENDING, Moments
from adloom.operators.baseline import Baseline
from adloom.operators.live_bias import live_graphs
from adloom.operators.tables.keys import KeyTable
from adloom.schemas.rows import ArrowRows, Rows

CUTOFFS = (10, 50, 200)

_SCORES_AT_ONCE = 500_000
_ROWS_AT_ONCE = 1024

# From some clicks' rows, their ads' places in the catalogue and their moments to every ad's score for each.
Scorer = Callable[[pa.Table, Tensor, Tensor], Tensor]


class RetrievalMetrics(msgspec.Struct, frozen=True):
    """Retrieval quality. `recall[k]` is the share of clicks whose ad is in the top k of its moment's ads.

    `ads` is their mean number.
    """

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


class RankedRows(NamedTuple):
    """What a ranker predicted for each impression, and what happened."""

    p_click: Array
    clicked: Array
    p_conversion: Array
    converted: Array  # NaN where that is not known
    is_new_ad: Array


_NO_ROWS = np.empty((0, len(RankedRows._fields)), np.float32)


class Evaluator:
    """An evaluator on `ads` as `Labels.ads` gives them, at the `moments` of the rows' clicks."""

    def __init__(self, ads: pa.Table, moments: Moments) -> None:
        self._ads, self.moments = ads, moments
        self._slots = KeyTable()
        self._slots.insert(ads["ad_id"])  # each ad's slot is its row
        self._is_new = ads["rows"].to_numpy() == 0
        self._absent = torch.from_numpy(~moments.present)

    def popularity(self, tables: Iterable[pa.Table]) -> Scores:
        clicks = np.broadcast_to(self._ads["clicks"].to_numpy(), self.moments.present.shape)
        return self._evaluate(tables, None, _fixed(clicks))

    def trending(self, tables: Iterable[pa.Table], window: str) -> Scores:
        """The most clicked within the window. Ties go to the more popular."""
        ever = self._ads["clicks"].to_numpy()
        return self._evaluate(
            tables, None, _fixed(self.moments.values[TRENDING[window].id] + ever / (ever.max() + 1))
        )

    @torch.inference_mode()
    def model(self, model: Model, tables: Iterable[pa.Table], predictions: RankedRows | None) -> Scores:
        """`predictions` are its ranker's for the same rows, if it has one."""
        if (retriever := retrieving_half(model)) is None:
            return self._evaluate(tables, predictions, _fixed(self.moments.values[Baseline().graph.id]))
        experts = self.experts(retriever)
        scores = self._evaluate(tables, predictions, experts)
        return msgspec.structs.replace(scores, gate_shares=experts.shares())

    def experts(self, model: TrainedModel) -> "Experts":
        return Experts(model, self._ads, self._describe, self.moments)

    def predictions(self, model: Model, tables: Iterable[pa.Table]) -> RankedRows:
        shown = (table.filter(table["shown"]) for table in tables)
        parts = (rows.slice(at, _ROWS_AT_ONCE) for rows in shown for at in range(0, len(rows), _ROWS_AT_ONCE))
        return RankedRows(*np.concatenate([_NO_ROWS, *(self._predict(model, rows) for rows in parts)]).T)

    def clicks(self, tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, Tensor, Tensor]]:
        """A `Scorer`'s arguments for the clicks that have a moment, some at a time."""
        size, left = max(_SCORES_AT_ONCE // len(self._ads), 16), self.moments.of_click
        for table in tables:
            clicks = table.filter(table["clicked"])
            own, left = np.split(left, [len(clicks)])
            clicks, moments = clicks.filter(own >= 0), torch.from_numpy(own[own >= 0])
            for start in range(0, len(clicks), size):
                rows = clicks.slice(start, size)
                yield rows, torch.from_numpy(self._places(rows["ad_id"])), moments[start : start + size]

    def _evaluate(self, tables: Iterable[pa.Table], predictions: RankedRows | None, scorer: Scorer) -> Scores:
        p_click, clicked, p_conversion, converted, new_row = predictions or _NO_ROWS.T
        ranks = (self._rank(scorer, *each) for each in self.clicks(tables))
        rank, ads, new_click = np.concatenate([np.empty((0, 3)), *ranks]).T
        known, new, on_new = np.isfinite(converted + p_conversion), new_row > 0, new_click > 0
        return Scores(
            ranking=_ranking(p_click, clicked),
            retrieval=self._retrieval(rank, ads),
            conversion=_ranking(p_conversion[known], converted[known]),
            new_ads=Slice(_ranking(p_click[new], clicked[new]), self._retrieval(rank[on_new], ads[on_new])),
            gate_shares={},
        )

    def _predict(self, model: Model, rows: pa.Table) -> Array:
        pairs, counts = ArrowRows(rows), np.ones(len(rows), np.int64)
        p_click, p_conversion = model.rank(Requests(pairs, self._describe), pairs, counts)
        clicked, converted = (rows[name].cast(pa.float32()).to_numpy() for name in ("clicked", "converted"))
        return np.stack(
            [p_click, clicked, p_conversion, converted, self._is_new[self._places(rows["ad_id"])]], 1
        )

    def _rank(self, scorer: Scorer, clicks: pa.Table, targets: Tensor, moments: Tensor) -> Array:
        """Each clicked ad's place from 0, where ties count half; the number of ads; whether it is new."""
        scores, absent = scorer(clicks, targets, moments).cpu(), self._absent[moments]
        own = scores.gather(1, targets.unsqueeze(1))
        ads = len(self._ads) - absent.scatter_(1, targets.unsqueeze(1), False).sum(1)
        before = clicks["clicked_before"].combine_chunks()
        scores[pc.list_parent_indices(before).to_numpy().copy(), self._places(before.flatten())] = -math.inf
        scores.masked_fill_(absent, -math.inf).scatter_(1, targets.unsqueeze(1), -math.inf)
        rank = (scores.sub_(own).sign_().sum(1) + len(self._ads)) / 2
        return np.stack([rank.numpy(), ads.numpy(), self._is_new[targets.numpy()]], 1)

    def _describe(self, hashes: Array) -> Rows:
        slots = self._slots.lookup_hashes(hashes)
        return ArrowRows(self._ads.take(pa.array(slots, mask=slots < 0)))

    def _places(self, ad_ids: pa.Array | pa.ChunkedArray) -> Array:
        return self._slots.lookup(ad_ids)

    def _retrieval(self, rank: Array, ads: Array) -> RetrievalMetrics:
        if not len(rank):
            return RetrievalMetrics(0, len(self._ads), {}, None)
        recall = {str(k): float((rank < k).mean()) for k in CUTOFFS}
        return RetrievalMetrics(
            len(rank), round(ads.mean()), recall, float(((rank < 10) / np.log2(rank + 2)).mean())
        )


class Experts:
    """The retriever as a `Scorer`, which notes the gate's weights as it goes."""

    def __init__(self, model: TrainedModel, ads: pa.Table, describe: Describe, moments: Moments) -> None:
        assert model.retriever
        self._model, self._network, self._describe = model, model.retriever, describe
        self.ads = AdVectors(
            *(torch.from_numpy(part).to(self._network.table.device) for part in model.embed_ads(ads))
        )
        self._shares, self._live = torch.zeros(model.experts), None
        if terms := model.live_terms:
            values = [moments.values[graph.id] for graph in live_graphs(model)]
            self._live = torch.from_numpy(live_bias(terms, values))

    def __call__(self, clicks: pa.Table, targets: Tensor, moments: Tensor) -> Tensor:
        requests = self._model.reference.encode(Requests(ArrowRows(clicks), self._describe))
        queries = self._network.encode_requests(*requests)
        clicked = AdVectors(self.ads.vectors[targets], self.ads.biases[targets])
        self._shares += score_pairs(queries, clicked)[1].sum(0).cpu()
        scores = score_all(queries, self.ads).cpu()
        return scores if self._live is None else scores + self._live[moments]

    def shares(self) -> dict[str, float]:
        shares = (self._shares / self._shares.sum().clamp(min=1)).tolist()
        return {f"{i + 1} {name}": shares[i] for i, name in enumerate(self._model.expert_names)}


def _fixed(scores_by_moment: Array) -> Scorer:
    table = torch.tensor(scores_by_moment, dtype=torch.float32).nan_to_num_()
    return lambda clicks, targets, moments: table[moments]


def _ranking(probabilities: Array, labels: Array) -> RankingMetrics | None:
    return ranking_metrics(probabilities, labels) if len(labels) else None
