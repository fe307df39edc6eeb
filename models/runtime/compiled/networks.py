"""`TorchNetworks`, compiled."""

import numpy as np
import pyarrow as pa

from adloom.models.interface import Describe, ExpertQuery, Floats
from adloom.models.runtime.compiled.embedding import EncodedRequests, Vocabulary
from adloom.models.runtime.compiled.ranker import CompiledRanker
from adloom.models.runtime.compiled.retriever import CompiledRetriever
from adloom.models.runtime.networks import TorchNetworks


class CompiledNetworks:
    def __init__(self, networks: TorchNetworks) -> None:
        self._reader, self._vocabulary = networks.encoder.reader, Vocabulary(networks.encoder)
        self._retriever = CompiledRetriever(networks.retriever)
        self._ranker = CompiledRanker(networks.ranker) if networks.ranker else None

    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        return self._retriever.embed_ads(self._vocabulary.encode(self._reader.read(ads, "ad")))

    def encode(self, requests: pa.Table, describe: Describe | None) -> EncodedRequests:
        return self._vocabulary.encode_requests(self._reader.requests(requests, describe))

    def query(self, request: EncodedRequests) -> ExpertQuery:
        return self._retriever.query(request)

    def logits(self, requests: EncodedRequests, candidates: pa.Table) -> Floats:
        if self._ranker is None:
            return _mixture(self.query(requests), *self.embed_ads(candidates))[:, None]
        return self._ranker(requests, self._vocabulary.encode(self._reader.candidates(candidates)))


def _mixture(query: ExpertQuery, vectors: Floats, biases: Floats) -> Floats:
    logits, gates = np.split(np.einsum("ed,nd->en", query.weights, vectors) + query.offsets[:, None], 2)
    shares = np.exp(gates - gates.max(0))
    scores: Floats = (shares * logits).sum(0) / shares.sum(0) + biases
    return scores
