import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from heldout_core.errors import InvalidInput
from heldout_core.evaluation.thresholds import ThresholdRule


@settings(max_examples=60)
@given(
    row_count=st.integers(1, 30),
    seed=st.integers(0, 1000),
    target_value=st.sampled_from([0.2, 0.5, 0.9, 1]),
)
def test_each_rule_matches_exhaustive_threshold_search(row_count, seed, target_value):
    generator = np.random.default_rng(seed)
    scores = generator.integers(8, size=row_count) / 8
    is_positive = (generator.random(row_count) < scores) | (np.arange(row_count) == 0)

    def count_outcomes(threshold):
        return confusion_matrix(is_positive, scores >= threshold, labels=[False, True]).ravel()[1:]

    def count_rule_outcomes(**rule):
        return count_outcomes(ThresholdRule(**rule).choose_threshold(scores, is_positive))

    fp, fn, tp = np.transpose([count_outcomes(threshold) for threshold in np.arange(9) / 8])
    false_positives, false_negatives, true_positives = count_rule_outcomes(best="f1")
    assert (
        true_positives / (2 * true_positives + false_positives + false_negatives)
        == (tp / (2 * tp + fp + fn)).max()
    )
    false_positives, false_negatives, _ = count_rule_outcomes(
        costs={"false_positive": target_value, "false_negative": 0.6}
    )
    assert target_value * false_positives + 0.6 * false_negatives == pytest.approx(
        (target_value * fp + 0.6 * fn).min()
    )
    false_positives, _, true_positives = count_rule_outcomes(recall=target_value)
    assert true_positives / is_positive.sum() >= target_value
    assert false_positives == fp[tp / is_positive.sum() >= target_value].min()
    if (is_precise := tp / np.maximum(tp + fp, 1) >= target_value).any():
        false_positives, _, true_positives = count_rule_outcomes(precision=target_value)
        assert (
            true_positives / (true_positives + false_positives) >= target_value,
            true_positives,
        ) == (True, tp[is_precise].max())
    else:
        with pytest.raises(InvalidInput, match="at most"):
            count_rule_outcomes(precision=target_value)
