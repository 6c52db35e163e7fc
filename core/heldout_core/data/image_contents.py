"""The images of a table or of an array data set, by id, and their pixels at a fixed size.

Pillow is imported where it is used, since the light install predicts on tables without it.
"""

import io
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from heldout_core.arrays import Values
from heldout_core.data.image_encoding import ImageEncoding, compute_array_ids, compute_image_ids
from heldout_core.readers.image_files import decode_image

# Images up to this size are not photographs: the `pixels` encoder keeps them as they are.
MAX_PIXEL_SIDE = 32
SAMPLE_IMAGE_COUNT = 100

type ImageContents = dict[float, bytes]


def index_contents(contents: Iterable[bytes]) -> ImageContents:
    contents = list(contents)
    return dict(zip(compute_image_ids(contents).tolist(), contents, strict=True))


def index_arrays(pixels: Values, shape: tuple[int, ...]) -> ImageContents:
    image_ids = compute_array_ids(pixels, shape).tolist()
    return {
        image_id: encode_png(row.reshape(shape))
        for image_id, row in zip(image_ids, pixels, strict=True)
    }


def encode_png(pixels: Values) -> bytes:
    from PIL import Image

    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def infer_image_encoding(contents: Sequence[bytes]) -> ImageEncoding:
    """Choose the shape of the `pixels` encoder from a sample of the unsealed images."""
    step = len(contents) // SAMPLE_IMAGE_COUNT + 1
    images = [decode_image(content) for content in contents[::step]]
    channels = (3,) if any(image.mode == "RGB" for image in images) else ()
    if np.median([max(image.size) for image in images]) > MAX_PIXEL_SIDE:
        shape = MAX_PIXEL_SIDE, MAX_PIXEL_SIDE, *channels
        return ImageEncoding(pixel_shape=shape, has_photographs=True)
    sizes = Counter(image.size for image in images if max(image.size) <= MAX_PIXEL_SIDE)
    [((width, height), _)] = sizes.most_common(1)
    return ImageEncoding(pixel_shape=(height, width, *channels))


def resize_images(contents: Sequence[bytes], shape: tuple[int, ...]) -> Values:
    """Return uint8 (images, *shape). Images are stretched, since a crop could lose the subject."""
    from PIL import Image

    pixels = np.empty((len(contents), *shape), dtype=np.uint8)
    for index, content in enumerate(contents):
        image = decode_image(content).convert("RGB" if len(shape) == 3 else "L")
        pixels[index] = np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BICUBIC))
    return pixels
