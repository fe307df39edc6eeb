"""The Triton kernels: rule verdicts, eligibility bitmaps, and the fused scan."""

# Triton reads annotations as part of a kernel's signature, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl

from adloom.kernels import simd as lanes
from adloom.operators.index import judging

# A fused multiply-add rounds once where the CPU rounds twice, and the scores must be the same.
OPTIONS = {"enable_fp_fusion": False}

_FIRST_STEP = tl.constexpr(judging.FIRST_STEP)
_LOG2_E = tl.constexpr(lanes.LOG2_E)
_LEAST_EXPONENT = tl.constexpr(lanes.LEAST_EXPONENT)
_ROUNDER = tl.constexpr(lanes.ROUNDER)
_EXP2_TERMS = tl.constexpr(lanes.EXP2_TERMS)
_DEGREE = tl.constexpr(len(lanes.EXP2_TERMS) - 1)


@triton.jit(do_not_specialize=["rule_count", "condition_count"])
def judge(spans, conditions, links, truths, verdicts, rule_count, condition_count, BLOCK: tl.constexpr):
    """The rules' verdicts, on a grid of (rules, requests). A lane follows one rule down to yes or no."""
    rule, request = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    present = rule < rule_count
    start = tl.load(spans + 2 * rule, present, 0)
    at = tl.load(spans + 2 * rule + 1, present, 0) + (_FIRST_STEP - 1)  # with no steps, that is yes
    while tl.max(at) >= _FIRST_STEP:
        going, step = at >= _FIRST_STEP, (start + at - _FIRST_STEP).to(tl.int64)
        met = tl.load(truths + request * condition_count + tl.load(conditions + step, going, 0), going, 0)
        onward = tl.load(links + 3 * step + tl.where(met != 0, 1, 2), going, 0)
        at = tl.where(going, onward.to(tl.int32), at)
    tl.store(verdicts + request * rule_count + rule, at.to(tl.uint8), present)


@triton.jit
def admit(open_words, ad_rules, verdicts, mask, WORDS: tl.constexpr):
    """One request's bitmap of the open ads that target it, in 32-bit words."""
    word, bit = tl.program_id(0) * WORDS + tl.arange(0, WORDS), tl.arange(0, 32)[None, :]
    slot = word[:, None] * 32 + bit
    on = (tl.load(open_words + word)[:, None] >> bit) & 1 != 0
    on &= tl.load(verdicts + tl.load(ad_rules + slot), on, 0) != 0
    tl.store(mask + word, tl.sum(on.to(tl.int32) << bit, 1))


@triton.jit(do_not_specialize=["requests", "words", "k", "room"])
def scan(
    codes, scales, biases, ties,
    query_codes, query_scales, query_offsets, masks, order,
    kept_scores, kept_ties, kept_slots, counts,
    requests, words, k, room,
    DIM: tl.constexpr, WIDE: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Score one block of ads for a group of requests, and append those that beat each one's k-th best.

    A request's row of `kept_*` starts with its best k so far, in order. Its row of `counts` is how many
    ads were appended after those, were eligible, and reached the gate.
    """
    groups = tl.cdiv(requests, GROUP)  # neighbouring programs share a block, so it comes from the cache
    slot = tl.load(order + tl.program_id(0) // groups) * BLOCK + tl.arange(0, BLOCK)
    request = (tl.program_id(0) % groups * GROUP + tl.arange(0, GROUP)).to(tl.int64)
    asked = request < requests
    word = tl.load(masks + request[None, :] * words + slot[:, None] // 32, asked[None, :], 0)
    alive = (word >> (slot[:, None] % 32).to(tl.int32)) & 1 != 0
    tl.atomic_add(counts + 3 * request + 1, tl.sum(alive.to(tl.int32), 0), asked, sem="relaxed")

    wanted, column = tl.max(alive.to(tl.int32), 1) != 0, tl.arange(0, WIDE)[None, :]
    ads = tl.load(codes + slot[:, None] * DIM + column, wanted[:, None] & (column < DIM), 0)
    scale, bias = tl.load(scales + slot, wanted, 0)[:, None], tl.load(biases + slot, wanted, 0)[:, None]
    query, logits, gates = (
        (query_codes, query_scales, query_offsets),
        2 * PADDED * request,
        (2 * request + 1) * PADDED,
    )

    top = _top(ads, scale, query, logits, asked, DIM, EXPERTS)
    cutoff = tl.load(kept_scores + request * room + k - 1, asked, 0)[None, :]
    alive &= top + bias >= cutoff
    if tl.max(alive.to(tl.int32)) != 0:
        tl.atomic_add(counts + 3 * request + 2, tl.sum(alive.to(tl.int32), 0), asked, sem="relaxed")
        score = tl.minimum(_mix(ads, scale, query, logits, gates, asked, DIM, EXPERTS), top) + bias
        tie = tl.load(ties + slot, wanted, 0)[:, None]
        cutoff_tie = tl.load(kept_ties + request * room + k - 1, asked, 0)[None, :]
        alive &= (score > cutoff) | ((score == cutoff) & (tie < cutoff_tie))
        owner = tl.broadcast_to(request[None, :], (BLOCK, GROUP))
        place = k + tl.atomic_add(counts + 3 * owner, 1, alive, sem="relaxed")
        alive &= place < room
        tl.store(kept_scores + owner * room + place, score, alive)
        tl.store(kept_ties + owner * room + place, tie, alive)
        tl.store(kept_slots + owner * room + place, slot[:, None], alive)


@triton.jit
def _project(ads, scale, query, row, asked, DIM: tl.constexpr):
    """One row of each request, applied to each ad: [ads, requests]."""
    codes, scales, offsets = query
    column = tl.arange(0, ads.shape[1])[:, None]
    weights = tl.load(codes + row[None, :] * DIM + column, asked[None, :] & (column < DIM), 0)
    products = tl.dot(ads, weights, out_dtype=tl.int32).to(tl.float32)
    return (
        products * tl.load(scales + row, asked, 0)[None, :] * scale
        + tl.load(offsets + row, asked, 0)[None, :]
    )


@triton.jit
def _top(ads, scale, query, first, asked, DIM: tl.constexpr, EXPERTS: tl.constexpr):
    top = _project(ads, scale, query, first, asked, DIM)
    for expert in tl.static_range(1, EXPERTS):
        top = tl.maximum(top, _project(ads, scale, query, first + expert, asked, DIM))
    return top


@triton.jit
def _mix(ads, scale, query, logits, gates, asked, DIM: tl.constexpr, EXPERTS: tl.constexpr):
    top_gate = _top(ads, scale, query, gates, asked, DIM, EXPERTS)
    total, mixed = tl.zeros_like(top_gate), tl.zeros_like(top_gate)
    for expert in range(EXPERTS):
        weight = _exp(_project(ads, scale, query, gates + expert, asked, DIM) - top_gate)
        total += weight
        mixed += weight * _project(ads, scale, query, logits + expert, asked, DIM)
    return tl.div_rn(mixed, total)


@triton.jit
def _exp(x):
    exponent = tl.maximum(x * _LOG2_E, _LEAST_EXPONENT)
    whole = (exponent + _ROUNDER) - _ROUNDER
    result = tl.zeros_like(x) + _EXP2_TERMS[0]
    for power in tl.static_range(_DEGREE):
        result = result * (exponent - whole) + _EXP2_TERMS[power + 1]
    return result * ((whole.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
