"""A trained model as serving uses it, and its stored form: safetensors plus JSON."""

import math
from functools import cached_property
from typing import Any, Protocol

import msgspec
import numpy as np
import pyarrow as pa
import safetensors.torch
from torch import Tensor, nn

from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.fields import AD_IDS, Field
from adloom.models.interface import Counts, EmbeddingRows, ExpertQuery, Floats, Requests
from adloom.models.nn.pruning import resize_to
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.compiled.networks import CompiledNetworks
from adloom.models.runtime.networks import TorchNetworks
from adloom.models.training.fitting import Network
from adloom.models.training.metrics import Calibration
from adloom.schemas.rows import ArrowRows, Rows
from adloom.schemas.settings.training import RankerSettings, RetrieverSettings

_LARGEST_EXPONENT = 80  # that a float32 can hold


class ModelConfig(msgspec.Struct, frozen=True):
    """Everything about a model but its tensors. `ranker` is None where the log had no impressions."""

    fields: list[Field]
    features: list[dict[str, Any]]
    ids: int
    ads: int
    retriever: dict[str, Any]
    ranker: dict[str, Any] | None
    mean_click_rate: float
    click: Calibration
    conversion: Calibration | None


class Networks(Protocol):
    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]: ...

    def encode_ads(self, ads: pa.Table) -> EmbeddingRows: ...

    def encode(self, requests: Requests) -> Any: ...

    def queries(self, requests: Any) -> list[ExpertQuery]: ...

    def logits(self, requests: Any, candidates: Rows, counts: Counts) -> Floats: ...


class TrainedModel:
    """The retriever and the ranker behind the `Model` interface. Safe to call from several threads."""

    def __init__(
        self,
        version: str,
        config: ModelConfig,
        encoder: Encoder,
        retriever: RetrieverNetwork,
        ranker: RankerNetwork | None,
    ) -> None:
        self.version, self.config = version, config
        self.encoder, self.retriever, self.ranker = encoder, retriever.eval(), ranker and ranker.eval()
        self.reference = TorchNetworks(encoder, retriever, ranker)
        self.dim, self.experts = retriever.settings.dim, retriever.settings.experts
        self.mean_click_rate, self.features = config.mean_click_rate, config.features
        self.expert_names = retriever.expert_names
        heads = config.click, config.conversion or Calibration(shift=math.nan)
        self._scales = np.array([[head.scale] for head in heads], np.float32)
        self._shifts = np.array([[head.shift] for head in heads], np.float32)

    @classmethod
    def from_bytes(cls, version: str, config: ModelConfig, data: bytes, device: str) -> "TrainedModel":
        tensors = safetensors.torch.load(data)
        encoder = _filled(Encoder(config.fields, config.ids, config.ads), tensors, "encoder.")
        retriever = RetrieverNetwork(encoder, RetrieverSettings(**config.retriever))
        ranker = RankerNetwork(encoder, RankerSettings(**config.ranker)) if config.ranker else None
        _filled(retriever, tensors, "retriever.").to(device)
        if ranker is not None:
            _filled(ranker, tensors, "ranker.").to(device)
        return cls(version, config, encoder.to(device), retriever, ranker)

    def to_bytes(self) -> bytes:
        parts = {"encoder": self.encoder, "retriever": self.retriever, "ranker": self.ranker}
        tensors = nn.ModuleDict({name: part for name, part in parts.items() if part}).state_dict()
        # Cloned, because the parts share the encoder's scales.
        return safetensors.torch.save({name: t.cpu().contiguous().clone() for name, t in tensors.items()})

    @cached_property
    def networks(self) -> Networks:
        """What serves. On a CPU that is a compiled copy of the weights, made on first use."""
        return CompiledNetworks(self.reference, self) if self.encoder.keys.is_cpu else self.reference

    def warm(self) -> None:
        """Compile or load the kernels, so that no request waits for that."""
        nobody = ArrowRows(pa.table({AD_IDS: [""]}))
        self.rank(Requests(nobody), nobody, np.ones(1, np.int64))

    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        return self.networks.embed_ads(ads)

    def encode_ads(self, ads: pa.Table) -> EmbeddingRows:
        return self.networks.encode_ads(ads)

    def queries(self, requests: Requests) -> list[ExpertQuery]:
        return self.networks.queries(self._encoded(requests))

    def rank(self, requests: Requests, candidates: Rows, counts: Counts) -> tuple[Floats, Floats]:
        if not len(candidates):
            return np.empty(0, np.float32), np.empty(0, np.float32)
        logits = self.networks.logits(self._encoded(requests), candidates, counts)
        p_click, p_conversion = self.calibrated(logits)
        return p_click, p_conversion

    def calibrated(self, logits_n2: Floats) -> Floats:
        """Both heads' probabilities, [2, n]. That of a head which was not trained is NaN."""
        logits = np.ascontiguousarray(logits_n2.T) * self._scales + self._shifts
        odds = np.exp(np.minimum(logits, _LARGEST_EXPONENT))
        probabilities: Floats = odds / (1 + odds)
        return probabilities

    def _encoded(self, requests: Requests) -> Any:
        if self not in requests.encoded:
            requests.encoded[self] = self.networks.encode(requests)
        return requests.encoded[self]


def _filled(module: Network, tensors: dict[str, Tensor], prefix: str) -> Network:
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    resize_to(module, own)
    module.load_state_dict(own)
    return module
