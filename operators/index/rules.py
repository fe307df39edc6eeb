"""Each distinct targeting tree, compiled once to a few steps that are evaluated without a branch.

A step means "if this condition holds, the answer is that of step A, else of step B". Step 0 is no and step
1 is yes; the others refer only to earlier ones, and the last is the rule's verdict. A tree takes one step
a leaf however it nests, and `not` only swaps A and B.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from adloom.operators.index.conditions import Conditions
from adloom.operators.index.judging import FIRST_STEP, NO, YES, Steps, runs_of
from adloom.operators.tables.columns import Dictionary, grown
from adloom.schemas.attributes import Attributes
from adloom.schemas.targeting import Clause

UNTARGETED = 0  # the rule of an ad with no targeting. It also owns dead steps, whose verdict is ignored.

_Step = tuple[Clause | None, int, int]
_SLACK = 1024
_BATCH = 2048  # trees held as Python objects at a time


class Rules:
    """The compiled rules, by the catalogue's codes for its targeting texts."""

    def __init__(self, attributes: Attributes, texts: Dictionary) -> None:
        self.conditions = Conditions(attributes)
        self.spans = np.zeros((1, 2), np.int32)  # each rule's first step, and how many it has
        self.compactions = 0  # between two of these, steps are only appended
        self._texts = texts
        self._users = np.zeros(1, np.int32)
        self._steps = Steps(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros((0, 3), np.uint8))
        self._runs = np.zeros((0, 3), np.int32)
        self.steps, self.runs = self._steps, self._runs  # the parts that are in use
        self._count = self._dead = 0

    @property
    def nbytes(self) -> int:
        arrays = self.spans, self._users, self._runs, *self._steps
        return self.conditions.nbytes + sum(array.nbytes for array in arrays)

    def replace(self, old: np.ndarray, new: np.ndarray) -> None:
        """Note that some ads had the rules `old` and now have `new`."""
        old, new = old[old != UNTARGETED], new[new != UNTARGETED]
        self._users, self.spans = grown(self._users, self._texts.size), grown(self.spans, self._texts.size)
        unseen = np.unique(new[self._users[new] == 0])
        for first in range(0, len(unseen), _BATCH):
            self._add(unseen[first : first + _BATCH])
        np.add.at(self._users, new, np.int32(1))
        np.subtract.at(self._users, old, np.int32(1))
        if len(unused := np.unique(old[self._users[old] == 0])):
            self._drop(unused)

    def truths(self, requests: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """For up to 8 requests, a byte for each condition, whose bit r says if it holds for request r."""
        truths = np.zeros(self.conditions.size, np.uint8)
        for bit, attributes in enumerate(requests):
            truths[self.conditions.met_by(attributes)] |= 1 << bit
        return truths

    def _add(self, rules: np.ndarray) -> None:
        programs = [_compile(msgspec.json.decode(text)) for text in self._texts.take(rules).to_pylist()]
        order = sorted(range(len(rules)), key=lambda at: [step[1:] for step in programs[at]])  # for long runs
        rules, programs = rules[order], [programs[at] for at in order]
        sizes = np.array([len(program) for program in programs])
        leaves, if_met, otherwise = zip(*(step for program in programs for step in program), strict=True)
        added = slice(self._count, self._count + len(leaves))
        self._steps = Steps(*(grown(column, added.stop) for column in self._steps))
        self._steps.conditions[added] = self.conditions.acquire(leaves)
        self._steps.rules[added] = np.repeat(rules, sizes)
        self._steps.links[added] = np.column_stack([_counting(sizes) + FIRST_STEP, if_met, otherwise])
        self.spans[rules] = np.column_stack([added.start + np.cumsum(sizes) - sizes, sizes])
        self._count = added.stop
        self._note_runs(len(self.runs), added.start)

    def _note_runs(self, kept: int, first: int) -> None:
        self.steps = Steps(*(column[: self._count] for column in self._steps))
        new = runs_of(self.steps.links, first)
        self._runs = grown(self._runs, kept + len(new))
        self.runs = self._runs[: kept + len(new)]
        self.runs[kept:] = new

    def _drop(self, rules: np.ndarray) -> None:
        starts, sizes = self.spans[rules].T
        dead = np.repeat(starts, sizes) + _counting(sizes)
        self._steps.rules[dead] = UNTARGETED
        self.conditions.release(self._steps.conditions[dead])
        self.spans[rules] = 0
        self._dead += int(sizes.sum())
        if 4 * self._dead > self._count + _SLACK:  # dead steps slow every request
            self._compact()

    def _compact(self) -> None:
        steps = self.steps
        live = steps.rules != UNTARGETED
        self._steps = Steps(*(column.compress(live, axis=0) for column in steps))
        firsts = np.flatnonzero(self._steps.links[:, 0] == FIRST_STEP)
        self.spans[self._steps.rules[firsts], 0] = firsts
        self._count, self._dead = len(self._steps.rules), 0
        self._note_runs(0, 0)
        self.compactions += 1


def _counting(sizes: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each n, end to end."""
    counts: np.ndarray = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return counts


def _compile(tree: Clause) -> list[_Step]:
    steps: list[_Step] = []
    verdict = _emit(tree, YES, NO, steps)
    if not steps or verdict != FIRST_STEP + len(steps) - 1:  # an empty `all` or `any` decided it
        steps.append((None, verdict, verdict))
    return steps


def _emit(clause: Clause, if_met: int, otherwise: int, steps: list[_Step]) -> int:
    """Append a clause's steps, and return the number of the one that gives its answer."""
    if "attribute" in clause:
        steps.append((clause, if_met, otherwise))
        return FIRST_STEP + len(steps) - 1
    if "not" in clause:
        return _emit(clause["not"], otherwise, if_met, steps)
    if "all" in clause:
        for part in clause["all"]:
            if_met = _emit(part, if_met, otherwise, steps)
        return if_met
    for part in clause["any"]:
        otherwise = _emit(part, if_met, otherwise, steps)
    return otherwise
