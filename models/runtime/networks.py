"""A model's networks as torch runs them, which is the reference for `compiled` and `gpu`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from adloom.models.inputs.encoder import Encoder, Inputs
from adloom.models.interface import Counts, EmbeddingRows, ExpertQuery, Floats, Requests
from adloom.models.nn.ranker import BaseRanker
from adloom.models.nn.retriever import RetrieverNetwork, score_all, score_pairs
from adloom.schemas.rows import Rows

# Ads are embedded in blocks of one size: a matrix product may round differently at another.
_AD_BLOCK = 256


@dataclass(frozen=True)
class TorchNetworks:
    encoder: Encoder
    retriever: RetrieverNetwork | None
    ranker: BaseRanker | None

    @torch.inference_mode()
    def embed_ads(self, ads: Rows | pa.Table) -> tuple[Floats, Floats]:
        assert self.retriever
        count = len(ads)
        inputs = self.encoder.encode(ads, "ad")
        padded = Inputs(*(F.pad(part, (0, 0, 0, _AD_BLOCK - count % _AD_BLOCK)) for part in inputs))
        starts = range(0, max(count, 1), _AD_BLOCK)
        blocks = [self.retriever.embed_ads(padded.take(slice(start, start + _AD_BLOCK))) for start in starts]
        vectors, biases = (torch.cat(parts)[:count] for parts in zip(*blocks, strict=True))
        return _floats(vectors), _floats(biases)

    def encode_ads(self, ads: pa.Table) -> EmbeddingRows:
        """None are kept, since torch looks ids up on its own device."""
        return np.zeros((len(ads), 0), np.int32)

    def encode(self, requests: Requests) -> tuple[Inputs, Tensor]:
        return self.encoder.encode_requests(requests)

    @torch.inference_mode()
    def queries(self, requests: tuple[Inputs, Tensor]) -> list[ExpertQuery]:
        assert self.retriever
        asked, history_ads = requests
        each = (self.retriever.encode_requests(one, history_ads) for one in _parts(asked, 1))
        return [ExpertQuery(_floats(weights[0]), _floats(offsets[0])) for weights, offsets in each]

    @torch.inference_mode()
    def logits(self, requests: tuple[Inputs, Tensor], candidates: Rows, counts: Counts) -> Floats:
        """Of a click and of a conversion. With no ranker, the retriever's score stands for a click's."""
        asked, history_ads = requests
        ads, pairs = self.encoder.encode(candidates, "ad"), self.encoder.encode(candidates, "pair")
        if (counts == 1).all():  # as an evaluation asks
            return _floats(self._logits(asked, ads, pairs, history_ads))
        sizes = counts.tolist()
        each = zip(_parts(asked, 1), _parts(ads, sizes), _parts(pairs, sizes), strict=True)
        return _floats(torch.cat([self._logits(*one, history_ads) for one in each if len(one[1].ids)]))

    def _logits(self, asked: Inputs, ads: Inputs, pairs: Inputs, history_ads: Tensor) -> Tensor:
        if self.ranker is not None:
            logits: Tensor = self.ranker(asked, ads, pairs, history_ads=history_ads)
            return logits
        assert self.retriever
        queries, vectors = self.retriever.encode_requests(asked, history_ads), self.retriever.embed_ads(ads)
        return (
            score_all(queries, vectors).T
            if len(asked.ids) == 1
            else score_pairs(queries, vectors)[0][:, None]
        )


def _parts(inputs: Inputs, sizes: int | list[int]) -> list[Inputs]:
    """Requests go one at a time, since a matrix product may round differently in another batch."""
    return [Inputs(*part) for part in zip(*(torch.split(each, sizes) for each in inputs), strict=True)]


def _floats(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.cpu().numpy())
