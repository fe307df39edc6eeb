"""The user's own ranker module: loading it, trying it before any training, and exporting it."""

import runpy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from adloom.models.inputs.encoder import Encoder
from adloom.models.nn.exported import Exported, export
from adloom.models.nn.own import OwnRanker
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.training import RankerSettings
from adloom.storage.definitions import importable

_ROWS = 200


class OwnModule:
    """The class that `training.ranker.module` names."""

    def __init__(self, settings: Settings, named: str) -> None:
        file, _, name = named.rpartition(":")
        self._named, self._path = named, settings.path(file).absolute()
        with self.blamed():
            self.source = self._path.read_bytes()
            self._class = runpy.run_path(str(self._path)).get(name)
            if not (isinstance(self._class, type) and issubclass(self._class, nn.Module)):
                raise AdloomError(f"{file} has no torch.nn.Module called {name}")

    def ranker(self, encoder: Encoder, settings: RankerSettings) -> OwnRanker:
        assert self._class
        with self.blamed():
            return OwnRanker(encoder, settings, self._class)

    @torch.no_grad()
    def exported(self, ranker: OwnRanker) -> Exported:
        """The ranker's module as data, once that is seen to score each row alone, and as the module does."""
        shapes = [(count, ranker.settings.dim) for count in (ranker.request_tokens, ranker.candidate_tokens)]
        random, module = torch.Generator().manual_seed(0), ranker.own.cpu().eval()
        tokens = [torch.randn(_ROWS, *shape, generator=random) for shape in shapes]
        with self.blamed():
            logits = module(*tokens)
            if not isinstance(logits, Tensor) or logits.shape != (_ROWS, 2) or logits.dtype != torch.float32:
                got = (
                    f"{logits.dtype} {list(logits.shape)}"
                    if isinstance(logits, Tensor)
                    else type(logits).__name__
                )
                raise AdloomError(f"it must return float32 logits [n, 2], and for {_ROWS} rows gave {got}")
            program = export(module, shapes)
            if not torch.allclose(program(*tokens), logits, 1e-3, 1e-3, equal_nan=True):
                raise AdloomError("a row's logits must depend on that row alone")
        return program

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """For the user's code, which may import its neighbours. A failure names the setting and the line."""
        try:
            with importable(self._path.parent):
                yield
        except Exception as error:
            lines = [
                f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(self._path)
            ]
            why = str(error).strip().partition("\n")[0].rstrip(".")
            why = why if isinstance(error, AdloomError) else f"{type(error).__name__}: {why}"
            if type(error).__name__ == "GuardOnDataDependentSymNode":
                why = "it branches on a tensor's values; use torch.where"
            place = f" at line {lines[-1]}" if lines else ""
            raise AdloomError(
                f"training.ranker.module = {self._named!r} cannot be used{place}: {why}."
            ) from error


def own_module(settings: Settings, ranker: RankerSettings) -> OwnModule | None:
    return OwnModule(settings, ranker.module) if ranker.module else None
