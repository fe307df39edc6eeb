"""Preprocessing: Arrow columns to embedding rows and dense inputs, as tensor work on the model's device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adloom.models.inputs.columns import Keys, Read
from adloom.models.inputs.fields import SIDES, Field, Side, select, width_of
from adloom.models.inputs.reader import InputReader
from adloom.models.interface import Requests
from adloom.schemas.rows import Rows

BINS = 12
VECTOR_LIMIT = 5


class Inputs(NamedTuple):
    """One side of n rows. Embedding row 0 stands for a missing or unknown id, NaN for a missing float."""

    ids: Tensor
    history: Tensor
    numbers: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, batch: Mapping[str, Tensor], side: Side) -> "Inputs":
        return cls(*(batch[f"{side}.{name}"] for name in cls._fields))

    def named(self, side: Side) -> dict[str, Tensor]:
        return {f"{side}.{name}": part for name, part in zip(self._fields, self, strict=True)}

    def to(self, device: torch.device | str) -> "Inputs":
        return Inputs(*(part.to(device) for part in self))

    def take(self, rows: Tensor | slice) -> "Inputs":
        return Inputs(*(part[rows] for part in self))

    def join(self, other: "Inputs") -> "Inputs":
        return Inputs(*(torch.cat(parts) for parts in zip(self, other, strict=True)))


class Scaler(nn.Module):
    """Centred dense inputs of one side.

    A number becomes a piecewise-linear code over its quantiles and a flag for missing (Gorishniy et al.,
    arXiv:2203.05556), so its scale and outliers do not matter. A vector is standardised.
    """

    left: Tensor
    slope: Tensor
    centre: Tensor
    vector_mean: Tensor
    vector_scale: Tensor

    def __init__(self, numbers: int, vectors: int) -> None:
        super().__init__()
        self.number_width = numbers * (BINS + 1)
        self.vector_width = vectors
        self.width = self.number_width + vectors
        self.register_buffer("left", torch.zeros(numbers, BINS))
        self.register_buffer("slope", torch.zeros(numbers, BINS))
        self.register_buffer("centre", torch.zeros(self.number_width))
        self.register_buffer("vector_mean", torch.zeros(vectors))
        self.register_buffer("vector_scale", torch.zeros(vectors))

    def numbers(self, values: Tensor) -> Tensor:
        values = values.unsqueeze(-1)
        code = ((values - self.left) * self.slope).clamp_(0, 1).nan_to_num_()
        return torch.cat([code, values.isnan()], -1).flatten(-2) - self.centre

    def vectors(self, values: Tensor) -> Tensor:
        return (
            ((values - self.vector_mean) * self.vector_scale)
            .nan_to_num_()
            .clamp_(-VECTOR_LIMIT, VECTOR_LIMIT)
        )

    def dense(self, inputs: Inputs) -> Tensor:
        numbers = self.numbers(inputs.numbers)
        return torch.cat([numbers, self.vectors(inputs.vectors)], -1) if self.vector_width else numbers


class Encoder(nn.Module):
    """What was learnt about the inputs before training: the vocabulary, and each side's scales.

    Ad ids take embedding rows 1 to `ads`. `known_ads` has each one's id fields, so that an ad in a
    user's history brings its attributes with it. `newcomers` has them for the log's other ads.
    `popularity` is the log of each known ad's clicks, centred so that an unknown ad's 0 is typical.
    """

    keys: Tensor
    rows: Tensor
    known_ads: Tensor
    popularity: Tensor
    newcomers: Tensor
    newcomer_keys: Tensor

    def __init__(self, fields: Sequence[Field], ids: int, ads: int) -> None:
        super().__init__()
        self.fields = tuple(fields)
        self.ids, self.ads = ids, ads
        self.reader = InputReader(fields)
        self._scalers = nn.ModuleList(
            Scaler(width_of(select(fields, side, "number")), width_of(select(fields, side, "vector")))
            for side in SIDES
        )
        # Sorted, and with the key 0 for row 0.
        self.register_buffer("keys", torch.zeros(ids + 1, dtype=torch.int64))
        self.register_buffer("rows", torch.zeros(ids + 1, dtype=torch.int32))
        ad_width = width_of(select(fields, "ad", "id"))
        self.register_buffer("known_ads", torch.zeros(ads + 1, ad_width, dtype=torch.int32))
        self.register_buffer("popularity", torch.zeros(ads + 1))
        self.register_buffer("newcomers", self.known_ads[:0], persistent=False)
        self.register_buffer("newcomer_keys", self.keys[:0], persistent=False)

    @classmethod
    def of(cls, fields: Sequence[Field], ads: Keys, others: Keys) -> "Encoder":
        """One that knows these keys, in this order. Its scales and the ads' other ids are still to fill."""
        encoder = cls(fields, len(ads) + len(others), len(ads))
        encoder.keys, order = torch.from_numpy(np.concatenate([[0], ads, others])).sort()
        encoder.rows = order.int()
        encoder.known_ads[:, 0] = torch.arange(len(ads) + 1)
        return encoder

    def scaler(self, side: Side) -> Scaler:
        scaler = self._scalers[SIDES.index(side)]
        assert isinstance(scaler, Scaler)
        return scaler

    def look_up(self, keys: Tensor) -> Tensor:
        place = torch.searchsorted(self.keys, keys.contiguous()).clamp_(max=self.ids)
        return self.rows[place] * (self.keys[place] == keys)

    def meet(self, ads: pa.Table) -> None:
        """For training: let the ads that have no embedding count in histories, as they will in serving."""
        keys = self._tensor(self.reader.read(ads, "ad").keys)
        ids = self.look_up(keys)
        new = (ids[:, 0] == 0) & ids.any(1)
        self.newcomer_keys, order = keys[new, 0].sort()
        self.newcomers = ids[new][order]

    def encode(self, rows: Rows | pa.Table, side: Side) -> Inputs:
        """Histories hold rows of `known_ads`, and past its end those of `newcomers`."""
        keys, floats = map(self._tensor, self.reader.read(rows, side))
        own, listed = keys.tensor_split([width_of(select(self.fields, side, "id"))], 1)
        history = self.look_up(listed)
        if count := len(self.newcomer_keys):
            place = torch.searchsorted(self.newcomer_keys, listed.contiguous()).clamp_(max=count - 1)
            history += (self.ads + 1 + place) * (self.newcomer_keys[place] == listed)
        return self.inputs_of(side, own, history, floats)

    def encode_requests(self, requests: Requests) -> tuple[Inputs, Tensor]:
        """The requests, and the ads that their histories hold rows of. A deleted ad is as training saw it."""
        return self.requests_of(*map(self._tensor, self.read_requests(requests)))

    def read_requests(self, requests: Requests) -> Read:
        """A request's keys are its own, those of the ads in its histories, and then those ads' id fields'."""
        own, listed, described = self.reader.requests(requests)
        shape = len(listed), listed.shape[1] * self.known_ads.shape[1]
        ads = np.zeros(shape, np.int64) if described is None else self.reader.ad_keys(described)[1:]
        return Read(np.concatenate([own.keys, listed, ads.reshape(shape)], 1), own.floats)

    def requests_of(self, keys: Tensor, floats: Tensor) -> tuple[Inputs, Tensor]:
        """The rest of `encode_requests`, in which no shape depends on the data."""
        ids, places = (width_of(select(self.fields, "request", kind)) for kind in ("id", "history"))
        own, listed, described = keys.tensor_split([ids, ids + places], 1)
        described = described.reshape(listed.numel(), self.known_ads.shape[1])
        ads = self.look_up(torch.cat([listed.flatten().unsqueeze(1), described[:, 1:]], 1))
        ads = torch.where(described[:, :1] == 0, self.known_ads[ads[:, 0]], ads)
        history = torch.arange(1, len(ads) + 1, dtype=torch.int32, device=ads.device) * ads.any(1)
        return self.inputs_of("request", own, history.view(listed.shape), floats), F.pad(ads, (0, 0, 1, 0))

    def inputs_of(self, side: Side, keys: Tensor, history: Tensor, floats: Tensor) -> Inputs:
        return Inputs(self.look_up(keys), history, *floats.tensor_split([len(self.scaler(side).left)], 1))

    def _tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, device=self.keys.device)
