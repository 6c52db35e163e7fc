"""The type of a target's class labels, which are stored as the training file wrote them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

LabelType = Literal["string", "boolean", "integer", "float"]


def infer_label_type(labels: Sequence[str]) -> LabelType:
    """`string`, unless parsing loses nothing: `07`, `1.50` and `Yes` stay strings."""
    lowercase_labels = {label.lower() for label in labels}
    if labels and len(lowercase_labels) == len(labels) and lowercase_labels <= {"true", "false"}:
        return "boolean"
    is_integer = [_is_lossless(label, np.int64) for label in labels]
    if all(is_integer):
        return "integer" if labels else "string"
    are_numbers = all(
        is_integer_label or _is_lossless(label, float)
        for label, is_integer_label in zip(labels, is_integer, strict=True)
    )
    return "float" if are_numbers and len({*map(float, labels)}) == len(labels) else "string"


def parse_labels(labels: Sequence[str], label_type: LabelType) -> NDArray[Any]:
    if label_type == "boolean":
        return np.array([label.lower() == "true" for label in labels])
    return np.array(labels, {"string": object, "integer": np.int64, "float": float}[label_type])


def _is_lossless(label: str, parse: Callable[[str], Any]) -> bool:
    try:
        return str(value := parse(label)) == label and math.isfinite(value)
    except (ValueError, OverflowError):
        return False
