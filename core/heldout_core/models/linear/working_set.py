"""Working-set selection for the L1 solvers. Weights outside the working set stay at zero."""

import numpy as np

from heldout_core.arrays import Floats, Ints

MAX_FACTORED_SET_SIZE = 3000
MIN_ENTERING_COUNT = 60
# A zero weight is a candidate for the working set if its gradient exceeds this fraction of `l1`.
NEAR_ACTIVE_FRACTION = 0.8


def choose_working_signs(
    weights: Floats, smooth_gradient: Floats, l1: float, scales: Floats
) -> Floats:
    """Return the current or entering sign of each weight in the working set, and 0 elsewhere."""
    signs = np.sign(weights)
    excess = np.where(weights == 0, np.abs(smooth_gradient) - l1, 0) / scales
    violators = np.flatnonzero(excess > 0)
    max_count = max(MIN_ENTERING_COUNT, np.count_nonzero(weights) // 2)
    entering = violators[np.argsort(-excess.flat[violators], kind="stable")[:max_count]]
    signs.flat[entering] = -np.sign(smooth_gradient.flat[entering])
    return signs


def choose_working_features(weights: Floats, gradient: Floats, l1: float) -> Ints:
    """Return the indices of the active features, and about as many nearly active features."""
    priorities = np.where(weights.any(axis=0), np.inf, np.abs(gradient).max(axis=0))
    max_count = 2 * np.count_nonzero(weights.any(axis=0)) + 2 * MIN_ENTERING_COUNT
    candidates = np.flatnonzero(priorities > NEAR_ACTIVE_FRACTION * l1)
    return np.sort(candidates[np.argsort(-priorities[candidates], kind="stable")[:max_count]])
