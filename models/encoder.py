"""Preprocessing: Arrow columns to embedding rows and dense inputs, as tensor work on the model's device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import pyarrow as pa
import torch
from torch import Tensor, nn

from adloom.models.fields import SIDES, Field, Kind, Side, read_floats, read_keys, seed_of, select, width_of

BINS = 12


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
        return ((values - self.vector_mean) * self.vector_scale).nan_to_num_().clamp_(-5, 5)

    def dense(self, inputs: Inputs) -> Tensor:
        numbers = self.numbers(inputs.numbers)
        return torch.cat([numbers, self.vectors(inputs.vectors)], -1) if self.vector_width else numbers


class Encoder(nn.Module):
    """What was learnt about the inputs before training: the vocabulary, and each side's scales.

    Ad ids take embedding rows 1 to `ads`. `known_ads` has each one's id fields, so that an ad in a
    user's history brings its attributes with it.
    """

    keys: Tensor
    rows: Tensor
    known_ads: Tensor

    def __init__(self, fields: Sequence[Field], ids: int, ads: int) -> None:
        super().__init__()
        self.fields = tuple(fields)
        self.ids, self.ads = ids, ads
        self._seeds = {field.namespace: seed_of(field.namespace) for field in fields if field.has_ids}
        self._by_kind = {side: [select(fields, side, kind) for kind in get_args(Kind)] for side in SIDES}
        self._scalers = nn.ModuleList(
            Scaler(width_of(select(fields, side, "number")), width_of(select(fields, side, "vector")))
            for side in SIDES
        )
        # Sorted, and with the key 0 for row 0.
        self.register_buffer("keys", torch.zeros(ids + 1, dtype=torch.int64))
        self.register_buffer("rows", torch.zeros(ids + 1, dtype=torch.int32))
        ad_width = width_of(select(fields, "ad", "id"))
        self.register_buffer("known_ads", torch.zeros(ads + 1, ad_width, dtype=torch.int32))

    def scaler(self, side: Side) -> Scaler:
        scaler = self._scalers[SIDES.index(side)]
        assert isinstance(scaler, Scaler)
        return scaler

    def look_up(self, keys: Tensor) -> Tensor:
        place = torch.searchsorted(self.keys, keys).clamp_(max=self.ids)
        return self.rows[place] * (self.keys[place] == keys)

    def encode(self, table: pa.Table, side: Side) -> Inputs:
        ids, history, numbers, vectors = self._by_kind[side]
        device = self.keys.device
        keys = torch.as_tensor(read_keys(table, ids + history, self._seeds), device=device)
        floats = torch.as_tensor(read_floats(table, numbers + vectors), device=device)
        return Inputs(
            *self.look_up(keys).tensor_split([width_of(ids)], 1),
            *floats.tensor_split([width_of(numbers)], 1),
        )
