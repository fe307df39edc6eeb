"""All the filters together, in the three forms that a scan takes them.

The standing filters make one bitmap of *open* ads, which requests share. Targeting is a verdict for each
rule. Every other filter gives a request its own bitmap, or nothing.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from adloom.kernels.intrinsics import lowest_bit, popcount
from adloom.kernels.jit import compiled
from adloom.operators.index.bitmaps import get_bit, set_bit, set_bits, spread
from adloom.operators.index.budgets import Budgets
from adloom.operators.index.filters import (
    Candidates,
    Caps,
    Exclusions,
    Filter,
    Reason,
    StandingFilter,
    Subject,
)
from adloom.operators.index.judging import runs_of
from adloom.operators.index.layout import GROUP, WORD
from adloom.operators.index.matching import Matching
from adloom.operators.index.request_filter import RequestFilter
from adloom.operators.index.sampling import Lottery
from adloom.operators.index.schedule import Schedule
from adloom.operators.index.search import Search
from adloom.operators.index.targeting import Targeting
from adloom.operators.index.threads import Threads
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.memory import grown
from adloom.schemas.settings.search import SearchSettings


class Eligibility:
    """Which ads a search may choose among, by slot."""

    def __init__(
        self, catalog: Catalog, threads: Threads, search: SearchSettings, more: Sequence[Filter]
    ) -> None:
        self.targeting, self.matching = Targeting(catalog, threads), Matching(catalog, search)
        self.open = np.zeros(0, np.uint64)
        self.version = 0  # of `open`
        others = [Schedule(catalog), Budgets(catalog, threads), Exclusions(), Candidates(), Caps()]
        others += [RequestFilter(catalog), *more, self.matching]
        self._filters = [self.targeting, *others]
        self._standing = [each for each in others if isinstance(each, StandingFilter)]
        self._passing = [each for each in others if not isinstance(each, StandingFilter)]
        self._counts = np.zeros(1, np.int32)  # of each rule's open ads
        self._followed = False

    @property
    def nbytes(self) -> int:
        return self.open.nbytes + self._counts.nbytes + sum(each.nbytes for each in self._filters)

    def written(self, slots: np.ndarray, capacity: int) -> None:
        """Follow the catalogue. The written ads are closed until the next `follow`."""
        self.open, self._followed = grown(self.open, capacity // WORD), False
        _close(slots, self.open, self.targeting.codes, self._counts)
        for each in self._filters:
            each.written(slots, capacity)
        self._counts = grown(self._counts, len(self.targeting.rules.spans))

    def warm(self) -> None:
        """Compile what is not needed until an ad has targeting, or a campaign is stopped."""
        verdicts, none = np.zeros(len(self._counts), np.uint8), np.zeros(0, np.int64)
        self.targeting.judge([], verdicts)
        runs_of(np.zeros((0, 3), np.uint8), 0)
        spread(self.targeting.codes, verdicts, np.zeros((0, 1), np.uint64), Threads(1))
        set_bits(self.open, none, verdicts)
        _sift(np.zeros((0, 1), np.uint64), self.open, self.targeting.codes, verdicts, 0, none)
        self.matching.warm()

    def stands(self, search: Search) -> bool:
        """Whether `open` is right for this search."""
        return self._followed and all(each.stands(search) for each in self._standing)

    def follow(self, search: Search) -> np.ndarray:
        """Make `open` right for this search, and return the bitmap of the slots that changed."""
        changed: np.ndarray = self.open ^ reduce(np.bitwise_and, _bitmaps(self._standing, search))
        _flip(changed, self.open, self.targeting.codes, self._counts)
        self._followed, self.version = True, self.version + 1
        return changed

    def allowed(self, search: Search) -> np.ndarray | None:
        """The slots that the search's own filters leave, or None for all."""
        bitmaps = _bitmaps(self._passing, search)
        return reduce(np.bitwise_and, bitmaps) if bitmaps else None

    def counts(self, verdicts: np.ndarray, searches: int) -> np.ndarray:
        """How many open ads target each search. No ad is visited."""
        counts = np.empty(searches, np.int64)
        _count(verdicts, self._counts, counts)
        return counts

    def tiers(self, search: Search, verdicts: np.ndarray, bit: int) -> tuple[np.ndarray, list[int]]:
        """The eligible slots in a bitmap for each tier of the search's query, and how many each has."""
        tiers, others = self.matching.tiers(search), _bitmaps(self._passing[:-1], search)
        counts, allowed = np.zeros(len(tiers), np.int64), reduce(np.bitwise_and, others, self.open)
        _sift(tiers, allowed, self.targeting.codes, verdicts, bit if self.targeting.in_use else -1, counts)
        return tiers, counts.tolist()

    def sample(
        self, search: Search, is_tiered: bool, lottery: Lottery
    ) -> tuple[np.ndarray, int, list[float]]:
        """The eligible slots that the lottery draws, their number, and the chance in each stratum.

        With a query, it draws from the first tier that has any of the strata's ads.
        """
        filters = self._passing[:-1] if is_tiered else self._passing
        strata = lottery.strata & reduce(np.bitwise_and, _bitmaps(filters, search), self.open)
        if is_tiered:
            tiers = self.matching.tiers(search)
            strata &= next((tier for tier in tiers if (strata & tier).any()), tiers[-1])
        # Targeting is tested after the draw, which so has to allow for the share of ads that fail it.
        verdicts = self.targeting.verdicts([search])
        drawn, chances = lottery.draw(strata, int(self.counts(verdicts, 1)[0]) / max(self._counts.sum(), 1))
        size = np.zeros(1, np.int64)
        _sift(
            drawn[None],
            self.open,
            self.targeting.codes,
            verdicts[0],
            0 if self.targeting.in_use else -1,
            size,
        )
        return drawn, int(size[0]), chances

    def bitmap(self, search: Search) -> np.ndarray:
        """The eligible slots. `open` must be right for the search."""
        return reduce(np.bitwise_and, _bitmaps([self.targeting, *self._passing], search), self.open)

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        for each in self._filters:
            yield from each.reasons(search, subject)


def _bitmaps(filters: Sequence[Filter], search: Search) -> list[np.ndarray]:
    return [bitmap for each in filters if (bitmap := each.bitmap(search)) is not None]


@compiled
def _close(slots: np.ndarray, open_: np.ndarray, rules: np.ndarray, counts: np.ndarray) -> None:
    for slot in slots:
        if get_bit(open_, slot):
            set_bit(open_, slot, False)
            counts[rules[slot]] -= 1


@compiled
def _flip(changed: np.ndarray, open_: np.ndarray, rules: np.ndarray, counts: np.ndarray) -> None:
    for word in range(len(changed)):
        bits = changed[word]
        open_[word] ^= bits
        while bits:
            slot = word * WORD + lowest_bit(bits)
            bits &= bits - np.uint64(1)
            counts[rules[slot]] += 1 if get_bit(open_, slot) else -1


@compiled
def _sift(
    tiers: np.ndarray,
    allowed: np.ndarray,
    rules: np.ndarray,
    verdicts: np.ndarray,
    bit: int,
    counts: np.ndarray,
) -> None:
    """Leave each ad in its first tier alone, if it is allowed and, unless `bit` is -1, its rule has that."""
    if not len(tiers):
        return
    widest = tiers[-1]
    for word in range(np.uint64(len(widest))):
        widest[word] &= allowed[word]
    for word in range(len(widest) if bit >= 0 else 0):
        bits = kept = widest[np.uint64(word)]
        while bits:
            lane = lowest_bit(bits)
            bits &= bits - np.uint64(1)
            verdict = verdicts[np.uint32(rules[np.uint64(word * WORD + lane)])]
            kept ^= np.uint64(~verdict >> bit & 1) << np.uint64(lane)
        widest[np.uint64(word)] = kept
    for tier in range(len(tiers) - 1):
        own = tiers[tier]
        for word in range(np.uint64(len(own))):
            own[word] &= widest[word]
            widest[word] ^= own[word]
    for tier in range(len(tiers)):
        own, count = tiers[tier], 0
        for word in range(np.uint64(len(own))):
            count += popcount(own[word])
        counts[tier] = count


@compiled
def _count(verdicts: np.ndarray, by_rule: np.ndarray, counts: np.ndarray) -> None:
    for search in range(len(counts)):
        row, bit, count = verdicts[search // GROUP], np.uint8(1 << search % GROUP), np.int32(0)
        for rule in range(np.uint64(len(row))):
            count = np.int32(count + by_rule[rule] * (row[rule] & bit != 0))
        counts[search] = count
