"""`adloom forget`."""

import sys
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
        Path | None, typer.Option(help="A file with one id on each line, or - for stdin.", allow_dash=True)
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

    ids = [*(user_ids or ()), *(_ids_in(file) if file else ())]
    if not ids and not again:
        raise UsageError("give the ids of the users to forget, or --file with one on each line.")
    with progress("Erasing") as update:
        receipt = erasure.forget(project(), ids, update)
    emit(receipt) if as_json else print(*receipt.lines(), sep="\n")
    if receipt.problems:
        raise AdloomError(f"the erasure is not whole; files left: {len(receipt.problems):,}.")


def _ids_in(file: Path) -> list[str]:
    data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text; save it as that, with one id on each line.") from None
    ids = [id_ for line in text.replace("\r", "\n").split("\n") if (id_ := line.strip())]
    if odd := next((id_ for id_ in ids if id_[0] in '"[{' or {",", "\t", ";"} & set(id_)), None):
        raise UsageError(
            f"line {ids.index(odd) + 1} of {file} looks like CSV or JSON; put one bare id on each line, "
            "or give such an id as an argument."
        )
    return ids
