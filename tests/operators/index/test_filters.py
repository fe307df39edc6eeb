import random

import numpy as np
import pytest

from adloom.operators.index import AdIndex, Filter, Reason, Search, Subject
from adloom.operators.index.layout import from_bitmap, to_bitmap
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.settings.retrieval import RetrievalSettings
from tests.operators.index.cases import (
    ATTRIBUTES,
    HashModel,
    ads_table,
    random_ad,
    random_query,
    random_searches,
)

QUERY = random_query(np.random.default_rng(0), experts=2, dim=8)
SPENT = {
    "status": "active",
    "daily_budget_micros": 5,
    "daily_charged_micros": 7,
    "lifetime_budget_micros": None,
    "lifetime_charged_micros": 7,
}


class SameLook(Filter):
    """A request with an age gets only the ads of that look."""

    def __init__(self, catalog):
        self.catalog = catalog

    def bitmap(self, search):
        if search.attributes.get("age") is None:
            return None
        flags, slots = np.zeros(self.capacity, bool), self.catalog.slots()
        flags[slots] = self.catalog.take(slots)["ad__look"].to_numpy() == search.attributes["age"]
        return to_bitmap(flags)

    def reasons(self, search, subject):
        if search.attributes.get("age") not in (None, subject.ad["ad__look"]):
            yield Reason("look", "it has another look.", {})


@pytest.mark.parametrize("seed", range(3))
def test_an_ad_has_a_reason_exactly_when_it_is_not_found(seed):
    rng, catalog, stages = random.Random(seed), Catalog(ATTRIBUTES), set()
    index = AdIndex(catalog, RetrievalSettings(), HashModel(), filters=[SameLook(catalog)])
    for _ in range(4):
        ads = [random_ad(rng, 100) | {"cap_impressions": 2, "cap_window_ms": 1000} for _ in range(80)]
        index.update(catalog.apply(ads_table(ads)))
        held = dict(zip(catalog.slots().tolist(), catalog.table().to_pylist(), strict=True))
        searches = random_searches(rng, QUERY, 12, 100, frozenset({"c0"}))
        for search, found in zip(searches, index.search(searches), strict=True):
            reasons = {slot: index.reasons(search, Subject(slot, ad, SPENT)) for slot, ad in held.items()}
            passing = [slot for slot in held if not reasons[slot]]
            assert sorted(found.slots) == passing and found.eligible == len(passing)
            assert np.flatnonzero(from_bitmap(index.eligible(search))).tolist() == passing
            stages |= {reason.stage for each in reasons.values() for reason in each}
    assert stages == {"paused", "schedule", "targeting", "excluded", "budget", "cap", "look"}


def test_a_campaign_that_is_blocked_under_its_budget_still_has_a_reason():
    catalog = Catalog(ATTRIBUTES)
    catalog.apply(ads_table([{"ad_id": "a", "campaign_id": "c"}]))
    subject = Subject(0, catalog.table().to_pylist()[0], SPENT | {"daily_budget_micros": 100})
    search = Search(QUERY, 0, 1, blocked_campaigns=frozenset({"c"}))
    (reason,) = AdIndex(catalog, RetrievalSettings(), HashModel()).reasons(search, subject)
    assert reason[:2] == ("budget", "its campaign 'c' was stopped.")
