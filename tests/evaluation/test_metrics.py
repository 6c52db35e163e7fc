import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference

from heldout_core.evaluation.metrics import Scorer, compute_class_scores, compute_margins
from heldout_core.evaluation.row_statistics import compute_confusion_matrix


def build_score_row(scores):
    return {f"x_{name}": None if np.isnan(value) else value for name, value in scores.items()}


@settings(max_examples=100)
@given(
    row_count=st.integers(1, 40),
    class_count=st.integers(2, 6),
    seed=st.integers(0, 1000),
    positive=st.sampled_from([None, 0, 1]),
    threshold=st.sampled_from([None, 0.25, 0.6]),
)
def test_class_scores_match_scikit_learn_with_ties_zeros_and_absent_classes(
    row_count, class_count, seed, positive, threshold
):
    generator = np.random.default_rng(seed)
    probabilities = generator.multinomial(4, np.ones(class_count) / class_count, row_count) / 4
    labels = generator.integers(class_count, size=row_count)
    predicted = probabilities.argmax(axis=1)
    if threshold := threshold if class_count == 2 and positive is not None else None:
        predicted = np.where(probabilities[:, positive] >= threshold, positive, 1 - positive)
    all_classes = list(range(class_count))
    scored_classes = all_classes if positive is None else [positive]
    with warnings.catch_warnings(action="ignore"):
        expected_by_class = reference.precision_recall_fscore_support(
            labels, predicted, labels=all_classes, zero_division=np.nan
        )
        ranking_inputs = [(labels == k, probabilities[:, k]) for k in scored_classes if k in labels]
        expected = {
            "loss": reference.log_loss(labels, probabilities, labels=all_classes),
            "accuracy": np.mean(labels == predicted),
            "macro_f1": reference.f1_score(labels, predicted, average="macro"),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted),
            "precision": np.nanmean(expected_by_class[0][scored_classes]),
            "recall": np.nanmean(expected_by_class[1][scored_classes]),
            "f1": np.nanmean(expected_by_class[2][scored_classes]),
            "roc_auc": np.nanmean([reference.roc_auc_score(*pair) for pair in ranking_inputs]),
            "average_precision": np.mean(
                [reference.average_precision_score(*pair) for pair in ranking_inputs]
            ),
            "brier": reference.brier_score_loss(labels, probabilities, labels=all_classes),
        }
    actual = Scorer(positive, threshold).compute_scores(probabilities, labels, "x")
    assert actual == pytest.approx(build_score_row(expected))
    class_scores = compute_class_scores(
        *compute_margins(compute_confusion_matrix(labels, predicted, class_count))
    )
    for actual_values, expected_values in zip(
        class_scores.values(), expected_by_class[:3], strict=True
    ):
        assert actual_values == pytest.approx(expected_values, nan_ok=True)


@given(
    row_count=st.integers(1, 30), seed=st.integers(0, 1000), scale=st.sampled_from([1e-3, 1, 1e6])
)
def test_regression_scores_match_scikit_learn(row_count, seed, scale):
    labels, values = np.random.default_rng(seed).integers(3, size=(2, row_count)) * float(scale)
    expected = {
        "loss": reference.mean_squared_error(labels, values),
        "rmse": reference.root_mean_squared_error(labels, values),
        "mae": reference.mean_absolute_error(labels, values),
        "r2": reference.r2_score(labels, values) if len(set(labels)) > 1 else np.nan,
    }
    assert Scorer().compute_scores(values, labels, "x") == pytest.approx(build_score_row(expected))
