"""Every rule's verdict, for the 8 requests whose bits make up each byte.

Most rules differ only in their conditions. A *run* is some neighbours that do, judged side by side.
"""

from typing import NamedTuple

import numpy as np

from adloom.kernels.intrinsics import fetch_add, load_word, store_word
from adloom.kernels.jit import compiled, inlined

NO, YES, FIRST_STEP = 0, 1, 2
EVERYONE = 0xFF

_FEWEST, _MOST = 4, 128  # rules in a run
_MOST_MIXED = 1024  # steps in a run of unlike rules
_MET = 255  # a row of the answers that no step has
_MIXED = 0

_at = np.uint64  # so that Numba adds no test for a negative index


class Steps(NamedTuple):
    conditions: np.ndarray  # int32
    rules: np.ndarray  # int32
    links: np.ndarray  # uint8 [n, 3]: the step's number in its rule, then A and B


def runs_of(links: np.ndarray, first: int) -> np.ndarray:
    """For the steps from `first`: each run's first step, its end, and the steps in each of its rules."""
    runs = np.empty((len(links) - first, 3), np.int32)
    return runs[: _find_runs(links, first, runs)]


def judge(
    steps: Steps, runs: np.ndarray, truths: np.ndarray, verdicts: np.ndarray, taken: np.ndarray
) -> None:
    """Take runs, counting them in `taken` with the other threads, until none is left."""
    _judge(steps, runs, truths, verdicts, np.empty((_MET + 1, _MOST), np.uint8), taken)


@compiled
def _find_runs(links: np.ndarray, first: int, runs: np.ndarray) -> int:
    count = 0
    while first < len(links):
        size = 1
        while first + size < len(links) and links[first + size, 0] != FIRST_STEP:
            size += 1
        stop = first + size
        while stop - first < _MOST * size and _is_alike(links, first, stop, size):
            stop += size
        size = size if stop - first >= _FEWEST * size else _MIXED
        if count and size == runs[count - 1, 2] == _MIXED and stop - runs[count - 1, 0] <= _MOST_MIXED:
            runs[count - 1, 1] = stop
        else:
            runs[count, 0], runs[count, 1], runs[count, 2] = first, stop, size
            count += 1
        first = stop
    return count


@inlined
def _is_alike(links: np.ndarray, first: int, other: int, size: int) -> bool:
    if other + size > len(links) or (other + size < len(links) and links[other + size, 0] != FIRST_STEP):
        return False
    same = True
    for step in range(size):
        for link in range(3):
            same &= links[first + step, link] == links[other + step, link]
    return same


@compiled
def _judge(
    steps: Steps,
    runs: np.ndarray,
    truths: np.ndarray,
    verdicts: np.ndarray,
    answers: np.ndarray,
    taken: np.ndarray,
) -> None:
    answers[NO], answers[YES] = 0, EVERYONE
    run = fetch_add(taken)
    while run < len(runs):
        first, stop, size = _at(runs[run, 0]), _at(runs[run, 1]), _at(runs[run, 2])
        if size == _MIXED:
            _one_by_one(steps, first, stop, truths, verdicts, answers)
        else:
            _side_by_side(steps, first, (stop - first) // size, size, truths, verdicts, answers)
        run = fetch_add(taken)


@inlined
def _one_by_one(
    steps: Steps,
    first: np.uint64,
    stop: np.uint64,
    truths: np.ndarray,
    verdicts: np.ndarray,
    answers: np.ndarray,
) -> None:
    conditions, rules, links = steps
    for step in range(first, stop):
        met = truths[np.uint32(conditions[step])]
        answer = met & answers[links[step, 1], 0] | ~met & answers[links[step, 2], 0]
        answers[links[step, 0], 0] = verdicts[np.uint32(rules[step])] = answer


@inlined
def _side_by_side(
    steps: Steps,
    first: np.uint64,
    count: np.uint64,
    size: np.uint64,
    truths: np.ndarray,
    verdicts: np.ndarray,
    answers: np.ndarray,
) -> None:
    conditions, rules, links = steps
    met = own = answers[_MET]
    for step in range(first, first + size):
        for rule in range(count):
            met[rule] = truths[np.uint32(conditions[step + _at(rule) * size])]
        own, if_met, otherwise = answers[links[step, 0]], answers[links[step, 1]], answers[links[step, 2]]
        for at in range(0, int(count), 8):
            chosen = load_word(met, at)
            store_word(own, at, chosen & load_word(if_met, at) | ~chosen & load_word(otherwise, at))
    for rule in range(count):
        verdicts[np.uint32(rules[first + _at(rule) * size])] = own[rule]
