"""Checkpoints in `data_dir`, filed under a digest of the run's settings and features."""

import hashlib
from typing import Any

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from adloom.schemas.errors import AdloomError, check_format
from adloom.storage.data_dir import Storage

FORMAT = 1


class Run(msgspec.Struct, frozen=True):
    """A training run's record, from which a resumed run finds the same rows and the same start."""

    until: int
    rows: int
    warm_start: str | None
    format: int = FORMAT


class Checkpoints:
    """The checkpoints of one training run."""

    def __init__(self, storage: Storage, recipe: Any) -> None:
        self._storage = storage
        self._folder = f"checkpoints/{hashlib.sha256(msgspec.json.encode(recipe)).hexdigest()[:16]}"

    def begin(self, run: Run) -> None:
        self.clear()
        self._storage.write(f"{self._folder}/run.json", msgspec.json.encode(run))

    def interrupted(self) -> Run:
        path = f"{self._folder}/run.json"
        if not self._storage.exists(path):
            raise AdloomError("no interrupted run has these settings and features; train without --resume.")
        try:
            run = msgspec.json.decode(self._storage.read(path), type=Run)
        except msgspec.DecodeError:
            raise _damaged(path) from None
        check_format(path, run.format, FORMAT)
        return run

    def save(self, stage: str, state: dict[str, Tensor]) -> None:
        self._storage.write(f"{self._folder}/{stage}.safetensors", safetensors.torch.save(state))

    def load(self, stage: str) -> dict[str, Tensor] | None:
        path = f"{self._folder}/{stage}.safetensors"
        try:
            return safetensors.torch.load(self._storage.read(path)) if self._storage.exists(path) else None
        except SafetensorError:
            raise _damaged(path) from None

    def clear(self) -> None:
        for path in self._storage.list(self._folder):
            self._storage.delete(path)


def _damaged(path: str) -> AdloomError:
    return AdloomError(f"{path} in data_dir is damaged; train without --resume.")
