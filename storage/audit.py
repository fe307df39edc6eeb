"""Proving that the archive and the imports are whole, and giving up what is lost."""

from contextlib import suppress
from typing import get_args

from msgspec import Struct

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.storage.archive.archive import DATASETS, Archive, empty_rows
from adloom.storage.archive.gaps import Gap, given_up, note_given_up
from adloom.storage.clock import now_ms
from adloom.storage.imports import SegmentKind, Segments

_ROW_BYTES = 32  # about, in an imported file whose size was not noted


class Audit(Struct):
    """How many files were read and left unread, what is missing or damaged, and what was given up."""

    files: int
    unread: int
    problems: list[str]
    given_up: list[str]


def audit(archive: Archive, most_bytes: float = float("inf")) -> Audit:
    """Look for gaps everywhere, and check the newest files, up to `most_bytes` of each kind."""
    imports = _audit_imports(Segments(archive.storage), most_bytes)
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
    lost = [gap.offsets for gap in given_up(archive.storage)]
    return Audit(count + imports.files, len(files) + imports.unread, problems + imports.problems, lost)


def _audit_imports(segments: Segments, most_bytes: float) -> Audit:
    found = Audit(0, 0, [], [])
    try:
        segments.require_whole()
    except AdloomError as error:
        return Audit(0, 0, [str(error)], [])
    parts = [part for kind in get_args(SegmentKind) for each in segments.select(kind) for part in each.parts]
    for part in reversed(parts):
        is_read = (most_bytes := most_bytes - (part.size or part.rows * _ROW_BYTES)) >= 0
        found.files, found.unread = found.files + is_read, found.unread + (not is_read)
        try:
            segments.check(part, every_byte=is_read)
        except AdloomError as error:
            found.problems.append(str(error))
    return found


def accept_gaps(archive: Archive, attributes: Attributes) -> list[Gap]:
    """Cover each gap with a file that has no rows."""
    gaps = [gap for dataset in DATASETS for gap in archive.gaps(dataset)]
    for gap in gaps:
        note_given_up(archive.storage, gap)
        archive.write(*gap, empty_rows(gap.dataset, attributes), now_ms())
    return gaps
