import math

import numpy as np
import pytest

from adloom.offline.analysis.intervals import differences, ratio, split_p_value


def test_the_delta_method_agrees_with_resampling_users():
    rng = np.random.default_rng(0)
    shown = rng.geometric(0.05, 2000)
    clicks = rng.binomial(shown, rng.beta(1, 10, 2000))
    drawn = rng.integers(2000, size=(2000, 2000))
    resampled = clicks[drawn].sum(1) / shown[drawn].sum(1)
    assert ratio(clicks, shown) == pytest.approx((clicks.sum() / shown.sum(), resampled.var()), rel=0.1)


def test_the_split_is_judged_about_as_the_binomial_would():
    exact = sum(math.comb(1000, k) for k in range(1001) if abs(k - 500) >= 50) / 2**1000
    assert split_p_value(550, 450, 0.5) == pytest.approx(exact, rel=0.15)
    assert (split_p_value(0, 0, 0.1), split_p_value(0, 9, 1), split_p_value(1, 9, 1)) == (1, 1, 0)


def test_an_outcome_that_a_small_arm_could_lack_by_chance_gets_no_verdict():
    def arm(users, converting):
        sums = dict.fromkeys(["requests", "impressions", "clicks", "revenue_micros"], np.ones(users))
        return sums | {"conversions": (np.arange(users) < converting).astype(float)}

    rare, common = (differences(arm(9900, n), arm(100, 0))["conversions_per_request"] for n in (50, 2000))
    assert rare.high < 0 and rare.too_few and not rare.significant
    assert common.significant
    assert differences(arm(5, 1), arm(1, 1))["click_rate"].low is None
    assert differences(arm(5, 1), arm(0, 0))["click_rate"].treatment is None
