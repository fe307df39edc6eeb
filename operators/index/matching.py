"""The filter of a query: keywords, negative keywords and the words of the ads' texts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from adloom.kernels.jit import compiled
from adloom.operators.index.bitmaps import get_bit
from adloom.operators.index.filters import Filter, Reason, Subject, brief
from adloom.operators.index.keywords import KeywordIndex
from adloom.operators.index.layout import WORD
from adloom.operators.index.search import Search
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.postings import InvertedLists
from adloom.operators.tables.sorted_runs import key_of
from adloom.schemas.keywords import matching_keyword
from adloom.schemas.settings.search import SearchSettings
from adloom.schemas.words import Analyzed

_FOR_OTHER_WORDS = 0.25  # the most of a word that an ad's relevance loses by those that the query lacks


class Matching(Filter):
    """An ad with keywords is for the queries that match one, and any other for those that its text meets."""

    def __init__(self, catalog: Catalog, settings: SearchSettings) -> None:
        self._settings, language = settings, settings.language
        self._columns = [Analyzed(column, "words", language) for column in catalog.attributes.ad_texts]
        self._texts = [catalog.inverted(each.name, each.source, each.of_column) for each in self._columns]
        self._keywords = KeywordIndex(catalog, "keywords", language)
        self._negatives = KeywordIndex(catalog, "negative_keywords", language)
        self._keywordless: np.ndarray | None = None  # the ads with no keywords; None while that is all
        self.has_texts = bool(self._texts)

    def written(self, slots: np.ndarray, capacity: int) -> None:
        self.capacity, self._keywordless = capacity, None
        if self._keywords.in_use:
            self._keywords.mark_all(with_keywords := self._none())
            self._keywordless = ~with_keywords

    def warm(self) -> None:
        InvertedLists.warm()
        held, none = np.zeros((1, 1), np.uint64), np.zeros(0, np.int64)
        _by_words_lacking(held, held.copy())
        _count_held(held, none, none)

    def bitmap(self, search: Search) -> np.ndarray | None:
        if not search.words:
            return self._keywordless
        if self.has_texts or self._keywordless is not None or self._negatives.in_use:
            bitmap: np.ndarray = self.tiers(search)[-1]
            return bitmap
        return None

    def tiers(self, search: Search) -> np.ndarray:
        """Ever wider bitmaps: the ads with all the words, then those a word short, and so on.

        A matching keyword's words count as the ad's. The last has every ad with such a keyword.
        """
        if self.has_texts:
            words = list(dict.fromkeys(search.words))
            by_text = 1 + len(words) - self._settings.words_needed(len(words))
            tiers = np.empty((by_text + (self._keywordless is not None), self._width), np.uint64)
            _by_words_lacking(self._held(search, words), tiers[:by_text])
            tiers[by_text:] = tiers[by_text - 1]
        else:
            tiers = ~self._none()[None]
        if self._keywordless is not None:
            self._keywords.mark_matching(search.words, matching := self._none())
            tiers &= self._keywordless | matching
            tiers[-1] |= matching
        if self._negatives.in_use:
            self._negatives.mark_matching(search.words, ruled_out := self._none())
            tiers &= ~ruled_out
        return tiers

    def relevance(self, search: Search, slots: np.ndarray) -> np.ndarray:
        """The share of the query's words that each ad's texts and matching keywords hold.

        Of two ads that hold as many, the one with fewer other words is a little more relevant.
        """
        if not self.has_texts and self._keywordless is None:
            return np.zeros(len(slots))
        words = list(dict.fromkeys(search.words))
        _count_held(self._held(search, words), slots, held := np.zeros(len(slots), np.int64))
        lengths = np.maximum(sum(texts.lengths[slots + 1] for texts in self._texts), np.maximum(held, 1))
        relevance: np.ndarray = np.maximum(held - _FOR_OTHER_WORDS * (1 - held / lengths), 0) / len(words)
        return relevance

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        ad, language, words = subject.ad, self._settings.language, list(dict.fromkeys(search.words))
        details: dict[str, Any] = {"words": words}
        if negative := matching_keyword(ad["negative_keywords"], search.words, language):
            text = f"its negative keyword {brief(negative.text)} ({negative.match}) matched the query."
            yield Reason(
                "query", text, details | {"negative_keyword": negative.text, "match": negative.match}
            )
        elif ad["keywords"] is not None:
            if not matching_keyword(ad["keywords"], search.words, language):
                why = (
                    f"none matched the query's words {brief(words)}" if words else "the request had no query"
                )
                yield Reason("query", f"it has keywords, and {why}.", details)
        elif words and self.has_texts:
            own = {word for column in self._columns for word in column.of(ad[column.source]) or ()}
            missing, needed = (
                [word for word in words if word not in own],
                self._settings.words_needed(len(words)),
            )
            if (held := len(words) - len(missing)) < needed:
                text = f"its text held {held} of the query's {len(words)} words, and needed {needed}"
                yield Reason("query", f"{text}: it lacks {brief(missing)}.", details | {"missing": missing})

    @property
    def _width(self) -> int:
        return self.capacity // WORD

    def _none(self) -> np.ndarray:
        return np.zeros(self._width, np.uint64)

    def _held(self, search: Search, words: list[str]) -> np.ndarray:
        """For each word, the ads that have it in any text, or in a keyword that matches."""
        bitmaps = np.zeros((len(words), self._width), np.uint64)
        keys, lines = np.array(list(map(key_of, words)), np.int64), np.arange(len(words))
        for texts in self._texts:
            texts.mark(texts.find(keys), lines, bitmaps)
        if self._keywordless is not None:
            self._keywords.mark_words(search.words, words, bitmaps)
        return bitmaps


@compiled
def _by_words_lacking(held: np.ndarray, tiers: np.ndarray) -> None:
    """Line n of `tiers` gets the ads that are missing from at most n lines of `held`."""
    tiers[:] = ~np.uint64(0)
    for word in range(len(held)):
        has, strictest = held[word], tiers[0]
        for lacking in range(min(word, len(tiers) - 1), 0, -1):
            own, stricter = tiers[lacking], tiers[lacking - 1]
            for at in range(np.uint64(len(has))):
                own[at] = own[at] & has[at] | stricter[at]
        for at in range(np.uint64(len(has))):
            strictest[at] &= has[at]


@compiled
def _count_held(held: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> None:
    for word in range(len(held)):
        for row, slot in enumerate(slots):
            counts[row] += get_bit(held[word], slot)
