"""The format in which the service and the client exchange jobs and outputs.

A message is a safetensors file. Its array `header` holds JSON.
"""

import numpy as np
import safetensors.numpy

from heldout_core.arrays import Arrays, Floats, decode_json_array, encode_json_array
from heldout_core.errors import InvalidInput
from heldout_core.schema import Row

MEDIA_TYPE = "application/octet-stream"
# Probabilities in half precision sum to 1 within this.
SUM_TOLERANCE = 5e-3
MAX_MAGNITUDE = 1e75


def encode_message(header: Row, arrays: Arrays) -> bytes:
    contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous_arrays | {"header": encode_json_array(header)})


def decode_message(content: bytes) -> tuple[Row, Arrays]:
    try:
        arrays = safetensors.numpy.load(content)
        return dict(decode_json_array(arrays.pop("header"))), arrays
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"The body must be a safetensors file with a JSON object in its array 'header': {error}"
        ) from None


def check_outputs(outputs: Floats, row_count: int, class_count: int) -> None:
    """Raise InvalidInput unless these are probabilities, or with `class_count=0` finite values."""
    expected_shape = (row_count, class_count) if class_count else (row_count,)
    if outputs.shape != expected_shape or outputs.dtype != np.float64:
        raise InvalidInput(
            f"The predictions must be float64 of shape {expected_shape}, got {outputs.dtype} of "
            f"shape {outputs.shape}."
        )
    if not (np.abs(outputs) <= MAX_MAGNITUDE).all():
        raise InvalidInput(
            f"The predictions contain NaN or a magnitude above {MAX_MAGNITUDE:g}, so the fit has "
            "diverged."
        )
    if class_count and (
        (outputs < 0).any() or (np.abs(outputs.sum(axis=1) - 1) > SUM_TOLERANCE).any()
    ):
        raise InvalidInput(
            "The predictions are not probabilities: each row must be non-negative and sum to 1."
        )
