"""Codes, times of day, a DatetimeIndex and many classes, from upload to prediction."""

import base64
import re

import numpy as np
import pandas as pd
import pytest

from heldout import Client, Refused, load_model

LINEAR = [{"kind": "train", "model": {"family": "linear"}}]


@pytest.fixture(scope="module")
def client(api):
    with Client(str(api.base_url)) as client:
        yield client


def train_model(client, table, tmp_path):
    """The served champion and its export."""
    served = client.run(table, "y", studies=LINEAR).evaluate().champion
    return served, load_model(served.export(tmp_path / "model"))


def predict_every_way(models, rows, tmp_path):
    served, exported = models
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    return [
        served.predict(rows).prediction.tolist(),
        served.predict(path).prediction.tolist(),
        exported.predict(rows).tolist(),
        exported.predict(rows.to_dict("records")).tolist(),
    ]


def make_code_frame(seed, row_count=240):
    """Even codes add 100 to the target, which no linear function of the code can fit."""
    generator = np.random.default_rng(seed)
    codes, x = generator.integers(1, 13, row_count), generator.normal(size=row_count)
    y = 100 * (codes % 2 == 0) + 30 * x + generator.normal(size=row_count)
    return pd.DataFrame({"kind": codes, "x": x, "y": y})


def make_cluster_frame(seed, labels, rows_per_class):
    generator = np.random.default_rng(seed)
    indices = generator.permutation(np.repeat(np.arange(len(labels)), rows_per_class))
    centers = 6 * generator.normal(size=(len(labels), 6))
    features = centers[indices] + generator.normal(size=(len(indices), 6))
    return pd.DataFrame(features, columns=list("abcdef")).assign(y=np.asarray(labels)[indices])


def get_validation_rows(run):
    return set(run.best_model().validation_predictions(limit=1000).row)


@pytest.mark.parametrize("is_padded", [False, True])
def test_codes_match_in_any_spelling(client, tmp_path, is_padded):
    frame = make_code_frame(1501 + is_padded)
    table = frame.astype({"kind": "category"})
    if is_padded:
        table = tmp_path / "train.csv"
        frame.assign(kind=frame.kind.map("{:03}".format)).to_csv(table, index=False)
    models = train_model(client, table, tmp_path)
    for codes in [7, 8], [7.0, 8.0], ["7", "8"], ["007", "008"], pd.Categorical([7, 8]):
        rows = pd.DataFrame({"kind": codes, "x": 0})
        for predictions in predict_every_way(models, rows, tmp_path):
            assert predictions == pytest.approx([0, 100], abs=10), codes
    for seed, dtype in (1503, float), (1505, str):
        test = pd.concat([make_code_frame(seed + is_padded, 40), frame.head(3)])
        split = {"test_dataset": test.astype({"kind": dtype})}
        run = client.run(table, "y", studies=LINEAR, split=split)
        assert any(message.startswith("3 of 43 test rows") for message in run.findings().message)
        assert run.evaluate().table().test_r2[0] > 0.95


def test_categorical_target_has_integer_labels_and_keeps_an_earlier_split(client):
    labels = list(range(95, 215, 10))
    frame = make_cluster_frame(1507, labels, 20)
    regression = client.run(frame, "y", studies=LINEAR, task="regression")
    categorical = frame.astype({"y": "category"})
    assert client.upload(categorical)["fingerprint"] == client.upload(frame)["fingerprint"]
    run = client.run(categorical, "y", studies=LINEAR)
    assert get_validation_rows(run) == get_validation_rows(regression)
    predictions = run.evaluate().champion.predict(categorical.head(20))
    assert predictions.prediction.tolist() == frame.y.head(20).tolist()
    assert list(predictions)[1:] == [f"probability_{label}" for label in labels]


def test_sorted_categorical_years_still_split_by_time(client):
    frame = make_code_frame(1508).assign(year=pd.Categorical(2000 + np.arange(240) // 12))
    assert "split_by_time" in client.run(frame, "y", studies=LINEAR).findings().code.tolist()


def test_times_of_day_are_features(client, tmp_path):
    generator = np.random.default_rng(1509)
    minutes, x = generator.integers(0, 1440, 200), generator.normal(size=200)
    frame = pd.DataFrame({"t": [f"{minute // 60:02}:{minute % 60:02}" for minute in minutes]})
    frame = frame.assign(x=x, y=minutes / 60 + 3 * x + generator.normal(size=200) / 10)
    models = train_model(client, frame, tmp_path)
    for times in ["00:00", "6:00 PM"], pd.to_timedelta([0, 18], unit="h"), [0, 64_800]:
        rows = pd.DataFrame({"t": times, "x": 0})
        for predictions in predict_every_way(models, rows, tmp_path):
            assert predictions == pytest.approx([0, 18], abs=0.5), times
    with pytest.raises(Refused, match="'x' holds numbers"):
        models[0].predict(pd.DataFrame({"t": ["10:30"], "x": ["10:30"]}))


def test_unnamed_datetime_index_is_a_date_column(client, tmp_path):
    walks = np.random.default_rng(1510).normal(size=(200, 4)).cumsum(axis=0)
    frame = pd.DataFrame(walks, pd.date_range("2022-01-01", periods=200), list("abcy"))
    without_index = client.upload(frame.reset_index(drop=True))
    upload = client.upload(frame)
    assert (upload["columns"][0]["name"], upload["columns"][0]["type"]) == ("date", "date")
    assert upload["parent"] == without_index["id"]
    assert "split_by_time" in client.run(frame, "y", studies=LINEAR).findings().code.tolist()
    served, exported = train_model(client, frame, tmp_path)
    expected = served.predict(frame.reset_index(names="date")).prediction.tolist()
    for rows in frame, frame.rename_axis("date"):
        for predictions in served.predict(rows), exported.predict_table(rows):
            assert predictions.index.equals(frame.index)
            assert predictions.prediction.tolist() == pytest.approx(expected)


def test_hundreds_of_integer_classes_are_evaluated_and_reported(client):
    run = client.run(make_cluster_frame(1511, range(300), 10), "y", studies=LINEAR)
    assert "numeric_target" in run.findings().code.tolist()
    evaluation = run.evaluate()
    assert evaluation.table().test_accuracy[0] > 0.8
    assert evaluation.table("per_class")["class"].nunique() == 300
    report = run.report()
    plots = [base64.b64decode(data) for data in re.findall(r"svg\+xml;base64,([\w+/=]+)", report)]
    assert any(b"270 other classes" in plot for plot in plots)
    assert len(report) < 3_000_000
