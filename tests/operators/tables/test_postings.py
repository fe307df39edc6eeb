import random

import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.index.layout import from_bitmap
from adloom.operators.tables.postings import InvertedLists
from adloom.operators.tables.sorted_runs import key_of


@pytest.mark.parametrize("seed", range(3))
def test_each_term_has_its_slots_as_lists_become_bitmaps_and_back(seed):
    rng, column, held, capacity = random.Random(seed), InvertedLists(), {}, 64
    for step in range(60):
        capacity += rng.choice([0, 0, 64, 1024])
        # What is frequent changes, so that a bitmap thins out before it has to grow.
        terms = [str(step // 20 + int(rng.paretovariate(0.7))) for _ in range(40)]
        slots = rng.sample(range(capacity), min(capacity, rng.choice([1, 50, 900])))
        lists = [sorted(set(rng.sample(terms, rng.randrange(4)))) or None for _ in slots]
        column.write(np.array(slots) + 1, pa.array(lists, pa.list_(pa.string())), capacity + 1)
        held |= dict(zip(slots, lists, strict=True))
        asked = ["absent", *map(str, range(12))]
        bitmaps = np.zeros((len(asked), capacity // 64), np.uint64)
        column.mark(column.find(np.array(list(map(key_of, asked)))), np.arange(len(asked)), bitmaps)
        for term, flags in zip(asked, from_bitmap(bitmaps), strict=True):
            assert set(np.flatnonzero(flags)) == {slot for slot, own in held.items() if term in (own or ())}


def test_churn_reuses_the_memory():
    column, sizes, rows = InvertedLists(), [], np.arange(1, 2001)
    for turn in range(12):
        column.write(rows, pa.array([["all", f"{turn % 2}-{row // 3}"] for row in rows]), 2049)
        sizes.append(column.nbytes)
    assert sizes[-1] == sizes[4]
    column.write(rows, pa.nulls(len(rows), pa.list_(pa.string())), 2049)
    assert not column.in_use
