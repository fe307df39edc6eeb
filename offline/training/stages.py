"""The stages of training: fit the retriever, fit the ranker, prune and fine-tune it, calibrate."""

import copy
import logging
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from adloom.models.nn.pruning import prune
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.trained import ModelConfig, TrainedModel
from adloom.models.training.fitting import Fitter, Network, Objective
from adloom.models.training.metrics import Calibration
from adloom.models.training.objectives import Distillation, RankingObjective, RetrievalObjective
from adloom.models.training.sharding import ProcessGroup
from adloom.offline.training.checkpoints import Checkpoints
from adloom.offline.training.examples import Examples
from adloom.offline.training.labels import Split
from adloom.offline.training.rows import Progress
from adloom.offline.training.shards import Shards
from adloom.offline.training.warm_start import inherit
from adloom.schemas.settings.training import FitSettings, TrainingSettings
from adloom.schemas.times import parse_duration

log = logging.getLogger(__name__)

VALIDATION_CLICKS = 8192
VALIDATION_IMPRESSIONS = 200_000
PRUNING_ROWS = 8192
FINE_TUNING_RATE = 0.2  # of the learning rate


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
    group: ProcessGroup
    checkpoints: Checkpoints
    progress: Progress

    def run(self, features: list[dict[str, Any]], click_rate: float, has_conversions: bool) -> FitResult:
        encoder = self.examples.encoder
        retriever, clicked_score = self._retriever()

        def model(
            ranker: RankerNetwork | None, click: Calibration, conversion: Calibration | None
        ) -> TrainedModel:
            config = ModelConfig(
                fields=list(encoder.fields),
                features=features,
                ids=encoder.ids,
                ads=encoder.ads,
                retriever=retriever.settings.model_dump(),
                ranker=ranker.settings.model_dump() if ranker else None,
                mean_click_rate=click_rate,
                click=click,
                conversion=conversion if has_conversions else None,
            )
            return TrainedModel("unsaved", config, encoder.to(self.group.device), retriever, ranker)

        if not self.examples.impressions[Split.TRAIN].rows:
            # Nothing says how likely a click is, so a typical clicked ad gets `click_rate`.
            shift = math.log(click_rate / (1 - click_rate)) - clicked_score
            return FitResult(model(None, Calibration(shift=shift), None))
        validation = self.examples.impressions[Split.VALIDATION].sample(VALIDATION_IMPRESSIONS)
        objective = RankingObjective(validation, self.settings.keep_negatives)
        ranker = self._ranker(objective)
        dense = model(ranker, *objective.calibrations(ranker))
        if not self.settings.ranker.prune:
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
        if self.base:
            inherit(retriever, examples.encoder, self.base.retriever, self.base.encoder)
        validation = examples.clicks[Split.VALIDATION].sample(VALIDATION_CLICKS)
        objective = RetrievalObjective(validation, examples.ads, examples.ad_weights, settings.repeat_clicks)
        self._fit("retriever", retriever, objective, examples.clicks[Split.TRAIN], settings.retriever)
        return retriever, objective.mean_clicked_score(retriever)

    def _ranker(self, objective: RankingObjective) -> RankerNetwork:
        examples, settings = self.examples, self.settings.ranker
        torch.manual_seed(self.settings.seed)
        ranker = RankerNetwork(examples.encoder, settings)
        if self.base and self.base.ranker:
            inherit(ranker, examples.encoder, self.base.ranker, self.base.encoder)
        self._fit("ranker", ranker, objective, examples.impressions[Split.TRAIN], settings)
        return ranker

    def _pruned(self, ranker: RankerNetwork, objective: Distillation) -> RankerNetwork | None:
        settings, shards = self.settings.ranker, self.examples.impressions[Split.TRAIN]
        if not prune(ranker, settings.prune, lambda: objective.logits(ranker, PRUNING_ROWS)):
            return None
        ranker = self.group.broadcast(ranker.cpu())
        gentle = {"epochs": 1, "learning_rate": settings.learning_rate * FINE_TUNING_RATE}
        self._fit("pruned ranker", ranker, objective, shards, settings.model_copy(update=gentle))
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
        due = time.monotonic() + interval

        def checkpoint() -> None:
            nonlocal due
            if self.group.broadcast(time.monotonic() >= due):
                state = fitter.state()
                if self.group.leads:
                    self.checkpoints.save(stage, state)
                due = time.monotonic() + interval

        fitter.run(lambda: self.progress(fitter.step, fitter.steps, f"Training the {stage}"), checkpoint)
