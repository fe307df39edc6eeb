"""Eligibility on the CPU: one bitmap a request, from targeting, status, schedule, campaign and lists."""

from collections.abc import Sequence

import numpy as np

from adloom.operators.columns import Dictionary, grown
from adloom.operators.index.lanes import bit_plane, compiled, fetch_add
from adloom.operators.index.layout import TILE, WORD, round_up
from adloom.operators.index.rules import FIRST_STEP, NO, UNTARGETED, YES, Rules, Steps
from adloom.operators.index.search import GROUP, BlockedCampaigns, Search, Slots, Terms, known
from adloom.operators.index.threads import Threads

_STEPS_AT_ONCE = 8192
_WORDS_AT_ONCE = 256
_EVERYONE = 0xFF
_EARLIEST, _LATEST = -(2**63), 2**63 - 1


class Masks:
    def __init__(self, rules: Rules, campaigns: Dictionary, threads: Threads) -> None:
        self._rules, self._threads = rules, threads
        self._blocked = BlockedCampaigns(campaigns)
        # Ads that are active, on schedule and not blocked, and the times between which each word is right.
        self._running = np.zeros(0, np.uint64)
        self._fresh = np.zeros((0, 2), np.int64)
        self._buffer = np.zeros(0, np.uint64)

    @property
    def nbytes(self) -> int:
        return self._running.nbytes + self._fresh.nbytes + self._buffer.nbytes

    def written(self, slots: np.ndarray, capacity: int) -> None:
        words = round_up(capacity, TILE) // WORD
        self._running, self._fresh = grown(self._running, words), grown(self._fresh, words)
        self._fresh[slots // WORD] = 0
        self._blocked.recode()

    def of(self, searches: Sequence[Search], terms: Terms, capacity: int) -> np.ndarray:
        """The requests' bitmaps, in a buffer that the next call reuses."""
        words = round_up(capacity, TILE) // WORD
        self._buffer = grown(self._buffer, len(searches) * words)
        masks = self._buffer[: len(searches) * words].reshape(len(searches), words)
        for first in range(0, len(searches), GROUP):
            if len(self._rules.steps.rules):
                self.target(searches[first : first + GROUP], terms, masks[first : first + GROUP])
            else:
                masks[first : first + GROUP] = ~np.uint64(0)
        running, now = self._running[:words], None
        for search, mask in zip(searches, masks, strict=True):
            if self._blocked.use(search.blocked_campaigns):
                self._fresh[:], now = 0, None
            if search.now != now:
                now = search.now
                _refresh(terms, self._blocked.flags, now, self._fresh, running)
            mask &= running
            if search.candidates is not None:
                mask &= _bitmap(search.candidates, words)
            if len(search.exclude):
                mask &= ~_bitmap(search.exclude, words)
        return masks

    def target(self, searches: Sequence[Search], terms: Terms, masks: np.ndarray) -> None:
        """Set the bits of the ads whose targeting each of a group of requests meets."""
        steps = self._rules.steps
        truths = self._rules.truths([search.attributes for search in searches])
        verdicts = np.empty(len(self._rules.spans), np.uint8)
        self._threads.run(
            len(steps.rules) // _STEPS_AT_ONCE,
            lambda taken: _judge(steps, truths, verdicts, np.empty(256, np.uint8), taken),
        )
        verdicts[UNTARGETED] = _EVERYONE
        self._threads.run(
            masks.shape[1] // _WORDS_AT_ONCE,
            lambda taken: _spread(
                terms.rules, verdicts, masks, np.empty(_WORDS_AT_ONCE * WORD, np.uint8), taken
            ),
        )


def _bitmap(slots: Slots, words: int) -> np.ndarray:
    bitmap, bits = np.zeros(words, np.uint64), known(slots, words * WORD).astype(np.uint64)
    np.bitwise_or.at(bitmap, bits // WORD, np.uint64(1) << bits % WORD)
    return bitmap


# Indices below are unsigned so that Numba adds no test for negative ones.


@compiled
def _judge(
    steps: Steps, truths: np.ndarray, verdicts: np.ndarray, answers: np.ndarray, taken: np.ndarray
) -> None:
    """Every rule's verdict, for the 8 requests whose bits make up each byte."""
    conditions, rules, links = steps
    answers[NO], answers[YES] = 0, _EVERYONE
    while True:
        start = fetch_add(taken) * _STEPS_AT_ONCE
        if start >= len(rules):
            return
        stop = min(start + _STEPS_AT_ONCE, len(rules))
        # A rule belongs to the part that it starts in.
        while start < len(rules) and links[start, 0] != FIRST_STEP:
            start += 1
        while stop < len(rules) and links[stop, 0] != FIRST_STEP:
            stop += 1
        for step in range(np.uint64(start), np.uint64(stop)):
            met = truths[np.uint32(conditions[step])]
            answer = met & answers[links[step, 1]] | ~met & answers[links[step, 2]]
            answers[links[step, 0]] = answer
            verdicts[np.uint32(rules[step])] = answer


@compiled
def _spread(
    rules: np.ndarray, verdicts: np.ndarray, masks: np.ndarray, by_ad: np.ndarray, taken: np.ndarray
) -> None:
    """Give each ad its rule's verdicts, as one bit in each request's bitmap."""
    while True:
        first = fetch_add(taken) * _WORDS_AT_ONCE
        words = min(_WORDS_AT_ONCE, masks.shape[1] - first)
        if words <= 0:
            return
        for ad in range(np.uint64(words * WORD)):
            by_ad[ad] = verdicts[np.uint32(rules[np.uint64(first * WORD) + ad])]
        for request in range(len(masks)):
            for word in range(words):
                masks[request, first + word] = bit_plane(by_ad, word * WORD, request)


@compiled
def _refresh(terms: Terms, blocked: np.ndarray, now: int, fresh: np.ndarray, running: np.ndarray) -> None:
    """Rebuild the words in which an ad was written, began or ended since they were last built."""
    for word in range(len(running)):
        if fresh[word, 0] <= now < fresh[word, 1]:
            continue
        bits, since, until = 0, _EARLIEST, _LATEST
        for lane in range(WORD):
            slot = np.uint64(word * WORD + lane)
            start, end = terms.starts[slot], terms.ends[slot]
            on = (start <= now) & (now < end) & ~blocked[np.uint32(terms.campaigns[slot])]
            bits |= np.int64(on) << lane
            since = max(since, start if start <= now else _EARLIEST, end if end <= now else _EARLIEST)
            until = min(until, start if start > now else _LATEST, end if end > now else _LATEST)
        running[word], fresh[word, 0], fresh[word, 1] = bits, since, until
