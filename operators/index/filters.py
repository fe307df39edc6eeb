"""Filters: the tests of eligibility. Each gives a bitmap for retrieval, and reasons for `explain`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from adloom.operators.index.layout import WORD
from adloom.operators.index.search import Search, SlotList
from adloom.schemas.targeting import Clause, leaves_of
from adloom.schemas.times import format_duration


class Subject(NamedTuple):
    """The ad that an explanation is about."""

    slot: int
    ad: Mapping[str, Any]  # its row of the catalogue
    campaign: Mapping[str, Any]  # its campaign as the ledger describes it, if the search blocks it


class Reason(NamedTuple):
    """Why a filter rules an ad out."""

    stage: str
    text: str
    details: dict[str, Any]


def failed(stage: str, what: str, clause: Clause, whose: str, attributes: Mapping[str, Any]) -> Reason:
    """The reason for a clause that did not hold, with the values that it tested."""
    values = {leaf["attribute"]: attributes.get(leaf["attribute"]) for leaf in leaves_of(clause)}
    had = " and ".join(
        f"no {name}" if value is None else f"{name} {brief(value)}" for name, value in values.items()
    )
    text = f"{what} {brief(clause)} failed" + (f": {whose} had {had}." if had else ".")
    return Reason(stage, text, {"clause": clause, "values": values})


def brief(value: Any, limit: int = 300) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= limit else f"{text[:limit]}..."


class Filter(ABC):
    """A test of eligibility. It has a reason for exactly the ads that its bitmap lacks."""

    capacity = 0  # the slots that a bitmap covers, a whole number of words

    @property
    def nbytes(self) -> int:
        return 0

    def written(self, slots: np.ndarray, capacity: int) -> None:
        """Follow the catalogue, in which these slots were written or freed."""
        self.capacity = capacity

    @abstractmethod
    def bitmap(self, search: Search) -> np.ndarray | None:
        """The slots that pass, or None if all do. The caller only reads it, and not past the next call."""

    @abstractmethod
    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]: ...


class StandingFilter(Filter):
    """A filter that gives one search after another the same bitmap, so that they can share the work."""

    @abstractmethod
    def stands(self, search: Search) -> bool:
        """Whether the last bitmap is right for this search too."""


class Candidates(Filter):
    """A request that lists candidates gets no other ad."""

    def bitmap(self, search: Search) -> np.ndarray | None:
        return None if search.candidates is None else bitmap_of(search.candidates, self.capacity)

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        if search.candidates is not None and subject.slot not in search.candidates:
            yield Reason("excluded", "excluded: it was not among the request's `candidates`.", {})


class Exclusions(Filter):
    """A request gets no ad that it excludes."""

    def bitmap(self, search: Search) -> np.ndarray | None:
        return ~bitmap_of(search.exclude, self.capacity) if len(search.exclude) else None

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        if subject.slot in search.exclude:
            yield Reason("excluded", "excluded by the request's `exclude`.", {})


class Caps(Filter):
    """A user gets no ad whose frequency cap they have reached."""

    def bitmap(self, search: Search) -> np.ndarray | None:
        return ~bitmap_of(search.capped, self.capacity) if len(search.capped) else None

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        if subject.slot in search.capped:
            count, window = subject.ad["cap_impressions"], format_duration(subject.ad["cap_window_ms"])
            text = f"the user had reached its frequency cap of {count} in {window}."
            yield Reason("cap", text, {"impressions": count, "window": window})


def bitmap_of(slots: SlotList, capacity: int) -> np.ndarray:
    given, bitmap = np.asarray(slots, np.int64), np.zeros(capacity // WORD, np.uint64)
    words, bits = np.divmod(given[(given >= 0) & (given < capacity)], WORD)
    np.bitwise_or.at(bitmap, words, np.uint64(1) << bits.astype(np.uint64))
    return bitmap
