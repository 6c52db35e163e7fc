"""Conformal quantiles, against order statistics and simulated coverage."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout_core.errors import InvalidInput
from heldout_core.evaluation.conformal import (
    STORED_SCORE_COUNT,
    ScoreQuantiles,
    compute_class_nonconformity,
)


@given(st.integers(1, STORED_SCORE_COUNT), st.integers(1, 99))
def test_quantile_is_the_conformal_order_statistic(row_count, percent):
    scores = np.random.default_rng(row_count).exponential(size=row_count)
    quantiles, rank = ScoreQuantiles.fit(scores, None), math.ceil((row_count + 1) * percent / 100)
    if rank > row_count:
        with pytest.raises(InvalidInput, match="requires at least"):
            quantiles.get_quantile(percent / 100)
    else:
        assert quantiles.get_quantile(percent / 100) == np.sort(scores)[rank - 1]


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.999])
def test_stored_scores_are_bounded_and_round_the_quantile_up(coverage):
    row_count = 100_000
    quantiles = ScoreQuantiles.fit(np.arange(1.0, row_count + 1), None)
    excess = quantiles.get_quantile(coverage) - math.ceil((row_count + 1) * coverage)
    assert len(quantiles.scores) <= 2 * STORED_SCORE_COUNT
    assert 0 <= excess <= row_count / (STORED_SCORE_COUNT - 1)


def test_weighted_quantile_covers_that_fraction_of_the_weight():
    rng = np.random.default_rng(0)
    weights = rng.choice([1.0, 20.0], size=(2, 5000))
    scores = rng.exponential(weights)
    quantile = ScoreQuantiles.fit(scores[0], weights[0]).get_quantile(0.9)
    assert np.average(scores[1] <= quantile, weights=weights[1]) == pytest.approx(0.9, abs=0.02)


def test_predicted_and_likeliest_classes_have_score_zero():
    scores = compute_class_nonconformity(np.array([[0.5, 0.3, 0.2]]), np.array([1]))
    assert scores.tolist() == [[0, 0, 0.8]]
