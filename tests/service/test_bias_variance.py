import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from heldout_core.data.sampling import RowSplitter
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.studies.teaching.decomposition import compute_errors, decompose_error
from tests.support import make_classification_frame, prepare_frame

LEAST_SQUARES = {"family": "linear", "penalty": "none"}


def run_bias_variance_study(api, dataset, run_fields=None, **fields):
    spec = {"dataset": dataset, "studies": [{"kind": "bias_variance", **fields}]} | (
        run_fields or {}
    )
    path, results = api.run(spec)
    return path, results["studies"]["bias_variance"]


def assert_components_sum_to_loss(row):
    component_sum = row["bias2"] + row["variance"] + (row["noise"] or 0)
    assert row["expected_loss"] == pytest.approx(component_sum, rel=1e-12)
    assert row["variance"] == pytest.approx(row["variance_data"] + row["variance_seed"], rel=1e-12)


def test_least_squares_decomposition_matches_closed_form(api):
    _, result = run_bias_variance_study(
        api, "synthetic-linear", model=LEAST_SQUARES, train_size=40, repeats=300
    )
    [row], n, p, noise = result["rows"], 40, 10, 0.25
    # For normal features and a free intercept, from the mean of the inverse Wishart distribution.
    variance = noise * (1 / n + (1 + 1 / n) * p / (n - p - 2))
    assert row["variance_low"] < variance < row["variance_high"]
    assert row["variance"] == pytest.approx(variance, rel=0.08)
    assert row["bias2"] == pytest.approx(0, abs=1e-3)
    assert (row["noise"], row["variance_seed"]) == (noise, 0)
    assert row["validation_loss"] == pytest.approx(noise + variance, rel=0.15)
    assert not result["summary"]["bias_includes_noise"]
    assert_components_sum_to_loss(row)


def test_linear_fit_to_sine_has_analytic_bias(api):
    path, result = run_bias_variance_study(
        api, "synthetic-sine", model=LEAST_SQUARES, grid={"degree": [1, 3, 8]}
    )
    linear, cubic, degree_8 = result["rows"]
    assert linear["bias2"] == pytest.approx(1 / 2 - 3 / np.pi**2, rel=0.05)
    assert degree_8["variance"] > 2 * cubic["variance"]
    assert result["summary"]["best"] == cubic
    for plot in "parts", "curves":
        assert api.get(f"{path}/artifacts/bias_variance.{plot}.png").status_code == 200


def test_random_labels_have_bernoulli_noise_and_mlp_has_seed_variance(api):
    model = {"family": "mlp", "hidden": [8], "epochs": 3}
    [row] = run_bias_variance_study(api, "synthetic-noise", model=model, repeats=4)[1]["rows"]
    assert (row["noise"], row["fits"]) == (0.25, 8)
    assert row["variance_seed"] > 0
    assert_components_sum_to_loss(row)


def test_bootstrap_decomposition_matches_scikit_learn(api):
    frame = make_classification_frame(400)
    _, result = run_bias_variance_study(api, api.upload(frame), {"target": "label"}, repeats=150)
    [row], partitions = result["rows"], prepare_frame(frame).unsealed
    model = make_pipeline(StandardScaler(), LogisticRegression())
    bootstrap_samples = np.random.default_rng(0).integers(
        partitions.train_row_count, size=(150, partitions.train_row_count)
    )
    validation_features = partitions.values[partitions.validation]
    probabilities = np.array(
        [
            model.fit(partitions.values[indices], partitions.labels[indices]).predict_proba(
                validation_features
            )
            for indices in bootstrap_samples
        ]
    )
    one_hot_labels = np.eye(3)[partitions.labels[partitions.validation]]
    assert row["variance"] == pytest.approx(probabilities.var(axis=0).sum(axis=1).mean(), rel=0.15)
    assert row["bias2"] == pytest.approx(
        np.square(probabilities.mean(0) - one_hot_labels).sum(1).mean(), rel=0.03
    )
    assert row["expected_loss"] == pytest.approx(row["validation_brier"])
    assert row["noise"] is None
    assert "includes the noise" in result["summary"]["text"]
    assert_components_sum_to_loss(row)


def test_synthetic_dataset_with_excluded_feature_uses_bootstrap(api):
    _, result = run_bias_variance_study(api, "synthetic-linear", {"exclude": ["x1"]}, repeats=2)
    assert result["summary"]["resampling"] == "bootstrap"


def test_decomposition_is_unbiased_with_three_repeats_and_two_seeds():
    generator, row_count = np.random.default_rng(0), 200_000
    data_effects, seed_effects = (
        generator.normal(0, 2, (3, 1, row_count, 1)),
        generator.normal(0, 3, (3, 2, row_count, 1)),
    )
    row = decompose_error(
        [compute_errors(1 + data_effects + seed_effects, np.zeros((row_count, 1)))],
        np.arange(row_count),
        None,
    )
    actual = row.bias2, row.variance_data, row.variance_seed
    assert actual == pytest.approx((1, 4, 9), abs=0.08)


@pytest.mark.parametrize("unit_kind", ["groups", "times"])
def test_bootstrap_samples_whole_groups_or_time_blocks(unit_kind):
    unit_ids = np.random.default_rng(0).permutation(240) // (1 if unit_kind == "times" else 7)
    splitter = RowSplitter(np.zeros(240, dtype=int), **{unit_kind: unit_ids})
    indices = splitter.draw_bootstrap(240, seed=1)
    counts_by_unit = pd.Series(np.bincount(indices, minlength=240)).groupby(splitter.get_units())
    assert len(indices) == 240
    assert (counts_by_unit.nunique() > 1).sum() <= 1
    assert counts_by_unit.max().min() == 0 < 1 < counts_by_unit.max().max()


def test_bootstrap_training_and_early_stopping_rows_are_disjoint():
    partitions = prepare_frame(make_classification_frame()).unsealed
    indices = SamplingSpec(bootstrap=1, uses_stopping_split=True).draw_indices(partitions)
    assert len(indices.train) + len(indices.stopping) == partitions.train_row_count
    assert not {*indices.train} & {*indices.stopping}
