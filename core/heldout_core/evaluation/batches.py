"""Mutually independent batches of test rows, which are the units of resampling."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from heldout_core.arrays import Counts, Floats, Ints, Mask
from heldout_core.evaluation.metrics import divide_or_nan

RESAMPLE_COUNT = 2000
MIN_BATCHES, MAX_BATCHES = 3, 1000
# More blocks would be shorter and more correlated. Fewer would give a noisy variance estimate.
TIME_BLOCK_COUNT = 12


def compute_effective_counts(units: Ints, labels: Ints, weights: Floats | None = None) -> Floats:
    """Return Kish's effective number of units for each class. A unit's size is its total weight."""
    class_count = int(labels.max(initial=0)) + 1
    cell_indices, cell_of_row = np.unique(units * class_count + labels, return_inverse=True)
    sizes = np.bincount(cell_of_row, weights)
    size_sums, squared_size_sums = (
        np.bincount(cell_indices % class_count, sizes**power, class_count) for power in (1, 2)
    )
    return np.nan_to_num(divide_or_nan(size_sums**2, squared_size_sums))


@lru_cache(maxsize=2)
def _draw_bootstrap_weights(batch_count: int) -> Floats:
    return np.random.default_rng(0).standard_exponential(
        (RESAMPLE_COUNT, batch_count), dtype=np.float32
    )


class ResamplingBatches:
    """Rows, whole groups or time blocks. All models get the same resamples, so they are paired.

    Above `MAX_BATCHES` units, units are assigned to batches at random. The batches are still
    independent, and the cost of resampling no longer grows with the row count.
    """

    def __init__(self, units: Ints, ordered: bool, weights: Floats | None = None) -> None:
        """`units` (rows,) are numbered from 0 without gaps. Sums and counts apply `weights`."""
        sizes = np.bincount(units)
        if ordered:
            blocks = (sizes.cumsum() - sizes / 2) * TIME_BLOCK_COUNT // max(len(units), 1)
            batch_of_unit = np.unique(blocks, return_inverse=True)[1]
        else:
            batch_of_unit = np.random.default_rng(0).permutation(len(sizes)) % MAX_BATCHES
        self.batch_of_row: Ints = batch_of_unit[units]
        self.weights = weights
        self.sizes: Counts = np.bincount(self.batch_of_row, weights)

    def __len__(self) -> int:
        return len(self.sizes)

    def sum_by_batch(self, values: Floats | Ints | Mask) -> Floats:
        """Sum `values` (rows,) within each batch, giving (batches,)."""
        if self.weights is not None:
            values = values * self.weights
        return np.asarray(np.bincount(self.batch_of_row, values), dtype=float)

    def count_by_batch(self, cell_indices: Ints, cell_count: int) -> Counts:
        """Count each batch's rows by cell index, giving (batches, cell_count)."""
        flat_counts = np.bincount(
            self.batch_of_row * cell_count + cell_indices, self.weights, len(self) * cell_count
        )
        return flat_counts.reshape(-1, cell_count)

    def resample(self, counts: Counts, chunk_size: int) -> Iterator[Floats]:
        """Yield Bayesian bootstrap (Rubin) totals of `counts` (batches, k), as (chunk_size, k).

        The weights are never zero, so no resample omits a rare class.
        """
        weights = _draw_bootstrap_weights(len(self))
        columns = counts.astype(np.float32)
        for start in range(0, RESAMPLE_COUNT, chunk_size):
            yield (weights[start : start + chunk_size] @ columns).astype(float)
