"""Random inputs and brute-force answers, shared by the CPU and GPU tests."""

import json
import zlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from adloom.models.interface import ExpertQuery
from adloom.operators.index import Search
from adloom.operators.index.layout import TILE, Ads, from_bitmap, round_up, to_bitmap
from adloom.operators.index.quantize import quantize, quantize_queries
from adloom.operators.tables.columns import aligned_zeros
from adloom.schemas.attributes import Attributes
from adloom.schemas.tables import ad_schema
from adloom.schemas.targeting import check_targeting

ATTRIBUTES = Attributes(
    ad={"look": "int"},
    context={"country": "string", "age": "int", "spend": "float", "member": "bool", "segments": "string[]"},
)
VALUES = {
    "country": ["DE", "FR", "", "3", "é"],
    "age": [-(2**63), -1, 0, 3, 18, 2**53, 2**53 + 1, 2**63 - 1],
    "spend": [-1e300, -2.5, -0.0, 0.0, 5e-324, 0.1, 3.0, 1e300],
    "member": [True, False],
    "segments": ["a", "b", "c", "DE"],
}
CAMPAIGNS = [f"c{i}" for i in range(12)]


def random_query(rng, experts, dim, spread=1.0):
    weights = rng.normal(size=(2 * experts, dim)) * spread / np.sqrt(dim)
    return ExpertQuery(weights.astype(np.float32), rng.normal(size=2 * experts).astype(np.float32))


def random_scan(seed, count, dim, experts, shares, looks):
    """Ads, queries and bitmaps. Ads have only `looks` distinct vectors, so few of them means many ties."""
    rng = np.random.default_rng(seed)
    rows = round_up(count, TILE)
    look = rng.integers(looks, size=rows)
    codes, scales = quantize(rng.normal(size=(looks, dim)) * rng.lognormal(size=(looks, 1)))
    biases = rng.normal(size=looks).astype(np.float32)
    # Few distinct high halves, so that only the whole 64 bits can break a tie.
    ties = rng.integers(-3, 3, rows) * 2**61 + rng.permutation(rows)
    ads = Ads(aligned_zeros((rows, codes.shape[1]), np.int8), scales[look], biases[look], ties)
    ads.codes[:] = codes[look]
    queries = quantize_queries([random_query(rng, experts, dim, rng.choice([0, 1, 50])) for _ in shares])
    flags = rng.random((len(shares), rows)) < np.array(shares)[:, None]
    flags[:, count:] = False
    return ads, queries, to_bitmap(flags)


def assert_same(found, expected):
    assert len(found) == len(expected)
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got.slots, wanted.slots)
        np.testing.assert_array_equal(got.scores, wanted.scores)
        assert got.eligible == wanted.eligible


@dataclass
class HashModel:
    """An ad's vector is a fixed function of its `look` and the model's version."""

    version: str = "one"
    dim: int = 8
    experts: int = 2
    mean_click_rate: float = 0.02
    live_terms = ()

    @property
    def retriever_key(self):
        return id(self)

    def encode_ads(self, ads):
        return np.zeros((len(ads), 0), np.int32)

    def embed_ads(self, ads):
        table = np.random.default_rng(zlib.crc32(self.version.encode())).normal(size=(1000, self.dim + 1))
        rows = table[ads["ad__look"].fill_null(0).to_numpy()].astype(np.float32)
        return rows[:, 1:], rows[:, 0]


def ads_table(rows):
    defaults = {"status": "active", "bid_micros": 1_000_000, "bid_type": "cpc", "timestamp": 0}
    texts = [
        {"targeting": row.get("targeting") and check_targeting(row["targeting"], ATTRIBUTES)} for row in rows
    ]
    return pa.Table.from_pylist(
        [defaults | a | b for a, b in zip(rows, texts, strict=True)], ad_schema(ATTRIBUTES)
    )


def random_tree(rng, depth=3):
    kind = rng.choice(["in", "in", "range", *(["all", "any", "not"] * 2 if depth else [])])
    if kind == "in":
        name = rng.choice(list(VALUES))
        return {"attribute": name, "in": rng.sample(VALUES[name], rng.randrange(3))}
    if kind == "range":
        name = rng.choice(["age", "spend"])
        return {"attribute": name, "range": rng.choices([None, None, 2.5, 10**30, *VALUES[name]], k=2)}
    if kind == "not":
        return {"not": random_tree(rng, depth - 1)}
    return {kind: [random_tree(rng, depth - 1) for _ in range(rng.randrange(4))]}


def random_attributes(rng):
    values = {name: rng.choice([None, *choices]) for name, choices in VALUES.items()}
    values["segments"] = rng.sample(VALUES["segments"], rng.randrange(3))
    return {name: value for name, value in values.items() if rng.random() < 0.85}


def random_ad(rng, ids):
    return {
        "ad_id": f"ad-{rng.randrange(ids)}",
        "campaign_id": rng.choice([None, *CAMPAIGNS, f"c{rng.random()}"]),
        "status": rng.choices(["active", "paused", "deleted"], [7, 1, 2])[0],
        "starts_at": rng.choice([None, None, rng.randrange(6)]),
        "ends_at": rng.choice([None, None, rng.randrange(4, 10)]),
        "targeting": random_tree(rng) if rng.random() < 0.8 else None,
        "ad__look": rng.randrange(5),
    }


def matches(tree, attributes):
    if "all" in tree:
        return all(matches(part, attributes) for part in tree["all"])
    if "any" in tree:
        return any(matches(part, attributes) for part in tree["any"])
    if "not" in tree:
        return not matches(tree["not"], attributes)
    value = attributes.get(tree["attribute"])
    if value is None:
        return False
    if "in" in tree:
        return any(item in tree["in"] for item in (value if isinstance(value, list) else [value]))
    low, high = tree["range"]
    return (low is None or value >= low) and (high is None or value <= high)


def is_eligible(ad, slot, search):
    return (
        ad["status"] == "active"
        and (ad["starts_at"] is None or ad["starts_at"] <= search.now)
        and (ad["ends_at"] is None or search.now < ad["ends_at"])
        and ad["campaign_id"] not in search.blocked_campaigns
        and (search.candidates is None or slot in search.candidates)
        and slot not in search.exclude
        and slot not in search.capped
        and (ad["targeting"] is None or matches(json.loads(ad["targeting"]), search.attributes))
    )


def random_searches(rng, query, count, slots, blocked=frozenset()):
    """Each search has the blocked campaigns of the one before it, most of the time."""
    searches = []
    for _ in range(count):
        blocked = frozenset(rng.sample(CAMPAIGNS, rng.randrange(4))) if rng.random() < 0.1 else blocked
        candidates = rng.choice([None, None, rng.sample(range(-1, slots), rng.randrange(slots))])
        exclude, capped = (rng.sample(range(-1, slots), rng.randrange(3)) for _ in range(2))
        now = rng.choice([5, 5, rng.randrange(11)])
        searches.append(Search(query, now, 200, random_attributes(rng), candidates, exclude, blocked, capped))
    return searches


def check_eligibility_under_edits(rng, catalog, index, rounds, most_requests):
    query = random_query(np.random.default_rng(0), index.model.experts, index.model.dim)
    blocked = frozenset()
    for _ in range(rounds):
        index.update(catalog.apply(ads_table([random_ad(rng, 150) for _ in range(rng.randrange(120))])))
        searches = random_searches(rng, query, rng.randint(1, most_requests), 160, blocked)
        blocked = searches[-1].blocked_campaigns
        held = dict(zip(catalog.slots().tolist(), catalog.table().to_pylist(), strict=True))
        for search, found in zip(searches, index.search(searches), strict=True):
            expected = [slot for slot, ad in held.items() if is_eligible(ad, slot, search)]
            assert sorted(found.slots) == expected
            assert found.eligible == len(expected)
        assert np.flatnonzero(from_bitmap(index.eligible(search))).tolist() == expected
