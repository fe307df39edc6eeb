"""`adloom experiments`: start, list, report, promote, stop."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import asdict

from adloom.cli.common import Json, Live, emit, figure, print_table, progress, project
from adloom.schemas.errors import UsageError, quoted
from adloom.schemas.times import format_time

if TYPE_CHECKING:
    from adloom.offline.analysis.experiment_report import ExperimentReport, ShadowReport
    from adloom.storage.experiments import Experiment

app = typer.Typer(help="Try auction settings or a model on a share of the users.", no_args_is_help=True)

Name = Annotated[str | None, typer.Argument(help="It may be left out where only one is running.")]
_FIGURES = {
    "click_rate": ("click rate", ".3%"),
    "conversions_per_request": ("conversions a request", ".5f"),
    "revenue_micros_per_request": ("revenue a request, micros", ",.1f"),
}


@app.command()
def start(
    name: Annotated[str, typer.Argument(help="It also decides which users are drawn.")],
    share: Annotated[float, typer.Option(help="Of the users, such as 0.1.")],
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="SETTING=VALUE", help="Such as auction.floor_micros=500000; repeatable."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Give a share of the users other auction settings, or change a running experiment's share."""
    from adloom.offline.experiments import start_experiment

    announce(start_experiment(project(), name, share, _parsed(changes or [])), as_json)


@app.command("list")
def list_all(as_json: Json = False) -> None:
    """Every experiment and shadow, running or past."""
    from adloom.offline.experiments import list_experiments

    found = list_experiments(project())
    if as_json:
        emit({"experiments": found})
    elif found:
        rows = [
            (
                e.name,
                e.state,
                e.audience,
                e.treatment,
                *(at and format_time(at) for at in (e.started_at, e.ended_at)),
            )
            for e in found
        ]
        print_table(["name", "state", "for", "treatment", "started", "ended"], rows)
    else:
        print("No experiment has been started.")


@app.command()
def report(
    name: Name = None,
    phase: Annotated[
        int | None, typer.Option(help="Each share is one, from 1. [default: the latest]")
    ] = None,
    live: Live = False,
    as_json: Json = False,
) -> None:
    """Compare the arms, or a shadow with the live model."""
    from adloom.offline.analysis.experiment_report import ShadowReport, report_experiment

    with progress("Reading the archive"):
        found = report_experiment(project(), name, phase, live)
    if as_json:
        emit(found)
        return
    _show_shadow(found) if isinstance(found, ShadowReport) else _show_arms(found)
    for line in (*(f"Warning: {warning}" for warning in found.warnings), *found.notes):
        print(f"\n{line}")


@app.command()
def promote(name: Name = None, as_json: Json = False) -> None:
    """Give everybody the treatment."""
    from adloom.offline.experiments import promote_experiment

    announce(promote_experiment(project(), name), as_json)


@app.command()
def stop(name: Name = None, as_json: Json = False) -> None:
    """Give everybody the control, or take back promoted settings."""
    from adloom.offline.experiments import stop_experiment

    announce(stop_experiment(project(), name), as_json)


def announce(experiment: "Experiment", as_json: bool) -> None:
    name = experiment.name
    if as_json:
        emit(asdict(experiment) | ({"version": experiment.model} if experiment.model else {}))
    elif experiment.state == "running":
        print(f"{experiment.summary} See `adloom experiments report {name}`.")
    elif experiment.state == "stopped":
        print(f"{name} is stopped.")
    elif experiment.model:
        print(f"Model {experiment.model} is live for everybody.")
    else:
        print(f"Everybody has {experiment.treatment}.")
        print(f"That holds over adloom.toml, also after a restart, until `adloom experiments stop {name}`.")


def _parsed(changes: list[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for change in changes:
        name, equals, value = map(str.strip, change.partition("="))
        if not equals or name in parsed:
            raise UsageError(f"--set {quoted(change)}: give each setting once, as SETTING=VALUE.")
        parsed[name] = None if value.lower() in ("none", "null") else value.strip("\"'")
    return parsed


def _show_arms(found: "ExperimentReport") -> None:
    experiment, phase = found.experiment, found.experiment.phases[found.phase - 1]
    print(f"{experiment.name} ({experiment.state}): {experiment.treatment}", end=" ")
    print(f"for {100 * found.split.asked:g}% of the users, from {format_time(phase.since)}\n")
    rows: list[list[str]] = [
        [name.replace("_", ", "), *(f"{getattr(arm, name):,}" for arm in found.arms.values()), "", "", ""]
        for name in ("users", "requests", "impressions", "clicks", "conversions", "revenue_micros")
    ]
    for name, change in found.differences.items():
        title, form = _FIGURES[name]
        verdict = "too few" if change.too_few else "unclear"
        if change.significant:
            verdict = "higher" if (change.difference or 0) > 0 else "lower"
        values = figure(change.control, form), figure(change.treatment, form)
        rows.append([title, *values, *_change(change.difference, change.low, change.high, form), verdict])
    print_table(["", "control", "treatment", "difference", "95% interval", "verdict"], rows)


def _show_shadow(found: "ShadowReport") -> None:
    experiment, loss = found.experiment, found.log_loss
    print(f"{experiment.name} ({experiment.state}) scored {found.scored:,}", end=" ")
    print(f"of {found.impressions:,} shown ads, with {found.clicks:,} clicks\n")
    rows = [
        [side, ", ".join(own.models), *map(figure, (own.log_loss, own.auc, own.calibration))]
        for side, own in (("live", found.live), ("shadow", found.shadow))
    ]
    print_table(["", "model", "log loss", "AUC", "calibration"], rows)
    if loss.low is not None:
        difference, interval = _change(loss.difference, loss.low, loss.high, ".4f")
        print(
            f"\nThe shadow's log loss differs by {difference} (95% interval {interval}); below 0 is better."
        )


def _change(difference: float | None, low: float | None, high: float | None, form: str) -> tuple[str, str]:
    return figure(difference, f"+{form}"), "" if low is None else f"{low:+{form}} to {high:+{form}}"
