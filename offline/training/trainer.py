"""`adloom train`: from the archive to a stored model and its report."""

import logging
from contextlib import ExitStack, closing
from itertools import chain
from typing import NamedTuple, get_args

import msgspec

from adloom.models.interface import BASELINE
from adloom.models.runtime.joined import JoinedModel, StoredModel, ranking_half, retrieving_half
from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.fitting import Curve
from adloom.models.training.sharding import ProcessGroup, join_process_group
from adloom.offline.training import leaks
from adloom.offline.training.checkpoints import Checkpoints, Run
from adloom.offline.training.delays import count_delays
from adloom.offline.training.evaluation import (
    HeldOut,
    Report,
    device_of,
    live_graphs_of,
    torch_threads,
    workspace,
)
from adloom.offline.training.examples import Examples, build_encoder, encode
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.live_terms import click_directions, with_live_terms
from adloom.offline.training.moments import MomentReader
from adloom.offline.training.own_module import own_module
from adloom.offline.training.rows import Progress, feature_rows, no_progress
from adloom.offline.training.scoring import Evaluator
from adloom.offline.training.stages import FitResult, Half, Stages
from adloom.offline.training.warm_start import incompatibility, shaped_like
from adloom.offline.training.wiring import search_features, wire
from adloom.operators.baseline import Baseline
from adloom.operators.features.graph import Graph
from adloom.operators.live_bias import can_move_bias
from adloom.operators.variants import pinned_graphs
from adloom.schemas.errors import AdloomError, UsageError, quoted
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import written_features
from adloom.storage.models import ModelStore, Origin
from adloom.storage.releases import Releases

log = logging.getLogger(__name__)

MIN_CLICKS = {Split.TRAIN: 20, Split.VALIDATION: 3, Split.TEST: 3}
BACKDATED_SHARE = 0.1
ASSUMED_CLICK_RATE = 0.01  # where the log has no impressions
LIVE_EFFORT = 0.5


class _TrainingJob(NamedTuple):
    """What the first process prepares for all the others."""

    examples: Examples
    base: TrainedModel | None
    click_rate: float
    has_conversions: bool


def train(
    settings: Settings,
    resume: bool = False,
    warm_start: bool = False,
    progress: Progress = no_progress,
    only: Half | None = None,
) -> Report:
    """Train both models on the features as written, store them as a new version, and score that.

    `resume` continues an interrupted run. `warm_start` begins from the newest model's weights, on the rows
    that it has not learnt. With `only` "retriever" or "ranker", the other is kept from the live model, or
    else the newest. Under torchrun, every process calls this and gets the same report.
    """
    if only not in (None, *get_args(Half)):
        raise UsageError(f"{quoted(only)} is not one of the two models; give retriever or ranker.")
    graphs = sorted([*written_features(settings), *search_features(settings)], key=lambda graph: graph.name)
    features, module = [graph.to_json() for graph in graphs], own_module(settings, settings.training.ranker)
    recipe = [
        settings.training.model_dump(exclude={"checkpoint_every", "threads", "follow"}),
        settings.attributes.model_dump(),
        features,
        only,
        module and module.source,
    ]
    checkpoints = Checkpoints(Storage(settings), recipe)
    with ExitStack() as stack:
        stack.enter_context(torch_threads(settings.training.threads))
        group: ProcessGroup = stack.enter_context(
            join_process_group(device_of(settings), settings.training.shard_above)
        )
        leader = _Leader(settings, graphs, only, stack, progress)
        job = group.lead(lambda: leader.prepare(checkpoints, resume, warm_start))
        training = shaped_like(job.base, settings.training) if job.base else settings.training
        stages = Stages(training, job.examples, job.base, module, group, checkpoints, progress)
        outcome = stages.run(features, job.click_rate, job.has_conversions, only)
        report = group.lead(lambda: leader.finish(outcome, stages.curves, job.base))
        if group.leads:
            checkpoints.clear()
        return report


class _Leader:
    """The first process's own work, which is done once however many processes train."""

    def __init__(
        self, settings: Settings, graphs: list[Graph], only: Half | None, stack: ExitStack, progress: Progress
    ) -> None:
        self._settings, self._graphs, self._only = settings, graphs, only
        self._stack, self._progress = stack, progress
        self._store = ModelStore(Storage(settings))
        self._warnings: list[str] = []

    def prepare(self, checkpoints: Checkpoints, resume: bool, warm_start: bool) -> _TrainingJob:
        settings, graphs = self._settings, self._graphs
        earlier = checkpoints.interrupted() if resume else None
        base_version = earlier.warm_start if earlier else self._store.newest() if warm_start else None
        self._kept = self._other_half() if self._only else None

        self._progress(0, 1, "Joining labels")
        folder = self._stack.enter_context(workspace())
        labels = self._stack.enter_context(
            closing(Labels(settings, folder, earlier.until if earlier else None))
        )
        self._fields = wire(settings, graphs, has_queries=labels.count("query IS NOT NULL") > 0)
        base, since = self._base(base_version) if base_version else (None, 0)
        _require_enough(labels, settings, since)
        shown, clicked = labels.count("shown", Split.TRAIN), labels.count("shown AND clicked", Split.TRAIN)
        if self._only == "ranker" and not shown:
            raise AdloomError("a ranker learns from impressions, and the training rows have none.")
        if (late := labels.backdated_share()) > BACKDATED_SHARE:
            self._warn(
                f"{late:.0%} of the events were logged over a day after their timestamp, so their rows see "
                "few features; history belongs in `adloom import events`."
            )
        run = Run(labels.until, labels.count(), base_version)
        if earlier is None:
            checkpoints.begin(run)
        elif earlier != run:
            raise AdloomError("the archive's rows have changed since the checkpoint; train without --resume.")

        wanted = [*graphs, *(pinned_graphs(self._kept) if self._kept else ())]
        self._labels, self._ads = labels, labels.ads()
        rows = self._rows = feature_rows(settings, labels, wanted, folder, progress=self._progress)
        self._progress(0, 1, "Encoding rows")
        encoder = build_encoder(rows, graphs, self._fields, settings.training, base.encoder if base else None)
        encoder.meet(self._ads)
        examples = encode(rows, graphs, encoder, settings.training, folder, since)
        if shown:
            self._warn_of_leaks(examples)
        click_rate = clicked / shown if shown else ASSUMED_CLICK_RATE
        return _TrainingJob(examples, base, click_rate, labels.count("converted", Split.TRAIN) > 0)

    def _directions(self) -> dict[str, int]:
        """Of the features that may get a live term."""
        if not (graphs := list(filter(can_move_bias, self._graphs))):
            return {}
        parts = (self._rows.tables(part, graphs) for part in (Split.TRAIN, Split.VALIDATION))
        directions = click_directions(graphs, chain.from_iterable(parts))
        if flat := [graph.name for graph in graphs if graph.name not in directions]:
            log.info("No live term for %s: the click rate shows no clear effect.", ", ".join(flat))
        return directions

    def finish(self, outcome: FitResult, curves: dict[str, Curve], base: TrainedModel | None) -> Report:
        settings, labels, rows, ads = self._settings, self._labels, self._rows, self._ads
        for name in (name for name, curve in curves.items() if curve.cut_short):
            self._warn(
                f"The {name} was still improving when training.{name}.epochs "
                f"({getattr(settings.training, name).epochs}) stopped it; raise that."
            )
        self._progress(0, 1, "Evaluating")
        trained, unpruned = outcome
        directions = self._directions() if trained.retriever and trained.retriever.settings.live_terms else {}
        movers = [graph for graph in self._graphs if graph.name in directions]
        reader = MomentReader(settings, [*movers, *live_graphs_of([self._kept] if self._kept else [])])
        if movers:
            moments = reader.read(rows.click_times(Split.VALIDATION), ads, LIVE_EFFORT)
            tables = rows.tables(Split.VALIDATION, self._graphs)
            trained = with_live_terms(trained, movers, directions, Evaluator(ads, moments), tables)
        if settings.training.split == "user":  # its test rows go back in time
            reader = MomentReader(settings, live_graphs_of([self._whole(trained)]))
        model = self._whole(trained)
        held_out = HeldOut(labels, rows, ads, reader.read(rows.click_times(Split.TEST), ads))
        report = msgspec.structs.replace(
            held_out.report(model),
            unpruned=held_out.scores(self._whole(unpruned)).ranking if unpruned else None,
            curves=curves,
            warnings=self._warnings,
        )
        origin = Origin(
            settings.training.model_dump(),
            labels.validation_from,
            labels.test_from,
            base.version if base else None,
            labelled_until=labels.until,
            rows=labels.count(part=Split.TRAIN),
            delays=count_delays(labels, "converted"),
        )
        return msgspec.structs.replace(report, version=self._store.add(model, origin, report.stored()))

    def _whole(self, trained: TrainedModel) -> StoredModel:
        if self._only == "ranker":
            return JoinedModel("", self._kept or Baseline(), trained)
        return JoinedModel("", trained.retriever_alone(), self._kept) if self._kept else trained

    def _other_half(self) -> TrainedModel | None:
        """What `only` keeps. With no model so far, the baseline retrieves or the retriever ranks."""
        live, versions = Releases(Storage(self._settings)).latest("model"), self._store.versions()
        versions += [live.body["version"]] if live and live.body["version"] != BASELINE else []
        if not versions:
            return None
        whole = self._store.load(versions[-1], device_of(self._settings))
        if self._only == "ranker":
            name, kept = "retriever", (half := retrieving_half(whole)) and half.retriever_alone()
        else:
            name, kept = "ranker", (half := ranking_half(whole)) and half.ranker_alone()
        written = {graph.name: graph.id for graph in self._graphs}
        for graph in kept.features if kept else ():
            if written.get(graph["name"], graph["id"]) != graph["id"]:
                raise AdloomError(
                    f"feature {graph['name']!r} has changed since the {name} of {whole.version} learnt it; "
                    "train both, or give the new feature another name."
                )
        if kept:
            log.info("Keeping the %s of %s.", name, whole.version)
        return kept

    def _base(self, version: str) -> tuple[TrainedModel, int]:
        """A warm start's model, and the time from which rows are new to it."""
        whole, ids = self._store.load(version), {graph.name: graph.id for graph in self._graphs}
        base = {"retriever": retrieving_half(whole), "ranker": ranking_half(whole), None: whole}[self._only]
        reason: str | None = (
            f"it has no {self._only}" if self._only else "its models were trained apart (see --only)"
        )
        if isinstance(base, TrainedModel):
            reason = incompatibility(base, self._fields, ids, shaped_like(base, self._settings.training))
            if reason is None:
                return base, self._store.card(version).origin.fitted_until or 0
        raise AdloomError(f"model {version} cannot be the start, as {reason}; train without --warm-start.")

    def _warn_of_leaks(self, examples: Examples) -> None:
        parts = (
            examples.impressions[part].sample(leaks.SAMPLE_ROWS) for part in (Split.TRAIN, Split.VALIDATION)
        )
        for name, auc in leaks.leaking_inputs(examples.encoder.fields, *parts).items():
            self._warn(
                f"{name} alone predicts clicks with AUC {auc:.3f}, so it may give the label away; "
                "remove it unless its value is known before the ad is shown."
            )

    def _warn(self, warning: str) -> None:
        log.warning("%s", warning)
        self._warnings.append(warning)


def _require_enough(labels: Labels, settings: Settings, since: int) -> None:
    hint = "collect or import more events"
    if since:
        hint += ", or train without --warm-start"
    elif settings.training.validation_from or settings.training.test_from:
        hint += ", or move training.validation_from or training.test_from"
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
