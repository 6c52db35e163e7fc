import pytest

from tests.support import drop_keys, load_example, require_dataset


@pytest.fixture(autouse=True)
def _require_fashion_mnist():
    require_dataset("fashion-mnist")


def list_artifact_names(api, path):
    return {artifact["name"] for artifact in api.get_json(f"{path}/artifacts")}


def test_fashion_mnist_meets_reference_metrics_and_is_reproducible(api):
    path, results = api.run(load_example("fashion-mnist"))
    assert results["split"] == {"train": 54_000, "validation": 6000, "test": 10_000}
    assert results["classes"][::9] == ["t-shirt", "ankle boot"]
    [row] = results["studies"]["mlp"]["rows"]
    assert (row["scaling"], row["parameters"], row["epochs_run"]) == ("none", 203_530, 10)
    assert drop_keys(api.run(load_example("fashion-mnist"))[1]) == drop_keys(results)

    names_before_evaluation = list_artifact_names(api, path)
    assert names_before_evaluation >= {"mlp.epochs.svg", "data.images.svg"}
    assert not [name for name in names_before_evaluation if name.startswith("test")]
    evaluation = api.evaluate(path)
    assert evaluation["rows"][0]["test_accuracy"] >= 0.80
    assert evaluation["curves"] == []
    assert list_artifact_names(api, path) >= {"test.images.png", "test.mistakes.png"}
    # The publisher's first test image is an ankle boot.
    assert "true: ankle boot" in api.get(f"{path}/artifacts/test.images.svg").text


def test_evaluation_plots_test_curve_without_validation_rows(api):
    path, results = api.run(load_example("fashion-mnist-all-rows"))
    assert results["split"] == {"train": 60_000, "validation": 0, "test": 10_000}
    model_id = results["studies"]["mlp"]["rows"][0]["model_id"]
    history = api.get_json(f"/v1/models/{model_id}")["history"]
    assert history[0]["running_loss"] == pytest.approx(1.04, abs=0.02)
    assert 0.37 <= history[9]["running_loss"] <= 0.40
    evaluation = api.evaluate(path, models=[model_id])
    first, *_, last = curve = evaluation["curves"]
    assert [row["epoch"] for row in curve] == list(range(1, 11))
    assert first["test_loss"] > last["test_loss"] == evaluation["rows"][0]["test_loss"]
    assert last["test_accuracy"] >= 0.80
    assert "test.curves.svg" in list_artifact_names(api, path)


def test_tuned_example_reaches_90_5_percent_accuracy(api):
    path, _ = api.run(load_example("fashion-mnist-tuned"))
    assert api.evaluate(path)["rows"][0]["test_accuracy"] >= 0.905


@pytest.mark.parametrize(
    ("overrides", "field"),
    [({"features": ["pixel_0_0"]}, "features"), ({"split": {"validation": 0}}, "studies[0]")],
)
def test_feature_selection_on_images_and_early_stopping_without_validation_are_rejected(
    api, overrides, field
):
    spec = {"dataset": "fashion-mnist", "studies": [{"kind": "train", "model": {"family": "mlp"}}]}
    assert api.post("/v1/runs", json=spec | overrides).json()["errors"][0]["field"] == field
