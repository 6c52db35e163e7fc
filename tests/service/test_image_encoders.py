"""Runs on image files: encoders, the embedding tasks and their cache, and predictions."""

import base64
import io
import subprocess
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from heldout import Client, load_model
from heldout.model import Model
from heldout_core.access.accounts import Caller
from heldout_core.data.image_values import get_image_ids
from heldout_core.errors import InvalidInput, Unavailable
from heldout_core.models.backbones import embedding
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets, models, runs
from heldout_core.services.feature_tables import load_feature_tables
from heldout_core.services.submission import submit_run
from heldout_core.serving.coefficients import list_coefficients
from heldout_core.store import images as image_store
from heldout_core.store import layout
from heldout_core.store.records import RunRecord, TaskRecord
from heldout_core.studies.run_spec import RunSpec
from heldout_worker.runner import Runner
from tests import support
from tests.backbones import WIDTH, save_tiny_backbone
from tests.docs.markdown import extract_code_blocks
from tests.docs.scripts import run_script
from tests.images import (
    encode_image,
    encode_npz,
    encode_zip,
    make_class_files,
    make_photograph,
    upload_content,
)
from tests.in_process import InProcessRun

FILES = make_class_files(30)
NEW_FILES = make_class_files(3, first_seed=1000)


def build_train_study(name="train", **model):
    return {"kind": "train", "name": name, "model": {"family": "linear"} | model}


def build_spec(backend, content=None, studies=None, **fields):
    dataset = upload_content(backend, content or encode_zip(FILES))
    return {"dataset": dataset, "studies": studies or [build_train_study()]} | fields


def read_run(backend, run_id):
    [record] = support.read_records(backend, RunRecord, id=run_id)
    return record


def count_computed_images(backend, run_id):
    run = read_run(backend, run_id)
    assert run.state == "succeeded", run.error
    assert run.progress["images_done"] == run.progress["images_planned"]
    return run.progress["images_done"] - run.progress["images_reused"]


def get_row(run, name="train"):
    return run.load_inputs().studies[name].rows[0].model_dump()


def export_champion(run):
    run.evaluate()
    model_id = get_row(run)["model_id"]
    return Model(models.build_standalone_export(run.backend, model_id, is_admin=True))


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


@pytest.fixture(scope="module")
def backbone_setting(tmp_path_factory):
    save_tiny_backbone(directory := tmp_path_factory.mktemp("backbone"))
    return f"tiny={directory}"


@pytest.fixture
def backend(tmp_path, backbone_setting, monkeypatch):
    monkeypatch.setattr(image_store, "SHARD_IMAGE_COUNT", 8)
    with support.open_backend(tmp_path / "home", backbones=backbone_setting) as backend:
        yield backend


def test_default_model_is_scikit_learn_on_the_backbone_embeddings(backend):
    run = InProcessRun(backend, build_spec(backend))
    assert get_row(run)["image_encoder"] == "tiny"
    fit, store = models.open_model(backend, get_row(run)["model_id"])
    rows = store.rows
    features = rows.images.load_embeddings("tiny", get_image_ids(rows.feature_schema, rows.values))
    assert features.shape == (len(rows.labels), WIDTH)
    reference = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8))
    reference.fit(features[rows.train].astype(float), rows.labels[rows.train])
    expected = reference.predict_proba(features[rows.validation].astype(float))
    np.testing.assert_allclose(store.load_predictions(fit).outputs, expected, atol=1e-3)


def test_later_runs_embed_only_new_images(backend):
    first = InProcessRun(backend, build_spec(backend))
    assert count_computed_images(backend, first.id) == len(FILES)
    second = InProcessRun(backend, build_spec(backend))
    assert count_computed_images(backend, second.id) == 0
    assert get_row(second)["validation_loss"] == get_row(first)["validation_loss"]
    runs.delete_run(backend, first.id)
    assert not layout.list_owned_files(backend.files.blobs, f"runs/{first.id}")
    # The additional images double the shard count.
    renamed_files = {name.replace(".png", "b.png"): content for name, content in FILES.items()}
    third = InProcessRun(backend, build_spec(backend, encode_zip(renamed_files | NEW_FILES)))
    assert count_computed_images(backend, third.id) == len(NEW_FILES)


def test_embeddings_are_not_copied_from_another_user(backend):
    for name in "ann", "bob":
        caller = Caller(name, is_admin=False)
        content = encode_zip(FILES)
        dataset = datasets.upload_dataset(backend, "a.zip", content, ReadOptions(), caller=caller)
        spec = RunSpec(dataset=dataset.id, studies=[build_train_study()])
        run_id = submit_run(backend, spec, caller)
        support.drain_queue(backend)
        assert count_computed_images(backend, run_id) == len(FILES)


def test_resumed_run_keeps_its_finished_shards_and_needs_no_data_set(backend):
    spec = build_spec(backend)
    run_id = submit_run(backend, RunSpec(**spec))
    tasks = support.read_records(backend, TaskRecord)
    assert sorted(task.kind for task in tasks) == ["embedding"] * 4 + ["overview"]
    Runner(backend, "cpu", "cpu").run_next_task()
    assert 0 < read_run(backend, run_id).progress["images_done"] < len(FILES)
    runs.cancel_run(backend, run_id)
    backend.files.delete_dataset(spec["dataset"])
    runs.resume_run(backend, run_id)
    assert len(support.read_records(backend, TaskRecord, kind="embedding")) == 3
    support.drain_queue(backend)
    assert count_computed_images(backend, run_id) == len(FILES)


def test_backbone_tasks_go_to_a_live_gpu_worker(backend):
    Runner(backend, "gpu", "cpu").send_heartbeat()
    studies = [build_train_study(), build_train_study("pixels", image_encoder="pixels")]
    submit_run(backend, RunSpec(**build_spec(backend, studies=studies)))
    tasks = support.read_records(backend, TaskRecord, kind="embedding")
    queues = {(task.subjects[0].split()[1], task.queue) for task in tasks}
    assert queues == {("tiny", "gpu"), ("pixels", "cpu")}


def test_run_without_weights_says_so_and_uses_pixels(tmp_path):
    with support.open_backend(tmp_path / "home", backbones=f"tiny={tmp_path}") as backend:
        run = InProcessRun(backend, build_spec(backend))
        findings = {
            item["code"]: item for item in read_run(backend, run.id).preparation["findings"]
        }
        assert "The run uses pixels" in findings["backbone_unavailable"]["message"]
        assert get_row(run)["image_encoder"] == "pixels"
        with pytest.raises(InvalidInput, match=r"'tiny' is unavailable.*no config\.json"):
            InProcessRun(
                backend, build_spec(backend, studies=[build_train_study(image_encoder="tiny")])
            )


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (build_train_study(image_encoder="a/b"), r"model\.image_encoder.*Choose from: pixels"),
        (build_train_study(family="cnn", image_encoder="tiny"), "requires image_encoder='pixels'"),
        (
            {"kind": "sweep", "model": {"family": "linear"}, "grid": {"image_encoder": ["a/b"]}},
            r"grid\.image_encoder",
        ),
    ],
)
def test_invalid_image_encoder_is_rejected_at_submission(backend, study, message):
    with pytest.raises(InvalidInput, match=message):
        InProcessRun(backend, build_spec(backend, studies=[study]))


def test_image_encoder_on_a_table_is_rejected(backend):
    studies = [build_train_study(image_encoder="pixels")]
    with pytest.raises(InvalidInput, match="requires an image among the features"):
        InProcessRun.from_frame(backend, support.make_classification_frame(), studies=studies)


def test_encoders_are_compared_in_one_run_and_cnn_gets_pixels(backend):
    grid = {"image_encoder": ["pixels", "tiny"]}
    sweep = {"kind": "sweep", "model": {"family": "linear"}, "grid": grid}
    network = build_train_study(family="cnn", channels=[4], epochs=1)
    run = InProcessRun(backend, build_spec(backend, studies=[sweep, network]))
    rows = [row.model_dump() for row in run.load_inputs().studies["sweep"].rows]
    widths = {}
    for row in rows:
        fit, store = models.open_model(backend, row["model_id"])
        widths[row["image_encoder"]] = len(list_coefficients(store.load_predictor(fit))) - 1
    assert widths == {"pixels": 32 * 32 * 3, "tiny": WIDTH}
    assert (get_row(run)["state"], get_row(run)["image_encoder"]) == ("fitted", "pixels")


@pytest.mark.parametrize("is_array_data", [False, True])
def test_diagnosis_of_a_pixel_model_tries_the_backbone(backend, is_array_data):
    labels = np.arange(60) % 2
    pixels = np.stack([make_photograph(seed, (6, 6), tint) for seed, tint in enumerate(labels)])
    content = encode_npz(x=pixels, y=labels) if is_array_data else None
    model = {"family": "linear", "image_encoder": "pixels"}
    studies = [{"kind": "diagnosis", "model": model, "folds": None}]
    run = InProcessRun(backend, build_spec(backend, content, studies))
    rows = [row.model_dump() for row in run.load_inputs().studies["diagnosis"].rows]
    [row] = (row for row in rows if row["remedy"] == "backbone")
    assert (row["state"], row["image_encoder"], row["scaling"]) == ("fitted", "tiny", "standard")
    assert {row["image_encoder"] for row in rows if row["remedy"] != "backbone"} == {"pixels"}


@pytest.mark.parametrize("image_encoder", [None, "tiny"])
def test_array_model_predicts_equally_on_arrays_and_files(backend, tmp_path, image_encoder):
    labels = np.arange(60) % 2
    images = [make_photograph(seed, (8, 6), tint) for seed, tint in enumerate(labels)]
    studies = [build_train_study(image_encoder=image_encoder)]
    content = encode_npz(x=np.stack(images), y=labels)
    run = InProcessRun(backend, build_spec(backend, content, studies))
    assert count_computed_images(backend, run.id) == (60 if image_encoder else 0)
    model = export_champion(run)
    write_files(
        tmp_path, {"a.png": encode_image(images[0]), "a.npz": encode_npz(x=np.stack(images))}
    )
    table = model.predict_table(tmp_path / "a.png")
    assert table.file_name.tolist() == ["a.png"]
    expected = model.predict_proba(tmp_path / "a.npz")[:1]
    np.testing.assert_allclose(table.filter(like="probability"), expected, atol=1e-4)
    images[0].resize((80, 60)).save(tmp_path / "large.png")
    with pytest.warns(UserWarning, match="Resized to the 8 by 6 pixels"):
        model.predict(tmp_path / "large.png")


def test_image_is_one_column_beside_others(backend, tmp_path):
    rng = np.random.default_rng(0)
    manifest = pd.DataFrame({"file": [*FILES], "mass": rng.normal(size=60)})
    manifest["colour"] = rng.choice(["dark", "light"], 60)
    manifest["price"] = 10 * manifest.file.str.startswith("red") + manifest.mass
    content = encode_zip(FILES | {"labels.csv": manifest.to_csv(index=False)})
    studies = [{"kind": "search", "families": ["linear"]}, {"kind": "explain"}, build_train_study()]
    features = ["mass", "image", "colour"]
    spec = build_spec(backend, content, studies, target="price", features=features)
    run = InProcessRun(backend, spec)
    importances = run.load_summary("explain").feature_importances
    assert [row.column for row in importances] == ["image", "mass", "colour"]
    assert set(load_feature_tables(backend, run.id).unsealed.image) < set(FILES.values())
    run.evaluate(models=[model_id := get_row(run)["model_id"]])
    model = Model(models.build_standalone_export(backend, model_id, is_admin=True))
    (tmp_path / "rows.zip").write_bytes(content)
    predictions = model.predict(tmp_path / "rows.zip")
    assert np.corrcoef(predictions, manifest.price)[0, 1] > 0.8
    row = manifest.iloc[0].to_dict() | {"image": FILES[manifest.file[0]]}
    assert model.predict(row) == pytest.approx(predictions[:1], abs=1e-3)
    with pytest.raises(InvalidInput, match="needs the column"):
        model.predict(write_files(tmp_path / "new", NEW_FILES))


def test_export_without_torch_names_the_extra(backend, monkeypatch):
    run = InProcessRun(backend, build_spec(backend))
    monkeypatch.setattr(embedding, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match=r"needs PIL, torch.*heldout-client\[images\]"):
        export_champion(run)


@pytest.fixture(scope="module")
def image_api(tmp_path_factory):
    """A service in which a tiny network has the default backbone's name."""
    save_tiny_backbone(directory := tmp_path_factory.mktemp("weights"), seed=2)
    backbones = f"facebook/dinov2-small={directory}"
    with support.start_service(tmp_path_factory.mktemp("home"), backbones=backbones) as api:
        yield api


def test_service_command_and_export_predict_equally_from_image_files(image_api, tmp_path):
    api = image_api
    directory = write_files(tmp_path / "new", NEW_FILES)
    (tmp_path / "new.zip").write_bytes(encode_zip(NEW_FILES))
    with Client(str(api.base_url)) as client:
        run = client.run(write_files(tmp_path / "train", FILES), studies=[build_train_study()])
        model = run.evaluate().champion
        expected = model.predict(directory)
        assert expected.file_name.tolist() == sorted(NEW_FILES)
        assert (expected.prediction == expected.file_name.str.split("/").str[0]).mean() > 0.8
        first_path = directory / expected.file_name[0]
        single = model.predict(first_path)
        assert single.file_name.tolist() == [first_path.name]
        rows = [{"image": base64.b64encode(first_path.read_bytes()).decode()}]
        path = f"/v1/models/{model.id}/predictions"
        [[from_json, _]] = api.post(path, json={"rows": rows}).json()["probabilities"]
        for actual in from_json, single.probability_green[0]:
            assert actual == pytest.approx(expected.probability_green[0], abs=1e-4)
        assert "base64" in api.post(path, json={"rows": [{"image": "a.png"}]}).json()["detail"]
        for content, message in (b"a\n1\n", "needs images"), (b"image\na.png\n", "base64"):
            assert message in api.post(path, files={"file": content}).json()["detail"]
        later_scores = model.score(directory).set_index("metric").score
        assert later_scores.accuracy > 0.8
        command = [
            support.HELDOUT,
            "predict",
            run.id,
            tmp_path / "new.zip",
            "--url",
            str(api.base_url),
        ]
        from_command = pd.read_csv(io.BytesIO(subprocess.check_output(command)))
        export_path = model.export(tmp_path / "model.safetensors")
    for actual in from_command, load_model(export_path).predict_table(directory):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4, check_dtype=False)


def test_examples_of_the_images_document(image_api, tmp_path):
    blocks = partial(extract_code_blocks, "docs/images.md")
    write_files(tmp_path / "photos", FILES)
    files = {
        "photos.zip": encode_zip(FILES),
        "new/1.jpg": encode_image(make_photograph(1000), "JPEG"),
        "example.py": blocks("python")[0].encode(),
        "sweep.json": blocks("json")[0].encode(),
    }
    commands = "".join(blocks("sh")).replace("MODEL_ID", "$champion")
    commands = commands.replace(
        "curl", "champion=$(heldout export RUN_ID --json | jq -r .model_id)\ncurl", 1
    )
    script = f"{commands}python example.py\nheldout run sweep.json"
    output = run_script(image_api, write_files(tmp_path, files), script)
    assert "from images (by default as embeddings of the pretrained" in " ".join(output.split())
    assert "relies most on" not in output
    for expected in '"1.jpg","red",', '"predictions":["red"]', "['red']", "pixels":
        assert expected in output
