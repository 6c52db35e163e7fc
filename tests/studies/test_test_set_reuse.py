"""The leakage study's `test_set_reuse`, against brute force, a closed form and scikit-learn."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from heldout_core.errors import InvalidInput
from heldout_core.studies.teaching.reuse import simulate_choices
from tests import support
from tests.in_process import InProcessRun


def choose_by_brute_force(losses, weights, halves, look_count):
    """Return the mean clean and leaky loss over `halves` and all sets of `look_count` settings."""
    scores = []
    for is_test in halves:
        test, other = (
            np.average(losses[:, mask], axis=1, weights=weights[mask])
            for mask in (is_test, ~is_test)
        )
        for settings in map(list, combinations(range(len(losses)), look_count)):
            scores.append([test[settings][other[settings].argmin()], test[settings].min()])
    return np.mean(scores, axis=0)


def test_expected_losses_equal_brute_force_for_weighted_groups():
    generator = np.random.default_rng(0)
    losses, weights = generator.exponential(size=(6, 10)), generator.uniform(1, 3, 10)
    # Two groups can be halved in one way only.
    units = (np.arange(10) < 4).astype(int)
    actual = simulate_choices(losses, units, weights, np.arange(1, 7), generator)
    expected = [
        choose_by_brute_force(losses, weights, [units == 0, units == 1], look_count)
        for look_count in range(1, 7)
    ]
    assert np.transpose(actual) == pytest.approx(np.array(expected))


def test_optimism_of_equal_settings_is_the_expected_maximum_of_normal_variables():
    generator, row_count = np.random.default_rng(0), 200
    arguments = np.arange(row_count), np.ones(row_count), np.array([1, 2, 3, 5]), generator
    clean, leaky = np.mean(
        [simulate_choices(generator.normal(size=(40, row_count)), *arguments) for _ in range(10)],
        axis=0,
    )
    root_pi = np.sqrt(np.pi)
    expected_maxima = [0, 1, 1.5, 1.25 * (1 + 6 / np.pi * np.arcsin(1 / 3))] / root_pi
    assert (clean - leaky) * np.sqrt(row_count / 2) == pytest.approx(expected_maxima, rel=0.04)


def run_study(backend, frame, **fields):
    study = {"kind": "leakage", "repeats": 1, "folds": 3} | fields
    inputs = InProcessRun.from_frame(backend, frame, studies=[study]).load_inputs()
    return inputs.studies["leakage"], inputs


def test_study_matches_brute_force_with_scikit_learn(backend):
    values = np.random.default_rng(0).normal(size=(29, 7))
    frame = pd.DataFrame(values, columns=[*"abcdef", "label"])
    inverse_strengths = [0.01, 0.3, 10]
    result, inputs = run_study(backend, frame, grid={"C": inverse_strengths})
    rows, expected = backend.files.load_unsealed_rows(inputs.context.run_id), []
    for train, scored in KFold(3, shuffle=True, random_state=42).split(rows.values):
        models = (make_pipeline(StandardScaler(), Ridge(1 / c)) for c in inverse_strengths)
        outputs = [
            model.fit(rows.values[train], rows.labels[train]).predict(rows.values[scored])
            for model in models
        ]
        halves = [np.isin(range(8), half) for half in combinations(range(8), 4)]
        losses = np.square(outputs - rows.labels[scored])
        expected.append([choose_by_brute_force(losses, np.ones(8), halves, k) for k in (1, 2, 3)])
    curve = result.summary.test_set_reuse
    assert [(row.looks, row.test_size) for row in curve] == [(1, 4), (2, 4), (3, 4)]
    actual = np.array([[row.clean_loss, row.leaky_loss] for row in curve])
    assert actual == pytest.approx(np.mean(expected, axis=0), rel=0.03)
    assert curve[0].loss_optimism == 0 < curve[1].loss_optimism < curve[2].loss_optimism
    assert result.rows[-1].loss_optimism == curve[-1].loss_optimism
    assert "Choosing the best of 3 settings on the test rows" in result.summary.text
    assert "leakage.reuse.svg" in inputs.artifacts


def test_network_is_chosen_among_its_epochs(backend):
    model = {"family": "mlp", "hidden": [4], "epochs": 3, "learning_rate": 0.1}
    result, inputs = run_study(backend, support.make_classification_frame(90), model=model)
    assert inputs.spec["studies"][0]["grid"] == {"stop_epoch": [1, 2, 3], "patience": [None]}
    row = result.rows[-1]
    assert (row.mistake, row.looks) == ("test_set_reuse", 3)
    assert row.leaky_accuracy - row.clean_accuracy == pytest.approx(row.accuracy_optimism)
    assert row.accuracy_optimism > 0


def test_empty_grid_skips_the_mistake_and_unknown_setting_is_rejected(backend):
    frame = support.make_classification_frame(60)
    result, _ = run_study(backend, frame, grid={})
    assert (result.rows[-1].applies, result.summary.test_set_reuse) == (False, [])
    with pytest.raises(InvalidInput, match=r"studies\[0\].grid.leaves"):
        run_study(backend, frame, grid={"leaves": [2, 4]})
