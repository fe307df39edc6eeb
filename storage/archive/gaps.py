"""Offsets that the archive should hold and does not."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adloom.storage.archive.files import ROOT, ArchiveFile
from adloom.storage.data_dir import Storage

_ENDS = f"{ROOT}/ends"


class Gap(NamedTuple):
    dataset: str
    partition: int
    start: int
    end: int

    def __str__(self) -> str:
        return (
            f"The archive lacks offsets {self.start} to {self.end - 1} of {self.dataset}, partition "
            f"{self.partition}. Intake writes them again while Kafka has them; else restore them from a "
            "backup, or give them up with `adloom archive accept-gaps`."
        )


def find_gaps(
    dataset: str, cover: Sequence[ArchiveFile], from_zero: bool, ends: Mapping[int, int]
) -> list[Gap]:
    """Between the files, before them if they should start `from_zero`, and after them up to `ends`."""
    gaps, reached = [], dict[int, int]()
    for file in cover:
        if file.start > (at := reached.get(file.partition, 0 if from_zero else file.start)):
            gaps.append(Gap(dataset, file.partition, at, file.start))
        reached[file.partition] = file.end
    short = (Gap(dataset, partition, reached.get(partition, 0), end) for partition, end in ends.items())
    return gaps + [gap for gap in short if gap.start < gap.end]


def noted_ends(storage: Storage, dataset: str) -> dict[int, int]:
    """How far each partition is known to be archived. Without this, a lost last file would not show."""
    names = (path.rpartition("/")[2].partition("-") for path in storage.list(f"{_ENDS}/{dataset}"))
    return {int(partition): int(end) for partition, _, end in names if partition.isdigit() and end.isdigit()}


def note_ends(storage: Storage, dataset: str, ends: Mapping[int, int]) -> None:
    """An empty file's name holds each. The greatest counts, so a writer that is behind does no harm."""
    noted = noted_ends(storage, dataset)
    for partition, end in ends.items():
        if end > noted.get(partition, 0):
            storage.write(f"{_ENDS}/{dataset}/{partition:04}-{end:012}")
            storage.delete(f"{_ENDS}/{dataset}/{partition:04}-{noted.get(partition, 0):012}")
