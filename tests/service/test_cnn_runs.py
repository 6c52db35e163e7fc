"""The family `cnn` in studies, the test evaluation and exports."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from heldout import load_model
from heldout_core.errors import InvalidInput
from heldout_core.models.cnn.spec import CnnSpec
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.services.models import load_tested_export
from heldout_core.store.records import EvaluationRecord, RunRecord
from heldout_core.studies.context import StudyContext
from heldout_core.studies.diagnosis.remedies import list_remedies
from tests.images import encode_image, encode_npz, encode_zip, make_photograph, upload_content
from tests.in_process import InProcessRun
from tests.models.test_cnn import make_examples
from tests.support import read_records

CNN = {"family": "cnn", "channels": [4, 8], "batch_size": 16, "epochs": 4, "learning_rate": 0.02}
PREDICT_WITHOUT_TORCH = """
import sys
from heldout import load_model
print(*load_model(sys.argv[1]).predict(sys.argv[2]))
assert "torch" not in sys.modules
"""


def run_study(backend, examples, study):
    dataset = upload_content(backend, encode_npz(x=examples.features, y=examples.labels))
    return InProcessRun(backend, {"dataset": dataset, "studies": [{"name": "cnn"} | study]})


def test_swept_network_is_tested_and_its_export_predicts_without_torch(backend, tmp_path):
    model = CNN | {"class_weight": "balanced", "patience": 2, "flip": True}
    study = {"kind": "sweep", "model": model, "grid": {"shift": [0, 1]}, "folds": 2}
    run = run_study(backend, make_examples(300, shape=(8, 10, 3)), study)
    rows = run.load_inputs().studies["cnn"].rows
    assert [row.model_dump()["validation_accuracy"] > 0.8 for row in rows] == [True, True]
    run.evaluate()
    [evaluation] = read_records(backend, EvaluationRecord)
    export = load_tested_export(backend, evaluation.finalists[0])
    assert export.predictor.model.family == "cnn"
    new_examples = make_examples(30, seed=1, shape=(8, 10, 3))
    model_path, images_path = tmp_path / "model.safetensors", tmp_path / "new.npz"
    model_path.write_bytes(export.to_bytes())
    images_path.write_bytes(encode_npz(x=new_examples.features))
    command = [sys.executable, "-c", PREDICT_WITHOUT_TORCH, model_path, images_path]
    predictions = np.array(subprocess.check_output(command, text=True).split(), dtype=int)
    assert np.mean(predictions == new_examples.labels) > 0.9


def make_photograph_files(count):
    """Photographs with a table of their `tint`, which is the index of the brightest channel."""
    table = pd.DataFrame({"file_name": [f"{index}.png" for index in range(count)]})
    table = table.assign(tint=np.arange(count) % 3, importance=1 + np.arange(count) % 7)
    files = {
        row.file_name: encode_image(make_photograph(row.Index, (48, 36), row.tint))
        for row in table.itertuples()
    }
    return files | {"labels.csv": table.to_csv(index=False)}


def test_weighted_regression_on_photographs_predicts_from_files(backend, tmp_path):
    spec = {
        "dataset": upload_content(backend, encode_zip(make_photograph_files(90))),
        "target": "tint",
        "task": "regression",
        "studies": [{"kind": "train", "model": CNN | {"epochs": 10}}],
    }
    with pytest.raises(InvalidInput, match="requires an image as the only feature"):
        InProcessRun(backend, spec)
    evaluation = InProcessRun(backend, spec | {"weight": "importance"}).evaluate()
    assert evaluation["rows"][0]["test_r2"] > 0.8
    model_path, image_path = tmp_path / "model.safetensors", tmp_path / "new.jpg"
    model_path.write_bytes(load_tested_export(backend, evaluation["champion"]).to_bytes())
    make_photograph(1000, tint=2).save(image_path)
    assert load_model(model_path).predict(image_path) == pytest.approx([2], abs=0.5)


def test_diagnosis_tries_each_augmentation_and_offers_a_cnn_to_other_families(backend):
    run_study(backend, make_examples(60, shape=(8, 8)), {"kind": "train", "model": CNN})
    [run] = read_records(backend, RunRecord)
    context = StudyContext.model_validate(run.context)
    candidates, _ = list_remedies(CnnSpec(), context, None, 40)
    assert {
        candidate.extra_columns["action"]
        for candidate in candidates
        if candidate.extra_columns["remedy"] == "augmentation"
    } == {
        "set shift to 1",
        "set flip to true",
        "set rotation to 10, color_jitter to 0.3",
    }
    candidates, _ = list_remedies(MlpSpec(), context, None, 40)
    assert [
        candidate.model.shift for candidate in candidates if candidate.model.family == "cnn"
    ] == [1]


@pytest.mark.parametrize("kind", ["train", "diagnosis", "learning_curve"])
def test_table_without_images_is_refused(backend, kind):
    with pytest.raises(InvalidInput, match="requires an image as the only feature"):
        InProcessRun(backend, {"dataset": "iris", "studies": [{"kind": kind, "model": CNN}]})


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"kind": "train", "model": CNN | {"stride": 9}}, "stride=9 exceeds .* 8 pixels"),
        ({"kind": "sweep", "model": CNN, "grid": {"shift": [1, 9]}}, "shift=9 exceeds"),
        ({"kind": "leakage", "model": CNN}, "family='cnn' cannot train"),
    ],
)
def test_unsuitable_settings_are_refused(backend, study, message):
    with pytest.raises(InvalidInput, match=message):
        run_study(backend, make_examples(60, shape=(8, 8)), study)
