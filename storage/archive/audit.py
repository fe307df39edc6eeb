"""Proving that the archive is whole, and giving up what is lost."""

from contextlib import suppress

from msgspec import Struct

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.storage.archive.archive import DATASETS, Archive, empty_rows
from adloom.storage.archive.gaps import Gap, given_up, note_given_up
from adloom.storage.clock import now_ms


class Audit(Struct):
    """How many files were read and left unread, what is missing or damaged, and what was given up."""

    files: int
    unread: int
    problems: list[str]
    given_up: list[str]


def audit(archive: Archive, most_bytes: float = float("inf")) -> Audit:
    """Look for gaps everywhere, and check the newest files, up to `most_bytes` of them."""
    listings = [archive.listing(dataset) for dataset in DATASETS]
    problems = [str(gap) for listing in listings for gap in listing.gaps]
    files = sorted((file for listing in listings for file in listing.cover), key=lambda file: file.date)
    count = 0
    while files and (most_bytes := most_bytes - files[-1].size) >= 0:
        count += 1
        try:
            with suppress(FileNotFoundError):  # merged into another since the listing
                archive.check(files.pop())
        except AdloomError as error:
            problems.append(str(error))
    return Audit(count, len(files), problems, [gap.offsets for gap in given_up(archive.storage)])


def accept_gaps(archive: Archive, attributes: Attributes) -> list[Gap]:
    """Cover each gap with a file that has no rows."""
    gaps = [gap for dataset in DATASETS for gap in archive.gaps(dataset)]
    for gap in gaps:
        note_given_up(archive.storage, gap)
        archive.write(*gap, empty_rows(gap.dataset, attributes), now_ms())
    return gaps
