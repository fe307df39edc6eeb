"""The traffic and the features that `benchmarks.features` measures."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.operators.features import ad, context, event, events, feature, log1p, user
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.expressions import Expr
from adloom.operators.features.graph import Graph
from adloom.schemas.attributes import Attributes
from adloom.schemas.tables import ad_schema

START_MS, SPAN_MS = 1767268800000, 2 * 86_400_000
ATTRIBUTES = Attributes(
    ad={"category": "string", "tags": "string[]"}, context={"country": "string", "device": "string"}
)

impressions, clicks, conversions = (
    events.where(event.type == name) for name in ("impression", "click", "conversion")
)


def traffic(count: int, users: int, ads: int, batch: int) -> list[pa.Table]:
    """Two days of events, up to a minute out of order. Ads are Zipf; users are log-normal, and all appear."""
    rng = np.random.default_rng(0)
    who = np.concatenate([np.arange(users), _draw(rng, rng.lognormal(0, 1, users), count - users)])
    rng.shuffle(who)
    which = _draw(rng, 1 / np.arange(1, ads + 1), count)
    kind = _draw(rng, np.array([90, 9, 1]), count)
    tag_counts = rng.integers(1, 4, ads)
    tags = _named("tag-", _draw(rng, 1 / np.arange(1, 1001), tag_counts.sum()))
    campaign = rng.integers(max(ads // 10, 1), size=ads)
    table = pa.table(
        {
            "event_id": _named("event-", np.arange(count)),
            "type": pa.array(["impression", "click", "conversion"]).take(kind),
            "timestamp": START_MS + np.arange(count) * SPAN_MS // count - rng.integers(60_000, size=count),
            "user_id": _named("user-", who),
            "ad_id": _named("ad-", which),
            "campaign_id": _named("campaign-", campaign[which]),
            "advertiser_id": _named("advertiser-", campaign[which] // 5),
            "position": rng.integers(1, 11, count, np.int32),
            "value": pa.array(rng.lognormal(3, 1, count), mask=kind != 2),
            "ad__category": _named("category-", rng.integers(40, size=ads)[which]),
            "ad__tags": pa.ListArray.from_arrays(np.append(0, tag_counts.cumsum()), tags).take(which),
            "context__country": _named("country-", _draw(rng, 1 / np.arange(1, 31), users)[who]),
            "context__device": _named("device-", rng.integers(3, size=count)),
        }
    )
    return [table.slice(start, batch) for start in range(0, count, batch)]


def one_ad() -> pa.Table:
    ad = {"ad_id": "ad-1", "status": "active", "bid_micros": 1_000_000, "bid_type": "cpc"}
    times = dict.fromkeys(["timestamp", "received_at", "logged_at"], START_MS)
    return pa.Table.from_pylist([ad | times], ad_schema(ATTRIBUTES))


def _draw(rng: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    return rng.choice(len(weights), count, p=weights / weights.sum())


def _named(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def compiled(expressions: dict[str, Expr]) -> list[Graph]:
    return [compile_feature(feature(each, name=name), ATTRIBUTES) for name, each in expressions.items()]


# Impressions and clicks are both counted by each of these keys, over each of its windows.
COUNTED = {
    "user": ((user.id,), ("1h", "1d", "7d", None)),
    "ad": ((ad.id,), ("1h", "1d", "7d", None)),
    "campaign": ((ad.campaign_id,), ("1d", "7d")),
    "advertiser": ((ad.advertiser_id,), ("7d",)),
    "user_category": ((user.id, ad.category), ("7d",)),
    "user_ad": ((user.id, ad.id), ("1d",)),
    "country_category": ((context.country, ad.category), ("1d",)),
    "tag": ((ad.tags,), ("1d",)),
}
RATES = [(name, "7d") for name in ("user", "ad", "campaign", "advertiser", "user_category")]
RATES += [("ad", "1h"), ("country_category", "1d")]


def fifty_features() -> dict[str, Expr]:
    found = {
        f"{name}_{kind}_{window}": source.by(*keys).count(window=window)
        for name, (keys, windows) in COUNTED.items()
        for window in windows
        for kind, source in (("shown", impressions), ("clicked", clicks))
    }
    for name, window in RATES:
        shown, clicked = found[f"{name}_shown_{window}"], found[f"{name}_clicked_{window}"]
        found[f"{name}_rate_{window}"] = (clicked + 1) / (shown + 20)
    return found | {
        "user_since_shown": impressions.by(user.id).time_since_last(),
        "user_since_clicked": clicks.by(user.id).time_since_last(),
        "user_recent_ads": clicks.by(user.id).last(ad.id, n=50),
        "user_last_category": clicks.by(user.id).last(ad.category),
        "user_categories_1d": impressions.by(user.id).distinct(ad.category, window="1d"),
        "user_interest": clicks.by(user.id, ad.category).decayed_sum(half_life="1d"),
        "ad_clickers_7d": clicks.by(ad.id).distinct(user.id, window="7d"),
        "ad_position_1d": impressions.by(ad.id).mean(event.position, window="1d"),
        "ad_conversions_7d": conversions.by(ad.id).count(window="7d"),
        "ad_order_7d": conversions.by(ad.id).mean(event.value, window="7d"),
        "ad_order_spread_7d": conversions.by(ad.id).stddev(event.value, window="7d"),
        "user_spend_30d": conversions.by(user.id).sum(event.value, window="30d"),
        "user_largest_order": conversions.by(user.id).max(event.value),
    }


def many_features(count: int) -> dict[str, Expr]:
    """Rates, shares and trends over a grid of slices, keys and windows, as teams derive them."""
    return {f"f{i}": each for i, each in enumerate(itertools.islice(_grid(), count))}


def _grid() -> Iterator[Expr]:
    keys = [keys for keys, _ in COUNTED.values() if keys[0] is not COUNTED["tag"][0][0]] + [(ad.category,)]
    slices = [event.position <= top for top in (10, 1, 3, 5)]
    slices += [context.device == f"device-{i}" for i in range(3)]
    slices += [context.country == f"country-{i}" for i in range(30)]
    windows = ["1h", "3h", "6h", "12h", "1d", "3d", "7d"]
    for slice_, key in itertools.product(slices, keys):
        shown, clicked, bought = (each.where(slice_).by(*key) for each in (impressions, clicks, conversions))
        long_rate = (clicked.count(window="7d") + 1) / (shown.count(window="7d") + 20)
        for window in windows:
            n, c, b = (each.count(window=window) for each in (shown, clicked, bought))
            spend, rate = bought.sum(event.value, window=window), (c + 1) / (n + 20)
            yield from (n, c, b, spend, log1p(n), log1p(c), rate, (b + 1) / (c + 10), spend / (c + 1))
            yield from (rate / long_rate, rate.bucketize([0.01, 0.03, 0.1, 0.3]))
            yield c / (clicks.by(*key).count(window=window) + 1)
