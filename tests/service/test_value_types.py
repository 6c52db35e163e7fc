"""Booleans, labels, indexes and row numbers keep their meaning from upload to prediction."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from heldout import Client, Refused, load_model
from heldout_core.data.feature_schema import UNKNOWN, LabelIndex
from heldout_core.data.label_types import infer_label_type
from heldout_core.errors import InvalidInput
from heldout_core.plotting.tables import frame_to_csv
from heldout_core.readers.time_zones import ColumnTimeZone
from heldout_core.serving.predictions import PredictionResult
from tests import support

LINEAR = [{"kind": "train", "model": {"family": "linear"}}]
BOOLEAN_SPELLINGS = [(True, False), (1, 0), (1.0, 0.0), ("Y", "N"), ("t", "f"), ("yes", "NO")]


@pytest.fixture(scope="module")
def client(api):
    with Client(str(api.base_url)) as client:
        yield client


def make_member_frame(seed, true=True, false=False, row_count=120):
    generator = np.random.default_rng(seed)
    is_member, x = generator.random(row_count) < 0.5, generator.normal(size=row_count)
    y = 100 * is_member + 40 * x + generator.normal(size=row_count)
    return pd.DataFrame({"member": np.where(is_member, true, false), "x": x, "y": y})


def train_model(client, table, tmp_path, **spec):
    """The served champion and its export."""
    served = client.run(table, "y", studies=LINEAR, **spec).evaluate().champion
    return served, load_model(served.export(tmp_path / "model"))


@pytest.mark.parametrize("trained_on", [(True, False), ("Y", "N")])
def test_boolean_feature_accepts_every_spelling_and_rejects_other_values(
    client, tmp_path, trained_on
):
    served, exported = train_model(client, make_member_frame(1401, *trained_on), tmp_path)
    for spelling in BOOLEAN_SPELLINGS:
        rows = pd.DataFrame({"member": spelling, "x": 0})
        rows.to_csv(path := tmp_path / "rows.csv", index=False)
        for predictions in (
            served.predict(rows).prediction,
            served.predict(path).prediction,
            exported.predict(rows),
            exported.predict(rows.to_dict("records")),
        ):
            assert predictions.tolist() == pytest.approx([100, 0], abs=3), spelling
    missing = served.predict(pd.DataFrame({"member": [None, "NA"], "x": 0})).prediction
    assert missing.nunique() == 1
    for values in ["yes", "maybe"], [1, 2]:
        rows, message = pd.DataFrame({"member": values, "x": 0}), "'member' is boolean.*row 2"
        with pytest.raises(Refused, match=message):
            served.predict(rows)
        with pytest.raises(InvalidInput, match=message):
            exported.predict(rows.to_dict("records"))


def test_number_column_rejects_booleans_by_name(client, tmp_path):
    served, _ = train_model(client, make_member_frame(1402, 1, 0), tmp_path)
    with pytest.raises(Refused, match="'member' holds numbers"):
        served.predict(make_member_frame(1402))


def test_test_dataset_converts_booleans_in_features_and_target(api):
    frame = make_member_frame(1403, row_count=200).eval("y = y > 50")
    train, test = api.upload(frame[:150]), frame[150:]

    def make_spec(test_frame):
        split = {"test_dataset": api.upload(test_frame)}
        return {"dataset": train, "target": "y", "split": split, "studies": LINEAR}

    respelled = test.assign(member=test.member.astype(int), y=np.where(test.y, "Y", "N"))
    losses = [
        api.evaluate(api.run(make_spec(rows))[0])["rows"][0]["test_loss"]
        for rows in (test, respelled)
    ]
    assert losses[0] == pytest.approx(losses[1])
    for column in "member", "y":
        invalid = test.assign(**{column: ["maybe", *test[column][1:]]})
        response = api.post("/v1/runs", json=make_spec(invalid))
        assert response.status_code == 422
        assert f"'{column}' is boolean" in response.json()["detail"]


@pytest.mark.parametrize(
    ("labels", "source"),
    [
        ([False, True], "frame"),
        ([-1, 1], "frame"),
        ([0.0, 1.0], "frame"),
        (["0", "1"], "frame"),
        ([False, True], "csv"),
        (["07", "10"], "csv"),
        (["No", "Yes"], "csv"),
    ],
)
def test_labels_keep_their_type(client, tmp_path, labels, source):
    frame = make_member_frame(1404)
    frame["y"] = np.where(frame.y > 50, labels[1], labels[0])
    frame.index = frame.index[::-1] + 7
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    served, exported = train_model(client, frame if source == "frame" else path, tmp_path)
    response = served.send_rows(frame, "json").json()
    for classes in response["classes"], exported.classes, exported.card["classes"]:
        assert repr(classes) == repr(labels)
    predicted, validation = served.predict(frame), served.validation_predictions()
    pd.testing.assert_frame_equal(exported.predict_table(frame), predicted)
    assert (predicted.prediction == frame.y).mean() > 0.8
    assert {predicted.prediction.dtype, validation.true.dtype, validation.prediction.dtype} == {
        frame.y.dtype
    }
    if source == "csv":
        written = pd.read_csv(io.BytesIO(served.send_rows(path, "csv").content), dtype=str)
        assert set(written.prediction) == set(map(str, labels))


@pytest.mark.parametrize(
    "labels", [["1", "1.0"], ["True", "true"], ["1", "nan"], ["1", "1_0"], ["1", "9" * 20], ["+1"]]
)
def test_labels_stay_strings_if_parsing_would_change_them(labels):
    assert infer_label_type(labels) == "string"


def test_validation_predictions_under_a_time_split_have_row_numbers(client):
    frame = make_member_frame(1405).assign(day=pd.date_range("2024-01-01", periods=120))
    validation = client.run(frame, "y", studies=LINEAR).best_model().validation_predictions()
    assert len(validation) > 0
    assert validation.true.tolist() == frame.y[validation.row - 1].tolist()


def test_format_1_time_split_has_row_numbers(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests" / "homes" / "format-1.tar.xz", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    model = expected["exports"]["regression-linear.safetensors"]["model"]
    command = [support.HELDOUT, "api", "--port", "0"]
    with (
        support.start_process(command, support.build_environment(tmp_path / "home")) as server,
        support.connect_api(server) as api,
    ):
        api.headers["Authorization"] = f"Bearer {expected['tokens']['alice']}"
        validation = pd.DataFrame(api.get_json(f"{model}/validation-predictions"))
    sales = pd.read_csv(tmp_path / "inputs" / "sales.csv", sep=";", decimal=",")
    assert validation.true.tolist() == sales.amount[validation.row - 1].tolist()


@pytest.mark.parametrize(
    ("categories", "true_index", "false_index"),
    [
        (["No", "Unknown", "Yes"], 2, 0),
        (["N", "U", "Y"], 2, 0),
        (["Y"], 0, UNKNOWN),
        (["A", "F", "G", "T"], UNKNOWN, UNKNOWN),
    ],
)
def test_boolean_spellings_match_a_flag_among_other_categories(categories, true_index, false_index):
    index = LabelIndex(categories)
    assert [index[text] for text in ("true", "1", "false", "0")] == [
        *[true_index] * 2,
        *[false_index] * 2,
    ]


def test_long_integer_id_beside_a_missing_one_stays_exact():
    result = PredictionResult(np.zeros(2), None, [], {"id": [2**60 + 1, None]})
    assert result.to_frame()["id"][0] == 2**60 + 1
    assert str(2**60 + 1).encode() in frame_to_csv(result.to_frame())[0]


def test_utc_times_give_a_warning_when_training_had_several_offsets():
    london = ColumnTimeZone(utc_offsets=[0, 3600])
    dates = np.array(["2024-07-01T11:00"], dtype="datetime64[us]")
    assert london.convert("at", dates, np.array([3600.0])).warning is None
    assert "Column 'at'" in london.convert("at", dates, np.array([0.0])).warning
