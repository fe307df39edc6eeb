"""Evaluation of models on held-out rows, beside the baseline, popularity and trending."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import pyarrow as pa
import torch

from adloom.models.interface import BASELINE, Model
from adloom.models.runtime.joined import ranking_half
from adloom.models.training.fitting import Curve
from adloom.models.training.metrics import Array, RankingMetrics, log_losses, ranking_metrics
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.moments import TRENDING, MomentReader, Moments
from adloom.offline.training.rows import FeatureRows, Progress, feature_rows, no_progress
from adloom.offline.training.scoring import Evaluator, RankedRows, Scores
from adloom.operators.baseline import Baseline
from adloom.operators.features.graph import Graph
from adloom.operators.live_bias import live_graphs
from adloom.operators.variants import pinned_graphs
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore


class Report(Scores, frozen=True):
    """A model's scores on the test rows, with those of its rivals. `rows` counts each part.

    `trending` is at its best window. A run that prunes the ranker gives its scores before that in `unpruned`.
    Where the model serves a `p_conversion` that has no figure, `conversion_note` says why. `left_out` counts,
    by the reason, the events that gave no row or no label. `curves` and `warnings` are those of its training.
    One that was made by following has in `before` its parent's scores on the rows that it then learnt.
    """

    version: str
    rows: dict[str, int]
    baseline: Scores
    popularity: Scores
    trending: Scores
    trending_window: str
    unpruned: RankingMetrics | None = None
    conversion_note: str | None = None
    left_out: dict[str, int] = msgspec.field(default_factory=dict)
    curves: dict[str, Curve] = msgspec.field(default_factory=dict)
    warnings: list[str] = msgspec.field(default_factory=list)
    before: RankingMetrics | None = None

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.to_builtins(self).items() if name != "version"}


class HeldOut:
    """Test rows on which any model can be scored whose features they and their moments have."""

    def __init__(self, labels: Labels, rows: FeatureRows, ads: pa.Table, moments: Moments) -> None:
        self._rows, self._conversion_window = rows, labels.training.conversion_window
        self._counts = {part.name.lower(): labels.count(part=part) for part in Split}
        self._left_out = labels.left_out()
        self._evaluator = Evaluator(ads, moments)
        self._predicted: dict[Model, RankedRows] = {}

    def scores(self, model: Model) -> Scores:
        predictions = self._predictions(model) if isinstance(model, Baseline) or ranking_half(model) else None
        return self._evaluator.model(model, self._rows.tables(Split.TEST, pinned_graphs(model)), predictions)

    def click_losses(self, model: Model) -> Array:
        """The log loss of each impression."""
        predictions = self._predictions(model)
        return log_losses(predictions.p_click, predictions.clicked)

    def before_learning(self, model: Model) -> RankingMetrics | None:
        """The model's scores on the training rows that are new to it."""
        new = (rows.filter(rows["is_new"]) for rows in self._rows.tables(Split.TRAIN, pinned_graphs(model)))
        p_click, clicked, *_ = self._evaluator.predictions(model, new)
        return ranking_metrics(p_click, clicked) if len(clicked) else None

    def report(self, model: Model) -> Report:
        scores, ranker = self.scores(model), ranking_half(model)
        trending = {w: self._evaluator.trending(self._rows.tables(Split.TEST, []), w) for w in TRENDING}
        best = max(trending, key=lambda window: [*reversed(trending[window].retrieval.recall.values())])
        return Report(
            **msgspec.structs.asdict(scores),
            conversion_note=self._why_no_figure(scores.conversion)
            if ranker and ranker.config.conversion
            else None,
            version=model.version,
            rows=self._counts,
            left_out=self._left_out,
            baseline=self.scores(Baseline()),
            popularity=self._evaluator.popularity(self._rows.tables(Split.TEST, [])),
            trending=trending[best],
            trending_window=best,
        )

    def _predictions(self, model: Model) -> RankedRows:
        if model not in self._predicted:
            tables = self._rows.tables(Split.TEST, pinned_graphs(model))
            self._predicted[model] = self._evaluator.predictions(model, tables)
        return self._predicted[model]

    def _why_no_figure(self, conversion: RankingMetrics | None) -> str | None:
        if conversion is None:
            return (
                f"no test click is as old as training.conversion_window ({self._conversion_window}); "
                "shorten that, raise training.test_share, or evaluate again later."
            )
        if conversion.auc is None:
            which = "all" if conversion.positives else "none"
            return f"{which} of the {conversion.rows:,} test clicks whose window has closed converted."
        return None


def evaluate(settings: Settings, version: str | None = None, progress: Progress = no_progress) -> Report:
    """Score a model (by default the newest) on the rows from its test period on, newer ones included."""
    store = ModelStore(Storage(settings))
    version = version or store.newest()
    with held_out(settings, [version], progress) as (rows, (model,)):
        report, stored = rows.report(model), {} if version == BASELINE else store.card(version).report
    curves = msgspec.convert(stored.get("curves", {}), dict[str, Curve])
    return msgspec.structs.replace(report, curves=curves, warnings=stored.get("warnings", []))


@contextmanager
def held_out(
    settings: Settings, versions: Sequence[str], progress: Progress
) -> Iterator[tuple[HeldOut, list[Model]]]:
    """The models, and the rows that none of them was fitted or tuned on."""
    store = ModelStore(Storage(settings))
    origins = [store.card(version).origin for version in versions if version != BASELINE]
    if len({origin.settings["split"] for origin in origins}) > 1:
        raise AdloomError(
            f"models {' and '.join(versions)} have different training.split, so no rows are held out "
            "from both; evaluate each, and release with --force."
        )
    for version in versions:
        store.warn_of_mismatch(version, settings.attributes)
    device = device_of(settings)
    models: list[Model] = [Baseline() if v == BASELINE else store.load(v, device) for v in versions]
    test_from = max((origin.test_from or 0 for origin in origins), default=0) or None
    if origins:  # Only the models' own way of splitting is sure to hold rows out from them.
        training = settings.training.model_copy(update={"split": origins[0].settings["split"]})
        settings = settings.model_copy(update={"training": training})
    with (
        torch_threads(settings.training.threads),
        workspace() as folder,
        closing(Labels(settings, folder, test_from=test_from)) as labels,
    ):
        if not labels.count("clicked", Split.TEST):
            raise AdloomError(
                "the held-out rows have no clicks to evaluate on; collect or import more events."
                + labels.left_out_note()
            )
        rows, ads = (
            feature_rows(settings, labels, graphs_of(models), folder, Split.TEST, progress),
            labels.ads(),
        )
        moments = MomentReader(settings, live_graphs_of(models)).read(rows.click_times(Split.TEST), ads)
        yield HeldOut(labels, rows, ads, moments), models


@contextmanager
def workspace() -> Iterator[Path]:
    with TemporaryDirectory(prefix="adloom-training-") as folder:
        yield Path(folder)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Torch would take every core, and its threads spin while they wait for one that is busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def graphs_of(models: Sequence[Model]) -> list[Graph]:
    return [graph for model in models for graph in pinned_graphs(model)]


def live_graphs_of(models: Sequence[Model]) -> list[Graph]:
    return [graph for model in models for graph in live_graphs(model)]


def device_of(settings: Settings) -> str:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise AdloomError('device is "cuda" but torch finds no GPU; set it to "cpu" or "auto".')
    return "cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu"
