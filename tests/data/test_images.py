import gzip
import struct

import numpy as np
import pytest

from heldout_core.data.catalog import CATALOG
from heldout_core.data.image_preparation import prepare_images
from heldout_core.data.spec import DataSpec
from heldout_core.errors import Unavailable
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.preprocessing import PreprocessingConfig, TrainingRows, to_float32
from heldout_core.readers.images import Images
from heldout_core.settings import Settings

PIXELS = np.random.default_rng(0).integers(256, size=(120, 5, 5), dtype=np.uint8)
LABELS = np.arange(120) % 3
SPEC = DataSpec(dataset="d", target="label", split={"validation": 0.2})


@pytest.fixture
def settings(tmp_path):
    """Settings whose dataset directory contains a small data set in MNIST's format."""
    (tmp_path / "mnist").mkdir()
    for part, rows in ("train", slice(100)), ("t10k", slice(100, None)):
        for name, array in ("images-idx3", PIXELS[rows]), ("labels-idx1", LABELS[rows]):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            content = gzip.compress(header + array.astype(np.uint8).tobytes())
            (tmp_path / f"mnist/{part}-{name}-ubyte.gz").write_bytes(content)
    return Settings(home=tmp_path, datasets=str(tmp_path))


def test_mnist_is_read_from_a_dataset_directory(settings):
    images = CATALOG["mnist"].load(settings)
    assert np.array_equal(images.pixels, PIXELS)
    assert (images.labels.tolist(), images.train_images) == (LABELS.tolist(), 100)


def test_corrupt_archive_raises_unavailable_with_the_cause(settings):
    (settings.home / "mnist/t10k-labels-idx1-ubyte.gz").write_text("not gzip")
    with pytest.raises(Unavailable, match="Not a gzipped file"):
        CATALOG["mnist"].load(settings)


def test_published_test_set_is_sealed_and_duplicates_stay_in_one_part():
    pixels, labels = PIXELS.copy(), LABELS.copy()
    pixels[60:100], labels[60:100] = pixels[:40], labels[:40]
    prepared = prepare_images(Images(pixels, labels, list("abc"), 100), SPEC)
    rows = prepared.unsealed
    assert np.array_equal(prepared.sealed.values, PIXELS[100:].reshape(20, 25))
    parts = [{bytes(row) for row in rows.values[part]} for part in (rows.train, rows.validation)]
    assert len(parts[0]) + len(parts[1]) == 60


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("scaling", ["none", "center", "standard"])
def test_pixels_lie_between_0_and_1_before_scaling(scaling, compact):
    rows = prepare_images(Images(PIXELS, LABELS, list("abc"), 100), SPEC).unsealed
    expected = rows.values / 255
    expected = expected - (scaling != "none") * expected[:80].mean(axis=0)
    expected = expected / (expected[:80].std(axis=0) if scaling == "standard" else 1)
    encoder, features = DenseEncoder.fit(
        PreprocessingConfig(1, scaling, compact),
        TrainingRows(rows.feature_schema, rows.values[:80], rows.labels[:80], np.arange(80)),
    )
    all_features = to_float32(np.vstack([features, encoder.transform(rows.values[80:])]))
    assert all_features == pytest.approx(expected, abs=1e-6)
