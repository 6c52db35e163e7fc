"""Ranks and ties, against the paired t interval and against the rate of false separations."""

import numpy as np
import pytest
from scipy import stats

from heldout_core.evaluation.intervals import IntervalEstimator
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.ranking import rank_models


def rank_outputs(outputs, labels, metric="mae"):
    models = {name: (values, Scorer()) for name, values in outputs.items()}
    return rank_models(models, labels, metric, IntervalEstimator(labels, None))


def test_paired_difference_separates_models_whose_own_intervals_overlap():
    generator = np.random.default_rng(0)
    labels, errors, other_errors = generator.normal(size=(3, 400))
    other_errors *= 1.05 * abs(errors).mean() / abs(other_errors).mean()
    outputs = {"scaled": labels + 1.03 * errors, "best": labels + errors}
    standings = rank_outputs(outputs | {"other": labels + other_errors}, labels)
    best, scaled, other = (standings[name] for name in ("best", "scaled", "other"))
    assert scaled.score_low < best.score < scaled.score < best.score_high
    assert (best.rank, scaled.rank, best.tied_with) == (1, 2, ["other"])
    expected = stats.ttest_rel(abs(other_errors), abs(errors)).confidence_interval(0.975)
    assert [other.difference_low, other.difference_high] == pytest.approx([*expected], abs=0.003)


def test_equal_models_rarely_lose_the_first_rank():
    generator, ranks = np.random.default_rng(1), []
    for _ in range(25):
        labels = generator.normal(size=150)
        outputs = {str(index): labels + generator.normal(size=150) for index in range(10)}
        ranks += [standing.rank for standing in rank_outputs(outputs, labels).values()]
    assert np.mean(np.array(ranks) > 1) <= 0.04


def test_higher_is_better_and_undefined_scores_are_left_out():
    labels = np.arange(200) % 2
    perfect, constant = np.eye(2)[labels], np.tile([0.9, 0.1], (200, 1))
    models = {"constant": (constant, Scorer(1)), "perfect": (perfect, Scorer(1))}
    estimator = IntervalEstimator(labels, None)
    standings = rank_models(models, labels, "accuracy", estimator)
    assert [(name, item.rank) for name, item in standings.items()] == [
        ("perfect", 1),
        ("constant", 2),
    ]
    assert list(rank_models(models, labels, "precision", estimator)) == ["perfect"]
