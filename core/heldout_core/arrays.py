"""Array type aliases, and helpers for row weights and for storing several sets of arrays."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heldout_core.parallel import parallel_map, split_into_blocks

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
# Row counts, or sums of row weights.
type Counts = NDArray[np.integer[Any] | np.floating[Any]]
type Mask = NDArray[np.bool_]
# Rows before encoding: float64 for a table, object for one with text, and bytes for images.
type Values = NDArray[Any]
# Class indices, or the target's values in a regression.
type Labels = NDArray[Any]
type Arrays = dict[str, NDArray[Any]]

ROWS_PER_BLOCK = 2048
EPSILON = float(np.finfo(np.float64).eps)


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def strip_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Invert `add_prefix`, and omit the arrays whose names lack `prefix`."""
    key_prefix = f"{prefix}."
    return {
        name.removeprefix(key_prefix): array
        for name, array in arrays.items()
        if name.startswith(key_prefix)
    }


def encode_json_array(value: Any) -> NDArray[np.uint8]:
    """Encode `value` as JSON bytes, so that it can be stored with other arrays."""
    return np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)


def decode_json_array(array: NDArray[np.uint8]) -> Any:
    return json.loads(array.tobytes())


def get_output_shape(row_count: int, class_count: int) -> tuple[int, ...]:
    """Return the shape of probabilities, or of a regression's values if `class_count` is 0."""
    return (row_count, class_count) if class_count else (row_count,)


def normalize_weights(weights: Floats | None) -> Floats | None:
    """Scale row weights to a mean of 1. None stands for equal weights, here and elsewhere."""
    if weights is None or not len(weights):
        return None
    return np.asarray(weights / weights.mean())


def select_weights(weights: Floats | None, rows: Ints | Mask | slice) -> Floats | None:
    return None if weights is None else weights[rows]


def count_effective_rows(row_count: int, weights: Floats | None) -> float:
    """Return Kish's effective sample size, which is `row_count` for equal `weights`."""
    if weights is None:
        return row_count
    return row_count / float(np.square(weights / weights.mean()).mean())


def compute_variance(values: Floats, weights: Floats | None) -> float:
    deviations = values - np.average(values, weights=weights)
    return float(np.average(np.square(deviations), weights=weights))


def stack_columns(columns: Sequence[NDArray[Any]], dtype: type) -> NDArray[Any]:
    """Like np.column_stack, in blocks of rows that stay in the cache."""
    matrix: NDArray[Any] = np.empty((len(columns[0]), len(columns)), dtype)

    def fill_block(rows: slice) -> None:
        matrix[rows] = np.array([column[rows] for column in columns], dtype).T

    parallel_map(fill_block, split_into_blocks(len(matrix), ROWS_PER_BLOCK), matrix.size)
    return matrix


def find_unique(values: NDArray[Any]) -> NDArray[Any]:
    """Like np.unique, whose hash table is 50 times slower on many distinct integers."""
    sorted_values = np.sort(values)
    is_first = np.ones(len(sorted_values), dtype=bool)
    is_first[1:] = sorted_values[1:] != sorted_values[:-1]
    return np.asarray(sorted_values[is_first])
