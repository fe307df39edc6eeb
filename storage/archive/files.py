"""Names of archive files, and the choice of one cover among files that may overlap."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

ROOT = "archive"

_NAME = re.compile(r"date=(\d{4}-\d\d-\d\d)/(\d+)-(\d+)-(\d+)\.parquet$")


@dataclass(frozen=True)
class ArchiveFile:
    """One file: all rows of offsets `start` up to `end` (exclusive) of one partition."""

    path: str
    partition: int
    start: int
    end: int
    date: str
    size: int = 0
    trimmed: bool = False
    """The file also holds rows before `start`, which belong to the file before it in the cover."""


def utc_date(time_ms: int) -> str:
    return datetime.fromtimestamp(time_ms // 1000, UTC).date().isoformat()


def file_path(dataset: str, date: str, partition: int, start: int, end: int) -> str:
    return f"{ROOT}/{dataset}/date={date}/{partition:04}-{start:012}-{end:012}.parquet"


def dataset_of(path: str) -> str:
    return path.split("/")[1]


def parse_path(path: str, size: int = 0) -> ArchiveFile | None:
    """What a file's name says of it, or None if it is not an archive file."""
    if not (name := _NAME.search(path)):
        return None
    return ArchiveFile(path, int(name[2]), int(name[3]), int(name[4]), name[1], size)


def choose_cover(files: Iterable[ArchiveFile]) -> list[ArchiveFile]:
    """The fewest files that hold every archived offset once, by partition and offset.

    A file that is left out lies within the others, so deleting it never loses a row.
    """
    cover: list[ArchiveFile] = []
    for file in sorted(files, key=lambda file: (file.partition, file.start, -file.end, file.path)):
        if not cover or cover[-1].partition != file.partition or file.start >= cover[-1].end:
            cover.append(file)
        elif file.end > cover[-1].end:
            replaces_last = file.start <= cover[-1].start
            start = cover.pop().start if replaces_last else cover[-1].end
            cover.append(replace(file, start=start, trimmed=start > file.start))
    return cover


def superseded(files: Iterable[ArchiveFile]) -> list[ArchiveFile]:
    """Files that lie within one other file. Only these are deleted, so rival deleters cannot open a gap."""
    found: list[ArchiveFile] = []
    widest: ArchiveFile | None = None
    for file in sorted(files, key=lambda file: (file.partition, file.start, -file.end, file.path)):
        if widest and widest.partition == file.partition and file.end <= widest.end:
            found.append(file)
        else:
            widest = file
    return found
