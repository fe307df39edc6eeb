"""The fused CPU scan: mask, int8 dot products, bound, gate and top k, with nothing written per ad."""

from typing import Any, NamedTuple

import numpy as np

from adloom.operators.index.dots import dots, pack
from adloom.operators.index.lanes import (
    WIDTH,
    at_least,
    compiled,
    equal,
    fetch_add,
    gather,
    inlined,
    load,
    lowest_bit,
    maximum,
    minimum,
    popcount,
    power_of_two,
    prefetch,
    splat,
    store,
)
from adloom.operators.index.layout import (
    EXP2_TERMS,
    LEAST_EXPONENT,
    LINE,
    LOG2_E,
    ROUNDER,
    ROWS,
    TILE,
    WORD,
    Ads,
)

AHEAD = 128  # ads between a prefetch and its use
# From this many eligible ads in a tile, scoring all of it in a shared pass beats picking them out.
_DENSE = TILE * 2 // 5
_WORDS = TILE // WORD


class Requests(NamedTuple):
    """`Queries` as one kernel wants them, with each request's bitmap and k."""

    weights: np.ndarray
    starts: np.ndarray  # int32: cancels what the kernel adds to the ads' codes
    scales: np.ndarray  # flat, as are `starts` and `offsets`
    offsets: np.ndarray
    experts: int
    masks: np.ndarray  # uint64 [requests, words]
    k: np.ndarray


class Heaps(NamedTuple):
    """One thread's best ads for each request, with the worst of them at the root."""

    scores: np.ndarray  # [requests, k]
    ties: np.ndarray
    slots: np.ndarray
    eligible: np.ndarray  # [requests]
    gated: np.ndarray


class Scratch(NamedTuple):
    block: np.ndarray  # 16 packed ads
    values: np.ndarray  # float32 [2 * padded experts * 16]: their logits, then their gates
    places: np.ndarray  # int32: three lists of places in a tile, from EVERY, ELIGIBLE and SURVIVING
    group: np.ndarray  # int64 [requests + 1]: those in the shared pass, and last the one that goes alone
    alive: np.ndarray  # uint64 [requests, TILE / 64]: a bit for each entry of the list being screened
    lanes: np.ndarray  # `alive` as uint16, one for each block


LIST = TILE + AHEAD + WIDTH
EVERY, ELIGIBLE, SURVIVING = 0, LIST, 2 * LIST


@compiled
def scan(
    ads: Ads, requests: Requests, order: np.ndarray, taken: np.ndarray, heaps: Heaps, scratch: Scratch
) -> None:
    """Take tiles in `order`, counting them in `taken` with the other threads, until none is left."""
    count = len(requests.k)
    turn = fetch_add(taken)
    while turn < len(order):
        first, members = order[turn] * TILE, 0
        turn = fetch_add(taken)  # taken early, so that prefetching can run on into it
        following = order[min(turn, len(order) - 1)] * TILE
        for request in range(count):
            for word in range(0, _WORDS, LINE // 8):
                prefetch(requests.masks[request], following // WORD + word)
        # A request with few ads here goes alone. The step after the last request is the shared pass.
        for request in range(count + 1):
            if request < count:
                eligible = _admit(requests.masks[request, first // WORD :], scratch.alive[request])
                heaps.eligible[request] += eligible
                if eligible >= _DENSE:
                    scratch.group[members] = request
                    members += 1
                    continue
                _pick(scratch.alive[request], _WORDS, scratch.places, ELIGIBLE)
                _set_first(scratch.alive[request], eligible)
                scratch.group[count] = request
                start, size, group = ELIGIBLE, eligible, scratch.group[count:]
            else:
                start, size, group = EVERY, TILE if members else 0, scratch.group[:members]
            dim, padded = ads.codes.shape[1], requests.weights.shape[2]
            if dim == LINE and padded == ROWS:  # as constants, the usual sizes leave no inner loop
                _screen(ads, requests, first, following, start, size, group, heaps, scratch, LINE, ROWS)
            else:
                _screen(ads, requests, first, following, start, size, group, heaps, scratch, dim, padded)
            for member in range(len(group)):
                _finish(ads, requests, first, start, size, group[member], heaps, scratch)


@inlined
def _screen(
    ads: Ads,
    requests: Requests,
    first: int,
    following: int,
    start: int,
    size: int,
    group: np.ndarray,
    heaps: Heaps,
    scratch: Scratch,
    dim: int,
    padded: int,
) -> None:
    """Clear the bits of listed ads that cannot enter a request's top k: a mixture is at most its best logit.

    Nothing here branches on the outcome, so that the loads and products of many blocks overlap.
    """
    places, whole = scratch.places, start == EVERY
    for at in range(start, start + min(AHEAD, size), WIDTH):
        _fetch(ads, first, places, at, whole, dim)
    for at in range(start, start + size, WIDTH):
        onward = whole and at + AHEAD >= TILE
        _fetch(ads, following - TILE if onward else first, places, at + AHEAD, whole, dim)
        pack(scratch.block, ads.codes, first, places, at, dim)
        if whole:
            scale, bias = load(ads.scales, first + at), load(ads.biases, first + at)
        else:
            scale, bias = gather(ads.scales, first, places, at), gather(ads.biases, first, places, at)
        for member in range(len(group)):
            request, top = group[member], splat(-np.inf)
            for expert in range(0, padded, ROWS):
                a, b, c, d = _project(requests, 2 * request * padded + expert, scratch.block, scale, dim)
                top = maximum(top, maximum(maximum(a, b), maximum(c, d)))
            bound, cutoff = top + bias, splat(heaps.scores[np.uint64(request), 0])
            passed = at_least(bound, cutoff)
            level = equal(bound, cutoff)
            if level:
                passed &= ~(level & _losing_ties(ads.ties, first, places, at, heaps.ties[request, 0]))
            scratch.lanes[np.uint64(request), np.uint64(at - start) // np.uint64(WIDTH)] &= passed


@inlined
def _finish(
    ads: Ads,
    requests: Requests,
    first: int,
    start: int,
    size: int,
    request: int,
    heaps: Heaps,
    scratch: Scratch,
) -> None:
    """Score the survivors in full, while they are still in the cache, and offer them to the heap."""
    places, values = scratch.places, scratch.values
    dim, padded = ads.codes.shape[1], requests.weights.shape[2]
    stop = _pick(scratch.alive[request], (size + WORD - 1) // WORD, places, SURVIVING)
    heaps.gated[request] += stop - SURVIVING
    for at in range(SURVIVING, stop):
        places[np.uint64(at)] = places[np.uint64(start + places[np.uint64(at)])]
    for at in range(SURVIVING, stop, WIDTH):
        pack(scratch.block, ads.codes, first, places, at, dim)
        scale = gather(ads.scales, first, places, at)
        for row in range(0, 2 * padded, ROWS):
            four = _project(requests, 2 * request * padded + row, scratch.block, scale, dim)
            for i in range(ROWS):
                store(values, (row + i) * WIDTH, four[i])
        scores = _mix(values, requests.experts) + gather(ads.biases, first, places, at)
        lanes = at_least(scores, splat(heaps.scores[request, 0])) & (1 << min(stop - at, WIDTH)) - 1
        store(values, 0, scores)
        while lanes:
            lane = lowest_bit(np.uint64(lanes))
            lanes &= lanes - 1
            slot = first + places[at + lane]
            _offer(heaps, request, requests.k[request], values[lane], ads.ties[slot], slot)


@inlined
def _project(
    requests: Requests, row: int, block: np.ndarray, scale: Any, dim: int
) -> tuple[Any, Any, Any, Any]:
    """Four logits or four gates of each ad in the block."""
    a, b, c, d = dots(block, requests.weights, requests.starts, row, dim)
    scales, offsets = requests.scales, requests.offsets
    return (
        _dequantize(a, scale, scales, offsets, row),
        _dequantize(b, scale, scales, offsets, row + 1),
        _dequantize(c, scale, scales, offsets, row + 2),
        _dequantize(d, scale, scales, offsets, row + 3),
    )


@inlined
def _dequantize(products: Any, scale: Any, scales: np.ndarray, offsets: np.ndarray, row: int) -> Any:
    return products * splat(scales[np.uint64(row)]) * scale + splat(offsets[np.uint64(row)])


@inlined
def _fetch(ads: Ads, first: int, places: np.ndarray, at: int, whole: bool, dim: int) -> None:
    if whole:
        for offset in range(0, WIDTH * dim, LINE):
            prefetch(ads.codes, (first + at) * dim + offset)
        prefetch(ads.scales, first + at)
        prefetch(ads.biases, first + at)
        return
    for column in range(0, dim, LINE):
        for lane in range(WIDTH):
            slot = first + places[np.uint64(at + lane)]
            prefetch(ads.codes, slot * dim + column)
            prefetch(ads.scales, slot)
            prefetch(ads.biases, slot)


@inlined
def _admit(mask: np.ndarray, alive: np.ndarray) -> int:
    count = 0
    for index in range(_WORDS):
        alive[index] = mask[index]
        count += popcount(mask[index])
    return count


@inlined
def _set_first(alive: np.ndarray, count: int) -> None:
    for index in range(count // WORD):
        alive[index] = ~np.uint64(0)
    alive[count // WORD] = (1 << count % WORD) - 1


@inlined
def _pick(bits: np.ndarray, words: int, places: np.ndarray, at: int) -> int:
    """List the positions of the set bits from `at`, padded with zeros, and return where the list ends."""
    for index in range(words):
        word = bits[index]
        end = at + popcount(word)
        # Eight at a time, past the end if need be: a loop by the bit would mispredict on every word.
        while True:
            for step in range(8):
                places[np.uint64(at + step)] = index * WORD + lowest_bit(word)
                word &= word - np.uint64(1)
            at += 8
            if at >= end:
                break
        at = end
    for step in range(AHEAD + WIDTH):
        places[np.uint64(at + step)] = 0
    return at


@inlined
def _mix(values: np.ndarray, experts: int) -> Any:
    """The logits' mean, weighted by the softmax of the gates."""
    gates = len(values) // 2
    top, top_gate = splat(-np.inf), splat(-np.inf)
    for at in range(0, experts * WIDTH, WIDTH):
        top, top_gate = maximum(top, load(values, at)), maximum(top_gate, load(values, gates + at))
    total, mixed = splat(0.0), splat(0.0)
    for at in range(0, experts * WIDTH, WIDTH):
        weight = _exp(load(values, gates + at) - top_gate)
        total, mixed = total + weight, mixed + weight * load(values, at)
    return minimum(mixed / total, top)  # rounding must not lift it past the bound


@inlined
def _exp(x: Any) -> Any:
    exponent = maximum(x * splat(LOG2_E), splat(LEAST_EXPONENT))
    whole = (exponent + splat(ROUNDER)) - splat(ROUNDER)
    result = splat(EXP2_TERMS[0])
    for term in EXP2_TERMS[1:]:
        result = result * (exponent - whole) + splat(term)
    return result * power_of_two(whole)


@inlined
def _losing_ties(ties: np.ndarray, first: int, places: np.ndarray, at: int, cutoff: int) -> int:
    """Keeps the scan quick when every ad has the same score, as before a model is trained."""
    losing = 0
    for lane in range(WIDTH):
        losing |= np.int64(ties[np.uint64(first + places[np.uint64(at + lane)])] > cutoff) << lane
    return losing


@inlined
def _offer(heaps: Heaps, request: Any, k: int, score: float, tie: int, slot: int) -> None:
    scores, ties, slots = heaps.scores[request], heaps.ties[request], heaps.slots[request]
    if not _worse(scores[0], ties[0], score, tie):
        return
    parent = 0
    while 2 * parent + 1 < k:
        child = 2 * parent + 1
        other = min(child + 1, k - 1)
        child += _worse(scores[other], ties[other], scores[child], ties[child])
        if not _worse(scores[child], ties[child], score, tie):
            break
        scores[parent], ties[parent], slots[parent] = scores[child], ties[child], slots[child]
        parent = child
    scores[parent], ties[parent], slots[parent] = score, tie, slot


@inlined
def _worse(score: float, tie: int, other_score: float, other_tie: int) -> bool:
    return (score < other_score) | ((score == other_score) & (tie > other_tie))
