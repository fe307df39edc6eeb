"""Offsets that the archive should hold and does not."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from adloom.storage.archive.files import ROOT, ArchiveFile
from adloom.storage.data_dir import Storage

EXTENTS = f"{ROOT}/extents"
_GIVEN_UP = f"{ROOT}/given-up"
_NOTE = b"\n"  # only the name counts, but some tools do not copy an empty file

Side = Literal["starts", "ends"]


class Gap(NamedTuple):
    dataset: str
    partition: int
    start: int
    end: int

    @property
    def offsets(self) -> str:
        return f"offsets {self.start} to {self.end - 1} of {self.dataset}, partition {self.partition}"

    def __str__(self) -> str:
        return (
            f"The archive lacks {self.offsets}. Intake writes them again while Kafka has them; else restore "
            "them from a backup, or give them up with `adloom archive accept-gaps`."
        )


def find_gaps(
    dataset: str, cover: Sequence[ArchiveFile], starts: Mapping[int, int], ends: Mapping[int, int]
) -> list[Gap]:
    """Between the files, and before and after them where a partition's start or end is known."""
    gaps, reached = [], dict(starts)
    for file in cover:
        if file.start > (at := reached.get(file.partition, file.start)):
            gaps.append(Gap(dataset, file.partition, at, file.start))
        reached[file.partition] = max(at, file.end)
    short = (Gap(dataset, partition, reached.get(partition, 0), end) for partition, end in ends.items())
    return gaps + [gap for gap in short if gap.start < gap.end]


def note_given_up(storage: Storage, gap: Gap) -> None:
    storage.write(f"{_GIVEN_UP}/{gap.dataset}/{gap.partition:04}-{gap.start:012}-{gap.end:012}", _NOTE)


def given_up(storage: Storage) -> list[Gap]:
    """The gaps that were covered with empty files, which would otherwise pass for quiet times."""
    names = (re.search(r"/(\w+)/(\d+)-(\d+)-(\d+)$", path) for path in storage.list(_GIVEN_UP))
    return [Gap(name[1], *map(int, name.groups()[1:])) for name in names if name]


def noted(storage: Storage, dataset: str, side: Side) -> dict[int, int]:
    """Where each partition should start or end. Without this, a lost first or last file would not show."""
    names = (path.rpartition("/")[2].partition("-") for path in storage.list(f"{EXTENTS}/{dataset}/{side}"))
    return {int(partition): int(at) for partition, _, at in names if partition.isdigit() and at.isdigit()}


def note(storage: Storage, dataset: str, side: Side, offsets: Mapping[int, int]) -> None:
    """A file's name holds each. The greatest counts, so a writer that is behind does no harm."""
    folder, held = f"{EXTENTS}/{dataset}/{side}", noted(storage, dataset, side)
    for partition, offset in offsets.items():
        if offset > held.get(partition, -1):
            storage.write(f"{folder}/{partition:04}-{offset:012}", _NOTE)
            if partition in held:
                storage.delete(f"{folder}/{partition:04}-{held[partition]:012}")
