"""The kernels that score: queries to int8, then for each round the blocks' bounds, the screen and the gate.

Each does the reference's arithmetic in the reference's order, so the scores have the same bits.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl

from adloom.kernels import simd
from adloom.operators.index import metric
from adloom.operators.index.gpu.lanes import (
    BLOCK,
    FIRST_HIGH,
    FIRST_LOW,
    GATED,
    GROUP,
    HELD,
    HIGH,
    LOW,
    PLAN,
    QUERY,
    SKIPPED,
    TALLY,
    as_flags,
    as_mask,
    block_at,
    count_into,
    key_of,
    masks_of,
    reaches,
    row_at,
    score_of,
)
from adloom.operators.index.quantize import LARGEST, LEAST_SCALE

_LARGEST, _LEAST_SCALE, _MARGIN = map(tl.constexpr, (float(LARGEST), LEAST_SCALE, metric.MARGIN))
_LOG2_E, _LEAST_EXPONENT, _ROUNDER = map(tl.constexpr, (simd.LOG2_E, simd.LEAST_EXPONENT, simd.ROUNDER))
_EXP2_TERMS, _DEGREE = tl.constexpr(simd.EXP2_TERMS), tl.constexpr(len(simd.EXP2_TERMS) - 1)


@triton.jit
def begin(
    queries,
    plan,
    codes,
    scales,
    offsets,
    tally,
    GIVEN: tl.constexpr,
    DIM: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    """Start a group's tally, and round its queries as `quantize_queries` does, a row to a thread.

    A row of `queries` is `GIVEN` weights and the offset. The codes past those stay zeros.
    """
    at = tl.arange(0, GROUP * 16)
    lane, own = tl.program_id(0) * GROUP + at // 16, at % 16
    first = tl.load(plan + lane * PLAN + FIRST_HIGH + own, own <= FIRST_LOW - FIRST_HIGH, 0)
    tl.store(tally + lane * TALLY + own, first, own < TALLY)

    exists, row = own < 2 * EXPERTS, lane * 2 * EXPERTS + own
    given = queries + (tl.load(plan + lane * PLAN + QUERY) * 2 * EXPERTS + own) * (GIVEN + 1)
    largest = tl.zeros((GROUP * 16,), tl.float32)
    for column in range(GIVEN):
        largest = tl.maximum(largest, tl.abs(_finite(given + column, exists)))
    step = tl.div_rn(largest, 127.0)
    has_scale = step >= _LEAST_SCALE
    length, along = tl.zeros_like(largest), tl.zeros_like(largest)
    for column in range(GIVEN):
        value = _finite(given + column, has_scale)
        exact = tl.div_rn(value, tl.where(has_scale, step, 1.0))
        rounded = (exact + _ROUNDER) - _ROUNDER
        tl.store(codes + row * DIM + column, rounded.to(tl.int8), exists)
        length, along = length + exact * exact, along + exact * rounded
    tl.store(scales + row, step * tl.div_rn(length, tl.where(has_scale, along, 1.0)), exists)
    tl.store(offsets + row, _finite(given + GIVEN, exists), exists)


@triton.jit
def measure(codes, scales, inverse, lengths, DIM: tl.constexpr, WIDE: tl.constexpr, EXPERTS: tl.constexpr):
    """How far a unit of the metric's distance can move each of a lane's logits."""
    column = tl.arange(0, WIDE)[None, :]
    for expert in range(EXPERTS):
        row, point = tl.program_id(0) * 2 * EXPERTS + expert, tl.zeros((WIDE,), tl.float32)
        for first in range(0, DIM, 32):
            at = first + tl.arange(0, 32)[:, None]
            vector = tl.load(codes + row * DIM + at).to(tl.float32) * tl.load(scales + row)
            point += tl.sum(vector * tl.load(inverse + at * DIM + column, column < DIM, 0), 0)
        tl.store(lengths + row, tl.sqrt_rn(tl.sum(point * point)) * _MARGIN)


@triton.jit(do_not_specialize=["groups", "tiles", "blocks", "stride"])
def skip(
    codes, scales, biases, radii, strays, query_codes, query_scales, query_offsets, lengths, masks, tally,
    groups, tiles, blocks, stride,
    DIM: tl.constexpr, WIDE: tl.constexpr, EXPERTS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Clear the masks of the ads whose block's bound is under the cut-off, unless they are strays."""
    group, place = tl.program_id(0) % groups, tl.program_id(0) // groups * BLOCKS + tl.arange(0, BLOCKS)
    present, block, lane = place < blocks, block_at(place, stride), group * GROUP + tl.arange(0, GROUP)
    centres = _vectors(codes, scales, block, present, DIM, WIDE)
    radius, first = tl.load(radii + block, present, 0)[:, None], lane * 2 * EXPERTS
    top = tl.full((BLOCKS, GROUP), float("-inf"), tl.float32)
    for expert in range(EXPERTS):
        product = _product(centres, query_codes, query_scales, first + expert, DIM)
        reach = radius * tl.load(lengths + first + expert)[None, :]
        top = tl.maximum(top, (product + reach) + tl.load(query_offsets + first + expert)[None, :])
    chosen = as_mask(top + tl.load(biases + block, present, 0)[:, None] >= _cutoff(tally, lane))

    within = tl.arange(0, BLOCK)[None, :]
    own = masks_of(masks, group, tiles) + block[:, None] * BLOCK + within
    mask = tl.load(own, present[:, None], 0).to(tl.int32)
    is_stray = ((tl.load(strays + block, present, 0).to(tl.int32)[:, None] >> within) & 1) != 0
    kept = tl.where(is_stray, mask, mask & chosen[:, None])
    count_into(tally + SKIPPED, group, mask ^ kept)
    tl.store(own, kept.to(tl.uint8), present[:, None])


@triton.jit(do_not_specialize=["groups", "tiles", "blocks", "stride"])
def screen(
    codes, scales, biases, query_codes, query_scales, query_offsets, masks, tally,
    groups, tiles, blocks, stride,
    DIM: tl.constexpr, WIDE: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Clear the masks of the ads whose best logit is under the cut-off. This is the pass over the vectors.

    Neighbouring programs take the same ads for different groups, so all but one find them in the cache.
    """
    group, place = tl.program_id(0) % groups, tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)
    present, row, lane = place // BLOCK < blocks, row_at(place, stride), group * GROUP + tl.arange(0, GROUP)
    own = masks_of(masks, group, tiles) + row
    mask = tl.load(own, present, 0).to(tl.int32)
    if tl.max(mask) != 0:
        ads, bias = _vectors(codes, scales, row, mask != 0, DIM, WIDE), tl.load(biases + row, present, 0)
        top = _top(ads, (query_codes, query_scales, query_offsets), lane * 2 * EXPERTS, DIM, EXPERTS)
        kept = mask & as_mask(top + bias[:, None] >= _cutoff(tally, lane))
        tl.debug_barrier()  # several threads may read one mask
        tl.store(own, kept.to(tl.uint8), present)


@triton.jit(do_not_specialize=["tiles", "blocks", "stride", "room"])
def gate(
    codes, scales, biases, ties, query_codes, query_scales, query_offsets, masks, lists,
    highs, lows, rows, tally, tiles, blocks, stride, room,
    DIM: tl.constexpr, WIDE: tl.constexpr, EXPERTS: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Score the ads that passed the screen, and clear their masks. Lanes hold those that reach the cut-off.

    The grid is (programs, groups). Programs take the blocks in turn, since the ads that pass lie together.
    Each lists those of `SPAN` ads at a time in its part of `lists`, and scores them when there are many.
    """
    group, query = tl.program_id(1), (query_codes, query_scales, query_offsets)
    own, lane = masks_of(masks, group, tiles), group * GROUP + tl.arange(0, GROUP)
    listed = lists + (group * tl.num_programs(0) + tl.program_id(0)) * 2 * SPAN
    seen, count, share = 0, 0, tl.cdiv(blocks, tl.num_programs(0)) * BLOCK
    while seen < share:
        count += _list(own, seen // SPAN * SPAN + tl.arange(0, SPAN), blocks, stride, listed + count)
        seen += SPAN
        if (count > SPAN) | (seen >= share):
            tl.debug_barrier()  # other threads wrote the list
            while count > 0:
                at = count - ROWS + tl.arange(0, ROWS)
                entry = tl.load(listed + at, at >= 0, 0)
                row, passed = row_at(_place(entry >> 8), stride), as_flags(entry)
                tl.store(own + row, 0, at >= 0)
                tl.atomic_add(tally + lane * TALLY + GATED, tl.sum(passed.to(tl.int64), 0), sem="relaxed")
                score = _mixture(_vectors(codes, scales, row, at >= 0, DIM, WIDE), query, lane, DIM, EXPERTS)
                score += tl.load(biases + row, at >= 0, 0)[:, None]
                high, low = key_of(score, tl.load(ties + row, at >= 0, 0)[:, None])
                _hold(high, low, row, passed, lane, highs, lows, rows, tally, room)
                count = tl.maximum(count - ROWS, 0)
            tl.debug_barrier()


@triton.jit
def _place(turn):
    """The place in the round of a program's own ads, which it numbers from 0."""
    return (turn // BLOCK * tl.num_programs(0) + tl.program_id(0)) * BLOCK + turn % BLOCK


@triton.jit
def _list(masks, turn, blocks, stride, listed):
    """Write the turn and the mask of each ad that has one, and return their number."""
    place = _place(turn)
    mask = tl.load(masks + row_at(place, stride), place // BLOCK < blocks, 0).to(tl.int32)
    passed = (mask != 0).to(tl.int32)
    count = tl.sum(passed)
    if count != 0:
        tl.store(listed + tl.cumsum(passed, 0) - 1, (turn << 8) | mask, mask != 0)
    return count


@triton.jit
def _hold(high, low, row, passed, lane, highs, lows, rows, tally, room):
    own = tally + lane[None, :] * TALLY
    passed &= reaches(high, low, tl.load(own + HIGH), tl.load(own + LOW))
    place = tl.atomic_add(tl.broadcast_to(own + HELD, passed.shape), 1, passed, sem="relaxed").to(tl.int32)
    passed &= place < room
    place += lane[None, :] * room
    tl.store(highs + place, high, passed)
    tl.store(lows + place, low, passed)
    tl.store(rows + place, row[:, None], passed)


@triton.jit
def _finite(pointer, wanted):
    value = tl.load(pointer, wanted, 0)
    return tl.where(value == value, tl.minimum(tl.maximum(value, -_LARGEST), _LARGEST), 0.0)


@triton.jit
def _cutoff(tally, lane):
    return score_of(tl.load(tally + lane * TALLY + HIGH))[None, :]


@triton.jit
def _vectors(codes, scales, row, wanted, DIM: tl.constexpr, WIDE: tl.constexpr):
    column = tl.arange(0, WIDE)[None, :]
    own = tl.load(codes + row.to(tl.int64)[:, None] * DIM + column, wanted[:, None] & (column < DIM), 0)
    return own, tl.load(scales + row, wanted, 0)[:, None]


@triton.jit
def _product(vectors, codes, scales, row, DIM: tl.constexpr):
    """One row of each lane's query, times each vector: [vectors, lanes]."""
    own, scale = vectors
    column = tl.arange(0, own.shape[1])[:, None]
    weights = tl.load(codes + row[None, :] * DIM + column, column < DIM, 0)
    return tl.dot(own, weights, out_dtype=tl.int32).to(tl.float32) * tl.load(scales + row)[None, :] * scale


@triton.jit
def _project(ads, query, row, DIM: tl.constexpr):
    codes, scales, offsets = query
    return _product(ads, codes, scales, row, DIM) + tl.load(offsets + row)[None, :]


@triton.jit
def _top(ads, query, first, DIM: tl.constexpr, EXPERTS: tl.constexpr):
    top = _project(ads, query, first, DIM)
    for expert in tl.static_range(1, EXPERTS):
        top = tl.maximum(top, _project(ads, query, first + expert, DIM))
    return top


@triton.jit
def _mixture(ads, query, lane, DIM: tl.constexpr, EXPERTS: tl.constexpr):
    logits = lane * 2 * EXPERTS
    top_gate = _project(ads, query, logits + EXPERTS, DIM)
    for expert in range(1, EXPERTS):
        top_gate = tl.maximum(top_gate, _project(ads, query, logits + EXPERTS + expert, DIM))
    total, mixed = tl.zeros_like(top_gate), tl.zeros_like(top_gate)
    top = total + float("-inf")
    for expert in range(EXPERTS):
        weight = _exp(_project(ads, query, logits + EXPERTS + expert, DIM) - top_gate)
        logit = _project(ads, query, logits + expert, DIM)
        total, mixed, top = total + weight, mixed + weight * logit, tl.maximum(top, logit)
    return tl.minimum(tl.div_rn(mixed, total), top)


@triton.jit
def _exp(x):
    exponent = tl.maximum(x * _LOG2_E, _LEAST_EXPONENT)
    whole = (exponent + _ROUNDER) - _ROUNDER
    result = tl.zeros_like(x) + _EXP2_TERMS[0]
    for power in tl.static_range(_DEGREE):
        result = result * (exponent - whole) + _EXP2_TERMS[power + 1]
    return result * ((whole.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
