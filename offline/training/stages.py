"""From examples to a model: fit the retriever, fit the ranker, prune and fine-tune it, calibrate."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch

from adloom.models.fitting import Fitter, Network, Objective
from adloom.models.metrics import Calibration
from adloom.models.objectives import RankingObjective, RetrievalObjective
from adloom.models.pruning import prune
from adloom.models.ranker import Ranker
from adloom.models.retriever import Retriever
from adloom.models.sharding import Team
from adloom.models.trained import Blueprint, TrainedModel
from adloom.models.warm_start import inherit
from adloom.offline.training.checkpoints import Checkpoints
from adloom.offline.training.examples import Examples
from adloom.offline.training.labels import Part
from adloom.offline.training.rows import Progress
from adloom.offline.training.shards import Shards
from adloom.schemas.settings.training import FitSettings, TrainingSettings
from adloom.schemas.times import parse_duration

VALIDATION_CLICKS = 8192
VALIDATION_IMPRESSIONS = 200_000
PRUNING_ROWS = 8192
FINE_TUNING_RATE = 0.2  # of the learning rate


@dataclass
class Stages:
    """Every process of a team runs these alike. `base` is the model to start from, if any."""

    settings: TrainingSettings
    examples: Examples
    base: TrainedModel | None
    team: Team
    checkpoints: Checkpoints
    progress: Progress

    def run(self, features: list[dict[str, Any]], click_rate: float, has_conversions: bool) -> TrainedModel:
        encoder = self.examples.encoder
        retriever, clicked_score = self._retriever()
        ranker, conversion = None, None
        # With no impressions nothing says how likely a click is; a typical clicked ad gets `click_rate`.
        click = Calibration(shift=math.log(click_rate / (1 - click_rate)) - clicked_score)
        if self.examples.impressions[Part.TRAIN].rows:
            ranker, click, conversion = self._ranker()
        blueprint = Blueprint(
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
        return TrainedModel("unsaved", blueprint, encoder.to(self.team.device), retriever, ranker)

    def _retriever(self) -> tuple[Retriever, float]:
        examples, settings = self.examples, self.settings
        torch.manual_seed(settings.seed)
        retriever = Retriever(examples.encoder, settings.retriever)
        if self.base:
            inherit(retriever, examples.encoder, self.base.retriever, self.base.encoder)
        validation = examples.clicks[Part.VALIDATION].sample(VALIDATION_CLICKS)
        objective = RetrievalObjective(validation, examples.ads, examples.ad_weights, settings.repeat_clicks)
        self._fit("retriever", retriever, objective, examples.clicks[Part.TRAIN], settings.retriever)
        return retriever, objective.mean_clicked_score(retriever)

    def _ranker(self) -> tuple[Ranker, Calibration, Calibration]:
        examples, settings = self.examples, self.settings.ranker
        torch.manual_seed(self.settings.seed)
        ranker = Ranker(examples.encoder, settings)
        if self.base and self.base.ranker:
            inherit(ranker, examples.encoder, self.base.ranker, self.base.encoder)
        shards = examples.impressions[Part.TRAIN]
        validation = examples.impressions[Part.VALIDATION].sample(VALIDATION_IMPRESSIONS)
        objective = RankingObjective(validation, self.settings.keep_negatives)
        self._fit("ranker", ranker, objective, shards, settings)
        if settings.prune:
            prune(ranker, settings.prune, settings.hidden, lambda: objective.logits(ranker, PRUNING_ROWS))
            ranker = self.team.share(ranker.cpu())
            gentle = {"epochs": 1, "learning_rate": settings.learning_rate * FINE_TUNING_RATE}
            self._fit("pruned ranker", ranker, objective, shards, settings.model_copy(update=gentle))
        return ranker, *objective.calibrations(ranker)

    def _fit(
        self,
        stage: str,
        network: Network,
        objective: Objective[Network],
        shards: Shards,
        settings: FitSettings,
    ) -> None:
        fitter = Fitter(network, objective, shards, settings, self.settings.seed, self.team)
        if state := self.checkpoints.load(stage):
            fitter.restore(state)
        interval = parse_duration(self.settings.checkpoint_every) / 1000
        due = time.monotonic() + interval

        def checkpoint() -> None:
            nonlocal due
            if self.team.share(time.monotonic() >= due):
                state = fitter.state()
                if self.team.leads:
                    self.checkpoints.save(stage, state)
                due = time.monotonic() + interval

        fitter.run(lambda: self.progress(fitter.step, fitter.steps, f"Training the {stage}"), checkpoint)
