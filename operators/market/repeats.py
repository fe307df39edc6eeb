"""Repeated clicks: each click opens a window, in which its user's further clicks on that ad are free."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.arrays import Mask
from adloom.kernels.hashing import as_strings
from adloom.kernels.jit import compiled
from adloom.operators.tables.sorted_runs import IntRows, SortedRuns, keys_of, numbers_of
from adloom.schemas.erasure.users import ErasedUsers

# Clicks of one millisecond go by their decisions' times, and then by these characters of their ids.
TIE_CHARACTERS = slice(7, 15)

# A remembered click: its user and ad as one key, its decision's four numbers, its user, its order and window.
_PAIR, _DECISION, _DECIDED, _, CAMPAIGN, _USER, _TIE, _CLICKED, _UNTIL = range(9)
CLICK_WORDS = _UNTIL + 1
_SALE = slice(_DECISION, _USER)
_ODD = 0x1E3779B97F4A7C15


class RepeatedClicks:
    """The clicks that a click still to come could repeat, or could make a repeat."""

    def __init__(self) -> None:
        self.clicks = SortedRuns(CLICK_WORDS)

    @staticmethod
    def warm() -> None:
        _due(np.zeros((CLICK_WORDS, 0), np.int64))

    def fold(self, new: IntRows) -> tuple[IntRows, NDArray[np.int64]]:
        """The decisions that these clicks make due, with 1, or no longer due, with -1."""
        distinct = np.unique(new[_PAIR])
        known = distinct[self.clicks.holds(distinct, np.zeros_like(distinct))]
        old = np.hstack([new[:, :0], *map(self.clicks.find, known.tolist())])
        self.clicks.add(new)
        before, after = _due(old), _due(np.hstack([old, new]))
        gained, lost = after[:, ~np.isin(after[0], before[0])], before[:, ~np.isin(before[0], after[0])]
        return np.hstack([gained, lost]), np.repeat([1, -1], [gained.shape[1], lost.shape[1]])

    def erase(self, erased: ErasedUsers) -> None:
        """Give their clicks to their stand-ins, so that a click still on its way is still a repeat."""
        for theirs in list(self.clicks.removing(lambda rows: erased.find(rows[_USER]))):
            self.clicks.add(with_stand_ins(theirs, erased))

    def evict(self, earliest: int) -> None:
        """Forget the clicks whose windows closed before then."""
        self.clicks.sweep(lambda rows: rows[_UNTIL] >= earliest)


def clicks_of(events: pa.Table, rows: NDArray[np.int64], decisions: IntRows) -> IntRows:
    """These rows as they are remembered."""
    users = keys_of(events["decision_user_id"], rows)
    pairs = users * _ODD + keys_of(events["decision_ad_id"], rows)
    ids = as_strings(events["decision_id"]).take(rows).to_pylist()
    ties = np.array([int.from_bytes(each[TIE_CHARACTERS].encode()) for each in ids], np.int64)
    # A sender's clock is believed between the decision and the click's arrival.
    sent, arrived = (numbers_of(events[name])[rows] for name in ("timestamp", "received_at"))
    clicked = np.maximum(np.minimum(sent, arrived), decisions[1])
    until = clicked + numbers_of(events["repeat_window_ms"])[rows]
    return np.vstack([pairs, decisions, users, ties, clicked, until])


def with_stand_ins(clicks: IntRows, erased: ErasedUsers) -> IntRows:
    if not len(theirs := erased.find(clicks[_USER])):
        return clicks
    clicks, stand_ins = clicks.copy(), erased.stand_ins_of(clicks[_USER, theirs])
    clicks[_PAIR, theirs] += (stand_ins - clicks[_USER, theirs]) * _ODD
    clicks[_USER, theirs] = stand_ins
    return clicks


def _due(clicks: IntRows) -> IntRows:
    """The decisions that have a click outside every earlier one's window."""
    clicks = clicks[:, np.lexsort(clicks[[_TIE, _DECIDED, _CLICKED, _PAIR]])]
    is_first = np.empty(clicks.shape[1], np.bool_)
    _mark_firsts(clicks[_PAIR].copy(), clicks[_CLICKED].copy(), clicks[_UNTIL].copy(), is_first)
    firsts = clicks[_SALE, is_first]
    return firsts[:, np.unique(firsts[0], return_index=True)[1]]


@compiled
def _mark_firsts(pairs: IntRows, clicked: IntRows, until: IntRows, is_first: Mask) -> None:
    covered = 0
    for at in range(len(pairs)):
        if at and pairs[at] != pairs[at - 1]:
            covered = 0
        is_first[at], covered = clicked[at] >= covered, max(covered, until[at])
