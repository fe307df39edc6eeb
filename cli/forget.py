"""`adloom forget`."""

from pathlib import Path
from typing import Annotated

import typer

from adloom.cli.common import Json, emit, progress, project
from adloom.schemas.errors import AdloomError, UsageError

app = typer.Typer()


@app.command()
def forget(
    user_ids: Annotated[list[str] | None, typer.Argument(help="The users to erase.")] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            help="One id on each line, or a table with a user_id column; - for stdin.", allow_dash=True
        ),
    ] = None,
    again: Annotated[
        bool,
        typer.Option(
            "--again", help="Go over every file for those erased before, as after a backup's return."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Erase users for good, and print a receipt. Needs no broker, and is safe beside a running pipeline."""
    from adloom.offline import erasure
    from adloom.offline.erasure.id_files import read_user_ids

    ids = [*(user_ids or ()), *(read_user_ids(file) if file else ())]
    if not ids and not again:
        raise UsageError("give the ids of the users to forget, or --file with one on each line.")
    with progress("Erasing") as update:
        receipt = erasure.forget(project(), ids, update)
    emit(receipt) if as_json else print(*receipt.lines(), sep="\n")
    if receipt.problems:
        raise AdloomError(f"the erasure is not whole; files left: {len(receipt.problems):,}.")
