"""Compaction and retention. Each is safe to cut short, and to run in two processes at once."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from adloom.schemas.messages import Positions
from adloom.storage.archive.archive import Archive
from adloom.storage.archive.files import ArchiveFile, file_path, utc_date

TARGET_BYTES = 64 << 20
MERGE_AT = 8  # files


def compact(archive: Archive, dataset: str, cover: Sequence[ArchiveFile], now: int) -> Iterator[ArchiveFile]:
    """Merge one partition's small files, and yield each new one. This deletes none that they supersede."""
    for run in _runs(cover):
        files = _worth_merging(run, closed=run[0].date < utc_date(now))
        # Attributes declared later are read from the rows' JSON only where their column is absent.
        for _, alike in groupby(files, lambda file: archive.schema(file).serialize().to_pybytes()):
            if len(merged := list(alike)) > 1:
                yield _merge(archive, dataset, merged)


def expired(cover: Sequence[ArchiveFile], retention_ms: int, now: int) -> list[ArchiveFile]:
    """One partition's leading files of days that ended over the retention ago.

    The last file always stays, because its name is the record of where archiving goes on.
    """
    first_kept = utc_date(max(0, now - retention_ms))
    count = next((at for at, file in enumerate(cover) if file.date >= first_kept), len(cover) - 1)
    return list(cover[:count])


def behind(files: Sequence[ArchiveFile], base: Positions | None) -> list[ArchiveFile]:
    """The event files whose rows are all in the base snapshot."""
    ends = dict(enumerate(base.events)) if base else {}
    return [file for file in files if file.end <= ends.get(file.partition, 0)]


def _runs(cover: Sequence[ArchiveFile]) -> Iterator[list[ArchiveFile]]:
    """Neighbours of one date, with no gap, that together stay under the target size."""
    run: list[ArchiveFile] = []
    size = 0
    for file in cover:
        if run and (
            file.date != run[-1].date or file.start != run[-1].end or size + file.size > TARGET_BYTES
        ):
            yield run
            run, size = [], 0
        run.append(file)
        size += file.size
    if run:
        yield run


def _worth_merging(run: list[ArchiveFile], closed: bool) -> list[ArchiveFile]:
    """While a day is open, a file joins a merge only if that doubles it, so a row is rewritten few times."""
    if closed or any(file.trimmed for file in run):
        return run if len(run) > 1 else []
    after = sum(file.size for file in run)
    for at, file in enumerate(run[: len(run) - MERGE_AT + 1] if len(run) >= MERGE_AT else []):
        after -= file.size
        if file.size <= after:
            return run[at:]
    return []


def _merge(archive: Archive, dataset: str, files: list[ArchiveFile]) -> ArchiveFile:
    first, end = files[0], files[-1].end
    path = file_path(dataset, first.date, first.partition, first.start, end)
    tables = (table for file in files for table in archive.read_file(file))
    archive.write_file(path, archive.schema(first), tables)
    return ArchiveFile(path, first.partition, first.start, end, first.date)
