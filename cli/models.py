"""`adloom models`: list, release, rollback."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from adloom.cli.common import Json, emit, figure, print_table, progress, project
from adloom.cli.experiments import announce
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.times import format_time

if TYPE_CHECKING:
    from adloom.storage.releases import Release

app = typer.Typer(help="List, release and roll back trained models.", no_args_is_help=True)


@app.command("list")
def list_models(as_json: Json = False) -> None:
    """Every trained model, with its figures on its own test rows."""
    from adloom.models.interface import BASELINE
    from adloom.storage.data_dir import Storage
    from adloom.storage.experiments import running_experiments
    from adloom.storage.models import ModelStore
    from adloom.storage.releases import Releases

    storage = Storage(project())
    store, releases = ModelStore(storage), Releases(storage)
    latest, running = releases.latest("model"), running_experiments(releases)
    live = latest.body["version"] if latest else BASELINE
    cards, damaged = [], {}
    for version in store.versions():
        try:
            cards.append(store.card(version))
        except AdloomError as error:
            damaged[version] = str(error)
    models: list[dict[str, Any]] = [
        {
            "version": card.version,
            "live": card.version == live,
            "share": next((e.share for e in running if e.model == card.version and e.share), None),
            "shadow": any(e.model == card.version and e.kind == "shadow" for e in running),
            "trained_at": card.trained_at,
            "features": {graph["name"]: graph["id"] for graph in card.config["features"]},
            **{name: card.report[name] for name in ("rows", "ranking", "retrieval")},
        }
        for card in cards
    ]
    if as_json:
        emit({"live": live, "models": models, "unreadable": damaged, "experiments": running})
        return
    if models:
        columns = ["version", "trained", "rows", "AUC", "normalized entropy", "recall@200"]
        print_table(
            columns,
            [
                [m["version"], format_time(m["trained_at"]), f"{m['rows']['train']:,}", *_figures(m)]
                for m in models
            ],
        )
    for version, reason in damaged.items():
        print(f"Model {version} cannot be read: {reason}")
    print(f"Model {live} is live.")
    for experiment in running:
        print(experiment.summary)


@app.command()
def release(
    version: Annotated[str | None, typer.Argument(help="By default, the newest model.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if it is worse, or its features are not released.")
    ] = False,
    share: Annotated[
        float | None, typer.Option(help="Only for this share of the users, such as 0.1.")
    ] = None,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Only score live requests with it, and log that.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Put a model live, if it is no worse than the live one on the same held-out rows."""
    if shadow and share is not None:
        raise UsageError("a shadow serves nobody; give --shadow or --share, and not both.")
    settings = project()
    from adloom.offline.experiments import release_shadow, release_share
    from adloom.offline.training import release_model

    if shadow:
        return announce(release_shadow(settings, version, force), as_json)
    with progress("Comparing with the live model") as update:
        if share is None:
            show = partial(_announce, release_model(settings, version, force, update))
        else:
            show = partial(announce, release_share(settings, version, share, force, update))
    show(as_json)


@app.command()
def rollback(as_json: Json = False) -> None:
    """Go back to the model that was live before this one."""
    settings = project()
    from adloom.offline.experiments import list_experiments
    from adloom.offline.training import rollback_model

    _announce(rollback_model(settings), as_json)
    for each in () if as_json else list_experiments(settings):
        if each.state == "running" and each.model:
            print(f"{each.summary} That goes on until `adloom experiments stop {each.name}`.")


def _announce(published: "Release", as_json: bool) -> None:
    if as_json:
        emit({"version": published.body["version"], "release": published.number})
    else:
        print(f"Model {published.body['version']} is live (release {published.number}).")


def _figures(model: dict[str, Any]) -> list[str]:
    ranking = model["ranking"] or {}
    figures = [ranking.get("auc"), ranking.get("normalized_entropy"), model["retrieval"]["recall"].get("200")]
    return list(map(figure, figures))
