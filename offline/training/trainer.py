"""`adloom train`: from the archive to a stored model and its report."""

import logging
from contextlib import ExitStack, closing
from typing import NamedTuple

import msgspec

from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.sharding import ProcessGroup, join_process_group
from adloom.offline.training.checkpoints import Checkpoints, Run
from adloom.offline.training.evaluation import HeldOut, Report, device_of, graphs_of, torch_threads, workspace
from adloom.offline.training.examples import Examples, builder, encode
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.rows import FeatureRows, Progress, no_progress
from adloom.offline.training.stages import FitResult, Stages
from adloom.offline.training.warm_start import incompatibility
from adloom.offline.training.wiring import search_features, wire
from adloom.operators.baseline import Baseline
from adloom.operators.features.graph import Graph
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import written_features
from adloom.storage.models import ModelStore, Origin

log = logging.getLogger(__name__)

MIN_CLICKS = {Split.TRAIN: 20, Split.VALIDATION: 3, Split.TEST: 3}
BACKDATED_SHARE = 0.1
ASSUMED_CLICK_RATE = 0.01  # where the log has no impressions


class _TrainingJob(NamedTuple):
    """What the first process prepares for all the others."""

    examples: Examples
    base: TrainedModel | None
    click_rate: float
    has_conversions: bool


def train(
    settings: Settings, resume: bool = False, warm_start: bool = False, progress: Progress = no_progress
) -> Report:
    """Train both models on the features as written, store them as a new version, and score that.

    `resume` continues an interrupted run. `warm_start` begins from the newest model's weights, on the rows
    that it has not learnt. Under torchrun, every process calls this and gets the same report.
    """
    graphs = sorted([*written_features(settings), *search_features(settings)], key=lambda graph: graph.name)
    features = [graph.to_json() for graph in graphs]
    recipe = [
        settings.training.model_dump(exclude={"checkpoint_every", "threads"}),
        settings.attributes.model_dump(),
        features,
    ]
    checkpoints = Checkpoints(Storage(settings), recipe)
    with ExitStack() as stack:
        stack.enter_context(torch_threads(settings.training.threads))
        group: ProcessGroup = stack.enter_context(
            join_process_group(device_of(settings), settings.training.shard_above)
        )
        leader = _Leader(settings, graphs, stack, progress)
        job = group.lead(lambda: leader.prepare(checkpoints, resume, warm_start))
        stages = Stages(settings.training, job.examples, job.base, group, checkpoints, progress)
        outcome = stages.run(features, job.click_rate, job.has_conversions)
        report = group.lead(lambda: leader.finish(outcome, job.base))
        if group.leads:
            checkpoints.clear()
        return report


class _Leader:
    """The first process's own work, which is done once however many processes train."""

    def __init__(self, settings: Settings, graphs: list[Graph], stack: ExitStack, progress: Progress) -> None:
        self._settings, self._graphs, self._stack, self._progress = settings, graphs, stack, progress
        self._store = ModelStore(Storage(settings))

    def prepare(self, checkpoints: Checkpoints, resume: bool, warm_start: bool) -> _TrainingJob:
        settings, graphs = self._settings, self._graphs
        earlier = checkpoints.interrupted() if resume else None
        base_version = earlier.warm_start if earlier else self._store.newest() if warm_start else None

        self._progress(0, 1, "Joining labels")
        folder = self._stack.enter_context(workspace())
        labels = self._stack.enter_context(
            closing(Labels(settings, folder, earlier.until if earlier else None))
        )
        self._fields = wire(settings, graphs, has_queries=labels.count("query IS NOT NULL") > 0)
        base, since = self._base(base_version) if base_version else (None, 0)
        _require_enough(labels, settings, since)
        if (late := labels.backdated_share()) > BACKDATED_SHARE:
            log.warning(
                "%.0f%% of the events were logged over a day after their timestamp, so their rows see few "
                "features; history belongs in `adloom import events`.",
                100 * late,
            )
        run = Run(labels.until, labels.count(), base_version)
        if earlier is None:
            checkpoints.begin(run)
        elif earlier != run:
            raise AdloomError("the archive's rows have changed since the checkpoint; train without --resume.")

        rows = FeatureRows(
            settings, labels, [*graphs, *graphs_of([Baseline()])], folder, progress=self._progress
        )
        self._labels, self._held_out = labels, HeldOut(labels, rows, settings.training.conversion_window)
        self._progress(0, 1, "Encoding rows")
        encoder = builder(rows, graphs, self._fields, settings.training, base.encoder if base else None)
        encoder.meet(self._held_out.ads)
        examples = encode(rows, graphs, encoder, settings.training, folder, since)
        shown, clicked = labels.count("shown", Split.TRAIN), labels.count("shown AND clicked", Split.TRAIN)
        click_rate = clicked / shown if shown else ASSUMED_CLICK_RATE
        return _TrainingJob(examples, base, click_rate, labels.count("converted", Split.TRAIN) > 0)

    def finish(self, outcome: FitResult, base: TrainedModel | None) -> Report:
        self._progress(0, 1, "Evaluating")
        model, unpruned = outcome
        report = self._held_out.report(model)
        if unpruned:
            report = msgspec.structs.replace(report, unpruned=self._held_out.scores(unpruned).ranking)
        training, labels = self._settings.training.model_dump(), self._labels
        origin = Origin(training, labels.validation_from, labels.test_from, base.version if base else None)
        stored = {name: value for name, value in msgspec.to_builtins(report).items() if name != "version"}
        return msgspec.structs.replace(report, version=self._store.add(model, origin, stored))

    def _base(self, version: str) -> tuple[TrainedModel, int]:
        """A warm start's model, and the time from which rows are new to it."""
        base = self._store.load(version)
        ids = {graph.name: graph.id for graph in self._graphs}
        if reason := incompatibility(base, self._fields, ids, self._settings.training):
            raise AdloomError(
                f"model {version} cannot be the start, as {reason}; train without --warm-start."
            )
        return base, self._store.card(version).origin.fitted_until or 0


def _require_enough(labels: Labels, settings: Settings, since: int) -> None:
    hint = "collect or import more events"
    if since:
        hint += ", or train without --warm-start"
    elif labels.has_open_windows():
        hint += (
            f", or shorten training.click_window ({settings.training.click_window}), within which rows wait"
        )
    if not labels.count("clicked"):
        raise AdloomError(
            f"the {labels.count():,} labelled rows have no clicks to learn from; {hint}."
            + labels.left_out_note()
        )
    has_impressions = labels.count("shown", Split.TRAIN) > 0
    wanted = {"clicks": "clicked"}
    if has_impressions:
        wanted = {"clicked impressions": "shown AND clicked", "impressions with no click": "NOT clicked"}
    for part, needed in MIN_CLICKS.items():
        for what, condition in wanted.items():
            if (found := labels.count(f"{condition} AND timestamp >= {since}", part)) < needed:
                rows = f"{part.name.lower()} rows" + (" that are new to the warm start" if since else "")
                raise AdloomError(
                    f"too little data: the {rows} have {found} {what} and need {needed}; {hint}."
                    + labels.left_out_note()
                )
