import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adloom.models.training.metrics import auc, calibrate, ranking_metrics


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 5), min_size=1))
def test_auc_is_the_share_of_pairs_in_order(positives, negatives):
    expected = np.mean([(p > n) + (p == n) / 2 for p in positives for n in negatives])
    labels = np.array([True] * len(positives) + [False] * len(negatives))
    assert auc(np.array(positives + negatives), labels) == pytest.approx(expected)


def test_metrics_by_hand():
    metrics = ranking_metrics(np.array([0.8, 0.4]), np.array([1, 0]))
    assert metrics.auc == 1
    assert metrics.normalized_entropy == pytest.approx(math.log(0.8 * 0.6) / math.log(0.25))
    assert metrics.calibration == pytest.approx(1.2)


def test_one_outcome_alone_has_no_metrics():
    assert ranking_metrics(np.array([0.5, 0.1]), np.array([0, 0])).auc is None


def test_calibration_undoes_a_scale_and_a_shift():
    random = np.random.default_rng(0)
    truth = random.normal(-3, 1, 100_000)
    labels = random.random(len(truth)) < 1 / (1 + np.exp(-truth))
    fitted = calibrate(2 * truth + 8, labels)
    assert (fitted.scale, fitted.shift) == pytest.approx((0.5, -4), rel=0.05)


def test_calibration_stays_finite_on_few_or_separable_labels():
    assert calibrate(np.empty(0), np.empty(0)).scale == 1
    assert 1 < calibrate(np.array([-1.0, 1.0]), np.array([0, 1])).scale < 2


@pytest.mark.parametrize("extreme", [100, 1000])
def test_calibration_is_found_despite_a_few_extreme_logits(extreme):
    random = np.random.default_rng(0)
    logits = random.normal(-2.2, 1, 20_000)
    labels = random.random(len(logits)) < 1 / (1 + np.exp(-logits))
    logits[:200] += extreme * random.normal(size=200)
    fitted = calibrate(logits, labels)
    predicted = 0.5 + 0.5 * np.tanh((logits * fitted.scale + fitted.shift) / 2)
    assert predicted.mean() == pytest.approx(labels.mean(), rel=0.01)
