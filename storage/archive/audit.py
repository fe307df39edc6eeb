"""Proving that the archive is whole, and giving up what is lost."""

from contextlib import suppress

from msgspec import Struct

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.storage.archive.archive import DATASETS, Archive, empty_rows
from adloom.storage.archive.gaps import Gap
from adloom.storage.clock import now_ms


class Audit(Struct):
    """How many files were read, how many were left unread, and what is missing or damaged."""

    files: int
    unread: int
    problems: list[str]


def audit(archive: Archive, most_bytes: float = float("inf")) -> Audit:
    """Look for gaps everywhere, and check the newest files, up to `most_bytes` of them."""
    problems = [str(gap) for dataset in DATASETS for gap in archive.gaps(dataset)]
    files = sorted((file for each in DATASETS for file in archive.files(each)), key=lambda file: file.date)
    count = 0
    while files and (most_bytes := most_bytes - files[-1].size) >= 0:
        count += 1
        try:
            with suppress(FileNotFoundError):  # merged into another since the listing
                archive.check(files.pop())
        except AdloomError as error:
            problems.append(str(error))
    return Audit(count, len(files), problems)


def accept_gaps(archive: Archive, attributes: Attributes) -> list[Gap]:
    """Cover each gap with a file that has no rows."""
    gaps = [gap for dataset in DATASETS for gap in archive.gaps(dataset)]
    for gap in gaps:
        archive.write(*gap, empty_rows(gap.dataset, attributes), now_ms())
    return gaps
