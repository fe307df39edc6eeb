"""Comparing positions in the log, and reusing folds of history that stand at them."""

from collections.abc import Callable
from typing import Generic, TypeVar

from adloom.schemas.messages import Positions

Fold = TypeVar("Fold")


def is_within(inner: Positions, outer: Positions) -> bool:
    """Whether `outer` has seen all of the log that `inner` has."""
    padded = outer.events + (0,) * (len(inner.events) - len(outer.events))
    return inner.catalog <= outer.catalog and all(map(int.__le__, inner.events, padded))


def extent(positions: Positions) -> int:
    """A number that grows with any of the offsets."""
    return positions.catalog + sum(positions.events)


class FoldCache(Generic[Fold]):
    """A few folds of history, each with the positions that it has reached.

    A fold cannot go back, and two workers' positions are not ordered: one may be ahead in one partition and
    behind in the next. So following results in time order takes a fold for each worker. Each holds all
    state, and one that is dropped and needed again only costs another pass.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._folds: list[tuple[Fold, Positions]] = []  # least recently used first

    def take(
        self, positions: Positions, fits: Callable[[Fold], bool] = lambda _: True
    ) -> tuple[Fold, Positions] | None:
        """Remove a fold that can go on to `positions`, or else make room for a new one."""
        behind = [
            number
            for number, (fold, at) in enumerate(self._folds)
            if at.imports == positions.imports and is_within(at, positions) and fits(fold)
        ]
        if not behind:
            del self._folds[: max(0, len(self._folds) + 1 - self._limit)]
            return None
        # The nearest, which leaves those further behind for other workers' results.
        return self._folds.pop(max(behind, key=lambda number: extent(self._folds[number][1])))

    def put(self, fold: Fold, positions: Positions) -> None:
        self._folds.append((fold, positions))
