"""Eligibility on the CPU: one bitmap a request, from targeting, status, schedule, campaign and lists."""

from collections.abc import Sequence

import numpy as np

from adloom.kernels.intrinsics import bit_plane, fetch_add
from adloom.kernels.jit import compiled
from adloom.operators.index.layout import EARLIEST, LATEST, WORD
from adloom.operators.index.rules import FIRST_STEP, NO, UNTARGETED, YES, Rules, Steps
from adloom.operators.index.search import GROUP, BlockedCampaigns, Search, SlotList, Terms, known
from adloom.operators.index.threads import Threads
from adloom.operators.tables.columns import Dictionary, grown

_STEPS_AT_ONCE = 8192
_WORDS_AT_ONCE = 256
_EVERYONE = 0xFF


class Masks:
    def __init__(self, rules: Rules, campaigns: Dictionary, threads: Threads) -> None:
        self._rules, self._threads = rules, threads
        self._blocked = BlockedCampaigns(campaigns)
        self._running = np.zeros(0, np.uint64)  # ads that are active and on schedule
        self._unblocked = np.zeros(0, np.uint64)
        self._fresh = np.zeros((0, 2), np.int64)  # the times between which each word of those is right
        self._all_fresh = (0, 0)
        self._buffer = np.zeros(0, np.uint64)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self._running, self._unblocked, self._fresh, self._buffer))

    def written(self, terms: Terms, slots: np.ndarray) -> None:
        words = len(terms.rules) // WORD
        self._running, self._unblocked = grown(self._running, words), grown(self._unblocked, words)
        self._fresh = grown(self._fresh, words)
        self._fresh[slots // WORD], self._all_fresh = 0, (0, 0)
        self._blocked.recode(terms.campaigns[slots])

    def of(self, searches: Sequence[Search], terms: Terms) -> np.ndarray:
        """The requests' bitmaps, in a buffer that the next call reuses."""
        words = len(self._running)
        self._buffer = grown(self._buffer, len(searches) * words)
        masks = self._buffer[: len(searches) * words].reshape(len(searches), words)
        targeted = len(self._rules.steps.rules) > 0
        for first in range(0, len(searches) * targeted, GROUP):
            self.target(searches[first : first + GROUP], terms, masks[first : first + GROUP])
        for search, mask in zip(searches, masks, strict=True):
            self._follow(search, terms)
            if targeted:
                mask &= self._running
            else:
                mask[:] = self._running
            if search.blocked_campaigns:
                mask &= self._unblocked
            if search.candidates is not None:
                listed = np.zeros_like(mask)
                np.bitwise_or.at(listed, *_bits(search.candidates, words))
                mask &= listed
            if len(search.exclude):
                places, bits = _bits(search.exclude, words)
                np.bitwise_and.at(mask, places, ~bits)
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
        self._spread(terms.rules, verdicts, masks)

    def _follow(self, search: Search, terms: Terms) -> None:
        """Bring the bitmaps that requests share up to this one's time and blocked campaigns."""
        if self._blocked.use(search.blocked_campaigns):
            self._spread(terms.campaigns, (~self._blocked.flags).view(np.uint8), self._unblocked[None])
        if not self._all_fresh[0] <= search.now < self._all_fresh[1]:
            bitmaps = self._running, self._unblocked
            self._all_fresh = _refresh(terms, self._blocked.flags, search.now, self._fresh, *bitmaps)

    def _spread(self, codes: np.ndarray, verdicts: np.ndarray, masks: np.ndarray) -> None:
        self._threads.run(
            masks.shape[1] // _WORDS_AT_ONCE,
            lambda taken: _spread(codes, verdicts, masks, np.empty(_WORDS_AT_ONCE * WORD, np.uint8), taken),
        )


def _bits(slots: SlotList, words: int) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's word, and its bit there."""
    places, bits = np.divmod(known(slots, words * WORD), WORD)
    return places, np.uint64(1) << bits.astype(np.uint64)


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
    codes: np.ndarray, verdicts: np.ndarray, masks: np.ndarray, by_ad: np.ndarray, taken: np.ndarray
) -> None:
    """Give each ad the verdicts on its rule or campaign, as one bit in each request's bitmap."""
    while True:
        first = fetch_add(taken) * _WORDS_AT_ONCE
        words = min(_WORDS_AT_ONCE, masks.shape[1] - first)
        if words <= 0:
            return
        for ad in range(np.uint64(words * WORD)):
            by_ad[ad] = verdicts[np.uint32(codes[np.uint64(first * WORD) + ad])]
        for request in range(len(masks)):
            for word in range(words):
                masks[request, first + word] = bit_plane(by_ad, word * WORD, request)


@compiled
def _refresh(
    terms: Terms, blocked: np.ndarray, now: int, fresh: np.ndarray, running: np.ndarray, unblocked: np.ndarray
) -> tuple[int, int]:
    """Rebuild the words in which an ad was written, began or ended. Return the times when all are right."""
    all_since, all_until = EARLIEST, LATEST
    for word in range(len(running)):
        since, until = fresh[word, 0], fresh[word, 1]
        if not since <= now < until:
            on, off, since, until = np.int64(0), np.int64(0), EARLIEST, LATEST
            for lane in range(WORD):
                slot = np.uint64(word * WORD + lane)
                start, end = terms.starts[slot], terms.ends[slot]
                on |= np.int64((start <= now) & (now < end)) << lane
                off |= np.int64(blocked[np.uint32(terms.campaigns[slot])]) << lane
                since = max(since, start if start <= now else EARLIEST, end if end <= now else EARLIEST)
                until = min(until, start if start > now else LATEST, end if end > now else LATEST)
            running[word], unblocked[word], fresh[word, 0], fresh[word, 1] = on, ~off, since, until
        all_since, all_until = max(all_since, since), min(all_until, until)
    return all_since, all_until
