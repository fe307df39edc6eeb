"""Finding ids in text by their hashes alone, in one pass however many there are."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adloom.kernels.hashing import hash_bytes
from adloom.kernels.jit import compiled
from adloom.schemas.rows import Words

Bytes = NDArray[np.uint8]


def _joining(others: bytes) -> NDArray[np.bool_]:
    return np.array([bytes([byte]).isalnum() or byte in others for byte in range(256)])


# The bytes that may not stand next to a match.
ANYWHERE, WORD, WHOLE_VALUE = np.zeros(256, np.bool_), _joining(b""), _joining(b"-._")


class HashSet:
    """Sorted 64-bit hashes, behind a filter that turns nearly every other one away with one look."""

    def __init__(self, words: Words) -> None:
        self.words: Words = np.unique(words)
        self.filter = np.zeros(1 << max((16 * len(self.words)).bit_length(), 12), np.bool_)
        self.filter[self.words & len(self.filter) - 1] = True

    def find(self, words: Words) -> Words:
        """The places of those among `words` that are in the set."""
        places = np.flatnonzero(self.filter[words & len(self.filter) - 1])
        found = self.words.take(self.words.searchsorted(words[places]), mode="clip") if len(places) else 0
        return places.compress(found == words[places])


class IdSearch:
    """A search for the texts that have these hashes and one of these lengths."""

    def __init__(self, words: Words, lengths: Iterable[int]) -> None:
        self._set, longest_first = HashSet(words), np.array(sorted(lengths, reverse=True), np.int64)
        self._lengths = cache(lambda least: longest_first[longest_first >= least])
        self.spans_in(b" ", WORD)  # so that no request waits for the kernel

    def spans(self, bounds: Words, data: Bytes, joining: NDArray[np.bool_], least: int = 1) -> Words:
        """The row, start and end of each match of `least` bytes or more, in order, the longest first."""
        lengths, room = self._lengths(least), 16
        while True:
            found = np.empty((room, 3), np.int64)
            room = _search(bounds, data, joining, lengths, self._set.filter, self._set.words, found)
            if room <= len(found):
                return found[:room]

    def spans_in(self, data: bytes, joining: NDArray[np.bool_], least: int = 1) -> list[list[int]]:
        """The start and end of each match in one text."""
        found = self.spans(np.array([0, len(data)]), np.frombuffer(data, np.uint8), joining, least)
        return list(found[:, 1:].tolist())


@compiled
def _search(bounds: Any, data: Any, joining: Any, lengths: Any, filter_: Any, words: Any, found: Any) -> int:
    count = 0
    for row in range(len(bounds) - 1 if len(lengths) else 0):
        first, stop = bounds[row], bounds[row + 1]
        for start in range(first, stop - lengths[-1] + 1):
            if start > first and joining[data[start - 1]]:
                continue
            for length in lengths:
                end = start + length
                if end > stop or (end < stop and joining[data[end]]):
                    continue
                word = np.int64(hash_bytes(data, len(data), start, end, np.uint64(0)))
                if not filter_[word & len(filter_) - 1]:
                    continue
                low, high = 0, len(words) - 1
                while low < high:
                    middle = low + high >> 1
                    low, high = (middle + 1, high) if words[middle] < word else (low, middle)
                if words[low] == word:
                    if count < len(found):
                        found[count, 0], found[count, 1], found[count, 2] = row, start, end
                    count += 1
    return count
