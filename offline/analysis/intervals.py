"""Intervals in which the user is the unit, since users are what was drawn and their requests are alike."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from msgspec import Struct

# Each figure is a ratio of two sums over an arm's users.
RATIOS = {
    "click_rate": ("clicks", "impressions"),
    "conversions_per_request": ("conversions", "requests"),
    "revenue_micros_per_request": ("revenue_micros", "requests"),
}
LEVEL = 0.05
# With fewer users who have an outcome expected in an arm, its mean is too far from normal for a verdict.
LEAST_OUTCOMES = 10
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)

# A column for each sum, with a row for each user.
Users = Mapping[str, np.ndarray]


class Estimate(NamedTuple):
    value: float
    variance: float  # NaN with one user

    def interval(self) -> tuple[float, float] | tuple[None, None]:
        margin = _Z * math.sqrt(self.variance)
        return (None, None) if math.isnan(margin) else (self.value - margin, self.value + margin)


class Difference(Struct):
    """Treatment minus control, with its 95% interval.

    `significant` allows for all of a report's figures: with no true difference, at most about one report in
    twenty has any that is.
    """

    control: float | None
    treatment: float | None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    too_few: bool = True  # users with this outcome, for a verdict
    significant: bool = False


def ratio(above: np.ndarray, below: np.ndarray) -> Estimate | None:
    """The ratio of the sums, with its variance by the delta method."""
    if not (total := float(below.sum())):
        return None
    value, users = float(above.sum()) / total, np.count_nonzero(below)
    residuals = above - value * below
    variance = float(residuals @ residuals) / total**2 * users / (users - 1) if users > 1 else math.nan
    return Estimate(value, variance)


def differences(control: Users, treatment: Users) -> dict[str, Difference]:
    return {name: _difference(control, treatment, *sums) for name, sums in RATIOS.items()}


def split_p_value(control: int, treatment: int, share: float) -> float:
    """The chance of a split of users at least this far from the share, by the likelihood ratio."""
    expected = (1 - share) * (control + treatment), share * (control + treatment)
    terms = (
        found * math.log(found / wanted) if wanted else math.inf
        for found, wanted in zip((control, treatment), expected, strict=True)
        if found
    )
    return math.erfc(math.sqrt(max(sum(terms), 0)))


def _difference(control: Users, treatment: Users, above: str, below: str) -> Difference:
    old, new = (ratio(arm[above], arm[below]) for arm in (control, treatment))
    if old is None or new is None:
        return Difference(old.value if old else None, new.value if new else None)
    change = Estimate(new.value - old.value, old.variance + new.variance)
    found = Difference(old.value, new.value, change.value, *change.interval())
    if found.low is None:
        return found
    z = abs(change.value) / math.sqrt(change.variance) if change.variance else math.inf if change.value else 0
    found.p_value = math.erfc(z / math.sqrt(2))
    sizes = len(control[above]), len(treatment[above])
    outcomes = np.count_nonzero(control[above]) + np.count_nonzero(treatment[above])
    found.too_few = bool(outcomes * min(sizes) / sum(sizes) < LEAST_OUTCOMES)
    found.significant = not found.too_few and found.p_value < LEVEL / len(RATIOS)  # Bonferroni's
    return found
