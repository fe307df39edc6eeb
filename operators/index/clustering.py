"""Clustering: an order in which neighbouring ads are alike, and the small balls that hold them.

Ads are halved again and again by 2-means, with the bias as one more dimension. Nothing here has to be right
for a result to be, since the placement checks every ad against its balls.
"""

from collections.abc import Callable

import numpy as np

from adloom.kernels.jit import compiled, inlined
from adloom.kernels.simd import makers, store
from adloom.operators.index.lanes import total
from adloom.operators.index.layout import BLOCK, Ads, Balls
from adloom.operators.index.metric import FOR_ADS, FOR_QUERIES, fitted_metric, plain_metric, slack, transform
from adloom.operators.index.placement import reach
from adloom.operators.index.quantize import quantize
from adloom.operators.tasks import Task, elsewhere

_LANES = 16
splat, load = makers(_LANES)

_AT_ONCE = 16_384  # ads that the other thread is given at a time
_SAMPLE = 256  # ads that place a cut, and 16 times as many above `_AT_ONCE`
_ROUNDS = 5  # of 2-means
_NUDGES = 12  # of a centre towards its farthest ad
# Moving a vector by its own length, in no particular direction, is worth about this much bias.
_BIAS_PER_LENGTH = 2.5
_LEAST_RADIUS = 1e-12
_MUCH_BETTER = 0.9  # of the slack. The ads read fall far faster than it does


def clustered(count: int, copy: Callable[[np.ndarray], Task[Ads]], metric: np.ndarray) -> Task[np.ndarray]:
    """The slots below `count`, in their new order. `copy` gives the ads that some slots hold now."""
    random = np.random.default_rng(0)
    order, done = np.empty(count, np.int32), 0
    parts, spare = [(yield from elsewhere(np.arange, 0, count, 1, np.int32))], np.zeros(0, np.int32)
    while parts:
        slots = parts.pop()
        if len(slots) > _AT_ONCE:
            sample = yield from copy(slots[random.integers(len(slots), size=16 * _SAMPLE)])
            plane, sides = (yield from elsewhere(_plane, sample, metric)), []
            for first in range(0, len(slots), _AT_ONCE):
                ads = yield from copy(slots[first : first + _AT_ONCE])
                sides.append((yield from elsewhere(_sides, ads, *plane)))
            parts += yield from elsewhere(_halves, slots, sides)
        else:
            slots = np.concatenate([spare, slots])
            ads = yield from copy(slots)
            order[done : done + len(slots)] = slots[(yield from elsewhere(_arranged, ads, metric))]
            whole = len(slots) // BLOCK * BLOCK
            spare, done = order[done + whole : done + len(slots)], done + whole
    return order


def metric_for(sample: Ads, queries: np.ndarray | None, held: np.ndarray) -> tuple[np.ndarray, bool]:
    """The metric that suits the blocks which some ads form, and whether it is much better than `held`.

    The ads must fill a whole number of blocks. Until queries are known, they are taken to be like the ads.
    """
    dim, vectors = sample.codes.shape[1], sample.codes * sample.scales[:, None]
    blocks = vectors[_arranged(sample, plain_metric(dim))].reshape(-1, BLOCK, dim)
    spreads = (
        vectors if queries is None else queries,
        (blocks - blocks.mean(1, keepdims=True)).reshape(-1, dim),
    )
    metric = fitted_metric(*spreads)
    return metric, slack(metric, *spreads) < _MUCH_BETTER * slack(held, *spreads)


def enclosing(ads: Ads, size: int, metric: np.ndarray) -> Balls:
    """A ball for each `size` ads in a row. Their biases are left for the placement to fill."""
    points = np.empty(ads.codes.shape, np.float32)
    transform(ads, metric, points)
    centres = points.reshape(-1, size, ads.codes.shape[1]).mean(1)
    _nudge(points, centres)
    centres = np.einsum("ij,jk", centres, metric[FOR_QUERIES])  # `@` would wake BLAS's threads
    balls = Balls(*quantize(centres), *np.zeros((2, len(centres)), np.float32))
    _measure(ads, balls, metric)
    return balls


def _points(ads: Ads, metric: np.ndarray) -> tuple[np.ndarray, float]:
    """The ads where the metric puts them, and the weight that their biases have there."""
    dim = ads.codes.shape[1]
    points = np.zeros((len(ads.codes), dim + _LANES), np.float32)
    transform(ads, metric, points)
    weight = float(np.linalg.norm(points[:_SAMPLE], axis=1).mean()) / _BIAS_PER_LENGTH or 1.0
    points[:, dim] = ads.biases * weight
    return points, weight


def _plane(ads: Ads, metric: np.ndarray) -> tuple[np.ndarray, float, float]:
    """A cut through the ads as they are: the weights of the vector and of the bias, and the threshold."""
    (points, weight), dim = _points(ads, metric), ads.codes.shape[1]
    room = np.empty((3, points.shape[1]), np.float32)
    threshold = _cut(points, np.arange(len(points)), 4 * _ROUNDS, room)
    return np.einsum("ij,j", metric[FOR_ADS], room[2, :dim]), room[2, dim] * weight, threshold


def _sides(ads: Ads, normal: np.ndarray, weight: float, threshold: float) -> np.ndarray:
    along = np.einsum("ij,j", ads.codes.astype(np.float32), normal)
    sides: np.ndarray = along * ads.scales + ads.biases * weight > threshold
    return sides


def _halves(slots: np.ndarray, sides: list[np.ndarray]) -> list[np.ndarray]:
    above = np.concatenate(sides)
    return [slots[above], slots[~above]] if 0 < above.sum() < len(slots) else np.array_split(slots, 2)


def _arranged(ads: Ads, metric: np.ndarray) -> np.ndarray:
    (points, _), count = _points(ads, metric), len(ads.codes)
    order, waiting = np.empty((2, count), np.int64)
    members = np.random.default_rng(0).permutation(count)  # so that any part starts with a fair sample
    room, distances = np.empty((3, points.shape[1]), np.float32), np.empty(2 * BLOCK, np.float32)
    _arrange(points, members, order, waiting, np.empty((2 * count + 1, 2), np.int64), room, distances)
    return order


@compiled
def _cut(points: np.ndarray, members: np.ndarray, rounds: int | np.int64, room: np.ndarray) -> float:
    """A plane between two means: its normal is left in `room[2]`, and its threshold returned."""
    low, high, normal = room[0], room[1], room[2]
    _mean(points, members, low)
    farthest, most = members[0], np.float32(0)
    for member in members:
        distance = _distance(points[member], low)
        if distance > most:
            farthest, most = member, distance
    _blend(normal, points[farthest], 1, low, -1)
    threshold, before = _dot(low, normal), -1
    for _ in range(rounds):
        low[:], high[:], above = 0, 0, 0
        for member in members:
            side = int(_dot(points[member], normal) > threshold)
            _blend(room[side], room[side], 1, points[member], 1)
            above += side
        if above == 0 or above == len(members) or above == before:
            break
        _blend(normal, high, 1 / above, low, -1 / (len(members) - above))
        _blend(low, high, 0.5 / above, low, 0.5 / (len(members) - above))
        threshold, before = _dot(low, normal), above
    return threshold


@compiled
def _arrange(
    points: np.ndarray,
    members: np.ndarray,
    order: np.ndarray,
    waiting: np.ndarray,
    stack: np.ndarray,
    room: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Write whole blocks to `order`, and then the few points left over.

    A cut falls where the points part, not at a multiple of a block. What each side has left over waits, and
    joins what the other has left. An entry of the stack is a range to cut, or where such a pair starts.
    """
    stack[0, 0], stack[0, 1], depth, done, held = 0, len(members), 1, 0, 0
    while depth:
        depth -= 1
        start, stop = stack[depth, 0], stack[depth, 1]
        if stop - start >= 2 * BLOCK:
            threshold = _cut(points, members[start : min(stop, start + _SAMPLE)], np.int64(_ROUNDS), room)
            middle = start
            for at in range(start, stop):
                if _dot(points[members[at]], room[2]) > threshold:
                    members[at], members[middle] = members[middle], members[at]
                    middle += 1
            middle = middle if start < middle < stop else (start + stop) // 2
            for entry in ((held, np.int64(-1)), (middle, stop), (start, middle)):
                stack[depth, 0], stack[depth, 1] = entry
                depth += 1
            continue
        first = start if stop < 0 else held
        for at in range(start, stop):
            waiting[held] = members[at]
            held += 1
        if held - first >= BLOCK:
            _nearest_last(points, waiting[first:held], room[0], distances)
            for _ in range(BLOCK):
                held -= 1
                order[done] = waiting[held]
                done += 1
    for at in range(held):
        order[done + at] = waiting[at]


@inlined
def _nearest_last(points: np.ndarray, members: np.ndarray, mean: np.ndarray, distances: np.ndarray) -> None:
    _mean(points, members, mean)
    for count in range(len(members)):
        member, at = members[count], count
        distance = _distance(points[member], mean)
        while at and distances[at - 1] < distance:
            members[at], distances[at] = members[at - 1], distances[at - 1]
            at -= 1
        members[at], distances[at] = member, distance


@compiled
def _nudge(vectors: np.ndarray, centres: np.ndarray) -> None:
    """Move each mean towards the centre of the smallest ball around its vectors."""
    size = len(vectors) // len(centres)
    for ball in range(len(centres)):
        centre = centres[ball]
        for turn in range(_NUDGES):
            farthest, most = ball * size, np.float32(0)
            for row in range(ball * size, (ball + 1) * size):
                distance = _distance(vectors[row], centre)
                if distance > most:
                    farthest, most = row, distance
            _blend(centre, centre, 1 - 1 / (turn + 4), vectors[farthest], 1 / (turn + 4))


@compiled
def _measure(ads: Ads, balls: Balls, metric: np.ndarray) -> None:
    size = len(ads.codes) // len(balls.codes)
    for ball in range(len(balls.codes)):
        radius = _LEAST_RADIUS
        for row in range(ball * size, (ball + 1) * size):
            radius = max(radius, reach(ads, row, balls, ball, metric))
        balls.radii[ball] = radius * (1 + 1e-6)  # float32 may round it down


@inlined
def _mean(points: np.ndarray, members: np.ndarray, mean: np.ndarray) -> None:
    mean[:] = 0
    for member in members:
        _blend(mean, mean, 1, points[member], 1 / len(members))


@inlined
def _blend(out: np.ndarray, left: np.ndarray, share: float, right: np.ndarray, other: float) -> None:
    for at in range(0, len(out), _LANES):
        store(out, at, load(left, at) * share + load(right, at) * other)


@inlined
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    sums = splat(0.0)
    for at in range(0, len(left), _LANES):
        sums = sums + load(left, at) * load(right, at)
    return total(sums)  # type: ignore[no-any-return]


@inlined
def _distance(left: np.ndarray, right: np.ndarray) -> np.float32:
    """Squared."""
    sums = splat(0.0)
    for at in range(0, len(left), _LANES):
        gap = load(left, at) - load(right, at)
        sums = sums + gap * gap
    return total(sums)  # type: ignore[no-any-return]
