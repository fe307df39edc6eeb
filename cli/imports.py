"""`adloom import`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from adloom.cli.common import Json, emit, progress, project

app = typer.Typer()


@app.command("import")
def import_(
    kind: Annotated[Literal["ads", "events"], typer.Argument(help="What the files hold.")],
    files: Annotated[
        list[str],
        typer.Argument(help="CSV, TSV, JSON, JSON Lines or Parquet; folders, patterns, or - for stdin."),
    ],
    mapping: Annotated[
        Path | None, typer.Option(help="A TOML file that says how columns become fields.")
    ] = None,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Print a mapping to edit; import nothing.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Import nothing if any row is refused.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop all earlier imports of this kind, to correct one.")
    ] = False,
    json: Json = False,
) -> None:
    """Add past ads or events to the archive. Needs no broker."""
    from adloom.offline.importing import import_files
    from adloom.offline.importing.suggest import suggest_mapping

    settings = project()
    if suggest:
        text = suggest_mapping(files, kind, settings.attributes, mapping)
        emit({"mapping": text}) if json else print(text, end="")
        return
    with progress(f"Importing {kind}") as update:
        report = import_files(settings, kind, files, mapping, strict=strict, replace=replace, progress=update)
    emit(report) if json else print(*report.lines(), sep="\n")
