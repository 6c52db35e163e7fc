"""Backbones give their libraries' embeddings, and load nothing but listed safetensors files."""

import io
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from pydantic import ValidationError
from torchvision.transforms.functional import normalize, to_tensor

from heldout_core.data.image_encoding import PIXELS, ImageEncoding
from heldout_core.errors import Conflict
from heldout_core.models.backbones.embedding import Embedder
from heldout_core.models.backbones.sources import BackboneSources
from heldout_core.settings import Settings
from tests import backbones
from tests.images import encode_image, make_photograph

CONTENTS = [encode_image(make_photograph(seed, tint=seed % 3)) for seed in range(3)]
RESNET = "timm/resnet18.a1_in1k"


def embed_contents(sources, name, **options):
    encoding = ImageEncoding(pixel_shape=(4, 4), backbones={name: sources.describe(name)})
    return Embedder(sources.read_weights, **options).embed(encoding, name, CONTENTS)


def build_reference_inputs(size, means, deviations):
    images = (Image.open(io.BytesIO(content)).resize((size, size)) for content in CONTENTS)
    return torch.stack([normalize(to_tensor(image), means, deviations) for image in images])


@pytest.fixture
def sources(tmp_path):
    backbones.save_tiny_backbone(tmp_path)
    return BackboneSources({"tiny": tmp_path})


def test_transformers_backbone_returns_the_class_token(tmp_path):
    model = backbones.save_tiny_backbone(tmp_path)
    inputs = build_reference_inputs(backbones.INPUT_SIZE, backbones.MEANS, backbones.DEVIATIONS)
    expected = model(inputs).pooler_output.detach()
    actual = embed_contents(BackboneSources({"tiny": tmp_path}), "tiny")
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert actual.std(axis=0).max() > 0.01


def test_hub_backbone_matches_timm_and_bfloat16_stays_close():
    sources = BackboneSources({RESNET: None})
    actual = embed_contents(sources, RESNET)
    model = timm.create_model(f"hf-hub:{RESNET}", pretrained=True, num_classes=0).eval()
    inputs = build_reference_inputs(224, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    np.testing.assert_allclose(actual, model(inputs).detach(), atol=1e-4)
    rounded = embed_contents(sources, RESNET, allows_bfloat16=True)
    assert np.linalg.norm(rounded - actual) < 0.1 * np.linalg.norm(actual)


def test_cache_key_follows_the_weights_and_not_the_name(tmp_path):
    for name, seed in ("first", 0), ("copy", 0), ("other", 1):
        backbones.save_tiny_backbone(tmp_path / name, seed)
    sources = BackboneSources({path.name: path for path in tmp_path.iterdir()})
    described = {name: sources.describe(name) for name in sources.directories}
    encoding = ImageEncoding(pixel_shape=(4, 4), backbones=described)
    first, copy, other, pixels = map(encoding.compute_cache_key, ("first", "copy", "other", PIXELS))
    assert first == copy
    assert len({first, other, pixels}) == 3


def test_changed_weights_are_refused(sources, tmp_path):
    backbone = sources.describe("tiny")
    backbones.save_tiny_backbone(tmp_path, seed=1)
    with pytest.raises(Conflict, match="has changed since the run was submitted"):
        sources.read_weights(backbone)


def test_unlisted_backbone_is_refused(sources):
    with pytest.raises(Conflict, match="not in HELDOUT_BACKBONES"):
        BackboneSources({}).read_weights(sources.describe("tiny"))


def test_weights_in_another_format_or_truncated_are_refused(sources, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(Conflict, match="not those of a timm or transformers image model"):
        sources.describe("tiny")
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(Conflict, match=r"has no model\.safetensors"):
        sources.describe("tiny")


def test_code_that_a_config_names_is_ignored(sources, tmp_path):
    expected, path = embed_contents(sources, "tiny"), tmp_path / "config.json"
    (tmp_path / "custom.py").write_text("raise SystemExit")
    config = json.loads(path.read_text()) | {"auto_map": {"AutoModel": "custom.Model"}}
    path.write_text(json.dumps(config))
    np.testing.assert_array_equal(embed_contents(sources, "tiny"), expected)
    path.write_text(json.dumps(config | {"model_type": "custom"}))
    with pytest.raises(Conflict, match="model_type='custom' is not one of"):
        sources.describe("tiny")


def test_setting_lists_hub_names_and_directories(tmp_path):
    settings = Settings(backbones=f"mine={tmp_path}, {RESNET}")
    assert [*settings.backbone_directories.items()] == [("mine", tmp_path), (RESNET, None)]
    assert Settings(backbones="none").backbone_directories == {}
    for text in "pixels", "mine=", "a/b/c", "../a", "a,,b":
        with pytest.raises(ValidationError, match="OWNER/MODEL or NAME=DIRECTORY"):
            Settings(backbones=text)
