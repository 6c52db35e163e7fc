import numpy as np
import pandas as pd
import pytest
from scipy.stats import t as student
from sklearn.linear_model import LinearRegression

from benchmarks.diagnosis import KINDS, problem
from tests.support import make_regression_frame


def run_diagnosis(api, frame, target="y", split=None, **study):
    spec = {"dataset": api.upload(frame), "target": target, "split": split or {}}
    path, results = api.run(spec | {"studies": [{"kind": "diagnosis"} | study]})
    return path, results["studies"]["diagnosis"]["summary"]


@pytest.mark.parametrize("seed", [0, 13, 2, 3, 4], ids=lambda seed: KINDS[seed % len(KINDS)][0])
def test_diagnosis_identifies_the_injected_fault(api, seed):
    frame, model, expected_diagnosis = problem(seed)
    _, summary = run_diagnosis(api, frame, model=model)
    assert summary["diagnosis"] == expected_diagnosis
    gains = [remedy["gain"] for remedy in summary["remedies"]]
    assert gains == sorted(gains, reverse=True)
    assert all(
        candidate["gain_low"] <= candidate["gain"] <= candidate["gain_high"]
        for candidate in summary["remedies"]
    )
    assert "does not measure it" in summary["text"]


def test_first_remedy_spec_reproduces_the_reported_gain(api):
    path, summary = run_diagnosis(api, problem(11)[0])
    remedy = summary["remedies"][0]
    before, after = (
        api.get_json(f"{run}/results")["studies"]["diagnosis"]["rows"][0]["validation_loss"]
        for run in (path, api.run(remedy["spec"])[0])
    )
    # The two runs reach the same optimum from different initial weights, within solver tolerance.
    assert before - after == pytest.approx(remedy["gain"], rel=1e-5)
    assert api.get(f"{path}/artifacts/diagnosis.remedies.svg").is_success


def test_gain_interval_is_t_interval_on_log_ratio_of_paired_losses(api):
    frame = make_regression_frame(900).assign(
        part=["train"] * 500 + ["validation"] * 300 + ["test"] * 100
    )
    model = {"family": "linear", "penalty": "none", "degree": 2}
    path, summary = run_diagnosis(api, frame, "label", {"column": "part"}, model=model, folds=None)
    x, y = frame[list("abcde")].to_numpy(), frame.label.to_numpy()
    quadratic_terms = np.hstack([x, *(x[:, [k]] * x[:, k:] for k in range(5))])
    quadratic_losses, linear_losses = (
        (LinearRegression().fit(terms[:500], y[:500]).predict(terms[500:800]) - y[500:800]) ** 2
        for terms in (quadratic_terms, x)
    )
    comparison_count = len(api.get_json(f"{path}/results")["studies"]["diagnosis"]["rows"]) - 1
    # The delta method, from the covariance matrix of the two means.
    gradient = np.array([-1 / quadratic_losses.mean(), 1 / linear_losses.mean()])
    standard_error = np.sqrt(gradient @ np.cov(quadratic_losses, linear_losses) @ gradient / 300)
    factor = np.exp(student.ppf(1 - 0.025 / comparison_count, 299) * standard_error)
    [remedy] = (
        candidate
        for candidate in summary["remedies"] + summary["rejected_remedies"]
        if candidate["remedy"] == "less_capacity"
    )
    assert remedy["gain"] == pytest.approx((quadratic_losses - linear_losses).mean(), rel=1e-6)
    assert remedy["gain_low"] == pytest.approx(
        quadratic_losses.mean() - linear_losses.mean() * factor, rel=1e-6
    )
    assert remedy["gain_high"] == pytest.approx(
        quadratic_losses.mean() - linear_losses.mean() / factor, rel=1e-6
    )


def test_diagnosis_is_inconclusive_with_few_rows(api):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(60, 2)), columns=["a", "b"])
    _, summary = run_diagnosis(api, frame.assign(y=frame.a + generator.normal(size=60)))
    assert summary["diagnosis"] == "inconclusive"


@pytest.mark.parametrize(
    ("model", "expected_weakness"),
    [
        ({"family": "linear"}, "in training too"),
        (
            {"family": "boosted_trees", "patience": None, "rounds": 40, "min_leaf_rows": 2},
            "only on unseen rows",
        ),
    ],
)
def test_weak_class_is_categorized_by_training_score(api, model, expected_weakness):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(400, 2)), columns=["a", "b"])
    labels = np.where(
        generator.random(400) < 0.12, "scattered", np.where(frame.a > 0, "east", "west")
    )
    _, summary = run_diagnosis(api, frame.assign(y=labels), model=model, folds=None)
    assert summary["weak_classes"][0]["class"] == "scattered"
    assert summary["weak_classes"][0]["poor"] == expected_weakness
