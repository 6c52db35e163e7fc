"""Reading images and their labels from NumPy archives."""

import io
import zipfile
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from heldout_core import limits
from heldout_core.arrays import Ints
from heldout_core.errors import InvalidInput
from heldout_core.readers.archives import read_zip_member, translate_parser_errors
from heldout_core.readers.images import MAX_PIXEL, UNLABELLED, Images, uses_full_range
from heldout_core.readers.options import ReadContext

# The names of the images and of their labels, for the training part and then the test part.
LAYOUTS = [
    [("x_train", "y_train"), ("x_test", "y_test")],
    [("train_images", "train_labels"), ("test_images", "test_labels")],
    [("x", "y"), ("x_test", "y_test")],
    [("images", "labels")],
]
GROUP_ARRAYS = [
    ("groups", "group", "groups_train", "train_groups"),
    ("groups_test", "test_groups"),
]
_NAMING_SUGGESTION = "Name them x and y, images and labels, or x_train, y_train, x_test and y_test."


def read_npz(archive: zipfile.ZipFile, context: ReadContext) -> Images:
    members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    needs_labels = context.expected_types is None
    layout_matches = ([pair for pair in layout if pair[0] in members] for layout in LAYOUTS)
    parts = max(layout_matches, key=len)
    if not needs_labels and not parts and len(members) == 1:
        parts = [(next(iter(members)), "")]
    if not parts or (needs_labels and any(labels not in members for _, labels in parts)):
        raise InvalidInput(
            f"The file has the arrays {', '.join(members)[:200]}. {_NAMING_SUGGESTION}", "file"
        )
    group_names = _find_group_arrays(members, len(parts)) if needs_labels else []
    used_names = {*group_names, *(name for pair in parts for name in pair)}
    if unused_names := sorted(set(members) - used_names):
        context.add_note(
            f"These arrays are left out: {', '.join(unused_names)[:200]}. {_NAMING_SUGGESTION}"
        )
    arrays = [_check_pixels(name, _read_array(archive, members[name])) for name, _ in parts]
    pixels = _convert_pixels(arrays, context)
    if len({part.shape[1:] for part in pixels}) > 1:
        shapes = " and ".join(str(part.shape[1:]) for part in pixels)
        raise InvalidInput(
            f"The images have the shapes {shapes}. Resize them to one shape.", "file"
        )
    labels: Ints = np.zeros(sum(map(len, pixels)), dtype=np.int64)
    classes = UNLABELLED
    if all(name in members for _, name in parts):
        try:
            labels, classes = _encode_classes(
                [
                    _convert_labels(name, _read_array(archive, members[name]), len(part))
                    for (_, name), part in zip(parts, pixels, strict=True)
                ]
            )
        except InvalidInput:
            if needs_labels:
                raise
    group_parts = [
        _convert_labels(name, _read_array(archive, members[name]), len(part)).astype(str)
        for name, part in zip(group_names, pixels, strict=False)
    ]
    return Images(
        np.concatenate(pixels),
        labels,
        classes,
        len(pixels[0]),
        group_names=np.concatenate(group_parts).tolist() if group_parts else None,
        binary_dtype=_find_binary_dtype(arrays),
    )


def _find_group_arrays(members: dict[str, str], part_count: int) -> list[str]:
    """The names of the arrays of groups, one for each part, or else none."""
    names = [next((name for name in aliases if name in members), None) for aliases in GROUP_ARRAYS]
    found_names = [name for name in names[:part_count] if name]
    if 0 < len(found_names) < part_count:
        raise InvalidInput(
            f"The file has '{found_names[0]}' for one part. Give groups_train and groups_test.",
            "file",
        )
    return found_names


def _read_array(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    content = read_zip_member(archive, member)
    if b"'|O'" in content[:100]:
        raise InvalidInput(
            f"'{member}' has Python objects, which are not safe to load. Save it as an array "
            "of numbers or of strings.",
            "file",
        )
    with translate_parser_errors("NumPy archive"):
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)


def _check_pixels(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` with its colours last."""
    shape = array.shape
    if array.ndim == 4 and shape[3] not in (1, 3) and shape[1] in (1, 3):
        array = np.moveaxis(array, 1, 3)
    if array.ndim == 4 and array.shape[3] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 3 or (array.ndim == 4 and array.shape[3] == 3)):
        raise InvalidInput(
            f"'{name}' has the shape {shape}. Give images as (count, height, width), or as "
            "(count, height, width, 3) in colour. Upload a table as CSV or Parquet.",
            "file",
        )
    if len(array) > limits.ROWS or array[0].size > limits.COLUMNS:
        raise InvalidInput(
            f"'{name}' has {len(array):,} images of {array[0].size:,} values, and the limit is "
            f"{limits.ROWS:,} of {limits.COLUMNS:,}. Scale them down, or upload fewer.",
            "file",
        )
    if array.dtype.kind not in "buif":
        raise InvalidInput(f"'{name}' has dtype {array.dtype}. Give pixels as numbers.", "file")
    low, high = array.min(), array.max()
    if not (low >= 0 and high <= MAX_PIXEL) or (high > 1 and _has_fractions(array)):
        raise InvalidInput(
            f"'{name}' has pixels from {low} to {high}. Give whole numbers from 0 to 255, or "
            "fractions from 0 to 1.",
            "file",
        )
    return array


def _has_fractions(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" and bool((array % 1).any())


def _convert_pixels(arrays: list[NDArray[Any]], context: ReadContext) -> list[NDArray[np.uint8]]:
    """Scale the arrays whose values are at most 1. Equal values give equal pixels in any dtype."""
    parts: list[NDArray[np.uint8]] = []
    for array in arrays:
        if array.max() <= 1 and (not parts or _has_fractions(array) or uses_full_range(parts[0])):
            context.add_note("Pixels from 0 to 1 are rounded to 256 levels.")
            array = np.rint(array * np.float32(MAX_PIXEL))
        parts.append(np.ascontiguousarray(array, dtype=np.uint8))
    return parts


def _find_binary_dtype(arrays: list[NDArray[Any]]) -> Literal["integer", "other"] | None:
    if any(array.max() > 1 or _has_fractions(array) for array in arrays):
        return None
    return "integer" if arrays[0].dtype.kind in "ui" else "other"


def _convert_labels(name: str, array: NDArray[Any], image_count: int) -> NDArray[Any]:
    dtype_kind, shape = array.dtype.kind, array.shape
    if array.ndim == 2 and shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and dtype_kind in "buif":
        is_one_hot = np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all()
        array = array.argmax(axis=1) if is_one_hot and array.size else array
    if array.shape != (image_count,) or dtype_kind not in "buifSU":
        raise InvalidInput(
            f"'{name}' has the shape {shape}. Give one number or string for each of the "
            f"{image_count:,} images.",
            "file",
        )
    if dtype_kind == "f" and not (is_finite := np.isfinite(array)).all():
        raise InvalidInput(f"'{name}' has no label for image {is_finite.argmin() + 1}.", "file")
    return np.char.decode(array, errors="replace") if dtype_kind == "S" else array


def _encode_classes(parts: list[NDArray[Any]]) -> tuple[Ints, list[str]]:
    if len({part.dtype.kind == "U" for part in parts}) > 1:
        raise InvalidInput("The label arrays mix numbers and strings. Use one type.", "file")
    values, labels = np.unique(np.concatenate(parts), return_inverse=True)
    if len(values) > limits.CLASSES:
        raise InvalidInput(
            f"The images have {len(values):,} classes, and the limit is {limits.CLASSES:,}.", "file"
        )
    return labels, [str(value).lower() if values.dtype == bool else str(value) for value in values]
