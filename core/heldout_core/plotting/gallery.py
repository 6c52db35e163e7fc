"""Grids of captioned images."""

import base64
import io
from collections.abc import Sequence
from pathlib import PurePosixPath

from PIL import Image

from heldout_core.arrays import Values
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.image_values import ImageStore, get_image_ids
from heldout_core.plotting.plots import GALLERY_COLUMNS, MAX_CAPTION_LENGTH, Gallery, Plot
from heldout_core.readers.image_files import decode_image

MAX_GALLERY_IMAGES = 10
THUMBNAIL_SIDE = 128


def has_images(feature_schema: FeatureSchema) -> bool:
    return feature_schema.image_shape is not None or feature_schema.image_index is not None


def load_images(
    feature_schema: FeatureSchema, values: Values, store: ImageStore | None
) -> list[Image.Image]:
    """Return the image of each row of `values`."""
    if shape := feature_schema.image_shape:
        return [Image.fromarray(row.reshape(shape)) for row in values]
    assert store
    return [*map(decode_image, store.load_contents(get_image_ids(feature_schema, values)))]


def build_gallery(
    title: str,
    images: Sequence[Image.Image],
    captions: Sequence[str],
    column_count: int = GALLERY_COLUMNS,
) -> Plot:
    thumbnails = [*map(_encode_thumbnail, images)]
    gallery = Gallery(images=thumbnails, captions=[*captions], column_count=column_count)
    return Plot(title=title, panels=[gallery])


def format_image_name(row_number: int, file_name: str | None) -> str:
    """The first line of a caption."""
    if file_name is None:
        return f"row {row_number}"
    return file_name if len(file_name) <= MAX_CAPTION_LENGTH else PurePosixPath(file_name).name


def _encode_thumbnail(image: Image.Image) -> str:
    thumbnail, buffer = image.copy(), io.BytesIO()
    thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.LANCZOS)
    thumbnail.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
