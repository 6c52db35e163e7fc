"""The norm and sparsity of a model's weights, excluding intercepts and biases."""

from collections.abc import Sequence

import numpy as np

from heldout_core.arrays import Floats
from heldout_core.schema import Row

ZERO_TOLERANCE = 1e-6


def compute_weight_statistics(weight_matrices: Sequence[Floats]) -> Row:
    weights = np.concatenate([matrix.ravel() for matrix in weight_matrices], dtype=np.float64)
    zero_count = np.count_nonzero(np.abs(weights) < ZERO_TOLERANCE)
    return {
        "zero_fraction": float(zero_count / max(len(weights), 1)),
        "weight_norm": float(np.linalg.norm(weights)),
    }
