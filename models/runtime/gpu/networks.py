"""`TorchNetworks` as two graphs, from the hashes of ids to queries and to logits.

Each has one shape, which short batches are padded to. cuBLAS picks its kernel, and so its rounding, by the
shape, and no request's result may depend on its batch.
"""

from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from adloom.models.inputs.columns import Read
from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.fields import AD_IDS
from adloom.models.interface import MAX_BATCH, Counts, EmbeddingRows, ExpertQuery, Floats, Requests
from adloom.models.nn.exported import Exported
from adloom.models.nn.ranker import BaseRanker
from adloom.models.nn.retriever import RetrieverNetwork, UserVectors, score_pairs
from adloom.models.runtime.gpu.graphs import DeviceGraph, Download
from adloom.models.runtime.gpu.queries import device_queries
from adloom.models.runtime.gpu.static import static_copy
from adloom.models.runtime.networks import TorchNetworks
from adloom.schemas.rows import ArrowRows, Rows

PAGE = 256  # candidates; a request with more counts as several

_NOBODY = ArrowRows(pa.table({AD_IDS: [""]}))


class RecordedNetworks:
    def __init__(self, networks: TorchNetworks) -> None:
        self._networks, self._encoder = networks, networks.encoder
        # TF32 keeps three digits. It is cuDNN's default, and NVIDIA's images turn it on for cuBLAS too.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False

    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        return self._networks.embed_ads(ads)

    def encode_ads(self, ads: pa.Table) -> EmbeddingRows:
        return self._networks.encode_ads(ads)

    def encode(self, requests: Requests) -> Read:
        return self._encoder.read_requests(requests)

    def queries(self, requests: Read) -> list[ExpertQuery]:
        count = len(requests.keys)
        parts = [self._towers(*(each[at : at + MAX_BATCH] for each in requests)) for at in _starts(count)]
        return device_queries(torch.cat(parts)[:count])

    def logits(self, requests: Read, candidates: Rows, counts: Counts) -> Floats:
        if len(counts) > 4 * MAX_BATCH and (counts == 1).all():  # as an evaluation asks
            return self._networks.logits(self._encoder.requests_of(*self._sent(requests)), candidates, counts)
        pages = -(-counts // PAGE)
        # Each candidate's row among the pages.
        places = np.arange(len(candidates)) + np.repeat(
            (pages.cumsum() - pages) * PAGE - (counts.cumsum() - counts), counts
        )
        inputs = [each.repeat(pages, 0) for each in requests]
        for column in self._read(candidates):
            paged = np.zeros((pages.sum() * PAGE, column.shape[1]), column.dtype)
            paged[places] = column
            inputs.append(paged.reshape(pages.sum(), PAGE, column.shape[1]))
        parts = [self._ranker(*(each[at : at + MAX_BATCH] for each in inputs)) for at in _starts(pages.sum())]
        logits: Floats = Download(torch.cat(parts)).get()[places]
        return logits

    @cached_property
    def _towers(self) -> DeviceGraph:
        assert self._networks.retriever
        return self._recorded(partial(_queries, self._encoder, static_copy(self._networks.retriever)), [])

    @cached_property
    def _ranker(self) -> DeviceGraph:
        network = self._networks.ranker or self._networks.retriever
        assert network
        paged = [np.zeros((1, PAGE, column.shape[1]), column.dtype) for column in self._read(_NOBODY)]
        capture = all(each.is_static for each in network.modules() if isinstance(each, Exported))
        return self._recorded(partial(_logits, self._encoder, static_copy(network)), paged, capture)

    def _recorded(
        self, function: partial[Tensor], more: list[np.ndarray], capture: bool = True
    ) -> DeviceGraph:
        examples = map(torch.from_numpy, (*self.encode(Requests(_NOBODY)), *more))
        inputs = (((MAX_BATCH, *each.shape[1:]), each.dtype) for each in examples)
        return DeviceGraph(function, self._encoder.keys.device, *inputs, capture=capture)

    def _read(self, candidates: Rows) -> list[np.ndarray]:
        return [column for side in ("ad", "pair") for column in self._encoder.reader.read(candidates, side)]

    def _sent(self, requests: Read) -> list[Tensor]:
        return [torch.as_tensor(each, device=self._encoder.keys.device) for each in requests]


def _starts(count: int) -> range:
    return range(0, max(count, 1), MAX_BATCH)


def _queries(encoder: Encoder, retriever: RetrieverNetwork, keys: Tensor, floats: Tensor) -> Tensor:
    weights, offsets = retriever.encode_requests(*encoder.requests_of(keys, floats))
    return torch.cat([weights, offsets.unsqueeze(2)], 2)


def _logits(
    encoder: Encoder, network: BaseRanker | RetrieverNetwork, keys: Tensor, floats: Tensor, *pages: Tensor
) -> Tensor:
    asked, history_ads = encoder.requests_of(keys, floats)
    ad_keys, ad_floats, pair_keys, pair_floats = (each.flatten(0, 1) for each in pages)
    ads = encoder.inputs_of("ad", ad_keys, ad_keys[:, :0], ad_floats)
    if isinstance(network, RetrieverNetwork):
        queries = (each.repeat_interleave(PAGE, 0) for each in network.encode_requests(asked, history_ads))
        return score_pairs(UserVectors(*queries), network.embed_ads(ads))[0].unsqueeze(1)
    pairs = encoder.inputs_of("pair", pair_keys, pair_keys[:, :0], pair_floats)
    logits: Tensor = network(asked, ads, pairs, history_ads=history_ads)
    return logits
