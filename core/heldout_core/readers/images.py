"""Sets of labelled images."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from heldout_core.arrays import Ints
from heldout_core.readers.table import Table

TARGET = "label"
# The other columns of a table that is read from image files.
IMAGE_COLUMN, FILE_NAME_COLUMN, SPLIT_COLUMN = "image", "file_name", "split"
# The column that stands for the `groups` of an array data set.
GROUP_COLUMN = "group"
MAX_PIXEL = 255
# The classes of images that come without labels.
UNLABELLED = ["0"]


@dataclass(frozen=True)
class Images:
    """The training images, then the publisher's test images if there are any."""

    pixels: NDArray[np.uint8]  # (images, height, width), or with a last axis of three colours
    labels: Ints
    classes: list[str]
    train_images: int
    group_names: list[str] | None = None  # one for each image, such as its patient
    duplicate_groups: Ints | None = None  # of near-duplicates; None in built-in and format 1 sets
    # Set if the file's pixels were all 0 or 1, and are now 0 or 255. Format 1 scaled them by dtype.
    binary_dtype: Literal["integer", "other"] | None = None

    def undo_binary_scaling(self) -> Self:
        return replace(self, pixels=self.pixels // MAX_PIXEL) if self.binary_dtype else self

    @property
    def values(self) -> NDArray[np.uint8]:
        return self.pixels.reshape(len(self.pixels), -1)

    def get_pixel_names(self) -> list[str]:
        return [
            "_".join(map(str, ("pixel", *index))) for index in np.ndindex(self.pixels.shape[1:])
        ]

    def to_table(self) -> Table:
        """A table of hashes whose rows are equal where the images and their labels are."""
        # Ledgers have the hashes of the pixels as format 1 read them.
        values = (self.undo_binary_scaling() if self.binary_dtype == "integer" else self).values
        if padding := -values.shape[1] % 8:
            values = np.pad(values, ((0, 0), (0, padding)))
        words = np.ascontiguousarray(values).view(np.uint64)
        factors = np.random.default_rng(0).integers(
            2**64, size=(words.shape[1], 3), dtype=np.uint64
        )
        # Without the shift, a word's high bytes would reach only the top bits of its product.
        digests = (words ^ (words >> np.uint64(29))) @ factors / 2.0**64
        frame = pd.DataFrame(digests, columns=list("abc"))
        return Table.from_frame(frame.assign(**{TARGET: self.labels.astype(float)}))


def uses_full_range(pixels: NDArray[np.uint8]) -> bool:
    """Whether a 1 among new pixels of only 0 and 1 means white. In counts up to 16 it means 1."""
    maxima = pixels.reshape(len(pixels), -1).max(axis=1)
    return bool(maxima.any() and np.median(maxima[maxima > 0]) > MAX_PIXEL / 4)
