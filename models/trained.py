"""A trained model as serving uses it, and its stored form: safetensors plus JSON."""

import math
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adloom.models.encoder import Encoder, Inputs
from adloom.models.fields import Field
from adloom.models.fitting import Network
from adloom.models.interface import ExpertQuery, Floats
from adloom.models.metrics import Calibration
from adloom.models.pruning import resize_to
from adloom.models.ranker import Ranker
from adloom.models.retriever import Retriever, score_all
from adloom.schemas.settings.training import RankerSettings, RetrieverSettings

# Ads are embedded in blocks of one size: a matrix product may round differently at another.
_AD_BLOCK = 256


class Blueprint(msgspec.Struct, frozen=True):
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


class TrainedModel:
    """The retriever and the ranker behind the `Model` interface. Safe to call from several threads."""

    def __init__(
        self,
        version: str,
        blueprint: Blueprint,
        encoder: Encoder,
        retriever: Retriever,
        ranker: Ranker | None,
    ) -> None:
        self.version, self.blueprint = version, blueprint
        self.encoder, self.retriever, self.ranker = encoder, retriever.eval(), ranker and ranker.eval()
        self.dim, self.experts = retriever.settings.dim, retriever.settings.experts
        self.mean_click_rate, self.features = blueprint.mean_click_rate, blueprint.features
        self.expert_names = retriever.expert_names

    @classmethod
    def from_bytes(cls, version: str, blueprint: Blueprint, data: bytes, device: str) -> "TrainedModel":
        tensors = safetensors.torch.load(data)
        encoder = _filled(Encoder(blueprint.fields, blueprint.ids, blueprint.ads), tensors, "encoder.")
        retriever = Retriever(encoder, RetrieverSettings(**blueprint.retriever))
        ranker = Ranker(encoder, RankerSettings(**blueprint.ranker)) if blueprint.ranker else None
        _filled(retriever, tensors, "retriever.").to(device)
        if ranker is not None:
            _filled(ranker, tensors, "ranker.").to(device)
        return cls(version, blueprint, encoder.to(device), retriever, ranker)

    def to_bytes(self) -> bytes:
        parts = {"encoder": self.encoder, "retriever": self.retriever, "ranker": self.ranker}
        tensors = nn.ModuleDict({name: part for name, part in parts.items() if part}).state_dict()
        # Cloned, because the parts share the encoder's scales.
        return safetensors.torch.save({name: t.cpu().contiguous().clone() for name, t in tensors.items()})

    @torch.inference_mode()
    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        count = ads.num_rows
        inputs = self.encoder.encode(ads, "ad")
        padded = Inputs(*(F.pad(part, (0, 0, 0, _AD_BLOCK - count % _AD_BLOCK)) for part in inputs))
        starts = range(0, max(count, 1), _AD_BLOCK)
        blocks = [self.retriever.embed_ads(padded.take(slice(start, start + _AD_BLOCK))) for start in starts]
        vectors, biases = (torch.cat(parts)[:count] for parts in zip(*blocks, strict=True))
        return _floats(vectors), _floats(biases)

    @torch.inference_mode()
    def encode_request(self, request: pa.Table) -> ExpertQuery:
        weights, offsets = self.retriever.encode_requests(self.encoder.encode(request, "request"))
        return ExpertQuery(_floats(weights[0]), _floats(offsets[0]))

    @torch.inference_mode()
    def rank(self, request: pa.Table, candidates: pa.Table) -> tuple[Floats, Floats]:
        """One request row scores all the candidates; as many request rows as candidates score in pairs."""
        if not candidates.num_rows:
            return np.empty(0, np.float32), np.empty(0, np.float32)
        asked, ads = self.encoder.encode(request, "request"), self.encoder.encode(candidates, "ad")
        if self.ranker is None:
            clicks = conversions = score_all(*self.retriever(asked, ads))[0]
        else:
            clicks, conversions = self.ranker(asked, ads, self.encoder.encode(candidates, "pair")).unbind(1)
        return _probability(clicks, self.blueprint.click), _probability(
            conversions, self.blueprint.conversion
        )


def _filled(module: Network, tensors: dict[str, Tensor], prefix: str) -> Network:
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    resize_to(module, own)
    module.load_state_dict(own)
    return module


def _probability(logits: Tensor, calibration: Calibration | None) -> Floats:
    if calibration is None:
        return np.full(len(logits), math.nan, np.float32)
    return _floats((logits * calibration.scale + calibration.shift).sigmoid())


def _floats(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.cpu().numpy())
