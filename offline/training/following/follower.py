"""The loop: score a period, learn it, check the new model, release it.

All that it must remember is in the stored models, so it can be killed at any point.
"""

import logging
import os
import time
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from adloom.models.interface import BASELINE, Model
from adloom.models.runtime.joined import JoinedModel, StoredModel, ranking_half, trained_halves
from adloom.models.training.metrics import RankingMetrics
from adloom.offline.training.evaluation import Report, device_of, graphs_of, live_graphs_of, torch_threads
from adloom.offline.training.following import metrics
from adloom.offline.training.following.learning import Learner
from adloom.offline.training.following.periods import Period, Periods
from adloom.offline.training.following.versions import cards_of, head, reason_to_hold, unneeded
from adloom.offline.training.release import as_by_chance, check_inputs, publish_model, regression
from adloom.operators.baseline import Baseline
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.clock import CLOCK_SKEW_MS, now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import count_erasures
from adloom.storage.history import History
from adloom.storage.models import Card, ModelStore, Origin
from adloom.storage.releases import Release, Releases

log = logging.getLogger(__name__)

_POLL_S = (1, 60)  # a tenth of a period, within these


class ModelUpdate(msgspec.Struct, frozen=True):
    """One model that following made. `before` is its parent's quality on the new rows, before it learnt them.

    `reason` says why it was refused, or why one that passed the checks is held.
    """

    version: str
    rows: int
    learnt_until: int
    before: RankingMetrics | None
    outcome: Literal["released", "refused", "held"]
    reason: str | None


def follow(settings: Settings, once: bool = False) -> Iterator[ModelUpdate]:
    """Keep learning from new rows, and release each model that passes the checks.

    With `once` it ends when it has caught up, and raises an error where it would otherwise try again.
    """
    follower = Follower(settings)
    pause = min(max(parse_duration(settings.training.follow.every) / 10_000, _POLL_S[0]), _POLL_S[1])
    update, has_worked = None, False
    while True:
        try:
            update, has_worked = follower.update(), True
        except (AdloomError, OSError) as error:
            if once or not has_worked:
                raise
            update = None
            metrics.failures.inc()
            log.error("This update failed, and will be tried again: %s", error)
        if update:
            yield update
        elif once:
            return
        else:
            time.sleep(pause)


class Follower:
    """Goes on from the live model, or from the latest that has followed from it."""

    def __init__(self, settings: Settings) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError("--follow is one process; run it without torchrun.")
        self._settings, self._storage = settings, Storage(settings)
        self._store, self._releases = ModelStore(self._storage), Releases(self._storage)
        self._stands_on: object = None  # what others can change, after which it must begin again
        self._refusals = 0

    def update(self, newest: int | None = None) -> ModelUpdate | None:
        """Learn the next period, if one has closed. `newest` hides the events that were logged after it."""
        history, release = History(self._storage, self._settings.attributes), self._releases.latest("model")
        newest = min(newest or history.newest_time(), now_ms() + CLOCK_SKEW_MS)
        stood_on, self._stands_on = (
            self._stands_on,
            None,
        )  # so that a failure begins again from what is stored
        self._release, self._erased = release, self._erasures()
        with torch_threads(self._settings.training.threads):
            if stood_on != (imports := history.segments.live(), self._erased, release):
                self._begin(release)
            while True:
                with self._periods.next(self._origin, newest) as period:
                    update = self._learn(period) if period else None
                if update or not self._periods.is_behind(newest):
                    break
        self._stands_on = imports, self._erased, self._release
        return update

    def _erasures(self) -> tuple[int, int]:
        return count_erasures(self._storage), self._store.count_edits()

    def _begin(self, release: Release | None) -> None:
        live = release.body["version"] if release else BASELINE
        if live != BASELINE:
            self._store.card(live)  # says what is wrong with it
        card = _continuable(head(cards_of(self._store), live))
        if mismatch := card.mismatch(self._settings.attributes):
            raise AdloomError(f"{mismatch}; train again and release that.")
        device = device_of(self._settings)
        self._model: StoredModel = self._store.load(card.version, device)
        self._origin, self._live = (
            card.origin,
            self._model if live == card.version else self._load(live, device),
        )
        self._learners = [Learner(self._settings, half) for half in trained_halves(self._model)]
        models = [self._model, self._live]
        self._periods = Periods(self._settings, graphs_of(models), live_graphs_of(models))
        metrics.learnt_until.set((card.origin.fitted_until or 0) / 1000)
        log.info("Following from model %s.", card.version)

    def _load(self, version: str, device: str) -> Model:
        return Baseline() if version == BASELINE else self._store.load(version, device)

    def _learn(self, period: Period) -> ModelUpdate:
        old, origin = self._model, self._origin
        before = period.held_out.before_learning(old) if ranking_half(old) else None
        halves = zip(self._learners, trained_halves(old), strict=True)
        learnt = [learner.learnt(half, origin, period) for learner, half in halves]
        model: StoredModel = learnt[0]
        if isinstance(old, JoinedModel):
            model = JoinedModel("", learnt[0] if learnt[1:] else Baseline(), learnt[-1])
        report = period.held_out.report(model)
        fault = self._fault(model, report, period)
        if self._erasures() != self._erased:
            raise AdloomError("users were erased meanwhile, and the new model might know them.")
        self._origin = Origin(
            origin.settings,
            fitted_until=period.cut,
            test_from=period.cut,
            warm_start=old.version,
            labelled_until=period.until,
            rows=origin.rows,
            delays=period.delays,
            follows=self._live.version,
        )
        report = replace(report, before=before, left_out={}, rows={**report.rows, "train": period.new_rows})
        model.version = self._store.add(model, self._origin, report.stored())
        self._model = model
        update = self._settle(
            ModelUpdate(model.version, period.new_rows, period.cut, before, "refused", fault)
        )
        self._count(update)
        keep_from = now_ms() - parse_duration(self._settings.training.follow.keep)
        for version in unneeded(cards_of(self._store), self._releases, model.version, keep_from):
            self._store.remove(version)
        return update

    def _fault(self, model: Model, report: Report, period: Period) -> str | None:
        """The checks of a release, allowing for chance on so few rows."""
        held_out, live, noise = period.held_out, self._live, 0.0
        if (ranking := report.ranking) and ranking.log_loss and ranking.normalized_entropy:
            gaps = held_out.click_losses(model) - held_out.click_losses(live)
            noise = 2 * float(gaps.std()) / len(gaps) ** 0.5 * ranking.normalized_entropy / ranking.log_loss
        if fault := regression(report, held_out.scores(live), noise):
            return f"it is worse than the live model {live.version} ({fault})"
        figure = as_by_chance(report)
        return figure and f"it does no better than chance ({figure})"

    def _settle(self, update: ModelUpdate) -> ModelUpdate:
        if update.reason:
            return update
        if reason := reason_to_hold(self._releases):
            return replace(update, outcome="held", reason=reason)
        try:
            check_inputs(self._settings, update.version)
            body = self._store.release_body(update.version)
            self._release = publish_model(self._releases, body, "release", after=self._release)
        except AdloomError as error:
            return replace(update, reason=str(error).rstrip("."))
        self._live = self._model
        return replace(update, outcome="released")

    def _count(self, update: ModelUpdate) -> None:
        self._refusals = self._refusals + 1 if update.outcome == "refused" else 0
        metrics.updates.labels(update.outcome).inc()
        metrics.rows.inc(update.rows)
        metrics.refusals.set(self._refusals)
        metrics.learnt_until.set(update.learnt_until / 1000)
        if update.before and update.before.log_loss and update.before.calibration:
            metrics.log_loss.set(update.before.log_loss)
            metrics.calibration.set(update.before.calibration)


def _continuable(card: Card | None) -> Card:
    if card is None:
        raise AdloomError("there is no model to go on from; run `adloom train --release` first.")
    if card.origin.labelled_until is None:
        raise AdloomError(f"model {card.version} is of an older format; run `adloom train --release` first.")
    if card.origin.fitted_until is None:
        raise AdloomError(f'model {card.version} was split by user; train one with training.split = "time".')
    return card
