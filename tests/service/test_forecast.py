from tests.support import make_regression_frame


def test_forecast_interval_contains_loss_measured_with_more_rows(api):
    curve = {"kind": "learning_curve", "model": {"family": "linear", "degree": 3}}
    studies = [
        curve | {"name": "quarter", "train_size": 525, "repeats": 3, "goal": 0.72},
        curve | {"name": "full", "sizes": ["all"]},
        curve | {"name": "folds", "folds": 3},
    ]
    spec = {"dataset": api.upload(make_regression_frame(3000)), "target": "label", "metric": "r2"}
    path, results = api.run(spec | {"studies": studies})
    quarter, full, folds = (results["studies"][study["name"]] for study in studies)

    forecast, [measured] = quarter["summary"]["forecast"], full["rows"]
    point, goal = forecast["points"][-1], forecast["goal"]
    assert forecast["declined"] is None
    assert point["train_size"] == measured["train_size"] == 2100
    assert point["validation_loss_low"] < measured["validation_loss"]
    assert measured["validation_loss"] < point["validation_loss_high"]
    assert forecast["backtest"][-1]["measured"] == quarter["rows"][-1]["validation_loss"]
    assert (goal["metric"], goal["score"]) == ("r2", 0.72)
    assert "The goal (R² 0.72)" in forecast["text"]
    assert folds["summary"]["forecast"]["points"][0]["train_size"] == 2800

    assert "3 sizes" in full["summary"]["forecast"]["declined"]
    plots = [api.get(f"{path}/artifacts/{name}.curve.svg") for name in ("quarter", "full")]
    assert ["forecast" in plot.raise_for_status().text for plot in plots] == [True, False]
