"""`archive verify` and `archive accept-gaps`."""

from typing import Annotated

import typer

from adloom.cli.common import Json, emit, project
from adloom.schemas.errors import AdloomError, UsageError

app = typer.Typer(help="Check that the archive is whole.", no_args_is_help=True)


@app.command()
def verify(as_json: Json = False) -> None:
    """Read every file against its checksums, and look for missing offsets."""
    from adloom.storage.archive import Archive
    from adloom.storage.audit import audit
    from adloom.storage.data_dir import Storage

    found = audit(archive := Archive(Storage(project())))
    if not found.files and not found.problems and archive.identity() is None:
        raise AdloomError(f"{archive.storage.root} has no archive; check data_dir, or run intake first.")
    if as_json:
        emit(found)
    else:
        whole = "otherwise whole" if found.given_up else "whole"
        for offsets in found.given_up:
            print(f"Given up, and so in no figure: {offsets}.")
        print("\n".join(found.problems) or f"The archive is {whole}: {found.files:,} files.")
    if found.problems:
        raise AdloomError(f"the archive is not whole; problems found: {len(found.problems):,}.")


@app.command()
def accept_gaps(
    yes: Annotated[bool, typer.Option("--yes", help="Without it, nothing is changed.")] = False,
    as_json: Json = False,
) -> None:
    """Give up missing offsets for good, so that figures are given without their rows."""
    from adloom.storage.archive import Archive
    from adloom.storage.audit import accept_gaps
    from adloom.storage.data_dir import Storage

    if not yes:
        raise UsageError(
            "missing rows would be gone from every bill and figure. First run intake, which writes again "
            "what Kafka still has, and see what is left with `adloom archive verify`; then give --yes."
        )
    settings = project()
    gaps = accept_gaps(Archive(Storage(settings)), settings.attributes)
    if as_json:
        emit([gap._asdict() for gap in gaps])
        return
    for gap in gaps:
        print(f"Gave up {gap.offsets}.")
    if not gaps:
        print("The archive has no gaps.")
