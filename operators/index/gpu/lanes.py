"""What the kernels share. A *lane* is one search of a scan, and a *group* is 8 of them.

An ad has a *mask* for each group: a byte with a bit for each lane that has yet to score it.
"""

# Triton reads annotations as part of a kernel's signature, so only compile-time constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl

from adloom.operators.index import layout

GROUP, BLOCK, TILE = map(tl.constexpr, (layout.GROUP, layout.BLOCK, layout.TILE))

# A lane's row of the *plan*, which the host writes: its k, its row of the queries, its row of the bitmaps
# or -1, whether targeting and the standing filters apply, a first cut-off, and rows to leave out or -1.
K, QUERY, BITMAP, TARGETED, FIRST_HIGH, FIRST_LOW = map(tl.constexpr, range(6))
STRUCK = MOST_STRUCK = tl.constexpr(128)
PLAN = tl.constexpr(256)

# Its row of the *tally*, which the kernels write: the cut-off, the ads that it holds, whether any did not
# fit, and how many were eligible, were skipped and were gated.
HIGH, LOW, HELD, OVERFLOWED, ELIGIBLE, SKIPPED, GATED = map(tl.constexpr, range(7))
TALLY = tl.constexpr(8)

# An ad's *key* is its score and then its tie, as two 48-bit words. The greater key wins.
LEAST_HIGH = 0x007FFFFF << 16  # of minus infinity


@triton.jit
def key_of(score, tie):
    bits = (score + 0.0).to(tl.int32, bitcast=True)  # the sum makes the two zeros one
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + 2**31
    return (ordered << 16) | ((~tie >> 48) + 2**15), ~tie & (2**48 - 1)


@triton.jit
def score_of(high):
    ordered = ((high >> 16) - 2**31).to(tl.int32)
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def reaches(high, low, least_high, least_low):
    return (high > least_high) | ((high == least_high) & (low >= least_low))


@triton.jit
def block_at(place, stride):
    """A round takes one block of each `stride`, at a place that varies so that no pattern hides from it."""
    return place * stride + (((((place & 1023) * 633) & 1023) * stride) >> 10)


@triton.jit
def row_at(place, stride):
    return block_at(place // BLOCK, stride) * BLOCK + place % BLOCK


@triton.jit
def masks_of(masks, group, tiles):
    return masks + tl.cast(group, tl.int64) * tiles * TILE


@triton.jit
def as_mask(flags):
    """From flags with a group's lanes along the last axis."""
    return tl.sum(flags.to(tl.int32) << tl.arange(0, GROUP), len(flags.shape) - 1)


@triton.jit
def as_flags(mask):
    return ((mask[:, None] >> tl.arange(0, GROUP)[None, :]) & 1) != 0


@triton.jit
def count_into(column, group, mask):
    """Add to each lane's entry in a column of the tally how many of the masks have its bit."""
    for lane in tl.static_range(GROUP):
        count = tl.sum((mask >> lane) & 1).to(tl.int64)
        tl.atomic_add(column + (group * GROUP + lane) * TALLY, count, count != 0, sem="relaxed")
