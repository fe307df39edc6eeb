"""A model's networks as torch runs them: on a GPU, and as the reference for `compiled`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from adloom.models.inputs.encoder import Encoder, Inputs
from adloom.models.interface import Describe, ExpertQuery, Floats
from adloom.models.nn.ranker import Ranker
from adloom.models.nn.retriever import Retriever, score_all

# Ads are embedded in blocks of one size: a matrix product may round differently at another.
_AD_BLOCK = 256


@dataclass(frozen=True)
class TorchNetworks:
    encoder: Encoder
    retriever: Retriever
    ranker: Ranker | None

    @torch.inference_mode()
    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        count = ads.num_rows
        inputs = self.encoder.encode(ads, "ad")
        padded = Inputs(*(F.pad(part, (0, 0, 0, _AD_BLOCK - count % _AD_BLOCK)) for part in inputs))
        starts = range(0, max(count, 1), _AD_BLOCK)
        blocks = [self.retriever.embed_ads(padded.take(slice(start, start + _AD_BLOCK))) for start in starts]
        vectors, biases = (torch.cat(parts)[:count] for parts in zip(*blocks, strict=True))
        return _floats(vectors), _floats(biases)

    def encode(self, requests: pa.Table, describe: Describe | None) -> tuple[Inputs, Tensor]:
        return self.encoder.encode_requests(requests, describe)

    @torch.inference_mode()
    def query(self, request: tuple[Inputs, Tensor]) -> ExpertQuery:
        weights, offsets = self.retriever.encode_requests(*request)
        return ExpertQuery(_floats(weights[0]), _floats(offsets[0]))

    @torch.inference_mode()
    def logits(self, requests: tuple[Inputs, Tensor], candidates: pa.Table) -> Floats:
        """Of a click and of a conversion. With no ranker, the retriever's score stands for a click's."""
        (asked, history_ads), ads = requests, self.encoder.encode(candidates, "ad")
        if self.ranker is None:
            queries = self.retriever.encode_requests(asked, history_ads)
            return _floats(score_all(queries, self.retriever.embed_ads(ads))[:1].T)
        pairs = self.encoder.encode(candidates, "pair")
        return _floats(self.ranker(asked, ads, pairs, history_ads=history_ads))


def _floats(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.cpu().numpy())
