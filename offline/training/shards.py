"""Encoded rows in local files, read back shuffled through a buffer of bounded size."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from adloom.models.training.fitting import TensorBatch

SHARD_ROWS = 4096
BUFFER_BYTES = 128 << 20


class Shards:
    """One set of encoded rows, as safetensors files in a folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._paths: list[Path] = []
        self.rows = 0

    def add(self, batch: TensorBatch, wanted: Tensor) -> None:
        """Keep the rows where `wanted` is true."""
        for rows in filter(len, wanted.nonzero().squeeze(1).split(SHARD_ROWS)):
            self._paths.append(self._folder / f"{len(self._paths)}.safetensors")
            safetensors.torch.save_file(_take(batch, rows), self._paths[-1])
            self.rows += len(rows)

    def sample(self, limit: int) -> TensorBatch:
        """At most about `limit` rows, evenly spread."""
        stride = math.ceil(self.rows / limit)
        shards = map(safetensors.torch.load_file, self._paths)
        return _join({name: values[::stride].clone() for name, values in shard.items()} for shard in shards)

    def batches(self, size: int, seed: int) -> Iterator[TensorBatch]:
        random = torch.Generator().manual_seed(seed)
        waiting = [self._paths[index] for index in torch.randperm(len(self._paths), generator=random)]
        held: list[TensorBatch] = []
        while waiting:
            room = BUFFER_BYTES
            while waiting and room > 0:
                room -= waiting[-1].stat().st_size
                held.append(safetensors.torch.load_file(waiting.pop()))
            buffer, held = _join(held), []
            for rows in torch.randperm(len(buffer["clicked"]), generator=random).split(size):
                if len(rows) < size and waiting:
                    held.append(_take(buffer, rows))
                else:
                    yield _take(buffer, rows)


def _take(batch: TensorBatch, rows: Tensor) -> TensorBatch:
    return {name: values.index_select(0, rows) for name, values in batch.items()}


def _join(batches: Iterable[TensorBatch]) -> TensorBatch:
    parts = list(batches)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
