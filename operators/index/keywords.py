"""Keywords as terms of an inverted index, so that a query finds its own without trying the others."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.sorted_runs import key_of
from adloom.schemas.keywords import MAX_KEYWORD_WORDS, read_keywords
from adloom.schemas.words import for_each_distinct, words_of

# A term is a mark and words. A broad keyword's are sorted, and each start of them is a term too.
_ANY, _EXACT, _PHRASE, _BROAD, _BROAD_START = '*="+~'
_ANY_KEY, _FIRST = np.array([key_of(_ANY)]), np.zeros(1, np.int64)


class KeywordIndex:
    """The ads' keywords, or their negative ones."""

    def __init__(self, catalog: Catalog, column: str, language: str) -> None:
        terms = partial(for_each_distinct, convert=partial(_terms, language), type_=pa.list_(pa.string()))
        self._lists = catalog.inverted(f"{column}:terms:{language}", column, terms)

    @property
    def in_use(self) -> bool:
        return self._lists.in_use

    def mark_all(self, bitmap: np.ndarray) -> None:
        """Set the bits of the ads that have any keyword."""
        self._lists.mark(self._lists.find(_ANY_KEY), _FIRST, bitmap[None])

    def mark_matching(self, query: Sequence[str], bitmap: np.ndarray) -> None:
        """Set the bits of the ads with a keyword that matches."""
        terms = np.array([term for term, _ in self._matching(query)], np.int64)
        self._lists.mark(terms, np.zeros_like(terms), bitmap[None])

    def mark_words(self, query: Sequence[str], words: list[str], bitmaps: np.ndarray) -> None:
        """In each word's bitmap, set the bits of the ads with a matching keyword that has the word."""
        pairs = [(term, words.index(word)) for term, own in self._matching(query) for word in own]
        terms, lines = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
        self._lists.mark(terms, lines, bitmaps)

    def _matching(self, query: Sequence[str]) -> Iterator[tuple[int, Sequence[str]]]:
        """The code and the words of each term that some ad has, and that matches."""
        yield from self._held(_EXACT, [query])
        ends = range(len(query) + 1)
        yield from self._held(
            _PHRASE,
            [query[start:end] for end in ends for start in range(max(end - MAX_KEYWORD_WORDS, 0), end)],
        )
        words = sorted(set(query))
        sets: list[Sequence[str]] = [[word] for word in words]
        while sets:
            yield from self._held(_BROAD, sets)
            starts = self._held(_BROAD_START, sets)
            sets = [[*start, word] for _, start in starts for word in words if word > start[-1]]

    def _held(self, mark: str, phrases: list[Sequence[str]]) -> list[tuple[int, Sequence[str]]]:
        terms = self._lists.find(np.array([key_of(mark + " ".join(each)) for each in phrases], np.int64))
        return [(term, words) for term, words in zip(terms.tolist(), phrases, strict=True) if term]


def _terms(language: str, stored: str) -> list[str]:
    terms = {_ANY}
    for keyword in read_keywords(stored):
        words = words_of(str(keyword.text), language)
        if keyword.match == "broad":
            words = sorted(set(words))
            terms.update(_BROAD_START + " ".join(words[:end]) for end in range(1, len(words)))
        terms.add(
            {"exact": _EXACT, "phrase": _PHRASE, "broad": _BROAD}[keyword.match or "broad"] + " ".join(words)
        )
    return sorted(terms)
