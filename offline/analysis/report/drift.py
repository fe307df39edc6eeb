"""Null rates and drift of the feature values that workers logged."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import duckdb
import msgspec
import numpy as np
from msgspec import Struct

# The sample holds this many values, however many features there are.
_SAMPLE_VALUES = 1_000_000
_SAMPLE_ROWS = 50_000
_BINS = 10
# In each half. Chance alone gives an index of about 18 over this.
_LEAST_VALUES = 250


class FeatureHealth(Struct):
    """A feature's null rate and drift: the population stability index, or None with too few values."""

    name: str
    values: int
    null_rate: float
    drift: float | None


def feature_health(connection: duckdb.DuckDBPyConnection, start: int, end: int) -> list[FeatureHealth]:
    """Each feature, the most drifted first. Drift is between the earlier and later half of its values."""
    served = f"FROM served_features WHERE features IS NOT NULL AND timestamp >= {start} AND timestamp < {end}"
    (width,) = connection.sql(f"SELECT max(len(json_keys(features))) {served}").fetchall()[0]
    rows = min(_SAMPLE_ROWS, _SAMPLE_VALUES // (width or 1) + 1)
    # One ad of each request: its ads share the user's features, and would pass chance off as drift.
    sample = connection.sql(
        f"SELECT features FROM (SELECT features, timestamp, decision_id {served} "
        "QUALIFY row_number() OVER (PARTITION BY request_id, timestamp ORDER BY hash(decision_id, 1)) = 1 "
        f"ORDER BY hash(decision_id) LIMIT {rows}) ORDER BY timestamp, decision_id"
    )
    values: dict[str, list[Any]] = {}
    for (text,) in sample.fetchall():
        for name, value in msgspec.json.decode(text).items():
            values.setdefault(name, []).append(value)
    health = [
        FeatureHealth(name, len(each), each.count(None) / len(each), stability_index(each))
        for name, each in values.items()
    ]
    return sorted(health, key=lambda feature: (-(feature.drift or 0), -feature.null_rate, feature.name))


def stability_index(values: Sequence[Any]) -> float | None:
    """Over deciles of numbers or the commonest texts, with a bin for nulls. A list counts as its length."""
    if len(values) < 2 * _LEAST_VALUES:
        return None
    plain = [len(value) if isinstance(value, list) else value for value in values]
    known = [value for value in plain if value is not None]
    if all(isinstance(value, int | float) for value in known):
        numbers = np.array(plain, float)
        edges = np.unique(np.nanquantile(numbers, np.arange(1, _BINS) / _BINS)) if known else np.empty(0)
        bins = np.where(np.isnan(numbers), _BINS, np.searchsorted(edges, numbers))
    else:
        common = {value: index for index, (value, _) in enumerate(Counter(known).most_common(_BINS - 1))}
        bins = np.array([_BINS if value is None else common.get(value, _BINS - 1) for value in plain])
    # Half a value in every bin keeps the logarithm finite.
    before, after = (np.bincount(half, minlength=_BINS + 1) + 0.5 for half in np.array_split(bins, 2))
    before, after = before / before.sum(), after / after.sum()
    return float(np.sum((after - before) * np.log(after / before)))
