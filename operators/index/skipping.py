"""The scan that skips: it visits the most promising sections first, and reads only blocks that could win."""

from typing import NamedTuple

import numpy as np

from adloom.kernels.intrinsics import fetch_add, items_at, lowest_bit, pointer_to, prefetch
from adloom.kernels.jit import compiled, inlined
from adloom.kernels.simd import at_least, makers, store
from adloom.operators.index.bounds import bound
from adloom.operators.index.layout import BLOCK, GROUP, WORD, Ads, Balls
from adloom.operators.index.placement import Placement
from adloom.operators.index.scan import ELIGIBLE, Heaps, PackedQueries, Scratch, score_listed

splat, load = makers(WORD)

_LIKELY = 0.25  # of a radius: about how far a section's best ad lies in a query's direction
_WAITING = 32  # blocks that are read together. More would be judged by a stale cut-off.
_EVERY = 2**BLOCK - 1

_at = np.uint64


class Route(NamedTuple):
    """What each request knows before it reads any block."""

    lengths: np.ndarray  # float64 [requests, 2 * padded experts + 2], from `measure_rows`
    bounds: np.ndarray  # float32 [requests, sections]
    order: np.ndarray  # the sections, most promising first
    verdicts: np.ndarray  # on each rule, from `Targeting.verdicts`
    taken: np.ndarray  # int64 [requests]: how far along its order the threads are


@compiled
def survey(
    sections: Balls,
    requests: PackedQueries,
    lengths: np.ndarray,
    bounds: np.ndarray,
    ranks: np.ndarray,
    scratch: Scratch,
) -> None:
    """Each section's bound for each request, and a rank that is lower the better its best ad may be."""
    for request in range(len(bounds)):
        for first in range(0, bounds.shape[1], WORD):
            for share in (1.0, _LIKELY):
                bound(sections, first, first, requests, request, lengths[request], share, -np.inf, scratch)
                if share == 1:
                    store(bounds[request], first, load(scratch.bounds, 0))
            store(ranks[request], first, load(scratch.bounds, 0) * -1.0)


@compiled
def skim(
    ads: Ads, placement: Placement, requests: PackedQueries, route: Route, heaps: Heaps, scratch: Scratch
) -> None:
    """Take each request's sections in turn with the other threads. Its mask lacks only the targeting."""
    blocks, strays = placement.blocks, items_at(pointer_to(placement.strays, 0), np.uint16)
    for request in range(len(requests.k)):
        mask, lengths = items_at(pointer_to(requests.masks[request], 0), np.uint16), route.lengths[request]
        following, waiting = _next_section(placement, requests, route, request, heaps.scores[request, 0]), 0
        while following >= 0:
            section, cutoff = following, np.float64(heaps.scores[request, 0])
            following = _next_section(placement, requests, route, request, cutoff)
            chosen, ahead = np.uint64(0), max(following, 0) * WORD
            for at in range(ahead, ahead + WORD, 16):
                prefetch(blocks.scales, at)
                prefetch(blocks.biases, at)
                prefetch(blocks.radii, at)
            if route.bounds[request, section] >= cutoff:
                bound(blocks, section * WORD, ahead, requests, request, lengths, 1.0, cutoff, scratch)
                chosen = at_least(load(scratch.bounds, 0), cutoff)
                heaps.bounded[request] += WORD
            visited = chosen | placement.loose[section]
            while visited:
                lane = lowest_bit(visited)
                visited &= visited - np.uint64(1)
                block = section * WORD + lane
                lanes = mask[block] & (_EVERY if chosen >> _at(lane) & _at(1) else strays[block])
                prefetch(placement.rules, block * BLOCK)
                scratch.waiting[_at(waiting)] = block << BLOCK | np.int64(lanes)
                waiting += lanes != 0
            if waiting >= _WAITING or following < 0:
                verdicts = route.verdicts[request // GROUP]
                size = _list_eligible(placement.rules, verdicts, request % GROUP, waiting, scratch)
                score_listed(ads, requests, size, request, heaps, scratch)
                waiting = 0


@inlined
def _next_section(
    placement: Placement, requests: PackedQueries, route: Route, request: int, cutoff: float
) -> int:
    """The next section that has anything to read, or -1."""
    while True:
        turn = fetch_add(route.taken[request:])
        if turn >= route.order.shape[1]:
            return -1
        section = route.order[request, turn]
        if section >= len(placement.loose):  # padding
            continue
        if route.bounds[request, section] >= cutoff or placement.loose[section]:
            for word in range(section * BLOCK, (section + 1) * BLOCK):
                if requests.masks[request, word]:
                    return int(section)


@inlined
def _list_eligible(rules: np.ndarray, verdicts: np.ndarray, bit: int, waiting: int, scratch: Scratch) -> int:
    """List the waiting blocks' chosen ads whose targeting holds, and return how many there are."""
    places, end = scratch.places, ELIGIBLE
    for entry in scratch.waiting[:waiting]:
        first, lanes = (entry >> BLOCK) * BLOCK, entry & _EVERY
        for lane in range(BLOCK):
            places[_at(end)] = first + lane
            end += lanes >> lane & np.int64(verdicts[np.uint32(rules[_at(first + lane)])]) >> bit & 1
    return end - ELIGIBLE
