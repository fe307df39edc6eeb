"""The filter of targeting: every distinct rule is judged once, for up to eight requests at a time."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from adloom.operators.index.bitmaps import spread
from adloom.operators.index.filters import Filter, Reason, Subject, failed
from adloom.operators.index.judging import EVERYONE, judge
from adloom.operators.index.layout import GROUP, WORD
from adloom.operators.index.rules import UNTARGETED, Rules
from adloom.operators.index.search import Search
from adloom.operators.index.threads import Threads
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.memory import grown
from adloom.schemas.targeting import failing_clause

_STEPS_PER_PART = 16_384


class Targeting(Filter):
    """An ad is for the requests that meet its rule. Scans take `verdicts`, and look up the ads they visit."""

    def __init__(self, catalog: Catalog, threads: Threads) -> None:
        self.rules = Rules(catalog.attributes, catalog.texts("targeting").dictionary)
        self.codes = np.zeros(0, np.int32)  # each ad's rule
        self._catalog, self._threads = catalog, threads

    @property
    def nbytes(self) -> int:
        return self.rules.nbytes + self.codes.nbytes

    @property
    def in_use(self) -> bool:
        return len(self.rules.steps.rules) > 0

    def written(self, slots: np.ndarray, capacity: int) -> None:
        self.codes, codes = grown(self.codes, capacity), self._catalog.texts("targeting").codes[slots + 1]
        self.rules.replace(self.codes[slots], codes)
        self.codes[slots] = codes

    def verdicts(self, searches: Sequence[Search]) -> np.ndarray:
        """A byte for each rule, in a row for each 8 searches: search r has bit `r % 8` of row `r // 8`."""
        verdicts = np.empty((-(-len(searches) // GROUP), len(self.rules.spans)), np.uint8)
        for group in range(len(verdicts) if self.in_use else 0):
            self.judge(searches[group * GROUP : (group + 1) * GROUP], verdicts[group])
        verdicts[:, UNTARGETED] = EVERYONE
        return verdicts

    def judge(self, searches: Sequence[Search], verdicts: np.ndarray) -> None:
        rules, truths = self.rules, self.rules.truths([search.attributes for search in searches])
        parts = len(rules.steps.rules) // _STEPS_PER_PART
        self._threads.run(parts, partial(judge, rules.steps, rules.runs, truths, verdicts))

    def bitmap(self, search: Search) -> np.ndarray:
        masks = np.empty((1, len(self.codes) // WORD), np.uint64)
        spread(self.codes, self.verdicts([search])[0], masks, self._threads)
        return masks.ravel()

    def reasons(self, search: Search, subject: Subject) -> Iterator[Reason]:
        if (clause := failing_clause(subject.ad["targeting"], search.attributes)) is None:
            return
        yield failed("targeting", "its targeting clause", clause, "the request", search.attributes)
