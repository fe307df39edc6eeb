"""Where each ad's vector lies, and the balls that bound the scores of blocks and sections.

The invariant that keeps a scan exact: an ad is a *stray*, which every scan reads, or it lies within the
balls of its block and its section, and its bias is at most theirs. Clustering only makes strays few and
balls small. So an edit is written in place, and rows may be moved a few at a time.
"""

import math
from typing import NamedTuple

import numpy as np

from adloom.kernels.intrinsics import lowest_bit, popcount
from adloom.kernels.jit import compiled, inlined
from adloom.operators.index.bitmaps import get_bit, set_bit
from adloom.operators.index.layout import BLOCK, SECTION, WORD, Ads, Balls, to_bitmap
from adloom.operators.index.metric import FOR_ADS, distance, plain_metric
from adloom.operators.tables.memory import grown

_BLOCKS = SECTION // BLOCK
_ROUNDING = 1e-5  # of a vector's length: far more than float32 can add to its product with a query


class Placement(NamedTuple):
    """The order of one model's ads, with what a scan needs in that order. It starts as that of the slots."""

    rows: np.ndarray  # int32: each slot's row
    slots: np.ndarray  # int32: each row's slot
    rules: np.ndarray  # int32: each row's targeting rule
    open: np.ndarray  # the bitmap of rows that the standing filters pass
    strays: np.ndarray  # a bitmap of rows
    loose: np.ndarray  # the bitmap of blocks that hold a stray
    rebiased: np.ndarray  # the bitmap of rows whose bias changed since they were placed
    metric: np.ndarray  # that the radii are measured in
    blocks: Balls
    sections: Balls

    @classmethod
    def empty(cls, dim: int) -> "Placement":
        numbers, bitmap = np.zeros(0, np.int32), np.zeros(0, np.uint64)
        balls = Balls.empty(dim)
        metric = plain_metric(balls.codes.shape[1])
        return cls(numbers, numbers, numbers, bitmap, bitmap, bitmap, bitmap, metric, balls, balls)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self[:-2], *self.blocks, *self.sections))

    def grown(self, count: int) -> "Placement":
        """With room for `count` rows, a whole number of tiles."""
        rows, slots, held = grown(self.rows, count), grown(self.slots, count), len(self.rows)
        rows[held:] = slots[held:] = np.arange(held, count)
        return Placement(
            rows,
            slots,
            grown(self.rules, count),
            grown(self.open, count // WORD),
            grown(self.strays, count // WORD),
            grown(self.loose, count // BLOCK // WORD),
            grown(self.rebiased, count // WORD),
            self.metric,
            _with_room(self.blocks, count // BLOCK),
            _with_room(self.sections, count // SECTION),
        )

    def change_metric(self, metric: np.ndarray) -> None:
        """The balls hold nothing from now on, so every ad is a stray."""
        held = self.blocks.radii > 0
        self.strays.view(np.uint16)[held] = 2**BLOCK - 1
        self.loose[:] |= to_bitmap(held)
        self.blocks.radii[:], self.sections.radii[:], self.metric[:] = 0, 0, metric


def _with_room(balls: Balls, count: int) -> Balls:
    """The new balls hold nothing: their radii are 0."""
    larger = Balls(*(grown(column, count, WORD) for column in balls))
    larger.biases[len(balls.biases) :] = -np.inf
    return larger


@compiled
def count_bits(bitmap: np.ndarray) -> int:
    count = 0
    for word in bitmap:
        count += popcount(word)
    return count


@compiled
def copy_terms(placement: Placement, slots: np.ndarray, rules: np.ndarray, open_: np.ndarray) -> None:
    """Copy some slots' rules and open bits to their rows."""
    for slot in slots:
        placement.rules[placement.rows[slot]] = rules[slot]
        set_bit(placement.open, placement.rows[slot], get_bit(open_, slot))


@compiled
def copy_open(placement: Placement, changed: np.ndarray, open_: np.ndarray) -> None:
    """Copy the open bits of a bitmap of slots to their rows, as far as there are rows."""
    for word in range(len(placement.open)):
        bits = changed[word]
        while bits:
            slot = word * WORD + lowest_bit(bits)
            bits &= bits - np.uint64(1)
            set_bit(placement.open, placement.rows[slot], get_bit(open_, slot))


@compiled
def cover(placement: Placement, ads: Ads, rows: np.ndarray) -> None:
    """Mark as strays those of the rows that lie outside their balls, and no others. `lift` must follow."""
    for row in rows:
        inside = _within(ads, row, placement.blocks, row // BLOCK, placement.metric)
        inside = inside and _within(ads, row, placement.sections, row // SECTION, placement.metric)
        _mark(placement, row, not inside)


@compiled
def lift(placement: Placement, biases: np.ndarray, rows: np.ndarray) -> None:
    """Give the rows' blocks and sections the greatest bias of the ads that they bound."""
    for at in range(len(rows)):
        block, following = rows[at] // BLOCK, rows[at + 1] // BLOCK if at + 1 < len(rows) else -1
        if block == following:
            continue
        top = np.float32(-np.inf)
        for row in range(block * BLOCK, (block + 1) * BLOCK):
            top = top if get_bit(placement.strays, row) else max(top, biases[row])
        before, placement.blocks.biases[block] = placement.blocks.biases[block], top
        if top != before:
            section = block // _BLOCKS
            for other in range(section * _BLOCKS, (section + 1) * _BLOCKS):
                top = max(top, placement.blocks.biases[other])
            placement.sections.biases[section] = top


@compiled
def rebias(placement: Placement, biases: np.ndarray, rows: np.ndarray, new: np.ndarray, slack: float) -> None:
    """Write some rows' biases. `lift` must follow."""
    for at, row in enumerate(rows):
        if abs(biases[row] - new[at]) > slack:
            set_bit(placement.rebiased, row, True)
        biases[row] = new[at]


@compiled
def move(placement: Placement, ads: Ads, slots: np.ndarray, first: int) -> None:
    """Swap these slots' ads into the rows from `first`. Both ads of a swap become strays."""
    for at, slot in enumerate(slots):
        here, there = first + at, placement.rows[slot]
        if here != there:
            for column in range(ads.codes.shape[1]):
                _swap(ads.codes[:, column], here, there)
            _swap(ads.scales, here, there)
            _swap(ads.biases, here, there)
            _swap(ads.ties, here, there)
            _swap(placement.rules, here, there)
            _swap(placement.slots, here, there)
            placement.rows[placement.slots[there]], placement.rows[slot] = there, here
            was_open = get_bit(placement.open, here)
            set_bit(placement.open, here, get_bit(placement.open, there))
            set_bit(placement.open, there, was_open)
            _mark(placement, here, True)
            _mark(placement, there, True)
        set_bit(placement.rebiased, here, False)


@inlined
def reach(ads: Ads, row: int, balls: Balls, ball: int, metric: np.ndarray) -> float:
    """The ad's distance from a ball's centre, with room for rounding in its scores."""
    scale, other = ads.scales[row], balls.scales[ball]
    longest = (scale + other) * 127 * math.sqrt(ads.codes.shape[1])
    apart = distance(ads.codes[row], scale, balls.codes[ball], other, metric[FOR_ADS])
    return float(apart + _ROUNDING * longest)


@inlined
def _within(ads: Ads, row: int, balls: Balls, ball: int, metric: np.ndarray) -> bool:
    return bool(balls.radii[ball] > 0 and reach(ads, row, balls, ball, metric) <= balls.radii[ball])


@inlined
def _mark(placement: Placement, row: int, stray: bool) -> None:
    set_bit(placement.strays, row, stray)
    lanes = placement.strays[row // WORD] >> np.uint64(row % WORD // BLOCK * BLOCK)
    set_bit(placement.loose, row // BLOCK, lanes & np.uint64(2**BLOCK - 1) != 0)


@inlined
def _swap(column: np.ndarray, here: int, there: int) -> None:
    column[here], column[there] = column[there], column[here]
