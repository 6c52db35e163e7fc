"""Synthetic photographs, and files of them."""

import io
import zipfile

import numpy as np
from PIL import Image

from heldout_core.readers.options import ReadOptions
from heldout_core.services.datasets import upload_dataset


def make_photograph(seed, size=(96, 72), tint=0):
    """A smooth random scene. `tint` is the colour channel that is brighter."""
    pixels = np.random.default_rng(seed).integers(160, size=(9, 12, 3), dtype=np.uint8)
    pixels[..., tint] += 90
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, file_format="PNG", **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def make_class_files(count=10, classes=("red", "green"), prefix="", first_seed=0):
    return {
        f"{prefix}{name}/{name}{index}.png": encode_image(
            make_photograph(first_seed + tint * count + index, tint=tint)
        )
        for tint, name in enumerate(classes)
        for index in range(count)
    }


def encode_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def encode_npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def upload_content(backend, content):
    return upload_dataset(backend, "images", content, ReadOptions()).id


def add_noise(pixels, amplitude, seed=0):
    noise = np.random.default_rng(seed).integers(-amplitude, amplitude + 1, np.shape(pixels))
    return (pixels + noise).clip(0, 255).astype(np.uint8)
