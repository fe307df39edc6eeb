"""The fused CPU scan: mask, int8 dot products, bound, gate and top k, with nothing written per ad."""

from typing import Any, NamedTuple

import numpy as np

from adloom.kernels.intrinsics import fetch_add, items_at, lowest_bit, pointer_to, popcount, prefetch
from adloom.kernels.jit import compiled, inlined
from adloom.kernels.simd import at_least, equal, exp, makers, maximum, minimum, store
from adloom.operators.index.dots import PACKED, dots, pack
from adloom.operators.index.layout import LINE, ROWS, TILE, WORD, Ads
from adloom.operators.index.leaders import CUTOFF_TIE, ELIGIBLE, GATED, READ, Leaders, offer, trim

splat, load = makers(WORD)

_AHEAD = 128  # ads between a prefetch and its use
_WORDS = TILE // WORD
# What a pass over a whole tile costs, counted in ads picked out one by one: to read it, and for each request.
_READING, _JOINING = TILE // 3, TILE // 16

_NO_TILE = -1
LIST = TILE + WORD
_EVERY, LISTED, _SURVIVING = 0, LIST, 2 * LIST

# Indices are cast to this so that Numba adds no test for negative ones.
_at = np.uint64


class PackedQueries(NamedTuple):
    """`Queries` as one kernel wants them, with each request's bitmap and k."""

    weights: np.ndarray
    starts: np.ndarray  # int32: cancels what the kernel adds to the ads' codes
    scales: np.ndarray  # flat, as are `starts` and `offsets`
    offsets: np.ndarray
    experts: int
    masks: np.ndarray  # uint64 [requests, words]
    k: np.ndarray


class Scratch(NamedTuple):
    """One thread's working memory."""

    block: np.ndarray  # the codes of 64 ads, packed
    scales: np.ndarray  # float32 [64]
    biases: np.ndarray
    values: np.ndarray  # float32 [2 * padded experts * 64]: their logits, then their gates
    places: np.ndarray  # uint32: three lists of places in a tile: every ad, the eligible, the surviving
    alive: np.ndarray  # uint64 [requests, TILE / 64]: a bit for each entry of the list being screened
    counts: np.ndarray  # int64 [requests]: eligible ads in the tile that are still to be screened
    group: np.ndarray  # int64 [requests]: those that share the pass
    least: np.ndarray  # float32 [padded experts * 64]: the least weights that 64 balls allow
    radii: np.ndarray  # float32 [64]
    bounds: np.ndarray
    runs: np.ndarray  # int64 [9]: where each 16 of the balls start, those of the next 64, and a cursor
    mean: np.ndarray  # float32 [d]: of a request's gate rows
    waiting: np.ndarray  # int64 [1024]: blocks to read, each with a bit for the ads wanted of it


@compiled
def scan(
    ads: Ads,
    requests: PackedQueries,
    order: np.ndarray,
    taken: np.ndarray,
    leaders: Leaders,
    scratch: Scratch,
) -> None:
    """Take tiles in `order`, counting them in `taken` with the other threads, until none is left."""
    turn = fetch_add(taken)
    while turn < len(order):
        first = order[turn] * TILE
        turn = fetch_add(taken)  # taken early, so that prefetching can run on into it
        following = order[min(turn, len(order) - 1)] * TILE
        members = _admit(requests.masks, first, following, leaders.counts, scratch)
        # First the shared pass over every ad, then each request that is better off picking out its own.
        for alone in range(-1, len(requests.k)):
            start, size = _EVERY, TILE
            if alone >= 0:
                start, size = LISTED, scratch.counts[alone]
                if not size:
                    continue
                _pick(scratch.alive[alone], _WORDS, scratch.places, start)
                _set_first(scratch.alive[alone], size)
                scratch.group[0], members = alone, 1
            _screen(ads, requests, first, following, start, size if members else 0, members, leaders, scratch)
            for member in range(members):
                _finish(ads, requests, first, start, size, scratch.group[member], leaders, scratch)


@inlined
def score_listed(
    ads: Ads, requests: PackedQueries, size: int, request: int, leaders: Leaders, scratch: Scratch
) -> None:
    """Offer one request the `size` rows that are listed from `LISTED`, at most a tile of them.

    The caller has fetched their scales and biases.
    """
    for step in range(WORD):
        scratch.places[_at(LISTED + size + step)] = 0
    _set_first(scratch.alive[request], size)
    scratch.group[0] = request
    _screen(ads, requests, 0, _NO_TILE, LISTED, size, 1, leaders, scratch)
    _finish(ads, requests, 0, LISTED, size, request, leaders, scratch)


@inlined
def _admit(masks: np.ndarray, first: int, following: int, counts: np.ndarray, scratch: Scratch) -> int:
    """Load the tile's bits, and return how many requests share a pass over all of it."""
    members = saved = 0
    for request in range(len(masks)):
        count = 0
        for word in range(_WORDS):
            bits = scratch.alive[request, word] = masks[request, _at(first // WORD + word)]
            count += popcount(bits)
        for word in range(0, _WORDS, LINE // 8):
            prefetch(masks, request * masks.shape[1] + following // WORD + word)
        counts[request, ELIGIBLE] += count
        scratch.counts[request] = count
        if count > _JOINING:
            scratch.group[members] = request
            members, saved = members + 1, saved + count - _JOINING
    if saved < _READING:
        return 0
    for member in range(members):
        scratch.counts[scratch.group[member]] = 0
    return members


@inlined
def _screen(
    ads: Ads,
    requests: PackedQueries,
    first: int,
    following: int,
    start: int,
    size: int,
    members: int,
    leaders: Leaders,
    scratch: Scratch,
) -> None:
    """Clear the bits of listed ads that cannot enter a request's top k: a mixture is at most its best logit.

    Nothing here branches on the outcome, so that the loads and products of many blocks overlap.
    """
    places, dim, padded = scratch.places, ads.codes.shape[1], requests.weights.shape[2]
    whole = start == _EVERY
    if not whole:
        _fetch_listed(ads, first, places, start, start + min(_AHEAD, size), following >= 0)
    for at in range(start, start + size, WORD):
        if whole:
            # Prefetches are spread evenly, half here and half in `dots`: the CPU drops some of a burst.
            place = first + at + _AHEAD if at + _AHEAD < TILE else following + at + _AHEAD - TILE
            ahead = pointer_to(ads.codes, (place + WORD // 2) * dim)
            for part in range(0, WORD, PACKED):
                for column in range(0, dim, LINE):
                    for ad in range(PACKED // 2):
                        prefetch(ads.codes, (place + part // 2) * dim + column * PACKED // 2 + ad * LINE)
                prefetch(ads.scales, place + part)
                prefetch(ads.biases, place + part)
                pack(scratch.block, part, ads.codes, first + at + part, None, 0)
            scale, bias = load(ads.scales, first + at), load(ads.biases, first + at)
        else:
            _fetch_listed(
                ads, first, places, at + _AHEAD, min(at + _AHEAD + WORD, start + size), following >= 0
            )
            scale, bias = _gather(ads, first, at, start + size, scratch)
            ahead = items_at(pointer_to(scratch.block, 0), np.int8)  # nothing to fetch
        for member in range(members):
            request = scratch.group[_at(member)]
            row, top = 2 * padded * request, splat(-np.inf)
            for expert in range(0, padded, ROWS):
                dots(scratch.values, 0, scratch.block, requests.weights, requests.starts, row + expert, ahead)
                for i in range(ROWS):
                    top = maximum(
                        top, _scaled(load(scratch.values, i * WORD), scale, requests, row + expert + i)
                    )
            bound, cutoff = top + bias, splat(leaders.cutoffs[_at(request)])
            passed, level = at_least(bound, cutoff), equal(bound, cutoff)
            if level:
                tie = leaders.counts[request, CUTOFF_TIE]
                passed &= ~(level & _losing_ties(ads.ties, first, places, at, tie))
            scratch.alive[_at(request), _at(at - start) // _at(WORD)] &= passed


@inlined
def _finish(
    ads: Ads,
    requests: PackedQueries,
    first: int,
    start: int,
    size: int,
    request: int,
    leaders: Leaders,
    scratch: Scratch,
) -> None:
    """Score the survivors in full, while they are still in the cache, and offer them to the leaders."""
    places, values = scratch.places, scratch.values
    rows, cached = 2 * requests.weights.shape[2], pointer_to(scratch.block, 0)
    stop = _pick(scratch.alive[request], (size + WORD - 1) // WORD, places, _SURVIVING)
    leaders.counts[request, GATED] += stop - _SURVIVING
    leaders.counts[request, READ] += size
    for at in range(_SURVIVING, stop):
        places[_at(at)] = places[_at(start + places[_at(at)])]
    for at in range(_SURVIVING, stop, WORD):
        scale, bias = _gather(ads, first, at, stop, scratch)
        for row in range(0, rows, ROWS):
            dots(
                values,
                row * WORD,
                scratch.block,
                requests.weights,
                requests.starts,
                rows * request + row,
                cached,
            )
        for row in range(rows):
            store(
                values, row * WORD, _scaled(load(values, row * WORD), scale, requests, rows * request + row)
            )
        scores = _mix(values, requests.experts) + bias
        lanes = at_least(scores, splat(leaders.cutoffs[request])) & _first_bits(stop - at)
        store(values, 0, scores)
        while lanes:
            lane = lowest_bit(lanes)
            lanes &= lanes - np.uint64(1)
            place = first + places[at + lane]
            offer(leaders, request, values[lane], ads.ties[place], place)
        trim(leaders, request, requests.k[request])


@inlined
def _gather(ads: Ads, first: int, at: int, stop: int, scratch: Scratch) -> tuple[Any, Any]:
    """Pack up to 64 listed ads, and return their scales and biases. Spare lanes keep what they held."""
    for part in range(0, min(stop - at, WORD), PACKED):
        for lane in range(part, part + PACKED):
            place = _at(first + scratch.places[_at(at + lane)])
            scratch.scales[_at(lane)], scratch.biases[_at(lane)] = ads.scales[place], ads.biases[place]
        pack(scratch.block, part, ads.codes, first, scratch.places, at + part)
    return load(scratch.scales, 0), load(scratch.biases, 0)


@inlined
def _scaled(products: Any, scale: Any, requests: PackedQueries, row: int) -> Any:
    return products * splat(requests.scales[_at(row)]) * scale + splat(requests.offsets[_at(row)])


@inlined
def _fetch_listed(ads: Ads, first: int, places: np.ndarray, start: int, stop: int, whole_ads: bool) -> None:
    dim = ads.codes.shape[1]
    for column in range(0, dim, LINE):
        for at in range(start, stop):
            prefetch(ads.codes, (first + places[_at(at)]) * dim + column)
    for at in range(start, stop if whole_ads else start):
        prefetch(ads.scales, first + places[_at(at)])
        prefetch(ads.biases, first + places[_at(at)])


@inlined
def _first_bits(count: int) -> np.uint64:
    return ~np.uint64(0) >> np.uint64(WORD - min(count, WORD))


@inlined
def _set_first(alive: np.ndarray, count: int) -> None:
    for at in range(0, count, WORD):
        alive[at // WORD] = _first_bits(count - at)


@inlined
def _pick(bits: np.ndarray, words: int, places: np.ndarray, at: int) -> int:
    """List the positions of the set bits from `at`, padded with zeros, and return where the list ends."""
    occupied = np.uint64(0)
    for index in range(words):
        occupied |= np.uint64(bits[_at(index)] != 0) << np.uint64(index)
    while occupied:
        index = lowest_bit(occupied)
        occupied &= occupied - np.uint64(1)
        word = bits[_at(index)]
        end = at + popcount(word)
        # Eight at a time, past the end if need be: a loop by the bit would mispredict on every word.
        while at < end:
            for step in range(8):
                places[_at(at + step)] = index * WORD + lowest_bit(word)
                word &= word - np.uint64(1)
            at += 8
        at = end
    for step in range(WORD):
        places[_at(at + step)] = 0
    return at


@inlined
def _mix(values: np.ndarray, experts: int) -> Any:
    """The logits' mean, weighted by the softmax of the gates."""
    gates = len(values) // 2
    top = top_gate = splat(-np.inf)
    for at in range(0, experts * WORD, WORD):
        top, top_gate = maximum(top, load(values, at)), maximum(top_gate, load(values, gates + at))
    total = mixed = splat(0.0)
    for at in range(0, experts * WORD, WORD):
        weight = exp(load(values, gates + at) - top_gate)
        total, mixed = total + weight, mixed + weight * load(values, at)
    return minimum(mixed / total, top)  # rounding must not lift it past the bound


@inlined
def _losing_ties(ties: np.ndarray, first: int, places: np.ndarray, at: int, cutoff: int) -> np.uint64:
    """The lanes that lose a tie with the k-th ad. Before a model is trained, most scores are ties."""
    losing = np.uint64(0)
    for lane in range(WORD):
        losing |= np.uint64(ties[_at(first + places[_at(at + lane)])] > cutoff) << np.uint64(lane)
    return losing
