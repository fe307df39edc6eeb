"""The kernels of top-k: a radix select after each round, and an order for the k ads that are left."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl

from adloom.operators.index.gpu.lanes import HELD, HIGH, LOW, OVERFLOWED, PLAN, TALLY, K, reaches, score_of


@triton.jit(do_not_specialize=["room"])
def select(plan, highs, lows, rows, tally, room, ADS: tl.constexpr):
    """Leave a lane its best k ads, in any order, and raise its cut-off to just under them."""
    lane = tl.program_id(0)
    own, first, k = tally + lane * TALLY, lane * room, tl.load(plan + lane * PLAN + K).to(tl.int32)
    offered = tl.load(own + HELD).to(tl.int32)
    if offered > k:
        held = tl.minimum(offered, room)
        least_high, least_low = _kth_key(highs + first, lows + first, held, k, ADS)
        done, kept = 0, 0
        while done < held:
            at = done + tl.arange(0, ADS)
            high, low = tl.load(highs + first + at, at < held, -1), tl.load(lows + first + at, at < held, 0)
            row, wins = tl.load(rows + first + at, at < held, 0), reaches(high, low, least_high, least_low)
            place = first + kept + tl.cumsum(wins.to(tl.int32), 0) - 1
            tl.debug_barrier()  # the ads move down in place
            tl.store(highs + place, high, wins)
            tl.store(lows + place, low, wins)
            tl.store(rows + place, row, wins)
            done, kept = done + ADS, kept + tl.sum(wins.to(tl.int32))
        tl.store(own + HIGH, least_high)
        tl.store(own + LOW, least_low)
        tl.store(own + HELD, k)
        tl.store(own + OVERFLOWED, 1, offered > room)


@triton.jit(do_not_specialize=["room", "most"])
def order(highs, lows, rows, slots, tally, best, room, most, ADS: tl.constexpr):
    """Write each held ad's score and slot, as one word, at its rank. The grid is (ads, lanes)."""
    lane, at = tl.program_id(1), tl.program_id(0) * ADS + tl.arange(0, ADS)
    first, held = lane * room, tl.load(tally + lane * TALLY + HELD).to(tl.int32)
    if tl.program_id(0) * ADS < held:
        high, low = tl.load(highs + first + at, at < held, 0), tl.load(lows + first + at, at < held, 0)
        rank, done = tl.zeros((ADS,), tl.int32), 0
        while done < held:
            other = done + tl.arange(0, ADS)[None, :]
            other_high = tl.load(highs + first + other, other < held, -1)
            other_low = tl.load(lows + first + other, other < held, 0)
            least_low = low[:, None] + (other >= at[:, None]).to(tl.int64)  # an ad does not beat itself
            rank += tl.sum(reaches(other_high, other_low, high[:, None], least_low).to(tl.int32), 1)
            done += ADS
        slot = tl.load(slots + tl.load(rows + first + at, at < held, 0)).to(tl.int64)
        score = score_of(high).to(tl.int32, bitcast=True).to(tl.int64)
        tl.store(best + lane * most + rank, (score << 32) | slot, at < held)


@triton.jit
def _kth_key(highs, lows, held, k, ADS: tl.constexpr):
    """A key that just k of the ads reach, found a byte at a time. The first few nearly always decide."""
    least_high, least_low, bins = tl.zeros((), tl.int64), tl.zeros((), tl.int64), tl.arange(0, 256)
    undecided, wanted, bits = held, k, 96
    while (undecided > wanted) & (bits > 0):
        bits -= 8
        in_low, shift, counts, done = bits < 48, tl.cast(bits % 48, tl.int64), tl.zeros((256,), tl.int32), 0
        while done < held:
            at = done + tl.arange(0, ADS)
            high = tl.load(highs + at, at < held, -1)
            low = tl.load(lows + at, high == tl.where(in_low, least_high, -2), -1)
            byte = tl.where(in_low, low - least_low, high - least_high) >> shift
            counted = (byte >= 0) & (byte < 256)
            counts += tl.histogram(tl.where(counted, byte, 0).to(tl.int32), 256, counted)
            done += ADS
        byte = tl.sum((undecided - tl.cumsum(counts, 0) >= wanted).to(tl.int32))
        undecided = tl.sum(tl.where(bins == byte, counts, 0))
        wanted -= tl.sum(tl.where(bins > byte, counts, 0))
        least_high += tl.where(in_low, 0, byte.to(tl.int64) << shift)
        least_low += tl.where(in_low, byte.to(tl.int64) << shift, 0)
    return least_high, least_low
