"""Retrieval for a query: ads with more of its words take the places first, and then the score decides.

By score alone, thousands of ads with two of three words would crowd out the few that have them all.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from adloom.operators.index.eligibility import Eligibility
from adloom.operators.index.layout import GROUP, Found
from adloom.operators.index.search import Among, Search


def search_in_tiers(
    eligibility: Eligibility, searches: Sequence[Search], scan: Callable[[list[Among]], Iterable[Found]]
) -> list[Found]:
    verdicts = eligibility.targeting.verdicts(searches)
    parts, eligible = [], []
    for r, search in enumerate(searches):
        tiers, counts = eligibility.tiers(search, verdicts[r // GROUP], r % GROUP)
        parts.append(list(_parts(search, tiers, counts)))
        eligible.append(sum(counts))
    found = iter(scan([part for own in parts for part in own]) if any(parts) else ())
    return [_joined(list(islice(found, len(own))), count) for own, count in zip(parts, eligible, strict=True)]


def _parts(search: Search, tiers: np.ndarray, counts: list[int]) -> Iterator[Among]:
    left = search.k
    for tier, count in zip(tiers, counts, strict=True):
        if count and left > 0:
            yield Among(search.query, left, tier, count)
            left -= count


def _joined(found: list[Found], eligible: int) -> Found:
    if not found:
        return Found(np.zeros(0, np.int64), np.zeros(0, np.float32), eligible)
    if len(found) == 1:
        return found[0]._replace(eligible=eligible)
    slots, scores, _, *work = zip(*found, strict=True)
    return Found(np.concatenate(slots), np.concatenate(scores), eligible, *map(sum, work))
