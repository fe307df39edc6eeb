"""`adloom sql` and `adloom report`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from adloom.cli.common import Json, Live, emit, progress, project
from adloom.schemas.errors import UsageError

app = typer.Typer()


@app.command()
def sql(
    query: Annotated[str | None, typer.Argument(help="DuckDB SQL. Without it: stdin, or a prompt.")] = None,
    format_: Annotated[
        Literal["table", "json", "jsonl", "csv", "parquet"] | None,
        typer.Option("--format", help="By default a table, or what the output file's name says."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the rows to this file.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave formulas and control characters in CSV.")] = False,
    live: Live = False,
    json: Json = False,
) -> None:
    """Query the archive with DuckDB. SHOW TABLES lists the views."""
    from adloom.offline.analysis.sql import connect
    from adloom.offline.analysis.sql.output import format_of, prompt, run_query

    if json and (format_ not in (None, "json") or (output and not format_ and format_of(output) != "json")):
        raise UsageError("--json disagrees with the format or the output file's name; give only one.")
    chosen = "json" if json else format_ or (format_of(output) if output else "table")
    is_prompt = query is None and sys.stdin.isatty()
    if output and (is_prompt or chosen == "table" or not output.parent.is_dir()):
        raise UsageError("--output needs a query, a folder that exists, and a format other than table.")
    if chosen == "parquet" and not output and sys.stdout.isatty():
        raise UsageError("Parquet is not for a terminal; name a file with --output.")
    with connect(project(), live) as connection:
        if is_prompt:
            prompt(connection, chosen, raw)
        else:
            run_query(connection, query or sys.stdin.read(), chosen, output, raw)


@app.command()
def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    since: Annotated[
        str | None, typer.Option(help='A time, or a duration back from the newest event, such as "7d".')
    ] = None,
    until: Annotated[str | None, typer.Option(help="A time; what is at or after it is left out.")] = None,
    advertiser: Annotated[
        str | None, typer.Option(help="Write that advertiser's page, with nobody else's figures.")
    ] = None,
    live: Live = False,
    json: Json = False,
) -> None:
    """Write one HTML page on money, budgets, traffic, click rates, calibration, latency and features."""
    from adloom.offline.analysis.report import write_report

    with progress("Reading the archive"):
        figures = write_report(project(), output, since, until, live, advertiser)
    emit({"path": output, "figures": figures}) if json else print(output)
