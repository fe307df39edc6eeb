"""The scan that skips: it visits the most promising sections first, and reads only blocks that could win."""

from typing import NamedTuple

import numpy as np

from adloom.kernels.intrinsics import fetch_add, items_at, lowest_bit, pointer_to, prefetch
from adloom.kernels.jit import compiled, inlined
from adloom.kernels.simd import at_least, makers, store
from adloom.operators.index.bounds import RUNS, bound, measure_rows
from adloom.operators.index.dots import PACKED
from adloom.operators.index.layout import BLOCK, GROUP, SECTION, WORD, Ads, Balls
from adloom.operators.index.leaders import BOUNDED, Leaders
from adloom.operators.index.placement import Placement
from adloom.operators.index.scan import LISTED, PackedQueries, Scratch, score_listed

splat, load = makers(WORD)

_UNLIKELY = 0.75  # of a radius: about how far a section's best ad falls short of its bound
_GRADES = 512  # of promise; the sections of one grade keep their order in memory
_TURNS = 16  # sections that a thread takes at a time, so that threads seldom meet at the counter
_TURN = 2 * RUNS  # where the runs keep the thread's place in the order
_WAITING = 32  # blocks that are read together. More would be judged by a stale cut-off.
_EVERY = 2**16 - 1  # of a block's ads, or a section's blocks

_at = np.uint64


class Route(NamedTuple):
    """What each request knows before it reads any block."""

    lengths: np.ndarray  # float64 [requests, 2 * padded experts + 2], from `measure_rows`
    bounds: np.ndarray  # float32 [requests, sections]
    order: np.ndarray  # int32: the sections, most promising first
    taken: np.ndarray  # int64 [requests]: how far along its order the threads are

    @classmethod
    def empty(cls, requests: int, padded: int, sections: int) -> "Route":
        bounds, order = np.empty((requests, sections), np.float32), np.empty((requests, sections), np.int32)
        return cls(np.empty((requests, 2 * padded + 2)), bounds, order, np.zeros(requests, np.int64))


@compiled
def plan_route(
    sections: Balls,
    metric: np.ndarray,
    codes: np.ndarray,
    requests: PackedQueries,
    route: Route,
    scratch: Scratch,
) -> None:
    """Fill in the route."""
    for request in range(len(codes)):
        lengths, bounds = route.lengths[request], route.bounds[request]
        measure_rows(codes[request], metric, requests, request, lengths, scratch.mean)
        for first in range(0, len(bounds), WORD):
            for run in range(2 * RUNS):
                scratch.runs[run] = first + run * PACKED
            bound(sections, requests, request, lengths, -np.inf, scratch)
            store(bounds, first, load(scratch.bounds, 0))
        _arrange(bounds, sections.radii, _UNLIKELY * lengths[0], route.order[request], scratch.waiting)


@compiled
def skipping_scan(
    ads: Ads,
    placement: Placement,
    requests: PackedQueries,
    verdicts: np.ndarray,
    route: Route,
    leaders: Leaders,
    scratch: Scratch,
) -> None:
    """Take each request's sections in turn with the other threads.

    Its mask lacks only the targeting, and the last mask serves any further requests.
    """
    loose, runs = _as_shorts(placement.loose), scratch.runs
    for request in range(len(requests.k)):
        mask, waiting = requests.masks[min(request, len(requests.masks) - 1)], 0
        runs[_TURN] = 0
        following = _take_sections(mask, loose, route, request, leaders.cutoffs[request], runs)
        while following:
            count, cutoff = following, np.float64(leaders.cutoffs[request])
            for run in range(RUNS):
                runs[run] = runs[RUNS + run]
            following = _take_sections(mask, loose, route, request, cutoff, runs)
            bound(placement.blocks, requests, request, route.lengths[request], cutoff, scratch)
            chosen = at_least(load(scratch.bounds, 0), cutoff)
            leaders.counts[request, BOUNDED] += count * PACKED
            for run in range(count):
                own = chosen >> _at(run * PACKED) & _at(_EVERY)
                waiting = _queue(ads, placement, mask, runs[run], own, waiting, scratch.waiting)
            if waiting >= _WAITING or not following:
                size = _list_eligible(
                    placement, verdicts[request // GROUP], request % GROUP, waiting, scratch
                )
                score_listed(ads, requests, size, request, leaders, scratch)
                waiting = 0


@inlined
def _arrange(
    bounds: np.ndarray, radii: np.ndarray, slack: float, order: np.ndarray, ends: np.ndarray
) -> None:
    """A counting sort of the sections by what their best ads may score."""
    best, worst = -np.inf, np.inf
    for at in range(_at(len(bounds))):
        likely = bounds[at] - slack * radii[at]
        best, worst = max(best, likely), min(worst, likely if likely > -np.inf else worst)
    per_unit = (_GRADES - 1) / max(best - worst, 1e-30)
    ends[: _GRADES + 1] = 0
    for at in range(_at(len(bounds))):
        ends[_grade((best - bounds[at] + slack * radii[at]) * per_unit) + _at(1)] += 1
    for grade in range(_GRADES):
        ends[grade + 1] += ends[grade]
    for at in range(_at(len(bounds))):
        place = _grade((best - bounds[at] + slack * radii[at]) * per_unit)
        order[_at(ends[place])] = at
        ends[place] += 1


@inlined
def _grade(shortfall: float) -> np.uint64:
    return _at(int(max(shortfall, 0.0)) if shortfall < _GRADES else _GRADES - 1)


@inlined
def _as_shorts(bitmap: np.ndarray) -> np.ndarray:
    return items_at(pointer_to(bitmap, 0), np.uint16)  # type: ignore[no-any-return]


@inlined
def _take_sections(
    mask: np.ndarray, loose: np.ndarray, route: Route, request: int, cutoff: float, runs: np.ndarray
) -> int:
    """Note as the following runs the next sections that have anything to read, and return how many."""
    count, bounds, order = 0, route.bounds[request], route.order[request]
    while count < RUNS:
        turn = runs[_TURN] if runs[_TURN] % _TURNS else fetch_add(route.taken[request:]) * _TURNS
        if turn >= len(order):
            break
        runs[_TURN] = turn + 1
        section = np.int64(order[_at(turn)])
        prefetch(mask, order[min(turn + 2 * RUNS, len(order) - 1)] * (SECTION // WORD))
        first = section * (SECTION // WORD)
        if first < len(mask) and (bounds[_at(section)] >= cutoff or loose[section]):  # the rest is padding
            open_ = _at(0)
            for word in range(SECTION // WORD):
                open_ |= mask[_at(first + word)]
            runs[RUNS + count] = section * PACKED
            count += open_ != 0
    for spare in range(count, RUNS):
        runs[RUNS + spare] = runs[RUNS] if count else 0
    return count


@inlined
def _queue(
    ads: Ads,
    placement: Placement,
    mask: np.ndarray,
    first: int,
    chosen: np.uint64,
    count: int,
    waiting: np.ndarray,
) -> int:
    """Add a section's chosen blocks, and the strays of its others, to the `count` that wait."""
    visited = chosen | _at(_as_shorts(placement.loose)[first // PACKED])
    while visited:
        lane = lowest_bit(visited)
        visited &= visited - _at(1)
        block = first + lane
        wanted = _EVERY if chosen >> _at(lane) & _at(1) else _as_shorts(placement.strays)[block]
        lanes = np.int64(_as_shorts(mask)[block] & wanted)
        prefetch(placement.rules, block * BLOCK)
        prefetch(ads.scales, block * BLOCK)
        prefetch(ads.biases, block * BLOCK)
        prefetch(ads.codes, block * BLOCK * ads.codes.shape[1])
        waiting[_at(count)] = block << BLOCK | lanes
        count += int(lanes != 0)
    return count


@inlined
def _list_eligible(
    placement: Placement, verdicts: np.ndarray, bit: int, waiting: int, scratch: Scratch
) -> int:
    """List the waiting blocks' chosen ads whose targeting holds, and return how many there are."""
    places, rules, end = scratch.places, placement.rules, LISTED
    for entry in scratch.waiting[:waiting]:
        first, lanes = (entry >> BLOCK) * BLOCK, entry & _EVERY
        for lane in range(BLOCK):
            places[_at(end)] = first + lane
            end += lanes >> lane & np.int64(verdicts[np.uint32(rules[_at(first + lane)])]) >> bit & 1
    return end - LISTED
