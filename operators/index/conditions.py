"""The distinct leaves of all ads' targeting, with inverted lists to find those that a request meets."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.operators.tables.columns import Dictionary, grown
from adloom.operators.tables.sorted_runs import SortedRuns
from adloom.schemas.attributes import Attributes, parse_type
from adloom.schemas.targeting import Clause, is_number

_LEAST, _MOST = -(2**63), 2**63 - 1
_NONE = np.zeros(0, np.int64)
_RECENT_BYTES, _ENTRY_BYTES = 2**21, 256
_CODE, _MOST_LISTS = 2**32 - 1, 2**31 - 1
_RANGE = -1  # in place of a list's size


class Conditions:
    """The leaves by code. Memory is linear in the values that ads list, whatever an attribute can take."""

    def __init__(self, attributes: Attributes) -> None:
        self._leaves = Dictionary()
        self._terms = Dictionary()  # an attribute with one value
        # A posting is a term, and a condition with the number of its list above it. One whose condition has
        # another list by now is stale, and is swept out a little at a time.
        self._postings = SortedRuns(2)
        self._lists, self._sizes = np.zeros(1, np.int64), np.zeros(1, np.int32)  # by condition
        self._made = 0  # the last number that lists were given
        self._live = self._stale = 0  # postings
        self._swept_terms = _NONE  # still to be released
        self._testable = {
            name for name, kind in attributes.context.items() if parse_type(kind).kind != "vector"
        }
        self._ranges = {
            name: _Ranges(kind) for name, kind in attributes.context.items() if kind in ("int", "float")
        }
        self._recent: dict[str, np.ndarray] = {}  # the postings of the terms that requests have had
        self._recent_bytes = 0

    @property
    def size(self) -> int:
        """A number above every condition's code. Code 0 is never met."""
        return self._leaves.size

    @property
    def nbytes(self) -> int:
        ranges = sum(ranges.rows.nbytes for ranges in self._ranges.values())
        by_code = self._lists.nbytes + self._sizes.nbytes
        return self._leaves.nbytes + self._terms.nbytes + self._postings.nbytes + by_code + ranges

    def acquire(self, leaves: Sequence[Clause | None]) -> np.ndarray:
        texts = pa.array([leaf and msgspec.json.encode(leaf) for leaf in leaves], pa.binary())
        codes, new = self._leaves.acquire(texts.view(pa.string()))
        self._lists, self._sizes = grown(self._lists, self.size), grown(self._sizes, self.size)
        lists: list[tuple[str, list[Any]]] = []
        owners: list[int] = []
        for row, code in zip(new.tolist(), codes[new].tolist(), strict=True):
            leaf = leaves[row]
            assert leaf is not None
            if "in" in leaf:
                lists.append((leaf["attribute"], leaf["in"]))
                owners.append(code)
            elif leaf["attribute"] in self._ranges:
                self._ranges[leaf["attribute"]].add(code, *leaf["range"])
                self._sizes[code] = _RANGE
        if any(sizes := [len(values) for _, values in lists]):
            terms = self._terms.acquire(_terms(lists)).codes
            self._made, self._live = self._made % _MOST_LISTS + 1, self._live + len(terms)
            self._lists[owners], self._sizes[owners] = self._made << 32 | np.array(owners), sizes
            self._postings.add(np.stack([terms, self._lists[owners].repeat(sizes)]))
            self._forget()
        return codes

    def release(self, codes: np.ndarray) -> None:
        """Let go of one use of each condition, in time that goes by their own lists."""
        gone = self._leaves.release(codes)
        sizes = self._sizes[gone]
        self._lists[gone], self._sizes[gone] = 0, 0
        for ranges in self._ranges.values() if _RANGE in sizes else ():
            ranges.drop(self._sizes == _RANGE)
        if stale := int(sizes[sizes > 0].sum()):
            self._live, self._stale = self._live - stale, self._stale + stale
            self._forget()
            if 2 * self._stale > self._live and len(self._swept_terms) < 2 * stale:
                self._postings.sweep(self._kept_by_sweep)
            terms, self._swept_terms = np.split(self._swept_terms, [2 * stale])
            self._terms.release(terms)

    def met_by(self, attributes: Mapping[str, Any]) -> np.ndarray:
        """The codes of the conditions that hold for a request, perhaps with repeats."""
        terms = [
            f"{name}:{_text(item)}"
            for name, value in attributes.items()
            if name in self._testable
            for item in (value if isinstance(value, list) else [value])
            if item is not None
        ]
        if new := [term for term in terms if term not in self._recent]:
            if self._recent_bytes > _RECENT_BYTES:
                self._forget()
                new = terms
            self._recall(new)
        met = [self._recent[term] for term in terms]
        for name, ranges in self._ranges.items():
            if is_number(attributes.get(name)):
                met.append(ranges.holding(attributes[name]))
        return np.concatenate([_NONE, *met])

    def _recall(self, terms: list[str]) -> None:
        for term, code in zip(terms, self._terms.lookup(pa.array(terms, pa.string())).tolist(), strict=True):
            self._recent[term] = met = self._conditions_in(self._postings.find(code)) if code else _NONE
            self._recent_bytes += met.nbytes + len(term) + _ENTRY_BYTES

    def _conditions_in(self, postings: np.ndarray) -> np.ndarray:
        codes: np.ndarray = postings[1, self._are_live(postings)] & _CODE
        return codes

    def _are_live(self, postings: np.ndarray) -> np.ndarray:
        live: np.ndarray = self._lists[postings[1] & _CODE] == postings[1]
        return live

    def _kept_by_sweep(self, postings: np.ndarray) -> np.ndarray:
        dropped = postings[0, ~(live := self._are_live(postings))]
        self._swept_terms = np.concatenate([self._swept_terms, dropped])
        self._stale -= len(dropped)
        return live

    def _forget(self) -> None:
        self._recent, self._recent_bytes = {}, 0


def _terms(lists: Sequence[tuple[str, list[Any]]]) -> pa.Array:
    """`attribute:value` for every listed value. The long lists are of text or integers: no loop for those."""
    texts: list[str] = []
    for _, values in lists:
        texts += map(str if values and type(values[0]) in (str, int) else _text, values)
    names = np.repeat(np.arange(len(lists)), [len(values) for _, values in lists])
    return pc.binary_join_element_wise(
        pa.array([name for name, _ in lists]).take(names), pa.array(texts), ":"
    )


def _text(value: Any) -> str:
    """A value as text, the same for values that Python finds equal, such as 3 and 3.0."""
    return value if isinstance(value, str) else str(int(value) if value % 1 == 0 else value)


class _Ranges:
    """One attribute's distinct ranges, with bounds as integers that sort as the numbers do."""

    def __init__(self, kind: str) -> None:
        self._whole = kind == "int"
        self.rows = np.zeros((0, 3), np.int64)  # condition, low, high
        self._count = 0

    def add(self, code: int, low: float | None, high: float | None) -> None:
        least = _LEAST if low is None else math.ceil(low) if self._whole else _float_key(low)
        most = _MOST if high is None else math.floor(high) if self._whole else _float_key(high)
        least, most = max(least, _LEAST), min(most, _MOST)
        self.rows = grown(self.rows, self._count + 1)
        self.rows[self._count] = (code, least, most) if least <= most else (code, 1, 0)
        self._count += 1

    def drop(self, held: np.ndarray) -> None:
        """Keep only the conditions that are `held`."""
        rows = self.rows[: self._count]
        self.rows = rows[held[rows[:, 0]]]
        self._count = len(self.rows)

    def holding(self, value: float) -> np.ndarray:
        key = value if self._whole else _float_key(value)
        codes, lows, highs = self.rows[: self._count].T
        met: np.ndarray = codes[(lows <= key) & (key <= highs)]
        return met


def _float_key(value: float) -> int:
    bits: int = struct.unpack("<q", struct.pack("<d", abs(value)))[0]
    return -bits if value < 0 else bits
