"""The safetensors format without copies. The library copies each array twice in each direction.

A file is the header's length in 8 bytes, a JSON header, and then the arrays' bytes.
"""

import math
from collections.abc import Buffer, Iterator, Mapping
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from heldout_core.arrays import Arrays

ALIGNMENT, LENGTH_BYTES = 64, 8
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

type StoredArray = NDArray[Any] | list[NDArray[Any]]
"""A list has a matrix's rows, which need not be adjacent in memory."""


def encode_arrays(arrays: Mapping[str, StoredArray]) -> list[Buffer]:
    """Return the parts of the file, in order."""
    header = {}
    parts = []
    offset = 0
    # With the widest items first, every array is aligned.
    for name, shape, rows in sorted(_list_rows(arrays), key=lambda item: -item[2][0].itemsize):
        end = offset + sum(row.nbytes for row in rows)
        dtype_name = _DTYPE_NAMES[rows[0].dtype]
        header[name] = {"dtype": dtype_name, "shape": shape, "data_offsets": [offset, end]}
        parts += [row.reshape(-1).view(np.uint8).data for row in rows]
        offset = end
    header_json = orjson.dumps(header)
    header_json += b" " * (-(LENGTH_BYTES + len(header_json)) % ALIGNMENT)
    return [len(header_json).to_bytes(LENGTH_BYTES, "little") + header_json, *parts]


def _list_rows(
    arrays: Mapping[str, StoredArray],
) -> Iterator[tuple[str, tuple[int, ...], list[NDArray[Any]]]]:
    for name, array in arrays.items():
        if isinstance(array, list):
            yield name, (len(array), len(array[0])), list(map(np.ascontiguousarray, array))
        else:
            contiguous_array = np.ascontiguousarray(array)
            yield name, contiguous_array.shape, [contiguous_array]


def decode_arrays(content: Buffer) -> Arrays:
    """Return views of `content`, which is a file that Heldout stored."""
    view = memoryview(content)
    data_start = LENGTH_BYTES + int.from_bytes(view[:LENGTH_BYTES], "little")
    return {
        name: np.frombuffer(
            view,
            _DTYPES[entry["dtype"]],
            math.prod(entry["shape"]),
            data_start + entry["data_offsets"][0],
        ).reshape(entry["shape"])
        for name, entry in orjson.loads(view[LENGTH_BYTES:data_start]).items()
    }
