import random

import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.tables import ad_schema

ATTRIBUTES = Attributes(
    ad={"brand": "string", "tags": "string[]", "price": "float", "new": "bool", "shape": "float[2]"}
)


def table(rows, attributes=ATTRIBUTES):
    return pa.Table.from_pylist(rows, ad_schema(attributes))


def random_ad(rng):
    return {
        "ad_id": f"ad-{rng.randrange(40)}",
        "campaign_id": rng.choice([None, "", "c1", f"c{rng.random()}"]),
        "status": rng.choice(["active", "active", "paused", "deleted"]),
        "bid_micros": rng.choice([0, 2**63 - 1, 5]),
        "starts_at": rng.choice([None, None, 7]),
        "timestamp": rng.randrange(30),
        "ad__brand": rng.choice([None, "é", "b"]),
        "ad__tags": rng.choice([None, [], [""], ["", ""], ["a", "ÿ,b"]]),
        "ad__price": rng.choice([None, 0.0, 1.5]),
        "ad__new": rng.choice([None, True, False]),
        "ad__shape": rng.choice([None, [1.0, 2.0], [0.0, -1.0]]),
    }


@pytest.mark.parametrize("seed", range(8))
def test_equals_a_dict_under_random_edits_and_restores(seed):
    rng, catalog, held = random.Random(seed), Catalog(ATTRIBUTES), {}
    for _ in range(25):
        batch = table([random_ad(rng) for _ in range(rng.randrange(1, 15))]).slice(1)
        for ad in batch.to_pylist():
            if ad["timestamp"] >= held.get(ad["ad_id"], ad)["timestamp"]:
                held[ad["ad_id"]] = ad
        change = catalog.apply(batch)
        assert all(held[ad["ad_id"]] == ad for ad in change.accepted.to_pylist())
        assert not set(change.slots) & set(change.removed)
        if rng.random() < 0.2:
            arrays, catalog = run_now(catalog.snapshot()), Catalog(ATTRIBUTES)
            catalog.restore(arrays)
        live = {ad_id: ad for ad_id, ad in held.items() if ad["status"] != "deleted"}
        assert {ad["ad_id"]: ad for ad in catalog.table().to_pylist()} == live
        assert len(catalog) == len(live)
    catalog.table().validate(full=True)


def test_unknown_ads_are_rows_of_nulls():
    catalog = Catalog(ATTRIBUTES)
    assert catalog.take([-1]).equals(table([{}]))
    catalog.apply(table([{"ad_id": "a", "ad__tags": ["x"], "ad__shape": [1, 2]}]))
    assert catalog.take(catalog.lookup(["b", None])).equals(table([{}, {}]))
    assert catalog.take(catalog.lookup(["a"]), ["ad__tags"]).to_pylist() == [{"ad__tags": ["x"]}]


def test_churn_reuses_slots_and_texts():
    catalog, sizes = Catalog(ATTRIBUTES), []
    for turn in range(20):
        ads = [{"ad_id": f"a{i}", "timestamp": turn, "ad__brand": f"{turn:02}-{i}"} for i in range(100)]
        catalog.apply(table(ads))
        catalog.apply(table([ad | {"status": "deleted"} for ad in ads]))
        sizes.append(catalog.nbytes)
    assert catalog.capacity == 100
    assert sizes[-1] <= 1.2 * sizes[2]


def test_restore_lifts_an_attribute_declared_since():
    before, after = Attributes(), Attributes(ad={"size": "int"})
    catalog = Catalog(before)
    catalog.apply(table([{"ad_id": "a", "ad_extra": '{"size": 3}'}], before))
    restored = Catalog(after)
    restored.restore(run_now(catalog.snapshot()))
    assert restored.table()["ad__size"].to_pylist() == [3]


def test_a_newer_snapshot_is_refused():
    with pytest.raises(AdloomError, match="upgrade"):
        Catalog(ATTRIBUTES).restore(run_now(Catalog(ATTRIBUTES).snapshot()) | {"format": np.array([99])})


def test_integers_and_codes_widen_as_they_grow():
    catalog, ads = Catalog(ATTRIBUTES), []
    for bits in (7, 15, 31, 63):
        for bid in (2**bits - 1, -(2**bits), min(2**bits, 2**63 - 1)):
            batch = [
                {"ad_id": f"{len(ads) + i}", "bid_micros": bid, "ad__brand": f"{bid}-{i}"} for i in range(32)
            ]
            catalog.apply(table(batch))
            ads += batch
            assert catalog.table().equals(table(ads))
