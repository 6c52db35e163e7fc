"""Operations on the whole feature matrix (p, n), parallelized over the task's threads."""

import numpy as np

from heldout_core import parallel
from heldout_core.arrays import Floats

CACHE_LINE = 64


def compute_gram(rows: Floats) -> Floats:
    """Return the Gram matrix `rows @ rows.T`."""
    row_count, column_count = rows.shape
    partial_results = parallel.map_slices(
        lambda block: rows[:, block] @ rows[:, block].T, column_count, rows.size * row_count / 30
    )
    return sum(partial_results[1:], partial_results[0])


def multiply_features(weights: Floats, features: Floats) -> Floats:
    """Return `weights` (K, p) times `features` (p, n)."""
    product = np.empty((len(weights), features.shape[1]))
    parallel.map_slices(
        lambda block: np.matmul(weights, features[:, block], out=product[:, block]),
        features.shape[1],
        features.size,
    )
    return product


def multiply_transposed(residuals: Floats, features: Floats) -> Floats:
    """Return `residuals` (K, n) times the transpose of `features` (p, n)."""
    return multiply_features(residuals, features.T)


def compute_scales(features: Floats) -> Floats:
    """Return each feature's root mean square, with 1 in place of 0 to allow division."""
    partial_results = parallel.map_slices(
        lambda block: np.vecdot(features[block], features[block]), len(features), features.size
    )
    scales = np.sqrt(np.concatenate(partial_results) / features.shape[1])
    return np.where(scales > 0, scales, 1)


def allocate_float32_rows(row_count: int, column_count: int) -> Floats:
    """Allocate float32 rows that are aligned and zero-padded to cache lines, for faster loads."""
    padded_count = column_count + -column_count % (CACHE_LINE // 4)
    buffer = np.empty(row_count * padded_count + CACHE_LINE, dtype=np.float32)
    rows = buffer[-buffer.ctypes.data % CACHE_LINE // 4 :][: row_count * padded_count].reshape(
        row_count, padded_count
    )
    rows[:, column_count:] = 0
    return rows


def standardize_features(features: Floats, scales: Floats) -> Floats:
    """Return `features` divided by `scales`, laid out by `allocate_float32_rows`."""
    scaled, n = allocate_float32_rows(*features.shape), features.shape[1]

    def scale_block(block: slice) -> None:
        factors = 1 / scales[block, None]
        np.multiply(features[block], factors, out=scaled[block, :n], casting="same_kind")

    parallel.map_slices(scale_block, len(features), features.size)
    return scaled
