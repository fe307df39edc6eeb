from fractions import Fraction

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from adloom.kernels.hashing import hash_string
from adloom.operators.market.auction import Bids, run_auctions
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.attributes import Attributes
from adloom.schemas.messages import MAX_MICROS
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.tables import ad_schema

SCHEMA = ad_schema(Attributes())


def bidder(ad_id, bid, p, bid_type="cpc", advertiser=None, campaign=None):
    return {
        "ad_id": ad_id,
        "bid_micros": bid,
        "p": p,
        "bid_type": bid_type,
        "advertiser_id": advertiser,
        "campaign_id": campaign,
    }


def bids_of(bidders, dtype=np.float32):
    catalog = Catalog(Attributes())
    catalog.apply(pa.Table.from_pylist([b | {"status": "active", "timestamp": 0} for b in bidders], SCHEMA))
    ads = catalog.rows(catalog.lookup([b["ad_id"] for b in bidders]))
    return Bids.of(ads, np.array([b["p"] for b in bidders], dtype))


def winners(bidders, outcome):
    return [(bidders[row]["ad_id"], ecpm, price) for row, ecpm, price in zip(*outcome, strict=True)]


def auction(bidders, slots=10, floor=0, dtype=np.float32, **rules):
    bids = bids_of(bidders, dtype)._replace(floors=np.full(len(bidders), floor))
    return winners(bidders, *run_auctions(bids, np.array([len(bidders)]), [slots], AuctionSettings(**rules)))


A, B = bidder("A", 1_000_000, 0.02), bidder("B", 3_000_000, 0.005)


def test_the_winner_pays_what_would_just_have_won():
    assert auction([B, A]) == [("A", 20_000_000, 750_000), ("B", 15_000_000, 0)]
    assert auction([B, A], slots=1) == [("A", 20_000_000, 750_000)]


def test_first_price_is_the_bid():
    assert [price for *_, price in auction([A, B], pricing="first")] == [1_000_000, 3_000_000]


def test_a_lone_bidder_pays_the_floor_in_its_own_unit():
    assert auction([A, B], floor=16_000_000) == [("A", 20_000_000, 800_000)]
    assert auction([bidder("M", 9_000, 0.5, "cpm")], floor=7_000) == [("M", 9_000, 7_000)]


def test_an_advertisers_own_ads_never_set_its_price():
    own = [A | {"advertiser_id": "x"}, B | {"advertiser_id": "x"}, bidder("C", 2_000_000, 0, "cpm")]
    assert [price for *_, price in auction(own)] == [100_000, 400_000, 0]


def test_an_ad_past_its_advertisers_limit_neither_wins_nor_sets_a_price():
    bids = [("x1", 40, "x"), ("y", 30, "y"), ("x2", 20, "x"), ("z", 10, "z")]
    bidders = [bidder(name, bid, 0, "cpm", owner) for name, bid, owner in bids]
    assert auction(bidders, slots_per_advertiser=1) == [("x1", 40, 30), ("y", 30, 10), ("z", 10, 0)]


def test_a_product_wins_once_and_pays_to_beat_its_other_sellers():
    bids = [("x", 40, "p"), ("y", 30, "p"), ("z", 20, "q"), ("w", 10, None)]
    bidders = [bidder(name, bid, 0, "cpm") | {"product_id": product} for name, bid, product in bids]
    assert auction(bidders) == [("x", 40, 30), ("z", 20, 10), ("w", 10, 0)]


def test_no_bidders_and_broken_probabilities():
    assert auction([]) == []
    assert auction([bidder("nan", 5, np.nan), bidder("inf", 5, np.inf)]) == [("inf", 5000, 0), ("nan", 0, 0)]


def reference(bidders, slots, floor, pricing, slots_per_advertiser):
    """Exact fractions, and each price found by searching for the least bid that holds the place."""

    def ecpm(b, bid):
        return bid if b["bid_type"] == "cpm" else int(bid * Fraction(b["ppb"], 10**9) * 1000)

    def owner(b):
        return next((key, b[key]) for key in ("advertiser_id", "campaign_id", "ad_id") if b[key])

    line, displaced = [], {}
    for b in sorted(bidders, key=lambda b: (-ecpm(b, b["bid_micros"]), hash_string(b["ad_id"]))):
        taken = sum(owner(other) == owner(b) for other in line)
        if ecpm(b, b["bid_micros"]) >= floor and taken < (slots_per_advertiser or len(bidders)):
            same = [w for w in line[:slots] if b.get("product_id") and w["product_id"] == b["product_id"]]
            (displaced.setdefault(same[0]["ad_id"], []) if same else line).append(b)
    for place, b in enumerate(line[:slots]):
        behind = line[place:] + displaced.get(b["ad_id"], [])
        rivals = [ecpm(other, other["bid_micros"]) for other in behind if owner(other) != owner(b)]
        low, high = 0, b["bid_micros"]
        while pricing == "second" and low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if ecpm(b, middle) >= max([floor, *rivals]) else (middle + 1, high)
        assert ecpm(b, high) >= floor
        yield b["ad_id"], ecpm(b, b["bid_micros"]), high


MONEY = (
    st.sampled_from([0, 1, 1000, 1_000_000, MAX_MICROS]) | st.integers(0, 10**7) | st.integers(0, MAX_MICROS)
)
BIDDER = st.fixed_dictionaries(
    {
        "bid_micros": MONEY,
        "bid_type": st.sampled_from(["cpc", "cpm"]),
        "ppb": st.sampled_from([0, 1, 10**6, 10**9]) | st.integers(0, 10**9),
        "advertiser_id": st.sampled_from([None, "x", "y", "z"]),
        "campaign_id": st.sampled_from([None, "x", "c"]),
        "product_id": st.sampled_from([None, None, "p", "q"]),
    }
)


@settings(max_examples=300)
@given(
    st.lists(BIDDER, max_size=12),
    st.integers(1, 8),
    st.just(0) | MONEY,
    st.sampled_from(["second", "first"]),
    st.sampled_from([None, 1, 2]),
    st.randoms(),
)
def test_equals_brute_force_in_any_order(drawn, slots, floor, pricing, limit, random):
    bidders = [b | {"ad_id": f"ad-{n}", "p": b["ppb"] / 1e9} for n, b in enumerate(drawn)]
    expected = list(reference(bidders, slots, floor, pricing, limit))
    random.shuffle(bidders)
    assert auction(bidders, slots, floor, np.float64, pricing=pricing, slots_per_advertiser=limit) == expected


def test_each_auction_of_a_batch_is_as_it_would_be_alone():
    random, counts, slots = np.random.default_rng(0), np.array([200, 0, 3, 50]), [10, 4, 10, 50]
    bidders = [
        bidder(f"ad-{n}", int(random.integers(1, 20)) * 1000, 0.25, advertiser=f"s{random.integers(9)}")
        | {"ppb": 250_000_000}
        for n in range(counts.sum())
    ]
    outcomes = run_auctions(bids_of(bidders), counts, slots, AuctionSettings(slots_per_advertiser=2))
    for outcome, own, wanted in zip(outcomes, np.split(bidders, counts.cumsum()), slots, strict=False):
        assert winners(bidders, outcome) == list(reference(list(own), wanted, 0, "second", 2))
