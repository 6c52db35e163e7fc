"""Images as prediction inputs: a model trained on image files takes arrays too, and vice versa."""

import base64
import binascii
from collections.abc import Iterable
from typing import Any

import numpy as np

from heldout_core.arrays import Values
from heldout_core.data.image_contents import resize_images
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_count
from heldout_core.readers.image_files import decode_image, normalize_image


def parse_image_cells(name: str, cells: Iterable[Any]) -> list[bytes]:
    """Each cell is the content of an image file, as bytes or in base64."""
    contents = []
    for row_number, cell in enumerate(cells, 1):
        try:
            content = cell if isinstance(cell, bytes) else base64.b64decode(cell, validate=True)
        except binascii.Error, TypeError, ValueError:
            raise InvalidInput(
                f"Column '{name}' requires the content of an image file, as bytes or in base64. "
                f"Correct row {row_number:,}, or send an image file or a zip of images."
            ) from None
        contents.append(normalize_image(content, f"{name} in row {row_number:,}"))
    return contents


def convert_to_arrays(contents: list[bytes], shape: tuple[int, ...]) -> tuple[Values, list[str]]:
    """Return the rows of an array data set of this `shape`, and a warning if sizes differ."""
    height, width = shape[:2]
    resized_count = np.sum([decode_image(content).size != (width, height) for content in contents])
    warning = (
        f"Resized to the {width} by {height} pixels of the training images: "
        f"{format_count(int(resized_count), 'image')}."
    )
    pixels = resize_images(contents, shape).reshape(len(contents), -1)
    return pixels, [warning] if resized_count else []
