"""One pass of a model over one period's rows."""

from collections.abc import Iterator

import pyarrow as pa
import torch
from msgspec.structs import replace

from adloom.models.inputs.encoder import Encoder, Inputs
from adloom.models.nn.layers import EmbeddingNetwork
from adloom.models.nn.own import OwnRanker
from adloom.models.nn.ranker import BaseRanker, RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.fitting import Fitter, Network, Objective, TensorBatch
from adloom.models.training.metrics import Calibration, calibrate
from adloom.models.training.objectives import DelayedObjective, RetrievalObjective
from adloom.models.training.sharding import ProcessGroup
from adloom.offline.training.evaluation import device_of, graphs_of
from adloom.offline.training.examples import floats, negative_weights, popularity, tensors
from adloom.offline.training.following.periods import Period
from adloom.offline.training.following.vocabulary import Newcomers
from adloom.offline.training.labels import Split
from adloom.offline.training.own_module import own_module
from adloom.offline.training.shards import Shards
from adloom.offline.training.warm_start import inherit
from adloom.schemas.settings import Settings
from adloom.schemas.settings.training import FitSettings, RankerSettings

_CALIBRATION_ROWS = 20_000
_LEAST_STEPS = 16  # a short period gets smaller batches
_DELAYED = ("is_new", "pending_then", "pending_now", "conversion_weight")


class Learner:
    """Teaches one model, or one half of a joined one, period after period."""

    def __init__(self, settings: Settings, model: TrainedModel) -> None:
        self._settings, self._training = settings, settings.training
        self._newcomers = Newcomers(settings.training.max_ids)
        self._module = model.ranker and own_module(settings, model.ranker.settings)

    def learnt(self, model: TrainedModel, period: Period) -> TrainedModel:
        """A new model. `model` stays as it is."""
        encoder = self._newcomers.admitted(
            model, (rows.filter(rows["is_new"]) for rows in _tables(model, period))
        )
        pool = _described(encoder, period.ads)
        encoder.meet(period.ads)
        clicks, impressions = self._examples(model, encoder, period)
        torch.manual_seed(period.cut)
        config = replace(model.config, ids=encoder.ids, ads=encoder.ads, retriever_from=None)
        retriever = ranker = None
        if model.retriever:
            retriever = self._inherited(
                RetrieverNetwork(encoder, model.retriever.settings), encoder, model, period
            )
            self._fit(
                retriever,
                RetrievalObjective({}, *pool, self._training.repeat_clicks),
                clicks,
                retriever.settings,
                period,
            )
        if model.ranker:
            ranker = self._inherited(self._ranker(encoder, model.ranker.settings), encoder, model, period)
        if ranker and impressions.rows:
            sample = impressions.sample(_CALIBRATION_ROWS)
            sample = {name: values[sample["is_new"] > 0] for name, values in sample.items()}
            objective = DelayedObjective(sample, config.conversion or Calibration())
            self._fit(ranker, objective, impressions, ranker.settings, period)
            if len(sample["clicked"]):
                logits = objective.logits(ranker)[:, 0].numpy()
                config = replace(config, click=calibrate(logits, sample["clicked"].numpy(), config.click))
        if self._module and isinstance(ranker, OwnRanker):
            ranker.own = exported = self._module.exported(ranker)
            config = replace(config, program=exported.program)
        device = device_of(self._settings)
        return TrainedModel(
            "", config, encoder.to(device), retriever and retriever.to(device), ranker and ranker.to(device)
        )

    def _examples(self, model: TrainedModel, encoder: Encoder, period: Period) -> tuple[Shards, Shards]:
        """The new clicks, which count towards the ads' popularity too, and the impressions."""
        clicks, impressions = (Shards(period.folder / f"{name}-{id(self)}") for name in ("clicks", "shown"))
        counts = (encoder.popularity - encoder.popularity[1:].min()).expm1() * period.kept
        for table in _tables(model, period):
            batch: TensorBatch = tensors(table, encoder) | {name: floats(table[name]) for name in _DELAYED}
            is_click = batch["clicked"] * batch["is_new"] > 0
            counts += torch.bincount(batch["ad.ids"][is_click, 0], minlength=len(counts))
            clicks.add(batch, is_click)
            impressions.add(batch | {"converted": floats(table["has_converted"])}, floats(table["shown"]) > 0)
        encoder.popularity[1:] = popularity(counts[1:])
        return clicks, impressions

    def _ranker(self, encoder: Encoder, settings: RankerSettings) -> BaseRanker:
        return self._module.ranker(encoder, settings) if self._module else RankerNetwork(encoder, settings)

    def _inherited(self, network: Network, encoder: Encoder, model: TrainedModel, period: Period) -> Network:
        old: EmbeddingNetwork | None = model.retriever if network.kind == "retriever" else model.ranker
        assert old
        inherit(network, encoder, old, model.encoder)
        network.squares *= period.kept  # so that an id can still move after a year
        return network

    def _fit(
        self,
        network: Network,
        objective: Objective[Network],
        rows: Shards,
        settings: FitSettings,
        period: Period,
    ) -> None:
        if not rows.rows:
            return
        size = max(min(settings.batch_size, rows.rows // _LEAST_STEPS), min(settings.batch_size, 128))
        rate = settings.learning_rate * self._training.follow.learning_rate_share
        gentle = settings.model_copy(update={"learning_rate": rate})
        group = ProcessGroup(device_of(self._settings))
        Fitter(network, objective, rows, gentle, period.cut % 2**31, group, period.rows_seen).run_once(size)


def _tables(model: TrainedModel, period: Period) -> Iterator[pa.Table]:
    return period.rows.tables(Split.TRAIN, graphs_of([model]))


def _described(encoder: Encoder, ads: pa.Table) -> tuple[Inputs, torch.Tensor]:
    """Note the ads' ids of now. Returns the ads by their embedding row, and how often to draw each."""
    recent = encoder.encode(ads, "ad")
    recent, clicks = recent.take(known := recent.ids[:, 0] > 0), floats(ads["clicks"])[known]
    rows = recent.ids[:, 0].long()
    encoder.known_ads[rows] = recent.ids
    pool = Inputs(
        *(part.new_zeros((encoder.ads + 1, part.shape[1])).index_copy_(0, rows, part) for part in recent)
    )
    return pool, torch.zeros(encoder.ads + 1).index_copy_(0, rows, negative_weights(clicks))
