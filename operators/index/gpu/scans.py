"""Searches into a recorded scan, and its results back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from adloom.models.interface import ExpertQuery
from adloom.models.runtime.gpu.graphs import DeviceGraph, Download
from adloom.models.runtime.gpu.queries import DeviceQuery
from adloom.operators.index.gpu import lanes as at
from adloom.operators.index.gpu.mirrors import DeviceAds, DeviceRules
from adloom.operators.index.gpu.rounds import MOST_LANES, Rounds
from adloom.operators.index.layout import GROUP, WORD, Found

SIZES = 8, 16, MOST_LANES  # the lanes that scans are recorded for
MOST_STRUCK: int = at.MOST_STRUCK.value
_LEAST_K = 256  # that scans are recorded for; a larger is rounded up to a power of two


class Lane(NamedTuple):
    """One search. With no attributes, neither targeting nor the standing filters apply."""

    query: ExpertQuery
    k: int
    attributes: Mapping[str, Any] | None
    bitmap: np.ndarray | None = None  # the slots that it may find
    struck: np.ndarray | Sequence[int] = ()  # up to `MOST_STRUCK` rows that it may not


def scan(
    ads: DeviceAds, rules: DeviceRules, shape: tuple[int, int], lanes: Sequence[Lane], skipping: bool
) -> Iterator[Found]:
    """Start the scan for a model of these experts and dimensions. Only reading its results waits."""
    started = []
    for first in range(0, len(lanes), MOST_LANES):
        own = lanes[first : first + MOST_LANES]
        size = next(size for size in SIZES if size >= len(own))
        key = size, next_power_of_2(max(_LEAST_K, *(lane.k for lane in own)))
        if key not in ads.scans or ads.scans[key].made_for != (rules.version, skipping):
            ads.scans[key] = RecordedScan(ads, rules, shape, *key, skipping)
        started.append(ads.scans[key].start(rules, own))
    return (found for part in started for found in part)


class RecordedScan:
    """`Rounds` as a graph."""

    def __init__(
        self, ads: DeviceAds, rules: DeviceRules, shape: tuple[int, int], size: int, most: int, skipping: bool
    ) -> None:
        self.made_for = rules.version, skipping
        self._size, self._words = size, len(ads.rows.ties) // WORD
        rounds = Rounds(ads, rules, shape, size, most, skipping)
        self.recorded, self.nbytes = DeviceGraph(rounds, ads.inverse.device, *rounds.inputs), rounds.nbytes

    def start(self, rules: DeviceRules, lanes: Sequence[Lane]) -> Iterator[Found]:
        plan = np.zeros((self._size, at.PLAN.value), np.int64)
        plan[:, at.BITMAP] = plan[:, at.STRUCK :] = -1
        plan[:, at.FIRST_HIGH] = at.LEAST_HIGH
        queries, plan[: len(lanes), at.QUERY] = _queries([lane.query for lane in lanes])
        bitmaps, used = np.zeros((sum(lane.bitmap is not None for lane in lanes), self._words), np.uint64), 0
        for row, lane in zip(plan, lanes, strict=False):
            row[at.K], row[at.TARGETED] = max(lane.k, 1), lane.attributes is not None
            row[at.STRUCK :][: len(lane.struck)] = lane.struck
            if lane.bitmap is not None:
                bitmaps[used, : len(lane.bitmap)], row[at.BITMAP], used = lane.bitmap, used, used + 1
        truths = np.zeros((-(-len(lanes) // GROUP), rules.condition_count), np.uint8)
        for group, row in enumerate(truths):
            own = rules.rules.truths([lane.attributes or {} for lane in lanes[group * GROUP :][:GROUP]])
            row[: len(own)] = own
        inputs = plan, queries, truths, bitmaps.view(np.int32)
        return self._results(Download(self.recorded(*inputs)), inputs, [lane.k for lane in lanes])

    def _results(self, result: Download, inputs: Sequence[Any], k: list[int]) -> Iterator[Found]:
        while True:
            tally, best = (
                part.reshape(self._size, -1) for part in np.split(result.get(), [self._size * at.TALLY.value])
            )
            if not tally[:, at.OVERFLOWED].any():
                break
            # A round was no fair sample. What did fit gives a higher cut-off to start from.
            inputs[0][:, at.FIRST_HIGH : at.FIRST_LOW + 1] = tally[:, at.HIGH : at.LOW + 1]
            result = Download(self.recorded(*inputs))
        slots, scores = best & 0xFFFFFFFF, (best >> 32).astype(np.int32).view(np.float32)
        for lane, (wanted, own) in enumerate(zip(k, tally.tolist(), strict=False)):
            size, eligible = min(wanted, own[at.HELD]), own[at.ELIGIBLE]
            yield Found(
                slots[lane, :size], scores[lane, :size], eligible, own[at.GATED], eligible - own[at.SKIPPED]
            )


def _queries(queries: Sequence[Any]) -> tuple[Tensor | np.ndarray, Sequence[int]]:
    """Rows of weights and an offset, and where each query's are. Those on the device stay there."""
    first = queries[0]
    if all(isinstance(each, DeviceQuery) and each.batch is first.batch for each in queries):
        rows = [each.row for each in queries]
        if (most := max(rows)) - (least := min(rows)) < MOST_LANES:
            return first.batch[least : most + 1], [row - least for row in rows]
    joined = [np.column_stack((each.weights, each.offsets)) for each in queries]
    return np.array(joined, np.float32), range(len(queries))
