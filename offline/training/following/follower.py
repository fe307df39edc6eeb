"""The loop: score a period, learn it, check the new model, release it.

All that it must remember is in the stored models, so it can be killed at any point.
"""

import logging
import os
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from adloom.models.interface import Model
from adloom.models.runtime.joined import JoinedModel, StoredModel, ranking_half, trained_halves
from adloom.models.training.metrics import RankingMetrics
from adloom.offline.training.evaluation import (
    HeldOut,
    Report,
    device_of,
    graphs_of,
    live_graphs_of,
    torch_threads,
)
from adloom.offline.training.following import metrics
from adloom.offline.training.following.learning import Learner
from adloom.offline.training.following.periods import Period, Periods
from adloom.offline.training.following.versions import head, reason_to_hold, unneeded
from adloom.offline.training.release import (
    as_by_chance,
    check_inputs,
    entropy_noise,
    publish_model,
    regression,
)
from adloom.operators.baseline import Baseline
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.clock import CLOCK_SKEW_MS, now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import count_erasures
from adloom.storage.history import History
from adloom.storage.models import Card, ModelStore, Origin, load_model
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


class _Surroundings(NamedTuple):
    """What others can change, after which nothing that a follower holds can be trusted."""

    imports: tuple[int, ...]
    erasures: tuple[int, int]
    release: Release | None


class _LiveModelChanged(Exception):
    """Another model went live during an update, whose own must not be stored."""


class Follower:
    """Goes on from the live model, or from the latest that has followed from it."""

    def __init__(self, settings: Settings) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError("--follow is one process; run it without torchrun.")
        self._settings, self._storage = settings, Storage(settings)
        self._releases = Releases(self._storage)
        self._lineage: Lineage | None = None
        self._refusals = 0

    def update(self, newest: int | None = None) -> ModelUpdate | None:
        """Learn the next period, if one has closed. `newest` hides the events that were logged after it."""
        while True:
            try:
                update = self._attempt(newest)
                break
            except _LiveModelChanged:
                log.info("The live model changed during this update, so it begins again.")
        if update:
            self._count(update)
            store, keep = ModelStore(self._storage), parse_duration(self._settings.training.follow.keep)
            for version in unneeded(store, self._releases, update.version, now_ms() - keep):
                store.remove(version)
        return update

    def _attempt(self, newest: int | None) -> ModelUpdate | None:
        history = History(self._storage, self._settings.attributes)
        newest = min(newest or history.newest_time(), now_ms() + CLOCK_SKEW_MS)
        now = _Surroundings(history.segments.live(), _erasures(self._storage), self._releases.latest("model"))
        lineage, self._lineage = self._lineage, None  # so that a failure begins again from what is stored
        with torch_threads(self._settings.training.threads):
            if lineage is None or lineage.surroundings != now:
                del lineage  # before another's state is folded
                lineage = Lineage(self._settings, self._releases, now)
            update = lineage.update(newest)
        self._lineage = lineage
        return update

    def _count(self, update: ModelUpdate) -> None:
        self._refusals = self._refusals + 1 if update.outcome == "refused" else 0
        metrics.updates.labels(update.outcome).inc()
        metrics.rows.inc(update.rows)
        metrics.refusals.set(self._refusals)
        metrics.learnt_until.set(update.learnt_until / 1000)
        if update.before and update.before.log_loss and update.before.calibration:
            metrics.log_loss.set(update.before.log_loss)
            metrics.calibration.set(update.before.calibration)


class Lineage:
    """One model after another, each from the last, for as long as the surroundings stay."""

    def __init__(self, settings: Settings, releases: Releases, surroundings: _Surroundings) -> None:
        self._settings, self._storage, self._releases = settings, Storage(settings), releases
        self._store, self.surroundings = ModelStore(self._storage), surroundings
        card, device = _continuable(head(self._store, surroundings.release)), device_of(settings)
        if mismatch := card.mismatch(settings.attributes):
            raise AdloomError(f"{mismatch}; train again and release that.")
        self._model, self._origin = self._store.load(card.version, device), card.origin
        self._live = load_model(self._storage, surroundings.release, device)
        self._learners = [Learner(settings, half) for half in trained_halves(self._model)]
        models = [self._model, self._live]
        self._periods = Periods(settings, graphs_of(models), live_graphs_of(models))
        metrics.learnt_until.set((card.origin.fitted_until or 0) / 1000)
        log.info("Following from model %s.", card.version)

    def update(self, newest: int) -> ModelUpdate | None:
        while True:
            with self._periods.next(self._origin, newest) as period:
                if period:
                    return self._learn(period)
            if not self._periods.is_behind(newest):
                return None

    def _learn(self, period: Period) -> ModelUpdate:
        old, origin = self._model, self._origin
        before = period.held_out.before_learning(old) if ranking_half(old) else None
        halves = zip(self._learners, trained_halves(old), strict=True)
        learnt = [learner.learnt(half, period) for learner, half in halves]
        model: StoredModel = learnt[0]
        if isinstance(old, JoinedModel):
            model = JoinedModel("", learnt[0] if learnt[1:] else Baseline(), learnt[-1])
        report = period.held_out.report(model)
        fault = self._fault(model, report, period.held_out)
        if _erasures(self._storage) != self.surroundings.erasures:
            raise AdloomError("users were erased meanwhile, and the new model might know them.")
        if self._releases.latest("model") != self.surroundings.release:
            raise _LiveModelChanged  # a rolled-back model's child would be the default to release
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
        self._model, model.version = model, self._store.add(model, self._origin, report.stored())
        update = ModelUpdate(model.version, period.new_rows, period.cut, before, "refused", fault)
        return update if fault else self._released(update)

    def _fault(self, model: Model, report: Report, rows: HeldOut) -> str | None:
        live = self._live
        if fault := regression(report, rows.scores(live), entropy_noise(rows, report, model, live)):
            return f"it is worse than the live model {live.version} ({fault})"
        figure = as_by_chance(report)
        return figure and f"it does no better than chance ({figure})"

    def _released(self, update: ModelUpdate) -> ModelUpdate:
        if reason := reason_to_hold(self._releases):
            return replace(update, outcome="held", reason=reason)
        try:
            check_inputs(self._settings, update.version)
            body = self._store.release_body(update.version)
            release = publish_model(self._releases, body, "release", after=self.surroundings.release)
        except AdloomError as error:
            return replace(update, reason=str(error).rstrip("."))
        self._live, self.surroundings = self._model, self.surroundings._replace(release=release)
        return replace(update, outcome="released")


def _erasures(storage: Storage) -> tuple[int, int]:
    return count_erasures(storage), ModelStore(storage).count_edits()


def _continuable(card: Card | None) -> Card:
    if card is None:
        raise AdloomError("there is no model to go on from; run `adloom train --release` first.")
    if card.origin.labelled_until is None:
        raise AdloomError(f"model {card.version} is of an older format; run `adloom train --release` first.")
    if card.origin.fitted_until is None:
        raise AdloomError(f'model {card.version} was split by user; train one with training.split = "time".')
    return card
