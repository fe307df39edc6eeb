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


class Conditions:
    """The leaves by code. Memory is linear in the values that ads list, whatever an attribute can take."""

    def __init__(self, attributes: Attributes) -> None:
        self._leaves = Dictionary()
        self._terms = Dictionary()  # an attribute with one value
        self._postings = SortedRuns(2)  # term, condition
        self._testable = {
            name for name, kind in attributes.context.items() if parse_type(kind).kind != "vector"
        }
        self._ranges = {
            name: _Ranges(kind) for name, kind in attributes.context.items() if kind in ("int", "float")
        }
        self.entries = 0  # postings and ranges held
        self._recent: dict[str, np.ndarray] = {}  # the postings of the terms that requests have had
        self._recent_bytes = 0

    @property
    def size(self) -> int:
        """A number above every condition's code. Code 0 is never met."""
        return self._leaves.size

    @property
    def nbytes(self) -> int:
        ranges = sum(ranges.rows.nbytes for ranges in self._ranges.values())
        return self._leaves.nbytes + self._terms.nbytes + self._postings.nbytes + ranges

    def acquire(self, leaves: Sequence[Clause | None]) -> np.ndarray:
        texts = pa.array([leaf and msgspec.json.encode(leaf) for leaf in leaves], pa.binary())
        codes, new = self._leaves.acquire(texts.view(pa.string()))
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
                self.entries += 1
        if any(sizes := [len(values) for _, values in lists]):
            terms = self._terms.acquire(_terms(lists)).codes
            self._postings.add(np.stack([terms, np.repeat(owners, sizes)]))
            self.entries += len(terms)
            self._forget()
        return codes

    def release(self, codes: np.ndarray) -> None:
        """Let go of one use of each condition. It walks every list, so callers save releases up."""
        gone = np.zeros(self.size, np.bool_)
        gone[self._leaves.release(codes)] = True
        postings, self._postings = self._postings.rows(), SortedRuns(2)
        dropped = gone[postings[1]]
        self._terms.release(postings[0, dropped])
        self._postings.add(postings.compress(~dropped, axis=1))
        self._forget()
        self.entries -= int(dropped.sum()) + sum(ranges.drop(gone) for ranges in self._ranges.values())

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
            self._recent[term] = met = self._postings.find(code)[1].copy() if code else _NONE
            self._recent_bytes += met.nbytes + len(term) + _ENTRY_BYTES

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

    def drop(self, gone: np.ndarray) -> int:
        rows = self.rows[: self._count]
        self.rows = rows[~gone[rows[:, 0]]]
        self._count = len(self.rows)
        return len(rows) - self._count

    def holding(self, value: float) -> np.ndarray:
        key = value if self._whole else _float_key(value)
        codes, lows, highs = self.rows[: self._count].T
        met: np.ndarray = codes[(lows <= key) & (key <= highs)]
        return met


def _float_key(value: float) -> int:
    bits: int = struct.unpack("<q", struct.pack("<d", abs(value)))[0]
    return -bits if value < 0 else bits
