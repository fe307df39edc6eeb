"""`features`: the life of a feature, and its values in the past."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from adloom.cli.common import (
    Json,
    duration_option,
    emit,
    print_lines,
    print_table,
    progress,
    project,
    time_option,
)
from adloom.schemas.errors import AdloomError
from adloom.schemas.times import format_time

if TYPE_CHECKING:
    from adloom.offline.features.lifecycle import ReleaseReport

app = typer.Typer(help="Check, release and look back at features.", no_args_is_help=True)

SomeNames = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="By default, all.")]
Names = Annotated[list[str], typer.Argument(metavar="NAME...")]


@app.command()
def check(as_json: Json = False) -> None:
    """Compile each feature alone."""
    from adloom.operators.features.planning import count_nodes
    from adloom.storage.definitions import load_features

    settings = project()
    definitions = load_features(settings.features_path, settings.attributes, settings.search.language)
    graphs = [each.graph for each in definitions if each.graph]
    nodes = count_nodes(graphs)
    if as_json:
        features = [
            {"name": each.name, "ok": not each.error, "id": each.graph and each.graph.id, "error": each.error}
            for each in definitions
        ]
        emit({"features": features, **nodes})
    else:
        rows = [
            (each.name, *((g.dtype, g.id) if (g := each.graph) else ("failed", None))) for each in definitions
        ]
        print_table(["feature", "type", "id"], rows)
        print(
            f"\n{len(graphs):,} of {len(definitions):,} compile, to {nodes['nodes']:,} nodes "
            f"({nodes['nodes_unshared']:,} without sharing)."
        )
    if not definitions:
        print(f"{settings.features} defines no feature; put @feature above each function.", file=sys.stderr)
    _exit_on(each.error for each in definitions)


@app.command()
def at(
    files: Annotated[list[str], typer.Argument(help="Rows of timestamp, user_id, ad_id and attributes.")],
    mapping: Annotated[Path | None, typer.Option(help="A TOML file that maps columns to fields.")] = None,
    delay: Annotated[str, typer.Option(help="Count imported events only once they are this old.")] = "0s",
    as_json: Json = False,
) -> None:
    """Print each row as a JSON line, with the features as written and as of the row's time."""
    from adloom.offline.features.point_in_time_rows import lines_with_features
    from adloom.offline.importing.files import read_messages
    from adloom.storage.definitions import written_features

    settings, delay_ms = project(), duration_option("--delay", delay)
    rows = read_messages(files, "queries", settings.attributes, mapping)
    batches = lines_with_features(settings, written_features(settings), rows, delay_ms)
    print_lines((line.encode() for batch in batches for line in batch), as_json, "Computing features")


@app.command()
def plan(
    names: SomeNames = None,
    graph: Annotated[
        bool,
        typer.Option("--graph", help="Print only the graphs, in Mermaid: of those named, or that change."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what a release would change, and what it would cost."""
    from adloom.offline.features.plan import plan_features

    settings = project()
    planned = plan_features(settings, names)
    if as_json:
        emit(planned)
    elif not graph:
        _show_plan(planned, settings.feature_store.memory_limit_mb)
    if not as_json and (graph or names):
        for each in planned["features"]:
            if each.get("mermaid"):
                print(f"\n```mermaid\n{each['mermaid']}\n```")
    _exit_on(each["error"] for each in planned["features"])


@app.command()
def release(names: SomeNames = None, as_json: Json = False) -> None:
    """Publish each changed feature that compiles and works on recent history."""
    from adloom.offline.features.lifecycle import release_features

    _show(release_features(project(), names), as_json)


@app.command("list")
def list_(as_json: Json = False) -> None:
    """List the versions that workers hold: live, kept warm for a rollback, or pinned by the model."""
    from adloom.offline.features.lifecycle import list_features

    listed = list_features(project())
    if as_json:
        emit({"features": listed})
    elif not listed:
        print("No feature is released; run `adloom features release`.")
    else:
        rows = [
            (
                f.name,
                f.status,
                f.dtype,
                f.id,
                f.release,
                f.pinned_by,
                f.warm_until and format_time(f.warm_until),
            )
            for f in listed
        ]
        print_table(["feature", "status", "type", "id", "release", "pinned by", "warm until"], rows)


@app.command()
def rollback(names: Names, as_json: Json = False) -> None:
    """Undo the last release or retirement of these features."""
    from adloom.offline.features.lifecycle import roll_back_features

    _show(roll_back_features(project(), names), as_json)
    print("Undo the change in your files too, or the next release brings it back.", file=sys.stderr)


@app.command()
def retire(names: Names, as_json: Json = False) -> None:
    """Stop serving these features, unless the live model needs one."""
    from adloom.offline.features.lifecycle import retire_features

    _show(retire_features(project(), names), as_json)
    print("A feature that is still written in your files returns with the next release.", file=sys.stderr)


@app.command()
def verify(
    since: Annotated[str | None, typer.Option(help="A time, or a duration ago such as 1d.")] = None,
    as_json: Json = False,
) -> None:
    """Recompute the logged feature values from the archive, and count those that differ."""
    from adloom.offline.features.verify import verify_features

    with progress("Verifying requests") as update:
        report = verify_features(project(), time_option("--since", since) or 0, progress=update)
    if as_json:
        emit(report)
    elif report.requests:
        rows = [(f.name, f"{f.checked:,}", f"{f.mismatches:,}", f"{f.failed:,}") for f in report.features]
        print_table(["feature", "checked", "mismatches", "served as failed"], rows)
        print(
            f"\n{report.mismatches:,} mismatches in {report.requests:,} requests; "
            f"{report.pending:,} more await the archive."
        )
    if report.erased and not as_json:
        print(f"{report.erased:,} requests are of users who were erased, and are not compared.")
    if (changed := sum(f.erased for f in report.features)) and not as_json:
        print(f"{changed:,} values were made of the id of a user who was erased, and are no mismatch.")
    if not report.requests and not report.erased:
        raise AdloomError(
            "no served values are in the archive yet, so nothing was verified; wait for intake to archive "
            "some, or raise feature_store.log_share."
        )
    _exit_on(
        f"Feature {f.name!r} was served as {m.served!r} but recomputes to {m.recomputed!r} "
        f"for request {m.request_id!r} and ad {m.ad_id!r}."
        for f in report.features
        if (m := f.example)
    )


def _show_plan(planned: dict[str, Any], limit_mb: float) -> None:
    changes = [each for each in planned["features"] if each["action"] != "unchanged"]
    if changes:
        fields = ("name", "action", "nodes_shared", "nodes_new", "backfill")
        rows = [(*map(each.get, fields), _size(each.get("bytes_expected"))) for each in changes]
        print_table(["feature", "action", "nodes shared", "nodes new", "backfill", "memory"], rows)
        print()
    print(f"{len(planned['features']) - len(changes):,} unchanged.")
    print(
        "Nodes: {nodes_shared:,} shared, {nodes_new:,} new, {nodes_freed:,} freed once cold.".format(
            **planned
        )
    )
    backfill = "{backfill_nodes:,} of the stateful nodes, over {backfill}" if planned["backfill"] else "none"
    print(f"Backfill: {backfill.format(**planned)}.")
    if planned["bytes_expected"] is None:
        print("Memory: unknown, since the archive has no events to measure it on.")
    else:
        total, new = _size(planned["bytes_expected"]), _size(planned["bytes_new"])
        print(f"Memory: about {total}, of which {new} is new.")
    for each in changes:
        if (each.get("bytes_expected") or 0) > limit_mb * 2**20:
            print(f"{each['name']} is likely to outgrow feature_store.memory_limit_mb, and be stopped.")
    if unwritten := planned["live_but_not_written"]:
        print(f"No longer written, but live until retired: {', '.join(unwritten)}.")


def _size(size: int | None) -> str | None:
    from rich.filesize import decimal

    return None if size is None else decimal(size)


def _show(report: "ReleaseReport", as_json: bool) -> None:
    if as_json:
        emit({"release": report.number, "ok": report.ok, "features": report.features})
    else:
        if changed := [c for c in report.features if c.action != "unchanged"]:
            print_table(
                ["feature", "action", "id", "note"], [(c.name, c.action, c.id, c.note) for c in changed]
            )
            print()
        outcome = f"Published release {report.number}" if report.number else "Nothing was published"
        print(f"{outcome}; {len(report.features) - len(changed):,} unchanged.")
    _exit_on(change.error for change in report.features)


def _exit_on(errors: Iterable[str | None]) -> None:
    if found := [error for error in errors if error]:
        sys.stdout.flush()
        print(*(f"error: {error}" for error in found), sep="\n", file=sys.stderr)
        raise typer.Exit(1)
