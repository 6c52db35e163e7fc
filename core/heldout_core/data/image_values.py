"""Replacing the images in a matrix of values with an image encoder's outputs.

An image column holds an id for each image, and an `ImageStore` has the images. An array data set
has no such column: each of its rows is the pixels of one image. Either way, the families' encoders
get numbers only.
"""

from abc import ABC, abstractmethod

import numpy as np

from heldout_core.arrays import Floats, Values
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.image_encoding import PIXELS, compute_array_ids


class ImageStore(ABC):
    @abstractmethod
    def load_contents(self, image_ids: Floats) -> list[bytes]:
        """Return the images as `decode_image` takes them."""

    @abstractmethod
    def load_embeddings(self, image_encoder: str, image_ids: Floats) -> Values:
        """Return (images, width): uint8 for `pixels`, and float32 for a backbone."""


def get_image_ids(feature_schema: FeatureSchema, values: Values) -> Floats:
    if feature_schema.image_shape:
        return compute_array_ids(values, feature_schema.image_shape)
    return values[:, feature_schema.image_index].astype(float)


def embed_values(
    feature_schema: FeatureSchema,
    values: Values,
    image_encoder: str | None,
    images: ImageStore | None,
) -> Values:
    """Return the values of `feature_schema.embed_images(image_encoder)`."""
    embedded_schema = feature_schema.embed_images(image_encoder)
    if embedded_schema is feature_schema:
        return values
    assert images
    assert image_encoder
    embeddings = images.load_embeddings(image_encoder, get_image_ids(feature_schema, values))
    if embedded_schema.image_shape:
        return embeddings
    if (index := feature_schema.image_index) is None:
        return embeddings.astype(float)
    numbers = embeddings / 255 if image_encoder == PIXELS else embeddings
    return np.hstack([values[:, :index], numbers, values[:, index + 1 :]], dtype=values.dtype)
