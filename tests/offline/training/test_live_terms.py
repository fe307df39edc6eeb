"""The fit of live terms, on made-up clicks whose causes are known."""

import math
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

from adloom.models.live import live_bias
from adloom.models.training.live_terms import Choices, fit_live_terms
from adloom.offline.training.live_terms import click_directions

CLICKS, ADS = 3000, 20


def chosen(score=1.0, bias=1.0, **slopes):
    """Clicks drawn by a softmax with these weights, over features that run from 0 to 1."""
    torch.manual_seed(0)
    scores, biases = torch.randn(2, CLICKS, ADS)
    values = {name: torch.rand(CLICKS, ADS) for name in slopes}
    logits = score * scores + bias * biases + sum(slopes[name] * values[name] for name in slopes)
    order = (torch.multinomial(logits.softmax(1), 1) + torch.arange(ADS)) % ADS
    values = {name: each.gather(1, order) for name, each in values.items()}
    return Choices(scores.gather(1, order), biases.gather(1, order), torch.zeros(CLICKS, ADS), values)


def rises(fit):
    return {term.feature: term.heights[-1] for term in fit.terms}


def test_the_fit_finds_the_weights_that_drew_the_clicks():
    fit = fit_live_terms(chosen(bias=0.5, up=1, down=-0.7), {"up": 1, "down": -1}, 8)
    assert fit.scales == pytest.approx((1, 0.5), abs=0.07)
    assert rises(fit) == pytest.approx({"up": 1, "down": -0.7}, abs=0.3)


def test_a_term_never_runs_against_its_direction():
    choices = chosen(rate=-1.5)
    bound, (free,) = (fit_live_terms(choices, {"rate": each}, 8).terms for each in (1, 0))
    assert all(min(np.diff(term.heights)) >= 0 and term.heights[-1] < 0.1 for term in bound)
    assert free.heights[-1] == pytest.approx(-1.5, abs=0.3)


def test_noisy_towers_keep_their_weight():
    fit = fit_live_terms(chosen(score=0.2, heat=1), {"heat": 1}, 8)
    assert fit.scales[0] == 1 and rises(fit)["heat"] < 1.8


def test_a_steep_term_shrinks_the_whole_score_so_that_bids_still_count():
    choices = chosen(heat=6)
    fit = fit_live_terms(choices, {"heat": 1}, 8)
    assert rises(fit)["heat"] == pytest.approx(math.log(10), abs=0.01)
    assert np.array(fit.scales) / rises(fit)["heat"] == pytest.approx(1 / 6, rel=0.25)
    live = torch.from_numpy(live_bias(fit.terms, [choices.values["heat"].numpy()]))
    after = fit.scales[0] * choices.scores + fit.scales[1] * choices.biases + live
    moved = after / fit.scales[0] + fit.shift - choices.scores - choices.biases
    assert abs(moved[:, 0].mean()) < 1e-4


def test_a_sharper_fit_keeps_the_bias_in_proportion():
    fit = fit_live_terms(chosen(score=2, bias=2, heat=2), {"heat": 1}, 8)
    assert (*fit.scales, rises(fit)["heat"]) == pytest.approx((1, 1, 1), abs=0.2)


def test_a_null_that_is_never_clicked_is_no_worse_than_the_lowest_value():
    choices = chosen(rate=0.5)
    choices.values["rate"][:, -6:] = math.nan
    (term,) = fit_live_terms(choices, {"rate": 1}, 8).terms
    assert term.missing == min(term.heights)


def test_only_the_best_features_with_a_direction_get_terms():
    choices = chosen(weak=0.3, strong=2, shown=4)
    assert [*rises(fit_live_terms(choices, {"weak": 1, "strong": 1}, 1))] == ["strong"]
    assert fit_live_terms(choices, {}, 8) == ((1, 1), (), 0)


def test_a_feature_has_a_direction_only_if_the_click_rate_moves_with_it():
    random = np.random.default_rng(0)
    up, down, noise = random.random((3, 4000))
    columns = {
        "up": pa.array((up * 2**60).astype(np.int64), mask=noise < 0.3),
        "down": down,
        "noise": noise,
        "level": np.ones(4000),
        "null": pa.nulls(4000, pa.float64()),
    }
    graphs = [SimpleNamespace(name=name) for name in columns]
    labels = {"shown": np.ones(4000, bool), "clicked": random.random(4000) < 0.3 + 0.2 * (up - down)}
    table = pa.table({f"feature__{name}": column for name, column in columns.items()} | labels)
    assert click_directions(graphs, [table[:1000], table[:0], table[1000:]]) == {"up": 1, "down": -1}
    assert click_directions(graphs, [table.filter(table["clicked"])]) == dict.fromkeys(columns, 0)
