"""The device's copies of the index's arrays, which are updated in place, with no wait unless they grow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adloom.models.runtime.gpu.graphs import release_memory, staged
from adloom.operators.index.layout import BLOCK, TILE, Ads, round_up
from adloom.operators.index.metric import FOR_QUERIES
from adloom.operators.index.placement import Placement
from adloom.operators.index.rules import Rules

_AT_ONCE = 2**18  # rows, which bounds the pinned memory that they pass through


class RowColumns(NamedTuple):
    """`Ads`, with each row's slot and rule."""

    codes: Tensor
    scales: Tensor
    biases: Tensor
    ties: Tensor
    slots: Tensor
    rules: Tensor


class BlockColumns(NamedTuple):
    """The blocks' `Balls`, with a bit for each of their ads that is a stray, and for each that is open."""

    codes: Tensor
    scales: Tensor
    biases: Tensor
    radii: Tensor
    strays: Tensor
    opens: Tensor


class DeviceAds:
    """One model's ads in the order of their placement. The rows past the host's are closed."""

    def __init__(self, ads: Ads, placement: Placement, device: str) -> None:
        self.rows = RowColumns(*_empty(_by_row(ads, placement), device))
        self.blocks = BlockColumns(*_empty(_by_block(placement), device))
        self.inverse = torch.zeros(placement.metric.shape[1:], device=device)
        self.scans: dict[Any, Any] = {}  # those that were recorded over these columns
        self.open_version = -1
        self.reserve(len(ads.ties))
        self.send_metric(placement)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.rows, *self.blocks, *self.scans.values()))

    def reserve(self, count: int) -> None:
        if count > (held := len(self.rows.ties)):
            self.scans.clear()
            count = round_up(max(count, held + held // 8), TILE)
            self.rows = RowColumns(*_longer(self.rows, count))
            self.blocks = BlockColumns(*_longer(self.blocks, count // BLOCK))
            torch.arange(held, count, out=self.rows.slots[held:])
            if held:  # no later size fits in an earlier one, and together they are eight times the last
                release_memory()

    def send(self, ads: Ads, placement: Placement, rows: np.ndarray) -> None:
        """Follow the host in these rows and their blocks."""
        self.reserve(len(ads.ties))
        _send(_by_row(ads, placement), rows, self.rows)
        _send(_by_block(placement), np.unique(rows // BLOCK), self.blocks)

    def send_biases(self, ads: Ads, placement: Placement, rows: np.ndarray) -> None:
        self.reserve(len(ads.ties))
        _send([ads.biases], rows, [self.rows.biases])
        _send([placement.blocks.biases], rows // BLOCK, [self.blocks.biases])

    def send_open(self, placement: Placement) -> None:
        _send_all(placement.open.view(np.int16), self.blocks.opens)

    def send_metric(self, placement: Placement) -> None:
        """With the strays, which a change of metric makes of every ad."""
        self.reserve(len(placement.rows))
        _send_all(placement.metric[FOR_QUERIES], self.inverse)
        _send_all(placement.strays.view(np.int16), self.blocks.strays)


class DeviceRules:
    """The compiled targeting rules. `version` changes when they move, or outgrow `condition_count`."""

    def __init__(self, rules: Rules, device: str) -> None:
        self.rules, self.version, self.condition_count = rules, 0, 0
        self.spans, *self.steps = _empty([rules.spans, rules.steps.conditions, rules.steps.links], device)
        self._steps_sent, self._compactions = 0, -1
        self.send(np.zeros(0, np.int64))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in (self.spans, *self.steps))

    def send(self, written: np.ndarray) -> None:
        """Follow the host, where only these rules can be new."""
        spans, steps, conditions = self.rules.spans, self.rules.steps, self.rules.conditions.size
        count = len(steps.rules)
        if len(spans) > len(self.spans) or count > len(self.steps[0]) or conditions > self.condition_count:
            (self.spans,) = _longer([self.spans], _ample(len(spans), len(self.spans)))
            self.steps = _longer(self.steps, _ample(count, len(self.steps[0])))
            self.version, self.condition_count = self.version + 1, _ample(conditions, self.condition_count)
        if self._compactions != self.rules.compactions:
            self._steps_sent, self._compactions, written = 0, self.rules.compactions, np.arange(len(spans))
        _send([spans], np.unique(written), [self.spans])
        _send([steps.conditions, steps.links], np.arange(self._steps_sent, count), self.steps)
        self._steps_sent = count


def _by_row(ads: Ads, placement: Placement) -> list[np.ndarray]:
    return [*ads, placement.slots, placement.rules]


def _by_block(placement: Placement) -> list[np.ndarray]:
    return [*placement.blocks, placement.strays.view(np.int16), placement.open.view(np.int16)]


def _ample(count: int, held: int) -> int:
    return max(held, round_up(count + count // 4 + 1, 256))


def _empty(columns: Sequence[np.ndarray], device: str) -> list[Tensor]:
    return [torch.tensor(column[:0], device=device) for column in columns]


def _longer(columns: Sequence[Tensor], count: int) -> list[Tensor]:
    longer = [column.new_zeros((count, *column.shape[1:])) for column in columns]
    for new, old in zip(longer, columns, strict=True):
        new[: len(old)] = old
    return longer


def _send(columns: Sequence[np.ndarray], rows: np.ndarray, targets: Sequence[Tensor]) -> None:
    device = targets[0].device
    for first in range(0, len(rows), _AT_ONCE):
        part = rows[first : first + _AT_ONCE].astype(np.int64)
        places = staged(part, device).to(device, non_blocking=True)
        for column, target in zip(columns, targets, strict=True):
            target.index_copy_(0, places, staged(column[part], device).to(device, non_blocking=True))


def _send_all(column: np.ndarray, target: Tensor) -> None:
    target[: len(column)].copy_(staged(column, target.device), non_blocking=True)
