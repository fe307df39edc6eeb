"""Checked requests as rows, and what they say about their candidates."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa
from xxhash import xxh64_intdigest

from adloom.operators.tables.catalog import AdRows
from adloom.schemas.attributes import CANDIDATE_PREFIX, CONTEXT_PREFIX, Attributes, AttributeType, parse_type
from adloom.schemas.requests import CheckedRequest
from adloom.schemas.rows import LIST_BITS, NULL, Rows, WordColumn, Words, WordType, float_words
from adloom.schemas.words import Analyzed

RELEVANCE = "relevance"  # a column of candidates, null where their request has no query

_UNSIGNED_NULL = NULL % 2**64
_Values = tuple[AttributeType, list[Any]] | None


class RequestRows(Rows):
    """The columns of `query_schema` that a request has: its time, its user, its query and its context."""

    def __init__(self, requests: Sequence[CheckedRequest], attributes: Attributes, now: int) -> None:
        self._requests, self._declared, self._now = requests, attributes.context, now
        self._words: dict[tuple[str, int], WordColumn] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def column(self, name: str) -> pa.Array | None:
        found = _with_analysis(self._values, name)
        return found and pa.array(found[1], found[0].arrow)

    def words(self, name: str, seed: int = 0) -> WordColumn | None:
        column = self._words.get((name, seed))
        if column is None and (found := _with_analysis(self._values, name)):
            column = self._words[name, seed] = _column(*found, seed)
        return column

    def _values(self, name: str) -> _Values:
        if name == "timestamp":
            return parse_type("int"), [self._now] * len(self._requests)
        if name == "user_id":
            return parse_type("string"), [None if each.degraded else each.user_id for each in self._requests]
        if name == "query":
            return parse_type("string"), [request.query for request in self._requests]
        attribute = name.removeprefix(CONTEXT_PREFIX)
        if attribute == name or attribute not in self._declared:
            return None
        return parse_type(self._declared[attribute]), [r.attributes.get(attribute) for r in self._requests]


class CandidateRows(Rows):
    """Retrieved ads, with their relevance and the attributes that their requests gave them."""

    def __init__(
        self,
        ads: AdRows,
        attributes: Attributes,
        said: Sequence[Mapping[str, Any]] | None,
        relevance: np.ndarray,
    ) -> None:
        self._ads, self._said, self._relevance = ads, said, relevance
        self._declared = {} if said is None else attributes.candidate

    def __len__(self) -> int:
        return len(self._ads)

    def column(self, name: str) -> pa.Array | None:
        found = _with_analysis(self._values, name)
        return pa.array(found[1], found[0].arrow) if found else self._ads.column(name)

    def words(self, name: str, seed: int = 0) -> WordColumn | None:
        if name == RELEVANCE:
            return WordColumn("float", float_words(self._relevance))
        found = self._declared and _with_analysis(self._values, name)
        return _column(*found, seed) if found else self._ads.words(name, seed)

    def encoded_by(self, model: object) -> np.ndarray | None:
        return self._ads.encoded_by(model)

    def _values(self, name: str) -> _Values:
        attribute = name.removeprefix(CANDIDATE_PREFIX)
        if attribute == name or attribute not in self._declared:
            return None
        return parse_type(self._declared[attribute]), [each.get(attribute) for each in self._said or ()]


def _with_analysis(values_of: Callable[[str], _Values], name: str) -> _Values:
    if (analyzed := Analyzed.named(name)) is None:
        return values_of(name)
    if (found := values_of(analyzed.source)) is None or not found[0].kind.startswith("string"):
        return None
    texts = (" ".join(value) if isinstance(value, list) else value for value in found[1])
    return parse_type(analyzed.dtype), list(map(analyzed.of, texts))


def _column(declared: AttributeType, values: list[Any], seed: int) -> WordColumn:
    if declared.kind not in ("string[]", "vector"):
        type_ = cast(WordType, declared.kind)
        return WordColumn(type_, _words(type_, values, seed))
    words, start = [], 0
    for value in values:
        words.append(NULL if value is None else start << LIST_BITS | len(value))
        start += len(value or ())
    items = list(chain.from_iterable(filter(None, values)))
    if declared.kind == "vector":  # which is stored in 32 bits, so training saw it rounded
        return WordColumn("float", np.array(words, np.int64), float_words(np.array(items, np.float32)))
    return WordColumn("string", np.array(words, np.int64), _words("string", items, seed))


def _words(type_: WordType, values: list[Any], seed: int) -> Words:
    if type_ == "string":
        hashes = [_UNSIGNED_NULL if text is None else xxh64_intdigest(text.encode(), seed) for text in values]
        return np.array(hashes, np.uint64).view(np.int64)
    if type_ == "float":
        return float_words(np.array(values, np.float64))
    return np.array([NULL if value is None else value for value in values], np.int64)
