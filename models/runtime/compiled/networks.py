"""`TorchNetworks`, compiled."""

import numpy as np
import pyarrow as pa

from adloom.models.interface import Counts, ExpertQuery, Floats, Requests
from adloom.models.runtime.compiled.embedding import EncodedRequests, Vocabulary
from adloom.models.runtime.compiled.ranker import CompiledRanker
from adloom.models.runtime.compiled.retriever import CompiledRetriever
from adloom.models.runtime.networks import TorchNetworks
from adloom.schemas.rows import Rows


class CompiledNetworks:
    def __init__(self, networks: TorchNetworks) -> None:
        self._reader, self._vocabulary = networks.encoder.reader, Vocabulary(networks.encoder)
        self._retriever = CompiledRetriever(networks.retriever)
        self._ranker = CompiledRanker(networks.ranker) if networks.ranker else None

    def embed_ads(self, ads: Rows | pa.Table) -> tuple[Floats, Floats]:
        return self._retriever.embed_ads(self._vocabulary.encode(self._reader.read(ads, "ad")))

    def encode(self, requests: Requests) -> EncodedRequests:
        return self._vocabulary.encode_requests(self._reader.requests(requests))

    def queries(self, requests: EncodedRequests) -> list[ExpertQuery]:
        return self._retriever.queries(requests)

    def logits(self, requests: EncodedRequests, candidates: Rows, counts: Counts) -> Floats:
        if self._ranker is not None:
            return self._ranker(
                requests, self._vocabulary.encode(self._reader.candidates(candidates)), counts
            )
        vectors, biases = (np.split(part, counts.cumsum()[:-1]) for part in self.embed_ads(candidates))
        return np.concatenate(list(map(_mixture, self.queries(requests), vectors, biases)))[:, None]


def _mixture(query: ExpertQuery, vectors: Floats, biases: Floats) -> Floats:
    logits, gates = np.split(np.einsum("ed,nd->en", query.weights, vectors) + query.offsets[:, None], 2)
    shares = np.exp(gates - gates.max(0))
    scores: Floats = (shares * logits).sum(0) / shares.sum(0) + biases
    return scores
