"""The stages of training: fit the retriever, fit the ranker, prune and fine-tune it, calibrate."""

import copy
import logging
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from adloom.models.nn.own import OwnRanker
from adloom.models.nn.pruning import prune
from adloom.models.nn.ranker import BaseRanker, RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.trained import ModelConfig, TrainedModel
from adloom.models.training.fitting import Curve, Fitter, Network, Objective
from adloom.models.training.metrics import Calibration
from adloom.models.training.objectives import Distillation, RankingObjective, RetrievalObjective
from adloom.models.training.sharding import ProcessGroup
from adloom.models.training.spectral import recur_enough, spectral_embeddings
from adloom.offline.training.checkpoints import Checkpoints
from adloom.offline.training.examples import Examples
from adloom.offline.training.labels import Split
from adloom.offline.training.own_module import OwnModule
from adloom.offline.training.rows import Progress
from adloom.offline.training.shards import Shards
from adloom.offline.training.warm_start import inherit
from adloom.schemas.settings.training import FitSettings, TrainingSettings
from adloom.schemas.times import parse_duration

log = logging.getLogger(__name__)

Half = Literal["retriever", "ranker"]

VALIDATION_CLICKS = 8192
VALIDATION_IMPRESSIONS = 200_000
PRUNING_ROWS = 8192
SPECTRAL_ROWS = 100_000
SPECTRAL_SPREAD = 0.15
FINE_TUNING_RATE = 0.2  # of the learning rates


class FitResult(NamedTuple):
    """The models that training gives."""

    model: TrainedModel
    unpruned: TrainedModel | None = None  # the same before pruning, to tell what that cost


@dataclass
class Stages:
    """The stages of one run, which every process runs alike. `base` is the model to start from, if any."""

    settings: TrainingSettings
    examples: Examples
    base: TrainedModel | None
    module: OwnModule | None
    group: ProcessGroup
    checkpoints: Checkpoints
    progress: Progress
    curves: dict[str, Curve] = field(default_factory=dict)

    def run(
        self, features: list[dict[str, Any]], click_rate: float, has_conversions: bool, only: Half | None
    ) -> FitResult:
        encoder, has_impressions = self.examples.encoder, self.examples.impressions[Split.TRAIN].rows > 0
        ranker = self._new_ranker() if has_impressions and only != "retriever" else None
        retriever, clicked_score = (None, 0.0) if only == "ranker" else self._retriever()

        def model(
            ranker: BaseRanker | None, click: Calibration, conversion: Calibration | None
        ) -> TrainedModel:
            program = None
            if self.module and isinstance(ranker, OwnRanker):
                ranker.own = exported = self.module.exported(ranker).to(self.group.device)
                program = exported.program
            config = ModelConfig(
                fields=list(encoder.fields),
                features=features,
                ids=encoder.ids,
                ads=encoder.ads,
                retriever=retriever.settings.model_dump() if retriever else None,
                ranker=ranker.settings.model_dump() if ranker else None,
                mean_click_rate=click_rate,
                click=click,
                conversion=conversion if has_conversions else None,
                program=program,
            )
            return TrainedModel("", config, encoder.to(self.group.device), retriever, ranker)

        if ranker is None:
            # Nothing says how likely a click is, so a typical clicked ad gets `click_rate`.
            shift = math.log(click_rate / (1 - click_rate)) - clicked_score
            return FitResult(model(None, Calibration(shift=shift), None))
        validation = self.examples.impressions[Split.VALIDATION].sample(VALIDATION_IMPRESSIONS)
        objective = RankingObjective(validation, self.settings.keep_negatives)
        with self.module.blamed() if self.module else nullcontext():
            self._fit(
                "ranker", ranker, objective, self.examples.impressions[Split.TRAIN], self.settings.ranker
            )
        dense = model(ranker, *objective.calibrations(ranker))
        if not (self.settings.ranker.prune and isinstance(ranker, RankerNetwork)):
            return FitResult(dense)
        pruned = self._pruned(copy.deepcopy(ranker), Distillation(validation, ranker))
        if pruned is None:
            log.info("training.ranker.prune leaves no layer narrower than it is, so nothing was pruned.")
            return FitResult(dense)
        return FitResult(model(pruned, *objective.calibrations(pruned)), unpruned=dense)

    def _retriever(self) -> tuple[RetrieverNetwork, float]:
        examples, settings = self.examples, self.settings
        torch.manual_seed(settings.seed)
        retriever = RetrieverNetwork(examples.encoder, settings.retriever)
        if self.base and self.base.retriever:
            inherit(retriever, examples.encoder, self.base.retriever, self.base.encoder)
        validation = examples.clicks[Split.VALIDATION].sample(VALIDATION_CLICKS)
        objective = RetrievalObjective(validation, examples.ads, examples.ad_weights, settings.repeat_clicks)
        self._fit("retriever", retriever, objective, examples.clicks[Split.TRAIN], settings.retriever)
        return retriever, objective.mean_clicked_score(retriever)

    def _new_ranker(self) -> BaseRanker:
        encoder, settings = self.examples.encoder, self.settings.ranker
        torch.manual_seed(self.settings.seed)
        ranker: BaseRanker
        if self.module:
            ranker = self.module.ranker(encoder, settings)
            self.module.exported(ranker)  # so that one that cannot be served fails before any training
        else:
            ranker = RankerNetwork(encoder, settings)
        if self.base and self.base.ranker:
            inherit(ranker, encoder, self.base.ranker, self.base.encoder)
        elif ranker.attention is not None:
            rows = self.examples.impressions[Split.TRAIN].sample(SPECTRAL_ROWS)
            shown = rows["ad.ids"][:, 0]
            if recur_enough(shown[rows["clicked"] > 0], encoder.ads):
                together = torch.cat([rows["request.history"], shown.unsqueeze(1)], 1)
                ranker.centre_ads(SPECTRAL_SPREAD * spectral_embeddings(together, encoder.ads, settings.dim))
        return ranker

    def _pruned(self, ranker: RankerNetwork, objective: Distillation) -> RankerNetwork | None:
        settings, shards = self.settings.ranker, self.examples.impressions[Split.TRAIN]
        if not prune(ranker, settings.prune, lambda: objective.logits(ranker, PRUNING_ROWS)):
            return None
        ranker = self.group.broadcast(ranker.cpu())
        gentle = settings.slowed(FINE_TUNING_RATE).model_copy(update={"epochs": 1})
        self._fit("pruned ranker", ranker, objective, shards, gentle)
        del self.curves["pruned ranker"]  # it is meant to stop after one epoch
        return ranker

    def _fit(
        self,
        stage: str,
        network: Network,
        objective: Objective[Network],
        shards: Shards,
        settings: FitSettings,
    ) -> None:
        fitter = Fitter(network, objective, shards, settings, self.settings.seed, self.group)
        if state := self.checkpoints.load(stage):
            fitter.restore(state)
        interval = parse_duration(self.settings.checkpoint_every) / 1000
        due, description = time.monotonic() + interval, f"Training the {stage}"

        def checked() -> None:
            nonlocal due, description
            curve = fitter.curve
            description = (
                f"Training the {stage}, validation loss {curve.losses[-1]:.4f} at epoch {curve.epochs[-1]:g}"
            )
            if self.group.broadcast(time.monotonic() >= due):
                state = fitter.state()
                if self.group.leads:
                    self.checkpoints.save(stage, state)
                due = time.monotonic() + interval

        fitter.run(lambda: self.progress(fitter.step, fitter.steps, description), checked)
        self.curves[stage] = fitter.curve
