"""How often a report finds a difference between two arms that have none."""

from collections import Counter
from pathlib import Path
from statistics import NormalDist

import numpy as np

from adloom.offline.analysis.intervals import RATIOS, Users, differences, split_p_value
from adloom.operators.variants import Treatment

EXPERIMENTS, USERS, SHARE, SLOTS = 500, 10_000, 0.1, 3


def false_positives(root: Path, seed: int) -> dict[str, float]:
    """Shares of the experiments. Each has its own name and traffic, and needs no files under `root`.

    `false_positives` are those whose report has any significant figure. Each `*_interval` is how often that
    95% interval left out 0, and the naive one takes requests for independent.
    """
    rng, found = np.random.default_rng(seed), Counter[str]()
    ids = [f"user-{number}" for number in range(USERS)]
    for number in range(EXPERIMENTS):
        treated = np.array(list(map(Treatment(f"nothing-{seed}-{number}", SHARE).takes, ids)))
        users = _traffic(rng)
        control, treatment = (
            {name: sums[rows] for name, sums in users.items()} for rows in (~treated, treated)
        )
        changes = differences(control, treatment)
        found["false_positives"] += any(change.significant for change in changes.values())
        for name in RATIOS:
            found[f"{name}_interval"] += not changes[name].low <= 0 <= changes[name].high
        found["naive_click_rate_interval"] += _naive_differs(control, treatment)
        found["split_warnings"] += split_p_value(int((~treated).sum()), int(treated.sum()), SHARE) < 0.001
    return {name: count / EXPERIMENTS for name, count in found.items()}


def _traffic(rng: np.random.Generator) -> Users:
    """The busiest tenth of the users make half of the requests. Click rates run from 0.5% to 12%."""
    requests = np.ceil(rng.lognormal(1.5, 1.3, USERS)).astype(np.int64)
    # How many of each user's requests had no click, one, and so on.
    rates = rng.beta(1.5, 28.5, USERS)[:, None]
    each = np.arange(SLOTS + 1)
    chances = np.array([1, 3, 3, 1]) * rates**each * (1 - rates) ** (SLOTS - each)
    by_clicks = rng.multinomial(requests, chances)
    clicks = by_clicks @ each
    return {
        "requests": requests,
        "impressions": SLOTS * requests,
        "clicks": clicks,
        "squared_clicks": by_clicks @ each**2,
        "conversions": rng.binomial(clicks, rng.beta(2, 18, USERS)),
        "revenue_micros": rng.gamma(2 * clicks, 200_000 * rng.lognormal(0, 0.3, USERS)),
    }


def _naive_differs(control: Users, treatment: Users) -> bool:
    means, variance = [], 0.0
    for arm in (control, treatment):
        requests = arm["requests"].sum()
        means.append(arm["clicks"].sum() / requests)
        variance += (arm["squared_clicks"].sum() / requests - means[-1] ** 2) / requests
    return bool(abs(means[1] - means[0]) > NormalDist().inv_cdf(0.975) * variance**0.5)
