import numpy as np
import pytest

from heldout_core.data.sampling import add_label_noise
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.fitting.fit_data import FitData
from heldout_core.models.base import Examples, TrainingContext, TrainingJob
from heldout_core.models.random_features.model import RandomFeaturesModel
from heldout_core.models.random_features.spec import RandomFeaturesSpec
from tests.support import make_classification_frame, prepare_frame


@pytest.mark.parametrize(("dataset", "output_count"), [("synthetic-linear", 1), ("digits", 10)])
def test_loss_peaks_where_width_equals_row_count_and_ridge_removes_peak(api, dataset, output_count):
    _, results = api.run(
        {"dataset": dataset, "studies": [{"kind": "double_descent", "train_size": 60}]}
    )
    result = results["studies"]["double_descent"]
    summary = result["summary"]
    assert (summary["peak_found"], summary["peak_width"]) == (True, 60)
    assert (summary["interpolation_threshold"], summary["flattened_by_ridge"]) == (60, 0.1)
    for fit in result["fits"]:
        assert fit["parameters"] == fit["width"] * output_count
        if fit["width"] != 60:
            assert fit["interpolated"] == (fit["width"] > 60 and not fit["ridge"])


def test_no_peak_is_reported_for_widths_below_interpolation_threshold(api):
    study = {"kind": "double_descent", "widths": [5, 20, 80, 160], "ridges": [0]}
    _, results = api.run({"dataset": "synthetic-linear", "studies": [study]})
    summary = results["studies"]["double_descent"]["summary"]
    assert (summary["peak_found"], summary["interpolation_threshold"]) == (False, None)


@pytest.mark.parametrize("width", [10, 30, 90])
@pytest.mark.parametrize("class_count", [0, 3])
def test_weights_match_pseudoinverse_or_ridge_solution(width, class_count):
    generator = np.random.default_rng(0)
    x, x_new = generator.normal(size=(2, 30, 8))
    y = generator.integers(class_count, size=30) if class_count else generator.normal(size=30)
    models = [RandomFeaturesSpec(width=width, ridge=ridge) for ridge in (0, 0.5)]
    jobs = [TrainingJob(model, 7, Examples(x, y), None) for model in models]
    layer = np.random.default_rng(7).standard_normal((width, 9))
    hidden, new_hidden = (
        np.maximum(rows @ layer[:, :8].T / 8**0.5 + layer[:, 8] / 4, 0) / width**0.5
        for rows in (x, x_new)
    )
    targets = np.eye(class_count)[y] if class_count else y[:, None]
    expected = [
        np.linalg.pinv(hidden) @ targets,
        np.linalg.solve(hidden.T @ hidden + 0.5 * np.eye(width), hidden.T @ targets),
    ]
    for index, trained in RandomFeaturesModel.fit(jobs, TrainingContext(class_count)):
        assert trained.model.weights == pytest.approx(expected[index])
        outputs, scores = (
            trained.model.predict(x_new),
            new_hidden @ expected[index],
        )
        if class_count:
            assert (outputs.argmax(axis=1) == scores.argmax(axis=1)).all()
        else:
            assert outputs == pytest.approx(scores[:, 0])


def test_label_noise_changes_given_fraction_of_training_rows_only():
    partitions, model = (
        prepare_frame(make_classification_frame()).unsealed,
        RandomFeaturesSpec(width=1),
    )
    fit_data = FitData.build(SamplingSpec(label_noise=0.2), model, partitions)
    assert np.mean(fit_data.train.labels != partitions.labels[partitions.train]) == pytest.approx(
        0.2
    )
    assert (fit_data.scored.labels == partitions.labels[partitions.validation]).all()
    values = np.random.default_rng(0).normal(0, 3, 50_000)
    assert np.var(add_label_noise(values, 0, 0.2, 0) - values) == pytest.approx(0.2 * 9, rel=0.03)
