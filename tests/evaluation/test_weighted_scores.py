"""Row weights in metrics, thresholds and intervals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics

from heldout_core.evaluation import jackknife
from heldout_core.evaluation.batches import ResamplingBatches
from heldout_core.evaluation.class_tables import compute_per_class_scores
from heldout_core.evaluation.intervals import IntervalEstimator
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.scored_rows import ScoredRows
from heldout_core.evaluation.thresholds import ThresholdRule
from heldout_core.studies.averaging import estimate_mean_over_units

CLASS_COUNTS = [0, 2, 4]
THRESHOLD_RULES = [
    {"best": "f1"},
    {"recall": 0.83},
    {"recall": 1},
    {"precision": 0.71},
    {"costs": {"false_positive": 1, "false_negative": np.pi}},
]


def draw_rows(class_count, row_count=120, seed=0):
    """Return outputs with ties, labels, and weights that depend on the label."""
    generator = np.random.default_rng(seed)
    if class_count:
        labels = generator.integers(class_count, size=row_count)
        logits = 1.5 * np.eye(class_count)[labels] + generator.normal(size=(row_count, class_count))
        outputs = softmax(logits.round(1), axis=1)
    else:
        labels = generator.normal(size=row_count)
        outputs = labels + generator.normal(size=row_count) / 2
    return outputs, labels, generator.lognormal(0, 0.6, row_count) * (1 + 2 * (labels <= 0))


def make_scorer(class_count):
    return Scorer(1 if class_count == 2 else None)


def compute_reference_scores(outputs, labels, weights):
    options = {"sample_weight": weights}
    if outputs.ndim == 1:
        return {
            "loss": metrics.mean_squared_error(labels, outputs, **options),
            "rmse": metrics.root_mean_squared_error(labels, outputs, **options),
            "mae": metrics.mean_absolute_error(labels, outputs, **options),
            "r2": metrics.r2_score(labels, outputs, **options),
        }
    predicted, is_binary = outputs.argmax(axis=1), outputs.shape[1] == 2
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, predicted, average="binary" if is_binary else "macro", **options
    )
    ranking = (labels, outputs[:, 1]) if is_binary else (np.eye(outputs.shape[1])[labels], outputs)
    return {
        "loss": metrics.log_loss(labels, outputs, **options),
        "accuracy": metrics.accuracy_score(labels, predicted, **options),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro", **options),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted, **options),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "roc_auc": metrics.roc_auc_score(*ranking, **options),
        "average_precision": metrics.average_precision_score(*ranking, **options),
        "brier": metrics.brier_score_loss(labels, outputs, **options),
    }


@pytest.mark.parametrize("class_count", CLASS_COUNTS)
@pytest.mark.parametrize("row_count", [120, 9000])
def test_weighted_scores_match_scikit_learn(class_count, row_count):
    outputs, labels, weights = draw_rows(class_count, row_count)
    expected = compute_reference_scores(outputs, labels, weights)
    assert make_scorer(class_count).compute_scores(
        outputs, labels, "test", weights
    ) == pytest.approx({f"test_{name}": value for name, value in expected.items()})


@given(
    class_count=st.sampled_from(CLASS_COUNTS),
    row_count=st.integers(1, 30),
    seed=st.integers(0, 1000),
    scale=st.sampled_from([1e-40, 1, 1e40]),
)
def test_integer_weights_at_any_scale_score_as_repeated_rows(class_count, row_count, seed, scale):
    outputs, labels, weights = draw_rows(class_count, row_count, seed)
    counts, scorer = np.ceil(weights).astype(int), make_scorer(class_count)
    expected = scorer.compute_scores(outputs.repeat(counts, 0), labels.repeat(counts), "test")
    actual = scorer.compute_scores(outputs, labels, "test", counts * scale)
    assert actual == pytest.approx(expected, abs=1e-9)


def test_weighted_per_class_scores_match_scikit_learn():
    outputs, labels, weights = draw_rows(4)
    parts = {"test": ScoredRows(outputs, labels, weights)}
    rows = compute_per_class_scores(parts, Scorer(), [*"abcd"])
    expected = metrics.precision_recall_fscore_support(
        labels, outputs.argmax(axis=1), average=None, sample_weight=weights
    )
    for name, values in zip(["precision", "recall", "f1", "support"], expected, strict=True):
        assert [row[f"test_{name}"] for row in rows] == pytest.approx(values)


@given(
    fields=st.sampled_from(THRESHOLD_RULES),
    seed=st.integers(0, 1000),
    exponent=st.integers(-40, 40),
)
def test_weighted_threshold_equals_that_of_repeated_rows(fields, seed, exponent):
    outputs, labels, weights = draw_rows(2, seed=seed)
    rule, counts = ThresholdRule(**fields), np.ceil(weights).astype(int)
    scores, is_positive = outputs[:, 1], labels == 1
    expected = rule.choose_or_default(scores.repeat(counts), is_positive.repeat(counts))
    assert rule.choose_or_default(scores, is_positive, counts * 2.0**exponent) == expected


@pytest.mark.parametrize("is_weighted_by_class", [False, True])
def test_weighted_jackknife_matches_deleting_each_row(is_weighted_by_class):
    outputs, labels, weights = draw_rows(2)
    if is_weighted_by_class:
        weights = np.where(labels == 0, 30.0, 1)
    batches = ResamplingBatches(np.arange(len(labels)), False, weights / weights.mean())
    deltas = jackknife.jackknife_losses(outputs, labels, batches)
    deltas |= jackknife.jackknife_ranking(outputs[:, 1], labels == 1, batches)
    scores = Scorer(1).compute_scores(outputs, labels, "test", weights)
    deleted_scores = [
        Scorer(1).compute_scores(outputs[is_kept], labels[is_kept], "test", weights[is_kept])
        for is_kept in batches.batch_of_row != np.arange(len(batches))[:, None]
    ]
    for metric, actual in deltas.items():
        expected = [scores[f"test_{metric}"] - row[f"test_{metric}"] for row in deleted_scores]
        is_approximate = metric == "average_precision" and not is_weighted_by_class
        tolerance = 0.15 * np.abs(expected).max() if is_approximate else 1e-12
        assert actual == pytest.approx(expected, abs=tolerance)


def test_integer_weights_give_the_intervals_of_repeated_rows_in_groups():
    outputs, labels, weights = draw_rows(0)
    counts = np.ceil(weights).astype(int)
    groups = np.arange(len(labels)).repeat(counts)
    expected = IntervalEstimator(labels[groups], groups).estimate_intervals(
        outputs[groups], Scorer()
    )
    estimator = IntervalEstimator(labels, None, weights=counts * 1.0)
    for metric, interval in estimator.estimate_intervals(outputs, Scorer()).items():
        assert interval == pytest.approx(expected[metric])


def test_standard_error_of_a_weighted_mean_matches_its_sampling_distribution():
    samples = (draw_rows(0, seed=seed) for seed in range(400))
    estimates = [
        estimate_mean_over_units(values, np.arange(len(values)), weights)
        for _, values, weights in samples
    ]
    expected = np.std([estimate.mean for estimate in estimates])
    actual = np.mean([estimate.standard_error for estimate in estimates])
    assert actual == pytest.approx(expected, rel=0.1)


@settings(max_examples=8)
@given(class_count=st.sampled_from(CLASS_COUNTS), scale=st.sampled_from([1e-40, 3, 1e40]))
def test_intervals_do_not_depend_on_the_scale_of_weights(class_count, scale):
    (outputs, labels, weights), scorer = draw_rows(class_count), make_scorer(class_count)
    for reference, scaled in (weights, weights * scale), (None, np.full(len(labels), scale)):
        expected, actual = (
            IntervalEstimator(labels, None, weights=row_weights).estimate_intervals(outputs, scorer)
            for row_weights in (reference, scaled)
        )
        assert np.array([*map(actual.get, expected)]) == pytest.approx(
            np.array([*expected.values()]), rel=1e-4
        )


@pytest.mark.parametrize("class_count", [0, 2])
def test_weighted_intervals_cover_the_population_scores(class_count):
    scorer, sample_count = make_scorer(class_count), 100
    outputs, labels, weights = draw_rows(class_count, 200_000, seed=sample_count)
    population_scores = scorer.compute_scores(outputs, labels, "test", weights)
    is_covered = []
    for seed in range(sample_count):
        outputs, labels, weights = draw_rows(class_count, 200, seed)
        intervals = IntervalEstimator(labels, None, weights=weights).estimate_intervals(
            outputs, scorer
        )
        is_covered.append(
            [
                low <= population_scores[f"test_{name}"] <= high
                for name, (low, high) in intervals.items()
            ]
        )
    assert np.mean(is_covered, axis=0).min() >= 0.89
    assert np.mean(is_covered) < 0.99


def test_notes_count_effective_rows():
    labels, weights = np.arange(400) % 2, np.where(np.arange(400) < 10, 1000.0, 1)
    notes = " ".join(IntervalEstimator(labels, None, weights=weights).list_notes(1))
    assert "400 test rows of positive weight are about as informative as 11 of" in notes
    assert "With 5 effective positive test rows" in notes
