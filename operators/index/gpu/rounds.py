"""The launches of one scan, which depend on the sizes of its arrays and on nothing in them.

The ads are scanned once, in rounds that each take a wider sample of the blocks. A round holds on to the ads
that reach the k-th best of those before it. Masks are cleared on the way, so no ad is scored twice.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from adloom.operators.index.gpu import masking, scoring, selecting
from adloom.operators.index.gpu.lanes import PLAN, TALLY
from adloom.operators.index.gpu.mirrors import DeviceAds, DeviceRules
from adloom.operators.index.layout import BLOCK, GROUP, TILE, round_up

MOST_LANES = 64

# In units of k: the ads of the first round, about how many a later round adds, and the room for them.
FIRST_ROUND, GROWTH, ROOM = 32, 36, 128

# What a program takes at a time. `python -m benchmarks.gpu.registers` shows what these cost.
_RULES, _ADMITTED, _SCREENED_BYTES, _SPAN, _GATED, _SELECTED, _ORDERED = 64, 1024, 8192, 1024, 32, 2048, 32
_GATES = 1024  # programs, which is about two for each that an H100 runs at once

# A fused multiply-add rounds once where the CPU rounds twice, and the scores must be the same.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 1}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants_and_options: int) -> None:
    """Where `maxnreg` is given, ptxas would otherwise spill a few bytes to save as many registers."""
    kernel[grid](*arguments, **constants_and_options, **OPTIONS)


class Rounds:
    """A scan for `lanes` searches of up to `most` ads each, with all the memory that it works in."""

    def __init__(
        self,
        ads: DeviceAds,
        rules: DeviceRules,
        shape: tuple[int, int],
        lanes: int,
        most: int,
        skipping: bool,
    ) -> None:
        self._rows, self._blocks, self._inverse = ads.rows, ads.blocks, ads.inverse
        self._rules = rules.spans, *rules.steps
        (experts, given), (count, dim) = shape, ads.rows.codes.shape
        self.inputs = [  # the shapes and types of a call's
            ((lanes, PLAN.value), torch.int64),
            ((MOST_LANES, 2 * experts, given + 1), torch.float32),
            ((lanes // GROUP, rules.condition_count), torch.uint8),
            ((lanes, count // 32), torch.int32),
        ]
        self._lanes, self._groups, self._tiles = lanes, lanes // GROUP, count // TILE
        self._most, self._room, self._skipping = most, ROOM * most, skipping
        self._shape = {"DIM": dim, "WIDE": next_power_of_2(dim), "EXPERTS": experts}
        self._memory: list[Tensor] = []
        self._verdicts = self._zeros(torch.uint8, self._groups * len(rules.spans))
        self._masks = self._zeros(torch.uint8, self._groups * count)
        self._lengths, *floats = (self._zeros(torch.float32, lanes * 2 * experts) for _ in range(3))
        self._query = self._zeros(torch.int8, lanes * 2 * experts * dim), *floats
        self._lists = self._zeros(torch.int32, round_up(_GATES, self._groups) * 2 * _SPAN)
        self._held = [self._zeros(t, lanes * self._room) for t in (torch.int64, torch.int64, torch.int32)]
        self._result = self._zeros(torch.int64, lanes * (TALLY.value + most))
        self._tally, self._best = self._result.tensor_split([lanes * TALLY.value])

    @property
    def nbytes(self) -> int:
        inputs = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.inputs)
        return inputs + sum(each.nbytes for each in self._memory)

    def __call__(self, plan: Tensor, queries: Tensor, truths: Tensor, bitmaps: Tensor) -> Tensor:
        """Every lane's tally, and then every lane's best ads."""
        dim, experts = self._shape["DIM"], self._shape["EXPERTS"]
        given: tuple[Any, ...] = queries, plan, *self._query, self._tally
        launch(scoring.begin, (self._groups,), *given, GIVEN=queries.shape[2] - 1, DIM=dim, EXPERTS=experts)
        if self._skipping:
            given = *self._query[:2], self._inverse, self._lengths
            launch(scoring.measure, (self._lanes,), *given, **self._shape)
        self._mask(plan, truths, bitmaps)
        for number, stride in enumerate(strides(self._tiles * TILE, self._most)):
            self._score(stride, self._skipping and number > 0)
            given = plan, *self._held, self._tally, self._room
            launch(selecting.select, (self._lanes,), *given, ADS=_SELECTED, num_warps=16, maxnreg=128)
        given = *self._held, self._rows.slots, self._tally, self._best, self._room, self._most
        launch(selecting.order, (self._most // _ORDERED, self._lanes), *given, ADS=_ORDERED, maxnreg=128)
        return self._result

    def _mask(self, plan: Tensor, truths: Tensor, bitmaps: Tensor) -> None:
        rows, rule_count = self._rows, len(self._rules[0])
        launch(
            masking.judge, (rule_count // _RULES, self._groups),
            *self._rules, truths, self._verdicts, rule_count, truths.shape[1], RULES=_RULES,
        )  # fmt: skip
        launch(
            masking.admit, (self._tiles * TILE // _ADMITTED,),
            self._blocks.opens, rows.rules, rows.slots, self._verdicts, plan, bitmaps, self._masks,
            self._tally, self._groups, self._tiles, rule_count, ROWS=_ADMITTED,
        )  # fmt: skip
        launch(masking.strike, (self._lanes,), plan, self._masks.view(torch.int32), self._tally, self._tiles)

    def _score(self, stride: int, skipping: bool) -> None:
        groups, blocks = self._groups, self._tiles * TILE // BLOCK // stride
        sizes, tile = (groups, self._tiles, blocks, stride), max(_SCREENED_BYTES // self._shape["WIDE"], 64)
        if skipping:
            launch(
                scoring.skip, (cdiv(blocks, tile) * groups,),
                *self._blocks[:5], *self._query, self._lengths, self._masks, self._tally, *sizes,
                **self._shape, BLOCKS=tile,
            )  # fmt: skip
        launch(
            scoring.screen, (cdiv(blocks * BLOCK, tile) * groups,),
            *self._rows[:3], *self._query, self._masks, self._tally, *sizes, **self._shape, ROWS=tile,
        )  # fmt: skip
        launch(
            scoring.gate, (min(cdiv(blocks * BLOCK, _GATED), cdiv(_GATES, groups)), groups),
            *self._rows[:4], *self._query, self._masks, self._lists, *self._held, self._tally, *sizes[1:],
            self._room, **self._shape, SPAN=_SPAN, ROWS=_GATED, maxnreg=128,
        )  # fmt: skip

    def _zeros(self, dtype: torch.dtype, count: int) -> Tensor:
        self._memory.append(self._inverse.new_zeros(count, dtype=dtype))
        return self._memory[-1]


def strides(rows: int, most: int) -> Iterator[int]:
    """The fewest rounds that grow evenly from the first to all of the rows."""
    widest = cdiv(rows, FIRST_ROUND * most)
    later = math.ceil(math.log(widest, GROWTH))
    yield from (round(widest ** (left / later)) for left in range(later, 0, -1))
    yield 1
