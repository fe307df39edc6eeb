"""How long conversions take, as counts in bins that cut up the conversion window."""

from collections.abc import Sequence

import numpy as np

from adloom.models.training.metrics import Array
from adloom.offline.training.labels import Labels
from adloom.schemas.times import parse_duration

_EDGES = np.linspace(0, 1, 33) ** 3  # as shares of the window: narrow at first, where most come


def count_delays(labels: Labels, condition: str) -> list[float]:
    """Of the conversions of the rows that meet the condition, whose windows must have closed."""
    window_ms = max(parse_duration(labels.training.conversion_window), 1)
    shares = np.clip(labels.columns(["conversion_delay"], condition)[0].to_numpy() / window_ms, 0, 1)
    return [float(count) for count in np.histogram(shares, _EDGES)[0]]


def pending_share(counts: Sequence[float], ages_ms: Array, window_ms: int) -> Array:
    """The share of conversions that come later than each age."""
    arrived = np.cumsum([0, *np.add(counts, 1 / len(counts))])  # no delay is taken to be impossible
    pending: Array = 1 - np.interp(ages_ms / max(window_ms, 1), _EDGES, arrived / arrived[-1])
    return pending
