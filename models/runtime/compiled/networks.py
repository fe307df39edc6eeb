"""`TorchNetworks`, compiled."""

import numpy as np
import pyarrow as pa

from adloom.models.interface import Counts, EmbeddingRows, ExpertQuery, Floats, Requests
from adloom.models.runtime.compiled.embedding import Encoded, EncodedRequests, Vocabulary
from adloom.models.runtime.compiled.ranker import CompiledRanker
from adloom.models.runtime.compiled.retriever import CompiledRetriever
from adloom.models.runtime.networks import TorchNetworks
from adloom.schemas.rows import Rows


class CompiledNetworks:
    def __init__(self, networks: TorchNetworks, key: object = None) -> None:
        """An index keeps `encode_ads` under `key`."""
        self._reader, self._vocabulary = networks.encoder.reader, Vocabulary(networks.encoder)
        self._key = key
        self._retriever = CompiledRetriever(networks.retriever) if networks.retriever else None
        self._ranker = CompiledRanker(networks.ranker) if networks.ranker else None

    def embed_ads(self, ads: Rows | pa.Table) -> tuple[Floats, Floats]:
        assert self._retriever
        return self._retriever.embed_ads(self._vocabulary.encode(self._reader.read(ads, "ad")))

    def encode_ads(self, ads: Rows | pa.Table) -> EmbeddingRows:
        kept = ads.encoded_by(self._key) if isinstance(ads, Rows) else None
        return self._vocabulary.look_up(self._reader.ad_keys(ads)) if kept is None else kept

    def encode(self, requests: Requests) -> EncodedRequests:
        own, listed, described = self._reader.requests(requests)
        ads = None if described is None else self.encode_ads(described)
        return self._vocabulary.encode_requests(own, listed, ads)

    def queries(self, requests: EncodedRequests) -> list[ExpertQuery]:
        assert self._retriever
        return self._retriever.queries(requests)

    def logits(self, requests: EncodedRequests, candidates: Rows, counts: Counts) -> Floats:
        if self._ranker is not None:
            ids, (keys, floats) = self.encode_ads(candidates), self._reader.candidates(candidates)
            if keys.size:
                ids = np.concatenate([ids, self._vocabulary.look_up(keys)], 1)
            return self._ranker(requests, Encoded(ids, floats), counts)
        vectors, biases = (np.split(part, counts.cumsum()[:-1]) for part in self.embed_ads(candidates))
        return np.concatenate(list(map(_mixture, self.queries(requests), vectors, biases)))[:, None]


def _mixture(query: ExpertQuery, vectors: Floats, biases: Floats) -> Floats:
    logits, gates = np.split(np.einsum("ed,nd->en", query.weights, vectors) + query.offsets[:, None], 2)
    shares = np.exp(gates - gates.max(0))
    scores: Floats = (shares * logits).sum(0) / shares.sum(0) + biases
    return scores
