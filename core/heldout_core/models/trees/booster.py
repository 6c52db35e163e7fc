"""Storing a LightGBM model as arrays.

The arrays are `booster` (the compressed model text, empty without trees), `start` (the initial
outputs) and `exponents` (each feature is multiplied by 2 to this power before LightGBM reads it).
"""

import re
import zlib

import numpy as np

from heldout_core.arrays import Arrays, Floats, Ints
from heldout_core.errors import InvalidInput

MAX_EXPONENT = 900
DAMAGED_MESSAGE = "The model's stored tree arrays are damaged and cannot be read. Export it again."


def save_booster(model_text: str, exponents: Ints) -> Arrays:
    compressed_text = zlib.compress(model_text.encode(), level=1) if model_text else b""
    return {"booster": np.frombuffer(compressed_text, dtype=np.uint8), "exponents": exponents}


def read_model_text(arrays: Arrays) -> str:
    if not arrays["booster"].size:
        return ""
    try:
        return zlib.decompress(arrays["booster"].tobytes()).decode()
    except zlib.error:
        raise InvalidInput(DAMAGED_MESSAGE) from None


def sum_split_gains(model_text: str, feature_count: int) -> Floats:
    """Return each feature's total decrease in training loss, over all splits on it."""
    features, gains = (
        " ".join(re.findall(f"^{name}=(.*)", model_text, re.MULTILINE)).split()
        for name in ("split_feature", "split_gain")
    )
    totals = np.bincount(np.array(features, dtype=int), np.array(gains, dtype=float), feature_count)
    return np.asarray(totals, dtype=float)


def compute_exponents(magnitudes: Floats) -> Ints:
    """Return a power-of-two exponent that scales up each column, given its largest magnitude.

    LightGBM reads values below 1e-35 as zero. Scaling by a power of two avoids that without
    rounding.
    """
    return np.asarray(np.clip(MAX_EXPONENT - np.frexp(magnitudes)[1], 0, MAX_EXPONENT))


def scale_features(features: Floats, exponents: Ints) -> Floats:
    if not exponents.any():
        return features
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(features, exponents))
