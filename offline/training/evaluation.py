"""Evaluation of models on held-out rows, beside the baseline and popularity."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import torch

from adloom.models.interface import BASELINE, Model
from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.metrics import RankingMetrics
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.rows import FeatureRows, Progress, no_progress
from adloom.offline.training.scoring import Evaluator, Scores
from adloom.operators.baseline import Baseline
from adloom.operators.features.graph import Graph
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore


class Report(Scores, frozen=True):
    """A model's scores on the test rows, with those of its two rivals. `rows` counts each part.

    A run that prunes the ranker gives its scores before that in `unpruned`. Where the model serves a
    `p_conversion` that has no figure, `conversion_note` says why. `left_out` counts, by the reason, the
    events that gave no row or no label.
    """

    version: str
    rows: dict[str, int]
    baseline: Scores
    popularity: Scores
    unpruned: RankingMetrics | None = None
    conversion_note: str | None = None
    left_out: dict[str, int] = msgspec.field(default_factory=dict)


class HeldOut:
    """Test rows on which any model whose features they have can be scored."""

    def __init__(self, labels: Labels, rows: FeatureRows, conversion_window: str) -> None:
        self._rows, self._conversion_window = rows, conversion_window
        self._counts = {part.name.lower(): labels.count(part=part) for part in Split}
        self._left_out = labels.left_out()
        self.ads = labels.ads()
        self._evaluator = Evaluator(self.ads, labels.count("clicked", Split.TEST))

    def scores(self, model: Model) -> Scores:
        return self._evaluator.model(model, self._rows.tables(Split.TEST, graphs_of([model])))

    def report(self, model: Model) -> Report:
        scores = self.scores(model)
        serves_conversions = isinstance(model, TrainedModel) and model.config.conversion is not None
        return Report(
            **msgspec.structs.asdict(scores),
            conversion_note=self._why_no_figure(scores.conversion) if serves_conversions else None,
            version=model.version,
            rows=self._counts,
            left_out=self._left_out,
            baseline=self.scores(Baseline()),
            popularity=self._evaluator.popularity(self._rows.tables(Split.TEST, [])),
        )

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
    version = version or ModelStore(Storage(settings)).newest()
    with held_out(settings, [version], progress) as (rows, (model,)):
        return rows.report(model)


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
        rows = FeatureRows(settings, labels, graphs_of([*models, Baseline()]), folder, Split.TEST, progress)
        yield HeldOut(labels, rows, settings.training.conversion_window), models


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
    return [Graph.from_json(graph) for model in models for graph in model.features]


def device_of(settings: Settings) -> str:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise AdloomError('device is "cuda" but torch finds no GPU; set it to "cpu" or "auto".')
    return "cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu"
