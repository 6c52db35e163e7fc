"""Ranges and sets of an exported model, on new rows."""

from operator import contains

import numpy as np
import pandas as pd
import pytest

from heldout_core.data.feature_schema import Feature, FeatureSchema
from heldout_core.data.rows import UnsealedRows
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import Scorer
from heldout_core.fitting.predictions import Predictions
from heldout_core.serving.calibration import Calibration
from tests import support

LARGE_VALIDATION = {"validation": 0.5, "test": 0.1}


def make_noisy_frame(row_count, seed=0):
    """The noise is five times as large where `b` is above 0.5, and `b` does not move the mean."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=row_count), "b": rng.uniform(size=row_count)})
    return frame.assign(label=5 * frame.a + rng.normal(scale=np.where(frame.b > 0.5, 5, 1)))


def approximate_coverage(coverage):
    """Allow three standard errors of 1,500 calibration rows and 3,000 new rows."""
    return pytest.approx(
        coverage, abs=3 * np.sqrt(coverage * (1 - coverage) * (1 / 1500 + 1 / 3000))
    )


def find_covered_rows(table, labels):
    return labels.between(table.prediction_low, table.prediction_high)


def test_ranges_widen_with_the_noise_and_reach_any_coverage(train_model):
    model = train_model(make_noisy_frame(3000), split=LARGE_VALIDATION)
    rows = make_noisy_frame(5000, seed=1)
    for coverage in 0.5, 0.99, 0.9:
        table = model.predict(rows, coverage=coverage)
        assert find_covered_rows(table, rows.label).mean() == approximate_coverage(coverage)
    is_noisy = rows.b > 0.5
    widths = (table.prediction_high - table.prediction_low).groupby(is_noisy).mean()
    assert widths[True] > 3 * widths[False]
    assert find_covered_rows(table, rows.label).groupby(is_noisy).mean().min() > 0.84
    assert table.prediction.tolist() == model.predict(rows).tolist()


def test_sets_reach_the_coverage_and_contain_the_prediction(train_model):
    frame = support.make_classification_frame(6000)
    model, rows = train_model(frame[:3000], split=LARGE_VALIDATION), frame[3000:]
    table = model.predict_table(rows, coverage=0.9)
    is_covered = list(map(contains, table.prediction_set, rows.label, strict=True))
    assert np.mean(is_covered) == approximate_coverage(0.9)
    assert all(map(contains, table.prediction_set, table.prediction, strict=True))


def test_coverage_is_weighted_by_the_row_weights(train_model):
    frame, rows = (
        make_noisy_frame(4000, seed).assign(w=lambda frame: np.where(frame.b > 0.5, 9, 1))
        for seed in (0, 1)
    )
    model = train_model(frame, weight="w", features=["a"], split=LARGE_VALIDATION)
    is_covered = find_covered_rows(model.predict(rows, coverage=0.9), rows.label)
    assert np.average(is_covered, weights=rows.w) == pytest.approx(0.9, abs=0.025)


def test_test_rows_affect_neither_ranges_nor_warnings(train_model):
    frame = make_noisy_frame(500).assign(part=["train", "train", "validation", "test"] * 125)
    changed = frame.copy()
    changed.loc[frame.part == "test", ["a", "label"]] *= 1000
    tables = []
    for training_frame in frame, changed:
        model = train_model(training_frame, split={"column": "part"})
        with pytest.warns(UserWarning, match="'a' is far out of range"):
            tables.append(model.predict(frame[:5].assign(a=[0, 0, 0, 0, 100]), coverage=0.9))
    pd.testing.assert_frame_equal(*tables)


def test_unsupported_coverage_is_refused(train_model):
    frame = make_noisy_frame(60)
    model = train_model(frame)
    assert len(model.predict(frame, coverage=0.9)) == 60
    with pytest.raises(InvalidInput, match=r"at least 19 held-out rows.* at most coverage=0\.9\."):
        model.predict(frame, coverage=0.95)
    for coverage in 0, 1, 90, np.nan, "0.9":
        with pytest.raises(InvalidInput, match="above 0 and below 1"):
            model.predict(frame, coverage=coverage)


@pytest.mark.parametrize(
    ("split", "message"), [({"time": "key"}, "ordered in time"), ({"group": "key"}, "groups")]
)
def test_order_and_groups_give_a_warning(train_model, split, message):
    frame = make_noisy_frame(600).assign(key=np.arange(600) // 10)
    model = train_model(frame, split=split)
    assert len(model.predict(frame)) == 600
    with pytest.warns(UserWarning, match=message):
        model.predict(frame, coverage=0.9)


@pytest.mark.parametrize("scale", [0, 1e-60, 1, 1e60])
@pytest.mark.parametrize("cell", [np.nan, 1.0])
def test_uninformative_columns_give_ranges_of_one_width(scale, cell):
    labels = np.arange(99) * float(scale)
    schema = FeatureSchema(target="label", classes=[], features=[Feature(name="a")])
    rows = UnsealedRows(schema, np.full((99, 1), cell), labels, 0)
    calibration = Calibration.fit(Predictions(rows, np.arange(99), np.zeros(99)), Scorer())
    low, high = calibration.predict_ranges(rows.values[:1], np.zeros(1), 0.9)
    assert (low[0], high[0]) == (0, labels[89])
