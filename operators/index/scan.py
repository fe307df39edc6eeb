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

AHEAD = 64  # ads between a prefetch and its use
# From this many eligible ads in a tile, scoring all of it in a shared pass beats picking them out.
_DENSE = TILE * 2 // 5
_WORDS = TILE // WORD
_ALL_LANES = (1 << WIDTH) - 1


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
    places: np.ndarray  # int32 [2 * (TILE + AHEAD + 16)]: every place in a tile, then a list of chosen ones
    group: np.ndarray  # int64 [requests + 1]: those in the shared pass, and last the one that scans alone


PICKED = TILE + AHEAD + WIDTH  # where the list of chosen places starts


@compiled
def scan(
    ads: Ads, requests: Requests, order: np.ndarray, taken: np.ndarray, heaps: Heaps, scratch: Scratch
) -> None:
    """Take tiles in `order`, counting them in `taken` with the other threads, until none is left."""
    count = len(requests.k)
    while True:
        turn = fetch_add(taken)
        if turn >= len(order):
            return
        first = order[turn] * TILE
        members = 0
        # A request with few ads here scans them alone. The step after the last request is the shared pass.
        for request in range(count + 1):
            if request < count:
                eligible = _count(requests.masks, request, first)
                heaps.eligible[request] += eligible
                if eligible >= _DENSE:
                    scratch.group[members] = request
                    members += 1
                    continue
                _pick(requests.masks, request, first, scratch.places)
                scratch.group[count] = request
                start, stop, group = PICKED, PICKED + eligible, scratch.group[count:]
            else:
                start, stop, group = 0, TILE if members else 0, scratch.group[:members]
            _sweep(ads, requests, first, start, stop, group, heaps, scratch)


@inlined
def _count(masks: np.ndarray, request: int, first: int) -> int:
    total = 0
    for word in masks[request, first // WORD : first // WORD + _WORDS]:
        total += popcount(word)
    return total


@inlined
def _pick(masks: np.ndarray, request: int, first: int, places: np.ndarray) -> None:
    """List a request's eligible places in a tile, padded with place 0."""
    at = np.uint64(PICKED)
    for index in range(_WORDS):
        word = masks[request, first // WORD + index]
        end = at + np.uint64(popcount(word))
        # Eight at a time, past the end if need be: a loop by the bit would mispredict on every word.
        while at < end:
            for step in range(8):
                places[at + np.uint64(step)] = index * WORD + lowest_bit(word)
                word &= word - np.uint64(1)
            at += np.uint64(8)
        at = end
    for step in range(AHEAD + WIDTH):
        places[at + np.uint64(step)] = 0


@inlined
def _sweep(
    ads: Ads,
    requests: Requests,
    first: int,
    start: int,
    stop: int,
    group: np.ndarray,
    heaps: Heaps,
    scratch: Scratch,
) -> None:
    """Score the ads at `scratch.places[start:stop]` of one tile for a group of requests."""
    places, whole = scratch.places, start == 0
    for at in range(start, min(start + AHEAD, stop), WIDTH):
        _fetch(ads, first, places, at, whole)
    for at in range(start, stop, WIDTH):
        _fetch(ads, first, places, at + AHEAD, whole)
        pack(scratch.block, ads.codes, first, places, at)
        if whole:
            scale, bias = load(ads.scales, first + at), load(ads.biases, first + at)
        else:
            scale, bias = gather(ads.scales, first, places, at), gather(ads.biases, first, places, at)
        for member in range(len(group)):
            request = np.uint64(group[member])
            if whole:
                word = requests.masks[request, np.uint64(first + at) // np.uint64(WORD)]
                lanes = np.int64(word >> np.uint64(at & (WORD - 1))) & _ALL_LANES
            else:
                lanes = (1 << min(stop - at, WIDTH)) - 1
            if lanes:
                _score(ads, requests, request, first, at, lanes, scale, bias, heaps, scratch)


@inlined
def _fetch(ads: Ads, first: int, places: np.ndarray, at: int, whole: bool) -> None:
    dim = ads.codes.shape[1]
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
def _score(
    ads: Ads,
    requests: Requests,
    request: Any,
    first: int,
    at: int,
    lanes: int,
    scale: Any,
    bias: Any,
    heaps: Heaps,
    scratch: Scratch,
) -> None:
    """Offer the packed block's eligible `lanes` to one request."""
    top = _project(requests, np.int64(request), 0, scale, scratch)
    # A mixture is at most its best expert, so most blocks end here, and exactly.
    bound, cutoff = top + bias, splat(heaps.scores[request, 0])
    lanes &= at_least(bound, cutoff)
    if not lanes:
        return
    level = lanes & equal(bound, cutoff)
    if level:
        lanes &= ~(level & _losing_ties(ads.ties, first, scratch.places, at, heaps.ties[request, 0]))
        if not lanes:
            return
    heaps.gated[request] += popcount(np.uint64(lanes))
    top_gate = _project(requests, np.int64(request), 1, scale, scratch)
    scores = minimum(_mix(scratch.values, requests.experts, top_gate), top) + bias
    lanes &= at_least(scores, cutoff)
    store(scratch.values, 0, scores)
    while lanes:
        lane = lowest_bit(np.uint64(lanes))
        lanes &= lanes - 1
        slot = first + scratch.places[at + lane]
        _offer(heaps, request, requests.k[request], scratch.values[lane], ads.ties[slot], slot)


@inlined
def _project(requests: Requests, request: int, half: int, scale: Any, scratch: Scratch) -> Any:
    """Store the block's logits (half 0) or gates (half 1), and return their maximum over experts."""
    padded = requests.weights.shape[2]
    top = splat(-np.inf)
    for expert in range(0, padded, ROWS):
        row = (2 * request + half) * padded + expert
        products = dots(scratch.block, requests.weights, requests.starts, row)
        for i in range(ROWS):
            index = np.uint64(row + i)
            value = products[i] * splat(requests.scales[index]) * scale + splat(requests.offsets[index])
            store(scratch.values, (half * padded + expert + i) * WIDTH, value)
            top = maximum(top, value)
    return top


@inlined
def _mix(values: np.ndarray, experts: int, top_gate: Any) -> Any:
    """The logits' mean, weighted by the softmax of the gates."""
    total, mixed = splat(0.0), splat(0.0)
    for expert in range(experts):
        weight = _exp(load(values, len(values) // 2 + expert * WIDTH) - top_gate)
        total = total + weight
        mixed = mixed + weight * load(values, expert * WIDTH)
    return mixed / total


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
