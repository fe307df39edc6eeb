"""Training examples: labelled rows as the tensors that each model trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from adloom.models.inputs.encoder import Encoder, Inputs
from adloom.models.inputs.encoder_builder import EncoderBuilder
from adloom.models.inputs.fields import SIDES, Field
from adloom.models.training.fitting import TensorBatch
from adloom.offline.training.labels import Split
from adloom.offline.training.rows import FeatureRows
from adloom.offline.training.shards import Shards
from adloom.operators.features.graph import Graph
from adloom.schemas.settings.training import TrainingSettings


@dataclass
class Examples:
    """Both models' training examples.

    `clicks` train the retriever and `impressions` the ranker. Row i of `ads` has embedding row i.
    """

    encoder: Encoder
    clicks: dict[Split, Shards]
    impressions: dict[Split, Shards]
    ads: Inputs
    ad_weights: Tensor  # how often to draw each ad as a negative


def build_encoder(
    rows: FeatureRows,
    graphs: Sequence[Graph],
    fields: Sequence[Field],
    settings: TrainingSettings,
    base: Encoder | None,
) -> Encoder:
    found = EncoderBuilder(fields, settings.max_ids, settings.seed)
    for table in rows.tables(Split.TRAIN, graphs):
        found.add(table)
    return found.encoder(base)


def encode(
    rows: FeatureRows,
    graphs: Sequence[Graph],
    encoder: Encoder,
    settings: TrainingSettings,
    folder: Path,
    since: int,
) -> Examples:
    """Rows before `since`, which a warm start has learnt already, only describe ads."""
    parts = (Split.TRAIN, Split.VALIDATION)
    clicks = {part: Shards(folder / f"clicks-{part.name}") for part in parts}
    impressions = {part: Shards(folder / f"impressions-{part.name}") for part in parts}
    ads = _AdPool(encoder.ads)
    random = torch.Generator().manual_seed(settings.seed)
    for part in parts:
        for table in rows.tables(part, graphs):
            batch = tensors(table, encoder)
            clicked, shown = batch["clicked"] > 0, floats(table["shown"]) > 0
            wanted = torch.ones_like(shown)
            if part is Split.TRAIN:
                ads.add(Inputs.of(batch, "ad"), clicked)
                wanted = torch.tensor(table["timestamp"].to_numpy() >= since)
                shown &= clicked | (torch.rand(len(table), generator=random) < settings.keep_negatives)
            impressions[part].add(batch, wanted & shown)
            clicks[part].add({n: v for n, v in batch.items() if not n.startswith("pair.")}, wanted & clicked)
    assert ads.latest is not None
    encoder.known_ads[:, 1:] = ads.latest.ids[:, 1:]
    encoder.popularity[1:] = popularity(ads.clicks[1:])
    weights = negative_weights(ads.clicks) * (ads.latest.ids[:, 0] > 0)
    return Examples(encoder, clicks, impressions, ads.latest, weights)


class _AdPool:
    """Each known ad's latest inputs, and its clicks."""

    def __init__(self, ads: int) -> None:
        self.latest: Inputs | None = None
        self.clicks = torch.zeros(ads + 1)

    def add(self, ads: Inputs, clicked: Tensor) -> None:
        size, rows = len(self.clicks), ads.ids[:, 0].long()
        if self.latest is None:
            self.latest = Inputs(*(part.new_zeros((size, part.shape[1])) for part in ads))
        distinct, from_end = np.unique(rows.numpy()[::-1], return_index=True)
        last = torch.from_numpy(len(rows) - 1 - from_end[distinct > 0])
        for held, part in zip(self.latest, ads, strict=True):
            held[rows[last]] = part[last]
        self.clicks += torch.bincount(rows[clicked], minlength=size)


def popularity(clicks: Tensor) -> Tensor:
    logs = clicks.log1p()
    return logs - logs.mean()


def negative_weights(clicks: Tensor) -> Tensor:
    """Between uniform and by popularity, so that both the head and the tail meet negatives."""
    return (clicks + 1).sqrt()


def tensors(table: pa.Table, encoder: Encoder) -> TensorBatch:
    batch = {name: part for side in SIDES for name, part in encoder.encode(table, side).named(side).items()}
    labels = {name: floats(table[name]) for name in ("clicked", "converted")}
    return batch | labels | {"position": torch.tensor(table["position"].fill_null(-1).to_numpy()).long()}


def floats(column: pa.ChunkedArray) -> Tensor:
    return torch.tensor(column.cast(pa.float32()).to_numpy())
