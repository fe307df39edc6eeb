"""Queries and filters against brute force. The oracle knows each word's meaning, and uses no stemmer."""

import random

import numpy as np
import pytest

from adloom.operators.index import AdIndex, Search, Subject, reference
from adloom.operators.index.layout import from_bitmap
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.settings.retrieval import RetrievalSettings
from adloom.schemas.settings.search import SearchSettings
from adloom.schemas.targeting import check_filter
from adloom.schemas.words import words_of
from tests.operators.index.cases import HashModel, random_query

SPELLINGS = [
    ["boot", "Boots", "BOOT's"],
    ["run", "running", "Runs"],
    ["cafe", "Café", "cafe\u0301s"],
    ["red", "RED", "\uff52ed"],
    ["20", "\uff12\uff10"],
    ["靴"],
    ["赤"],
    ["ペン", "ﾍﾟﾝ"],
]
DECLARED = {"category": "string", "tags": "string[]", "price": "float", "stock": "int", "new": "bool"}
VALUES = {
    "category": ["a", "b", "c"],
    "tags": ["x", "y", "z", ""],
    "price": [0.5, 2.0, 300.25],
    "stock": [-3, 0, 7, 2**62 + 1],
    "new": [True, False],
    "advertiser_id": ["s1", "s2"],
    "product_id": ["p1", "p2", "p3"],
    "ad_id": [f"ad-{number}" for number in range(40)],
}


def some_words(rng, most):
    return rng.choices(range(len(SPELLINGS)), [8, 6, 4, 4, 2, 2, 2, 1], k=rng.randint(1, most))


def spelled(rng, words):
    text = ""
    for word in words:
        joins = text and word in (4, 5, 6) and text[-1] in "靴赤"  # these need no space
        text += ("" if joins else rng.choice([" ", ", ", "-"])) + rng.choice(SPELLINGS[word])
    return text


def random_ad(rng, ad_id):
    def keywords(chance):
        count = rng.randint(1, 3) if rng.random() < chance else 0
        return [(some_words(rng, 3), rng.choice(["exact", "phrase", "broad"])) for _ in range(count)]

    values = {name: rng.choice([*each, None]) for name, each in VALUES.items()} | {"ad_id": ad_id}
    values["tags"] = rng.choice([None, rng.sample(VALUES["tags"], rng.randrange(3))])
    texts = {name: some_words(rng, 4) if rng.random() < 0.8 else [] for name in ("title", "notes")}
    country = rng.choice([None, None, "DE", "FR"])
    return (
        values | texts | {"keywords": keywords(0.3), "negative_keywords": keywords(0.2), "country": country}
    )


def message(rng, ad):
    attributes = {name: ad[name] for name in DECLARED} | {"look": rng.randrange(20)}
    attributes |= {name: spelled(rng, ad[name]) or None for name in ("title", "notes")}
    sent = {name: ad[name] for name in ("ad_id", "advertiser_id", "product_id")} | {"attributes": attributes}
    for field in ("keywords", "negative_keywords"):
        sent[field] = [
            spelled(rng, words) if match == "broad" else {"text": spelled(rng, words), "match": match}
            for words, match in ad[field]
        ]
    return sent | {"targeting": ad["country"] and {"attribute": "country", "in": [ad["country"]]}}


def random_filter(rng, depth=0):
    if depth < 2 and rng.random() < 0.5:
        parts = [random_filter(rng, depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice([{"all": parts}, {"any": parts}, {"not": random_filter(rng, depth + 1)}])
    name = rng.choice(list(VALUES))
    if name in ("price", "stock") and rng.random() < 0.7:
        return {"attribute": name, "range": [rng.choice([*VALUES[name], 0.25, None]) for _ in range(2)]}
    return {"attribute": name, "in": rng.sample(VALUES[name], rng.randint(0, len(VALUES[name]) // 2 + 1))}


def meets(tree, ad):
    match tree:
        case {"all": parts}:
            return all(meets(part, ad) for part in parts)
        case {"any": parts}:
            return any(meets(part, ad) for part in parts)
        case {"not": part}:
            return not meets(part, ad)
        case {"attribute": name, "in": values}:
            return any(each in values for each in (ad[name] or [] if name == "tags" else [ad[name]]))
    value, (low, high) = ad[tree["attribute"]], tree["range"]
    return value is not None and (low is None or low <= value) and (high is None or value <= high)


def matches(keyword, query):
    words, match = keyword
    if match == "broad":
        return set(words) <= set(query)
    return words == query or (match == "phrase" and any(query[i : i + len(words)] == words for i in range(9)))


def words_lacking(ad, query, has_texts, min_match):
    """None where the query rules the ad out."""
    if any(matches(keyword, query) for keyword in ad["negative_keywords"]):
        return None
    matching = [words for words, match in ad["keywords"] if matches((words, match), query)]
    if ad["keywords"] and not matching:
        return None
    if not query or not has_texts:
        return 0
    wanted = set(query)
    allowed = max(n for n in range(len(wanted)) if not n or 1 - n / len(wanted) > min_match)
    lacking = len(wanted.difference(ad["title"], ad["notes"], *matching))
    return lacking if lacking <= allowed else allowed + 1 if matching else None


@pytest.mark.parametrize(("seed", "has_texts", "min_match"), [(0, True, 0.5), (1, True, 0), (2, False, 0.5)])
def test_eligibility_and_retrieval_equal_brute_force_under_edits(seed, has_texts, min_match):
    texts = {"title": "text", "notes": "text"} if has_texts else {}
    attributes = Attributes(ad=DECLARED | texts | {"look": "int"}, context={"country": "string"})
    rng, catalog, held, stages = random.Random(seed), Catalog(attributes), {}, set()
    settings = RetrievalSettings(), HashModel(), "cpu", (), SearchSettings(min_match=min_match)
    index = AdIndex(catalog, *settings)
    for step in range(12):
        ids = [f"ad-{number}" for number in rng.sample(range(700), 400 if step in (0, 7) else 30)]
        ads = {ad_id: random_ad(rng, ad_id) for ad_id in ids[5:]}
        sent = [message(rng, ad) for ad in ads.values()] + [
            {"ad_id": i, "status": "deleted"} for i in ids[:5]
        ]
        decoded = Decoder(attributes).decode("ads", sent, 10**12 + step)
        assert not decoded.refusals
        index.update(catalog.apply(decoded.table))
        held = {ad_id: ad for ad_id, ad in held.items() if ad_id not in ids[:5]} | ads
        if step == 4:
            run_now(index.cluster())
        if step == 9:
            arrays, catalog = run_now(catalog.snapshot()), Catalog(attributes)
            catalog.restore(arrays)
            index = AdIndex(catalog, *settings)

        slots = dict(zip(held, catalog.lookup(list(held)).tolist(), strict=True))
        filters = random.Random(step // 4)  # the same for a while, so that kept leaves meet edits
        asked = [
            (
                some_words(rng, 5) if rng.random() < 0.85 else [],
                random_filter(filters) if number % 2 else None,
            )
            for number in range(10)
        ]
        searches = [
            Search(
                random_query(
                    np.random.default_rng(rng.randrange(2**32)), index.model.experts, index.model.dim
                ),
                0,
                rng.choice([5, 40, 1000]),
                {"country": "DE"},
                words=words_of(spelled(rng, query), "english"),
                filter=tree and check_filter(tree, attributes),
            )
            for query, tree in asked
        ]
        for (query, tree), search, found in zip(asked, searches, index.search(searches), strict=True):
            tiers = {
                slots[ad_id]: lacking
                for ad_id, ad in held.items()
                if ad["country"] != "FR" and meets(tree or {"all": []}, ad)
                if (lacking := words_lacking(ad, query, has_texts, min_match)) is not None
            }
            assert set(np.flatnonzero(from_bitmap(index.eligible(search)))) == tiers.keys()
            assert found.eligible == len(tiers)
            assert found.slots.tolist() == best(index, search, tiers)
            for slot in rng.sample(list(slots.values()), 8):
                reasons = index.reasons(search, Subject(slot, catalog.take([slot]).to_pylist()[0], {}))
                assert bool(reasons) == (slot not in tiers)
                stages |= {reason.stage for reason in reasons}
    assert stages == {"targeting", "filter", "query"}


def best(index, search, tiers):
    ads, slots = index.ads, np.array(list(tiers), np.int64)
    scores = reference.score(ads, slots, quantize_queries([search.query]), 0)[0].numpy()
    return slots[np.lexsort((ads.ties[slots], -scores, list(tiers.values())))][: search.k].tolist()
