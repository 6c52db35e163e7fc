"""Runs on images: copies, the scale of pixels, and the pictures in the report."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from heldout.model import Model
from heldout_core.plotting.gallery import build_gallery
from heldout_core.plotting.plots import Gallery, Plot
from heldout_core.plotting.rendering import render_plot
from heldout_core.readers.files import read_file
from heldout_core.services.models import load_export_file
from tests.images import (
    add_noise,
    encode_image,
    encode_npz,
    encode_zip,
    make_class_files,
    upload_content,
)
from tests.in_process import InProcessRun

LINEAR = {"family": "linear", "C": 100}
TRAIN = {"kind": "train", "model": LINEAR}
DIGITS = load_digits()
MASKS, MASK_LABELS = DIGITS.images[:300] > 7, DIGITS.target[:300]


def start_run(backend, content, *studies):
    return InProcessRun(
        backend, {"dataset": upload_content(backend, content), "studies": [TRAIN, *studies]}
    )


def export_model(run):
    return Model(load_export_file(run.backend, run.evaluate()["rows"][0]["model_id"], True))


def decode_pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)))


def test_noisy_copies_with_random_labels_score_at_chance(backend):
    generator = np.random.default_rng(0)
    originals = generator.permutation(np.arange(100).repeat(4))
    pixels = generator.integers(256, size=(100, 12, 12))[originals]
    labels = (generator.permutation(100) % 10)[originals]
    run = start_run(backend, encode_npz(x=add_noise(pixels, 3), y=labels))
    assert run.load_inputs().preparation["findings"][0]["code"] == "near_duplicates"
    assert run.evaluate()["rows"][0]["test_accuracy"] < 0.4


@pytest.mark.parametrize("train_dtype", [np.float32, np.uint8])
def test_masks_give_the_same_predictions_in_every_form(backend, tmp_path, train_dtype):
    model = export_model(start_run(backend, encode_npz(x=MASKS.astype(train_dtype), y=MASK_LABELS)))
    masks, labels = MASKS[:40].astype(np.uint8), MASK_LABELS[:40]
    contents = [encode_npz(x=masks.astype(dtype)) for dtype in (np.float32, np.uint8, bool, int)]
    contents.append(encode_npz(x=255 * masks))
    files = {f"{index:02}.png": encode_image(Image.fromarray(masks[index])) for index in range(40)}
    contents.append(encode_zip(files))
    rows = [{f"pixel_{y}_{x}": int(mask[y, x]) for y, x in np.ndindex(8, 8)} for mask in masks]
    expected = model.predict(rows)
    assert np.mean(expected == labels) > 0.9
    for content in contents:
        (tmp_path / "new").write_bytes(content)
        assert np.array_equal(model.predict(tmp_path / "new"), expected)


def test_counts_of_0_and_1_are_not_scaled_for_a_model_of_counts(backend, tmp_path):
    model = export_model(start_run(backend, encode_npz(x=DIGITS.images[:300], y=MASK_LABELS)))
    (tmp_path / "new").write_bytes(encode_npz(x=MASKS[:5].astype(np.float32)))
    assert model.features(tmp_path / "new") == pytest.approx(MASKS[:5].reshape(5, -1) / 255)


def test_masks_have_one_scale_within_a_file_and_keep_their_row_hashes():
    content = encode_npz(
        x=MASKS.astype(float), y=MASK_LABELS, x_test=MASKS.astype(np.uint8), y_test=MASK_LABELS
    )
    assert np.array_equal(*np.split(read_file(content)[0].pixels, 2))
    # Format 1 did not scale integers, and another image's 2 still prevents it.
    counts = np.concatenate([MASKS, np.full((1, 8, 8), 2)])
    scaled, unscaled = (
        read_file(encode_npz(x=x, y=np.zeros(len(x))))[0].to_table().frame
        for x in (counts[:-1], counts)
    )
    assert scaled.equals(unscaled[:-1])


def test_grayscale_image_is_not_shown_as_its_negative():
    pixels = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)
    format_1_plot = Plot(title="", panels=[Gallery(images=[pixels.tolist()], captions=["a"])])
    for plot in build_gallery("", [Image.fromarray(pixels)], ["a"]), format_1_plot:
        [embedded] = re.findall(rb"base64,([^\"]+)", render_plot(plot, "svg"))
        shown = decode_pixels(base64.b64decode(embedded))[..., 0]
        assert np.abs(shown.astype(int) - pixels).max() <= 1


def test_report_shows_mistakes_and_duplicates_but_no_sealed_image(backend, tmp_path):
    files = make_class_files(30, prefix="train/")
    files |= make_class_files(6, prefix="val/", first_seed=100)
    files |= make_class_files(6, prefix="test/", first_seed=200)
    files["val/green/wrong.png"] = files.pop("val/red/red0.png")
    for name, original in ("copy", "train/red/red1.png"), ("leak", "test/red/red1.png"):
        noisy_copy = add_noise(decode_pixels(files[original]), 3)
        files[f"train/red/{name}.png"] = encode_image(Image.fromarray(noisy_copy))
    run = start_run(backend, encode_zip(files), {"kind": "explain"})

    def load_names(stem):
        rows = json.loads(backend.files.load_artifact(run.id, f"{stem}.json"))
        return [row["file_name"] for row in rows]

    assert load_names("data.duplicates") == ["train/red/copy.png", "train/red/red1.png"]
    assert load_names("explain.mistakes") == ["val/green/wrong.png"]
    assert load_names("explain.label_issues") == ["val/green/wrong.png"]
    [matrix] = backend.files.load_plot(run.id, "explain.confusion").panels
    assert (matrix.labels, matrix.counts) == (["green", "red"], [[6, 1], [0, 5]])
    for stem in "data.images", "data.duplicates", "explain.mistakes", "explain.label_issues":
        [gallery] = backend.files.load_plot(run.id, stem).panels
        for image, caption in zip(gallery.images, gallery.captions, strict=True):
            name = caption.splitlines()[0]
            assert not name.startswith("test/")
            assert np.array_equal(
                decode_pixels(base64.b64decode(image)), decode_pixels(files[name])
            )

    model = export_model(run)
    assert len(backend.files.load_plot(run.id, "test.images").panels[0].images) == 10
    (directory := tmp_path / "new").mkdir()
    (directory / "a.png").write_bytes(files["test/red/red0.png"])
    predictions = model.predict_table(directory)[["file_name", "prediction"]]
    assert predictions.to_numpy().tolist() == [["a.png", "red"]]


def test_relabelled_images_keep_their_partitions(backend):
    files = make_class_files(20)
    moved = {name.replace("red/red1", "green/moved"): content for name, content in files.items()}
    runs = [start_run(backend, encode_zip(contents)) for contents in (files, moved)]
    first, second = (backend.files.load_sealed_rows(run.id).values for run in runs)
    assert sorted(first.ravel()) == sorted(second.ravel())
