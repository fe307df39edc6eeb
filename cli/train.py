"""`adloom train` and `adloom evaluate`."""

import os
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import typer

from adloom.cli.common import Json, emit, figure, print_table, progress, project
from adloom.cli.following import keep_following
from adloom.schemas.errors import UsageError
from adloom.storage.allocator import keep_freed_memory

if TYPE_CHECKING:
    from adloom.offline.training.evaluation import Report
    from adloom.offline.training.scoring import Slice
    from adloom.schemas.settings.training import TrainingSettings

app = typer.Typer()


@app.command()
def train(
    release: Annotated[
        bool, typer.Option("--release", help="Then release the features and the model.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Release it even if it fails the checks.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    warm_start: Annotated[bool, typer.Option("--warm-start", help="Start from the newest model.")] = False,
    seed: Annotated[int | None, typer.Option(help="Over the setting training.seed.")] = None,
    only: Annotated[
        Literal["retriever", "ranker"] | None,
        typer.Option(help="Train one, and keep the live model's other."),
    ] = None,
    validation_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="Validate from then on.")
    ] = None,
    test_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="Test on the rows from then on.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep learning, and release each model that passes the checks.")
    ] = False,
    once: Annotated[bool, typer.Option("--once", help="With --follow: end once it has caught up.")] = False,
    port: Annotated[int | None, typer.Option(help="With --follow: serve /metrics on this port.")] = None,
    as_json: Json = False,
) -> None:
    """Train the retrieval model and the ranker on the archive, with the features as written."""
    if force and not release:
        raise UsageError("--force applies to a release; add --release, or leave it out.")
    if (once or port is not None) and not follow:
        raise UsageError("--once and --port apply to following; add --follow, or leave them out.")
    if follow and (force or resume or warm_start or only or validation_from or test_from):
        raise UsageError("--follow goes on from a stored model; train that first, with the other flags.")
    dates = {"training.validation_from": validation_from, "training.test_from": test_from}
    settings = project({"training.seed": seed, "http.port": port, **dates})
    keep_freed_memory()
    if follow:
        keep_following(settings, once, port is not None, as_json)
        return
    from adloom.offline import training
    from adloom.offline.training.release import release_with_features, whole_features

    leads = os.environ.get("RANK", "0") == "0"  # under torchrun, the first process speaks for all
    if release:
        whole_features(settings)
    with progress("Training", also_piped=leads) as update:
        report = training.train(settings, resume, warm_start, update, only)
    if not leads:
        return
    features = None
    try:
        if release:
            with progress("Comparing with the live model") as update:
                features = release_with_features(settings, report.version, force, update)
    finally:  # a model that is refused was still trained, and its figures say why
        released = features is not None
        changes = [change for change in features.features if change.action != "unchanged"] if features else []
        if as_json:
            emit(msgspec.to_builtins(report) | {"released": released, "feature_changes": changes})
        else:
            _print(report, settings.training)
            for action in dict.fromkeys(change.action for change in changes):
                print(f"Features, {action}: " + ", ".join(c.name for c in changes if c.action == action))
            print(f"Model {report.version} is " + ("live." if released else "stored, and not live."))


@app.command()
def evaluate(
    version: Annotated[str | None, typer.Argument(help="By default, the newest model.")] = None,
    as_json: Json = False,
) -> None:
    """Score a model on held-out rows, beside the baseline, popularity and trending."""
    settings = project()
    from adloom.offline import training

    with progress("Evaluating") as update:
        report = training.evaluate(settings, version, update)
    (emit if as_json else _print)(report)


def _print(report: "Report", training: "TrainingSettings | None" = None) -> None:
    print("Rows: " + ", ".join(f"{count:,} {part}" for part, count in report.rows.items()))
    for reason, count in report.left_out.items():
        print(f"Left out, {reason}: {count:,}")
    contenders = {
        report.version: report,
        "baseline": report.baseline,
        "popularity": report.popularity,
        f"trending ({report.trending_window})": report.trending,
    }.items()
    slices: list[tuple[str, Slice]] = [*contenders]
    if report.new_ads.ranking or report.new_ads.retrieval.clicks:
        slices += [(f"{name}, new ads", scores.new_ads) for name, scores in contenders]
    cutoffs = list(report.retrieval.recall)
    print_table(
        ["model", "AUC", "log loss", "normalized entropy", "calibration", *(f"recall@{k}" for k in cutoffs)],
        [[name, *_figures(scores, cutoffs)] for name, scores in slices],
    )
    for name, curve in report.curves.items():
        loss, epoch = min(zip(curve.losses, curve.epochs, strict=True))
        end = f"training.{name}.epochs stopped it" if curve.cut_short else "it had stopped improving"
        last = f"At epoch {curve.epochs[-1]:g}"
        if training and curve.epochs[-1] > (most := getattr(training, name).epochs):
            last += f" (past {most}, which would be too few steps with so few rows)"
        print(f"The {name}: validation loss {loss:.4f} at epoch {epoch:g}. {last}, {end}.")
    if before := report.unpruned:
        print(f"Before pruning: AUC {before.auc:.4f}, normalized entropy {before.normalized_entropy:.4f}")
    if report.conversion and report.conversion.auc is not None:
        print(f"Conversions among {report.conversion.rows:,} clicks: AUC {report.conversion.auc:.4f}")
    if report.conversion_note:
        print(f"p_conversion is served, and has no figure: {report.conversion_note}")
    if report.gate_shares:
        print(
            "Share of the gate: "
            + ", ".join(f"{name} {share:.0%}" for name, share in report.gate_shares.items())
        )


def _figures(scores: "Slice", cutoffs: list[str]) -> list[str]:
    ranking = scores.ranking
    names = "auc", "log_loss", "normalized_entropy", "calibration"
    figures = [getattr(ranking, name) if ranking else None for name in names]
    return list(map(figure, [*figures, *map(scores.retrieval.recall.get, cutoffs)]))
