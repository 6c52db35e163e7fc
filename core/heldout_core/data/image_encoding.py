"""The part of a feature schema that describes how images become numbers."""

import hashlib
import math
from collections.abc import Iterable

import numpy as np

from heldout_core.arrays import Floats, Values
from heldout_core.schema import Row, StoredModel

PIXELS = "pixels"
# Hashed into each cache key. Increment it when an encoder's output for an image changes.
ENCODER_VERSION = 1
# A float64 holds every smaller integer exactly.
ID_COUNT = 2**53


def compute_image_ids(contents: Iterable[bytes]) -> Floats:
    """Hash each image to a whole number, which is its cell in a matrix of values."""
    digests = (hashlib.sha256(content).digest() for content in contents)
    return np.array([int.from_bytes(digest[:8]) % ID_COUNT for digest in digests], dtype=float)


def compute_array_ids(pixels: Values, shape: tuple[int, ...]) -> Floats:
    """Return the image ids of an array data set's rows."""
    header = str(shape).encode()
    return compute_image_ids(header + row.tobytes() for row in pixels)


class Backbone(StoredModel):
    """A pretrained network: all that its embeddings depend on, with a hash for its weights."""

    name: str
    revision: str | None
    """The commit on the hub. None for a directory."""
    weights_sha256: str
    config: Row
    """The architecture, in the format of timm or of transformers."""
    input_size: int
    channel_means: list[float]
    channel_deviations: list[float]
    width: int

    @property
    def is_timm_model(self) -> bool:
        return "architecture" in self.config

    def describe_function(self) -> str:
        """Backbones with equal descriptions have equal outputs."""
        return self.model_dump_json(exclude={"name", "revision"})


class ImageEncoding(StoredModel):
    pixel_shape: tuple[int, ...]
    """The output of the `pixels` encoder: (height, width), or with a last axis of 3 colours."""
    has_photographs: bool = False
    """Whether most images are larger than `pixel_shape`."""
    default_encoder: str = PIXELS
    backbones: dict[str, Backbone] = {}
    """The backbones that the run's models may use."""

    def get_width(self, image_encoder: str) -> int:
        if image_encoder == PIXELS:
            return math.prod(self.pixel_shape)
        return self.backbones[image_encoder].width

    def compute_cache_key(self, image_encoder: str) -> str:
        """Encoders with equal keys have equal outputs, in any run."""
        description = str(self.pixel_shape)
        if image_encoder != PIXELS:
            description = self.backbones[image_encoder].describe_function()
        return hashlib.sha256(f"{ENCODER_VERSION} {description}".encode()).hexdigest()[:16]
