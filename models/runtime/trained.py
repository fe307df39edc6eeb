"""A trained model as serving uses it, and its stored form: tensors plus JSON."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from torch import Tensor, nn

from adloom.models.inputs.columns import numbers_of
from adloom.models.inputs.encoder import Encoder
from adloom.models.inputs.fields import AD_IDS, Field
from adloom.models.interface import Counts, EmbeddingRows, ExpertQuery, Floats, Requests
from adloom.models.live import LiveTerm, live_bias
from adloom.models.nn.exported import AtenGraph, Exported
from adloom.models.nn.own import OwnRanker
from adloom.models.nn.pruning import resize_to
from adloom.models.nn.ranker import BaseRanker, RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.compiled.networks import CompiledNetworks
from adloom.models.runtime.gpu.networks import RecordedNetworks
from adloom.models.runtime.networks import TorchNetworks
from adloom.models.training.metrics import Calibration
from adloom.schemas.attributes import FEATURE_PREFIX
from adloom.schemas.rows import ArrowRows, Rows
from adloom.schemas.settings.training import RankerSettings, RetrieverSettings

_LARGEST_EXPONENT = 80  # that a float32 can hold


class ModelConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """Everything about a model but its tensors.

    `ranker` is None where the log had no impressions, and either is None in half of a `JoinedModel`.
    `scales` multiply the retriever's score and bias beside its `live_terms`. `retriever_from` is the
    version that a retriever was kept from, and `program` a user's own ranker.
    """

    fields: list[Field]
    features: list[dict[str, Any]]
    ids: int
    ads: int
    retriever: dict[str, Any] | None
    ranker: dict[str, Any] | None
    mean_click_rate: float
    click: Calibration
    conversion: Calibration | None
    live_terms: tuple[LiveTerm, ...] = ()
    scales: tuple[float, float] = (1, 1)
    retriever_from: str | None = None
    program: AtenGraph | None = None


class Networks(Protocol):
    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]: ...

    def encode_ads(self, ads: pa.Table) -> EmbeddingRows: ...

    def encode(self, requests: Requests) -> Any: ...

    def queries(self, requests: Any) -> list[ExpertQuery]: ...

    def logits(self, requests: Any, candidates: Rows, counts: Counts) -> Floats: ...


class TrainedModel:
    """The retriever and the ranker behind the `Model` interface. Safe to call from several threads.

    One that has not been stored has the version "".
    """

    def __init__(
        self,
        version: str,
        config: ModelConfig,
        encoder: Encoder,
        retriever: RetrieverNetwork | None,
        ranker: BaseRanker | None,
    ) -> None:
        self.version, self.config, self.encoder = version, config, encoder
        self.retriever, self.ranker = retriever and retriever.eval(), ranker and ranker.eval()
        self.reference = TorchNetworks(encoder, retriever, ranker)
        self.dim = self.experts = 0
        self.expert_names = retriever.expert_names if retriever else []
        self.retriever_key: object = object()
        if retriever:
            self.dim, self.experts = retriever.settings.dim, retriever.settings.experts
            self.retriever_key = config.retriever_from or version or self.retriever_key
            retriever.score_scale, retriever.bias_scale = config.scales
        self.mean_click_rate, self.features = config.mean_click_rate, config.features
        self.live_terms = config.live_terms
        heads = config.click, config.conversion or Calibration(shift=math.nan)
        self._scales = np.array([[head.scale] for head in heads], np.float32)
        self._shifts = np.array([[head.shift] for head in heads], np.float32)

    @classmethod
    def from_tensors(
        cls, version: str, config: ModelConfig, tensors: Mapping[str, Tensor], device: str
    ) -> "TrainedModel":
        encoder = Encoder(config.fields, config.ids, config.ads)
        _fill(encoder, under("encoder.", tensors))
        retriever = ranker = None
        if config.retriever:
            retriever = RetrieverNetwork(encoder, RetrieverSettings(**config.retriever))
            _fill(retriever, under("retriever.", tensors))
        if config.ranker:
            ranker = _ranker(encoder, RankerSettings(**config.ranker), config.program, tensors)
            _fill(ranker, under("ranker.", tensors))
        networks = retriever and retriever.to(device), ranker and ranker.to(device)
        model = cls(version, config, encoder.to(device), *networks)
        if device != "cpu":
            model.networks = RecordedNetworks(model.reference)
        return model

    def tensors(self) -> dict[str, Tensor]:
        parts = {"encoder": self.encoder, "retriever": self.retriever, "ranker": self.ranker}
        tensors = nn.ModuleDict({name: part for name, part in parts.items() if part}).state_dict()
        # Cloned, because the parts share the encoder's scales.
        return {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}

    def retriever_alone(self) -> "TrainedModel":
        """Without the ranker, and the features that only it reads."""
        live = {term.feature for term in self.live_terms}
        unread = {field.column for field in self.config.fields if field.side == "pair"}
        features = [g for g in self.features if g["name"] in live or FEATURE_PREFIX + g["name"] not in unread]
        source = self.config.retriever_from or self.version or None
        config = replace(self.config, features=features, ranker=None, program=None, retriever_from=source)
        return TrainedModel(self.version, config, self.encoder, self.retriever, None)

    def ranker_alone(self) -> "TrainedModel":
        config = replace(self.config, retriever=None, live_terms=(), scales=(1, 1), retriever_from=None)
        return TrainedModel(self.version, config, self.encoder, None, self.ranker)

    @cached_property
    def networks(self) -> Networks:
        """What serves: on a CPU a compiled copy, made on first use, and on a GPU a stored model's graphs."""
        if self.encoder.keys.is_cpu:
            return CompiledNetworks(self.reference, self.retriever_key)
        return self.reference

    def warm(self) -> None:
        """Make it ready to serve, and no longer fit to learn from. No request then waits for a kernel."""
        if self.ranker:
            self.ranker.centres = None  # as large as its table
        nobody = ArrowRows(pa.table({AD_IDS: [""]}))
        if self.retriever:
            self.queries(Requests(nobody))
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
        if self.ranker is None and (terms := self.live_terms):
            columns = (candidates.words(FEATURE_PREFIX + term.feature) for term in terms)
            logits = logits + live_bias(terms, [numbers_of(each, len(logits)) for each in columns])[:, None]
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


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _ranker(
    encoder: Encoder, settings: RankerSettings, program: AtenGraph | None, tensors: Mapping[str, Tensor]
) -> BaseRanker:
    if program is None:
        return RankerNetwork(encoder, settings)
    return OwnRanker(encoder, settings, lambda *_: Exported(program, under("ranker.own.", tensors)))


def _fill(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    resize_to(module, tensors)
    # Format 1 has no sums of Adagrad.
    module.load_state_dict({name: t for name, t in module.named_buffers() if name == "squares"} | tensors)
