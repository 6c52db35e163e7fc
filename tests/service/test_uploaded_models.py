"""A model in any language: the downloaded rows, and the model that its predictions become."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import confusion_matrix, mean_squared_error
from typer.testing import CliRunner

from heldout import Client, Refused
from heldout.cli import app
from heldout_core import limits
from heldout_core.errors import Conflict, InvalidInput
from heldout_core.plotting.tables import frame_to_parquet
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets, models
from heldout_core.services.model_explanation import explain_predictions
from heldout_core.services.row_downloads import build_training_rows, build_unlabelled_rows
from heldout_core.services.uploaded_models import add_uploaded_model
from tests import images
from tests.in_process import InProcessRun
from tests.support import make_classification_frame, make_regression_frame

LINEAR_STUDIES = [{"kind": "train", "model": {"family": "linear"}}]


def upload_frame(run, frame, name="mine"):
    content = frame.to_csv(index=False).encode()
    return add_uploaded_model(run.backend, run.id, name, content, ReadOptions())[0]


def look_up_rows(frame, downloaded):
    """Find the rows of `frame` by their column `a`, as the holder of the file can."""
    return frame.set_index("a", drop=False).loc[downloaded.a].reset_index(drop=True)


def test_weighted_regression_with_a_test_data_set_scores_as_by_hand(backend):
    frame = make_regression_frame(400).round(6).assign(w=np.arange(400) % 3)
    test, frame = frame[300:], frame[:300]
    test_id = InProcessRun.from_frame(backend, test, studies=LINEAR_STUDIES).load_inputs()
    split = {"test_dataset": test_id.spec["dataset"]}
    run = InProcessRun.from_frame(backend, frame, studies=LINEAR_STUDIES, weight="w", split=split)
    training = build_training_rows(backend, run.id, "parquet").frame
    unlabelled = build_unlabelled_rows(backend, run.id, "parquet").frame
    expected = frame[frame.a.isin(training.a)][[*"abcde", "w", "label"]].reset_index(drop=True)
    pd.testing.assert_frame_equal(training, expected, check_dtype=False)
    assert list(unlabelled) == ["row_key", *"abcde"]

    estimator = LinearRegression().fit(training[[*"abcde"]], training.label, training.w)
    predictions = unlabelled.assign(prediction=estimator.predict(unlabelled[[*"abcde"]]))
    row = run.evaluate(models=[upload_frame(run, predictions[::-1])])["rows"][0]
    for part, rows in ("test", test), ("validation", frame[~frame.a.isin(training.a)]):
        outputs = estimator.predict(rows[[*"abcde"]])
        expected_loss = mean_squared_error(rows.label, outputs, sample_weight=rows.w)
        assert row[f"{part}_loss"] == pytest.approx(expected_loss)


def test_order_and_keys_reveal_neither_labels_nor_parts(backend):
    frame = make_classification_frame(900).round(6).sort_values("label", ignore_index=True)
    frame["part"] = np.where(frame.index % 3, "train", "test")
    fields = {"studies": LINEAR_STUDIES, "split": {"column": "part"}}
    run = InProcessRun.from_frame(backend, frame, **fields)
    unlabelled = build_unlabelled_rows(backend, run.id, "parquet").frame
    rows = look_up_rows(frame, unlabelled)
    assert unlabelled.row_key.is_monotonic_increasing
    for column in rows.label, rows.part:
        assert abs(np.corrcoef(pd.factorize(column)[0], rows.index)[0, 1]) < 0.25
    other_run = InProcessRun.from_frame(backend, frame, exclude=["b"], **fields)
    other_unlabelled = build_unlabelled_rows(backend, other_run.id, "parquet").frame
    pd.testing.assert_frame_equal(other_unlabelled, unlabelled.drop(columns="b"))


@pytest.mark.parametrize("position", ["default", "first", "last"])
def test_perfect_upload_is_the_champion_only_if_named_first(backend, position):
    frame = make_classification_frame(classes=2).round(6)
    run = InProcessRun.from_frame(backend, frame, studies=LINEAR_STUDIES)
    unlabelled = build_unlabelled_rows(backend, run.id, "parquet").frame
    [linear_id] = run.load_inputs().leader_ids
    model_id = upload_frame(run, unlabelled.assign(label=look_up_rows(frame, unlabelled).label))
    assert run.load_inputs().leader_ids == [linear_id]
    assert "cannot be checked" in run.load_digest().outline[-2].notes[0]
    expected_ids = [model_id, linear_id] if position == "first" else [linear_id, model_id]
    evaluation = run.evaluate(models=None if position == "default" else expected_ids)
    assert evaluation["finalists"] == expected_ids
    assert evaluation["rows"][expected_ids.index(model_id)]["test_accuracy"] == 1
    verdict = " ".join(statement.text for statement in run.load_digest().verdict)
    assert ("made outside" in verdict) == ("no check found" not in verdict) == (position == "first")


def test_uploaded_labels_of_a_rare_class_are_scored_as_given(backend):
    """Predicting 'yes' for every row would have the better F1."""
    frame = make_classification_frame().round(6)
    frame["label"] = np.where(frame.b > frame.b.quantile(0.75), "yes", "no")
    run = InProcessRun.from_frame(backend, frame, studies=LINEAR_STUDIES)
    rows = build_unlabelled_rows(backend, run.id, "parquet").frame
    model_id = upload_frame(run, rows.assign(label=np.where(rows.b == rows.b.max(), "yes", "no")))
    row = run.evaluate(models=[model_id])["rows"][0]
    assert row["threshold"] == 0.5
    assert row["test_accuracy"] > 0.7


def test_swapped_classes_and_misaligned_values_get_a_warning(backend):
    def list_warnings(run, frame):
        content = frame.to_csv(index=False).encode()
        return add_uploaded_model(backend, run.id, "mine", content, ReadOptions())[1]

    frame = make_regression_frame().round(6)
    run = InProcessRun.from_frame(backend, frame, studies=LINEAR_STUDIES)
    rows = build_unlabelled_rows(backend, run.id, "parquet").frame
    values = look_up_rows(frame, rows).label.to_numpy()
    assert list_warnings(run, rows.assign(prediction=values)) == []
    assert "worse than guessing" in list_warnings(run, rows.assign(prediction=values[::-1]))[0]
    frame["label"] = np.where(frame.b > frame.b.median(), "yes", "no")
    run = InProcessRun.from_frame(backend, frame, studies=LINEAR_STUDIES)
    rows = build_unlabelled_rows(backend, run.id, "parquet").frame
    assert list_warnings(run, rows.assign(prob_yes=rows.b.rank(pct=True))) == []
    assert "worse than" in list_warnings(run, rows.assign(prob_no=rows.b.rank(pct=True)))[0]


def test_explanation_finds_a_planted_segment_and_wrong_label(backend):
    generator = np.random.default_rng(0)
    frame = make_classification_frame(2000).round(6)
    fields = {"studies": LINEAR_STUDIES, "split": {"validation": 0.5}}
    run = InProcessRun.from_frame(backend, frame, **fields)
    unlabelled = build_unlabelled_rows(backend, run.id, "parquet").frame
    labels = look_up_rows(frame, unlabelled).label.str[-1].astype(int).to_numpy()
    probabilities = np.eye(3)[labels] * 0.97 + 0.01
    is_weak = unlabelled.e > frame.e.quantile(0.7)
    probabilities[is_weak] = generator.dirichlet([30, 30, 30], is_weak.sum())
    validation_rows = frame.iloc[backend.files.load_identities(run.id).index[-1000:] - 1]
    is_validation = unlabelled.a.isin(validation_rows.a)
    wrong_index = (is_validation & ~is_weak).argmax()
    probabilities[wrong_index] = np.roll(probabilities[wrong_index], 1)
    columns = [f"class {index}" for index in range(3)]
    predictions = pd.DataFrame(probabilities, columns=columns).assign(row_key=unlabelled.row_key)

    explanation = explain_predictions(backend, upload_frame(run, predictions))
    assert explanation.segments[0].columns == ["e"]
    assert frame.a[explanation.label_issues[0].row - 1] == unlabelled.a[wrong_index]
    expected = confusion_matrix(labels[is_validation], probabilities[is_validation].argmax(axis=1))
    assert explanation.confusion == expected.tolist()


def test_run_without_validation_rows_tests_a_named_upload(backend):
    frame = make_classification_frame(classes=2).round(6)
    run = InProcessRun.from_frame(backend, frame, studies=LINEAR_STUDIES, split={"validation": 0})
    unlabelled = build_unlabelled_rows(backend, run.id, "csv").frame
    model_id = upload_frame(run, unlabelled.assign(label=look_up_rows(frame, unlabelled).label))
    assert run.evaluate(models=[model_id])["rows"][0]["test_accuracy"] == 1
    assert "made outside" in run.load_digest().verdict[0].text


def test_images_are_handed_out_as_files_in_parquet_and_tested_across_runs(backend):
    files = images.make_class_files(20)
    content = images.encode_zip(files)
    dataset_id = datasets.upload_dataset(backend, "t.zip", content, ReadOptions()).id
    studies = [{"kind": "train", "model": {"family": "linear", "image_encoder": "pixels"}}]
    run, other = (InProcessRun(backend, {"dataset": dataset_id, "studies": studies}) for _ in "ab")
    with pytest.raises(InvalidInput, match="Use format='parquet'"):
        build_unlabelled_rows(backend, run.id, "csv")
    parquet = frame_to_parquet(build_unlabelled_rows(backend, run.id, "parquet").frame)
    unlabelled = pd.read_parquet(io.BytesIO(parquet))
    assert list(unlabelled) == ["row_key", "image"]
    pixels = [np.asarray(Image.open(io.BytesIO(cell))) for cell in unlabelled.image]
    labels = ["red" if image[..., 0].mean() > image[..., 1].mean() else "green" for image in pixels]
    model_id = upload_frame(run, unlabelled[["row_key"]].assign(prediction=labels))
    assert explain_predictions(backend, model_id).segments == []
    rows = run.evaluate(models=[model_id, *other.load_inputs().leader_ids])["rows"]
    assert rows[0]["test_accuracy"] > 0.8
    assert rows[1]["test_loss"] == other.evaluate()["rows"][0]["test_loss"]


def test_repeated_upload_adds_nothing_and_a_deletion_frees_the_limit(backend, monkeypatch):
    monkeypatch.setattr(limits, "UPLOADED_MODELS", 2)
    run = InProcessRun.from_frame(backend, make_regression_frame(), studies=LINEAR_STUDIES)
    rows = build_unlabelled_rows(backend, run.id, "parquet").frame
    model_ids = [upload_frame(run, rows.assign(prediction=value)) for value in (0, 0, 1)]
    assert model_ids[0] == model_ids[1] != model_ids[2]
    with pytest.raises(Conflict, match="2 uploaded models"):
        upload_frame(run, rows.assign(prediction=2))
    models.delete_model(backend, model_ids[0])
    assert not backend.files.has_sealed_predictions(*model_ids[0].split("-"))
    assert upload_frame(run, rows.assign(prediction=0)) == model_ids[0]


def test_client_and_commands_reach_uploaded_models(api, tmp_path):
    def run_command(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--url", str(api.base_url)])
        assert result.exit_code == 0, result.output
        return result.stdout

    with Client(str(api.base_url)) as client:
        frame = make_classification_frame(seed=201).assign(label=lambda rows: rows.a > rows.b)
        run = client.run(frame, "label", studies=LINEAR_STUDIES, progress=False)
        training, unlabelled = run.training_rows(), run.unlabelled_rows()
        estimator = LogisticRegression().fit(training.drop(columns="label"), training.label)
        outputs = estimator.predict_proba(unlabelled)
        predictions = pd.DataFrame(outputs, unlabelled.index, estimator.classes_)
        with pytest.raises(Refused, match="1 missing key"):
            run.upload_predictions(predictions[1:])
        model = run.upload_predictions(predictions, "logistic")
        assert len(model.validation_predictions()) == model.explain()["checked_rows"]
        with pytest.warns(UserWarning, match="cannot be checked"):
            assert client.compare_models(model, run)["first"].tolist() == [model.id]

        run_command("rows", run.id, "--out", tmp_path)
        rows = pd.read_csv(tmp_path / "unlabelled.csv")
        rows.assign(prediction=rows.a > rows.b).to_csv(tmp_path / "rule.csv")
        output = run_command("upload-predictions", run.id, tmp_path / "rule.csv", "--json")
        uploaded = json.loads(output)
        assert (uploaded["row"]["name"], uploaded["row"]["validation_accuracy"]) == ("rule.csv", 1)
        assert "Differences" in run_command("compare", uploaded["id"], model.id, run.id)
        assert "By class" in run_command("explain", model.id)

        run.evaluate([model])
        assert "made outside" in run.report()
        for call in model.coefficients, model.card, lambda: run.predict(frame):
            with pytest.raises(Refused, match="fitted outside the service"):
                call()
