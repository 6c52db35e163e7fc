from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, log_loss, precision_recall_fscore_support
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support import BASELINES, drop_keys, make_classification_frame

SPLIT_LABELS = ["train"] * 200 + ["validation"] * 50 + ["test"] * 50
SWEEP = {"kind": "sweep", "model": {"family": "linear"}, "grid": {"C": [0.001, 1]}}


def run_with_column_split(api, frame, **spec):
    dataset = api.upload(frame.assign(part=SPLIT_LABELS))
    return api.run({"dataset": dataset, "target": "label", "split": {"column": "part"}} | spec)


def test_only_one_of_concurrent_evaluation_requests_succeeds(any_api):
    path, _ = any_api.run({"dataset": "iris", "studies": BASELINES})
    url = f"{path}/test-evaluation"
    assert any_api.get(url).status_code == 404
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(any_api.post, [url] * 20))
    assert Counter(response.status_code for response in responses) == {202: 1, 409: 19}
    assert {response.json()["type"] for response in responses if response.is_error} == {
        "urn:heldout:already-evaluated"
    }
    assert any_api.wait_for_success(url) == any_api.get_json(url)


def test_test_rows_do_not_affect_results_before_evaluation(api):
    frame = make_classification_frame().assign(colour=["red", "green", "blue"] * 100, same=1.0)
    modified_frame = frame.copy()
    modified_frame.loc[250:, list("abcde")] = 1e6
    modified_frame.loc[250:259] = frame.loc[:9].to_numpy()
    modified_frame.loc[260:269, ["label", "colour", "same"]] = "a new class", "a new colour", 2.0
    modified_frame.loc[270:279, "a"] = np.nan
    (path, results), (other_path, other_results) = (
        run_with_column_split(api, frame),
        run_with_column_split(api, modified_frame),
    )
    ignored_keys = "seconds", "model_id", "dataset"
    assert drop_keys(results, ignored_keys) == drop_keys(other_results, ignored_keys)
    assert api.get_json(path)["spec"]["studies"] == api.get_json(other_path)["spec"]["studies"]
    artifacts = [artifact["name"] for artifact in api.get_json(f"{path}/artifacts")]
    assert not [name for name in artifacts if "test" in name or "sealed" in name]
    for name in artifacts:
        if name.endswith(".svg"):
            plot, other_plot = (
                api.get(f"{run}/artifacts/{name}").text for run in (path, other_path)
            )
            assert plot == other_plot
    before, after = api.evaluate(path), api.evaluate(other_path)
    assert after["rows"][0]["test_loss"] > before["rows"][0]["test_loss"] + 1
    assert "a new class" in " ".join(after["notes"])


def test_sealed_file_is_not_served(api):
    path, _ = api.run({"dataset": "iris", "studies": BASELINES})
    for name in "sealed.safetensors", "..%2Fsealed.safetensors", "test.confusion.svg":
        assert api.get(f"{path}/artifacts/{name}").status_code == 404


def test_evaluation_matches_scikit_learn(api):
    frame = make_classification_frame()
    path, results = run_with_column_split(api, frame, studies=[SWEEP])
    worse_model, better_model = (row["model_id"] for row in results["studies"]["sweep"]["rows"])
    evaluation = api.evaluate(path, models=[worse_model, better_model])
    assert evaluation["champion"] == better_model
    x, y = frame[list("abcde")], frame.label
    reference_models = [
        make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / c, tol=1e-10)).fit(
            x[:200], y[:200]
        )
        for c in (1, 0.001)
    ]
    losses = [log_loss(y[250:], model.predict_proba(x[250:])) for model in reference_models]
    assert [row["test_loss"] for row in evaluation["rows"][:2]] == pytest.approx(losses, abs=1e-4)
    difference, _ = evaluation["differences"]
    assert (difference["first"], difference["second"]) == (better_model, worse_model)
    assert difference["test_loss"] == pytest.approx(losses[0] - losses[1], abs=1e-4)
    for row in *evaluation["rows"][:2], difference:
        for name in "test_loss", "test_accuracy", "test_macro_f1":
            assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]
    counts = confusion_matrix(y[250:], reference_models[0].predict(x[250:]))
    assert evaluation["confusion"][0]["counts"] == counts.tolist()
    for partition in set(SPLIT_LABELS):
        mask = np.array(SPLIT_LABELS) == partition
        expected = precision_recall_fscore_support(
            y[mask], reference_models[0].predict(x[mask]), average=None
        )
        for name, values in zip(["precision", "recall", "f1", "support"], expected, strict=True):
            actual = [row[f"{partition}_{name}"] for row in evaluation["per_class"][:3]]
            assert actual == pytest.approx(values)


def test_rejected_evaluation_request_keeps_test_rows_sealed(api):
    path, results = api.run({"dataset": "iris", "studies": BASELINES})
    _, other_results = api.run({"dataset": "iris", "studies": BASELINES, "split": {"seed": 7}})
    majority, _, linear = (row["model_id"] for row in results["studies"]["baselines"]["rows"])
    other_run_model = other_results["studies"]["baselines"]["rows"][2]["model_id"]
    for models in [majority], [other_run_model], [linear, "unknown"], [], [linear] * 6:
        assert api.post(f"{path}/test-evaluation", json={"models": models}).status_code == 422
    assert api.post(f"{path}/test-evaluation", json={"model": linear}).status_code == 422
    assert api.get(f"{path}/test-evaluation").json()["type"] == "urn:heldout:sealed"
    assert api.evaluate(path)["finalists"] == [linear]


def test_evaluation_without_validation_rows_requires_explicit_models(api):
    mlp_study = {"kind": "train", "model": {"family": "mlp", "patience": None, "epochs": 2}}
    spec = {"dataset": "iris", "split": {"validation": 0}, "studies": [*BASELINES, mlp_study]}
    path, results = api.run(spec)
    assert results["split"] == {"train": 127, "validation": 0, "test": 23}
    rows = [study["rows"][-1] for study in results["studies"].values()]
    assert [row["validation_loss"] for row in rows] == [None, None]
    assert "Name the models" in api.post(f"{path}/test-evaluation").json()["detail"]
    model_ids = [row["model_id"] for row in reversed(rows)]
    assert api.evaluate(path, models=model_ids)["champion"] == model_ids[0]
