"""The feature language. Importing it loads neither Numba nor torch."""

from adloom.operators.features.aggregates import events
from adloom.operators.features.definition import feature
from adloom.operators.features.expressions import (
    ad,
    candidate,
    context,
    cross,
    event,
    hour,
    log1p,
    overlap,
    query,
    user,
    weekday,
    when,
)

__all__ = [
    "ad",
    "candidate",
    "context",
    "cross",
    "event",
    "events",
    "feature",
    "hour",
    "log1p",
    "overlap",
    "query",
    "user",
    "weekday",
    "when",
]
