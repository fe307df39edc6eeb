"""The kernels of eligibility, which write every ad's masks."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl

from adloom.operators.index import judging
from adloom.operators.index.gpu.lanes import (
    BITMAP,
    BLOCK,
    ELIGIBLE,
    GROUP,
    MOST_STRUCK,
    PLAN,
    STRUCK,
    TALLY,
    TARGETED,
    TILE,
    as_mask,
    count_into,
    masks_of,
)

_FIRST_STEP = tl.constexpr(judging.FIRST_STEP)


@triton.jit(do_not_specialize=["rule_count", "condition_count"])
def judge(spans, conditions, links, truths, verdicts, rule_count, condition_count, RULES: tl.constexpr):
    """The rules' verdicts as masks, on a grid of (rules, groups). Each lane follows a rule to yes or no."""
    rule, group = tl.program_id(0) * RULES + tl.arange(0, RULES), tl.program_id(1).to(tl.int64)
    start = tl.load(spans + 2 * rule)[:, None]
    last = tl.load(spans + 2 * rule + 1) + (_FIRST_STEP - 1)  # with no steps, that is yes
    at = tl.broadcast_to(last[:, None], (RULES, GROUP))
    while tl.max(at) >= _FIRST_STEP:
        going, step = at >= _FIRST_STEP, (start + at - _FIRST_STEP).to(tl.int64)
        truth = tl.load(truths + group * condition_count + tl.load(conditions + step, going, 0), going, 0)
        met = (truth.to(tl.int32) >> tl.arange(0, GROUP)[None, :]) & 1
        at = tl.where(going, tl.load(links + 3 * step + 2 - met, going, 0).to(tl.int32), at)
    tl.store(verdicts + group * rule_count + rule, as_mask(at == 1).to(tl.uint8))


@triton.jit(do_not_specialize=["groups", "tiles", "rule_count"])
def admit(
    opens, rules, slots, verdicts, plan, bitmaps, masks, tally, groups, tiles, rule_count, ROWS: tl.constexpr
):
    """Write some ads' masks for every group, from one read of their rules and open bits."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_open = ((tl.load(opens + row // BLOCK).to(tl.int32) >> (row % BLOCK)) & 1) != 0
    rule, slot, group = tl.load(rules + row), row, 0
    if _any_bitmap(plan, groups):
        slot = tl.load(slots + row)
    while group < groups:
        own = plan + (group * GROUP + tl.arange(0, GROUP)) * PLAN
        targeted, narrowed = as_mask(tl.load(own + TARGETED) != 0), as_mask(tl.load(own + BITMAP) >= 0)
        verdict = tl.load(verdicts + group * rule_count + rule, is_open, 0).to(tl.int32)
        mask, lane = (verdict & targeted) | (narrowed & ~targeted), 0
        while (narrowed >> lane) != 0:
            if ((narrowed >> lane) & 1) != 0:
                words = bitmaps + tl.load(plan + (group * GROUP + lane) * PLAN + BITMAP) * tiles * (
                    TILE // 32
                )
                word = tl.load(words + (slot >> 5), ((mask >> lane) & 1) != 0, 0)
                mask &= ~((~(word >> (slot & 31)) & 1) << lane)
            lane += 1
        tl.store(masks_of(masks, group, tiles) + row, mask.to(tl.uint8))
        count_into(tally + ELIGIBLE, group, mask)
        group += 1


@triton.jit(do_not_specialize=["tiles"])
def strike(plan, mask_words, tally, tiles):
    """Clear a lane's bit in the rows that its plan lists, which may repeat. A word is four masks."""
    lane = tl.program_id(0)
    row = tl.load(plan + lane * PLAN + STRUCK + tl.arange(0, MOST_STRUCK))
    listed, row = row >= 0, tl.maximum(row, 0)
    bit = 1 << ((row % 4).to(tl.int32) * 8 + lane % GROUP)
    words = mask_words + (lane // GROUP).to(tl.int64) * tiles * (TILE // 4)
    before = tl.atomic_and(words + row // 4, ~bit, listed, sem="relaxed")
    cleared = tl.sum((listed & ((before & bit) != 0)).to(tl.int64))
    tl.store(tally + lane * TALLY + ELIGIBLE, tl.load(tally + lane * TALLY + ELIGIBLE) - cleared)


@triton.jit
def _any_bitmap(plan, groups):
    lane = tl.arange(0, GROUP * GROUP)
    return tl.max(tl.load(plan + lane * PLAN + BITMAP, lane < groups * GROUP, -1)) >= 0
