"""Finding columns of amounts that nearly add up to the target, or to a total that includes it."""

from dataclasses import dataclass

import numpy as np

from heldout_core.arrays import Floats

MAX_TERMS, MAX_COLUMNS, MAX_TOTAL_CANDIDATES, MAX_ROWS = 12, 100, 4, 1000
MAX_NEGATIVE_SHARE, MIN_COMPLETE_SHARE, MIN_COMPLETE_ROWS = 0.05, 0.3, 30
# A sum's remainder, such as rounding and small charges, may have this fraction of the total's
# spread, and this fraction of the target's.
MAX_REMAINDER_OF_TOTAL, MAX_REMAINDER_OF_TARGET = 0.12, 0.6
# Each part, and all parts after the first, must reduce the remainder to these fractions.
MAX_STEP_RATIO, MAX_LATER_PARTS_RATIO = 0.95, 0.7


@dataclass(frozen=True)
class NearSum:
    """Column indices. With a `total`, it is about the target plus the `parts`."""

    total: int | None
    """None if the target is the total."""
    parts: list[int]


def find_near_sum(values: Floats, target: Floats) -> NearSum | None:
    """Search `values` (rows, columns), in which NaN marks a missing cell."""
    values, target = values[:MAX_ROWS], target[:MAX_ROWS]
    is_amount = (values < 0).mean(axis=0) <= MAX_NEGATIVE_SHARE
    columns = np.flatnonzero(is_amount & (_compute_spread(values) > 0))[:MAX_COLUMNS]
    if len(columns) < 2 or (target < 0).mean() > MAX_NEGATIVE_SHARE:
        return None
    values, target_spread = values[:, columns], float(_compute_spread(target))
    # An empty cell is either unknown, or an amount of zero.
    for cells in (values, np.nan_to_num(values)) if np.isnan(values).any() else (values,):
        for total in _rank_total_candidates(cells, target):
            parts, spreads = _subtract_parts(cells[:, total] - target, cells, total)
            max_remainder = min(
                MAX_REMAINDER_OF_TOTAL * float(_compute_spread(cells[:, total])),
                MAX_REMAINDER_OF_TARGET * target_spread,
            )
            # The target must explain some of the total, beyond what the other parts do.
            without_target = _compute_spread(cells[:, total] - cells[:, parts].sum(axis=1))
            is_part = spreads[-1] < MAX_REMAINDER_OF_TARGET * without_target
            if is_part and spreads[-1] < min(max_remainder, MAX_LATER_PARTS_RATIO * spreads[0]):
                return NearSum(int(columns[total]), columns[parts].tolist())
        parts, spreads = _subtract_parts(target, cells, None)
        if len(parts) > 1 and spreads[-1] < min(
            MAX_REMAINDER_OF_TOTAL * target_spread, MAX_LATER_PARTS_RATIO * spreads[1]
        ):
            return NearSum(None, sorted(columns[parts].tolist()))
    return None


def _compute_spread(values: Floats) -> Floats:
    """Return each column's mean absolute deviation, or infinity if too many cells are missing."""
    counts = (~np.isnan(values)).sum(axis=0)
    means = np.nansum(values, axis=0) / np.maximum(counts, 1)
    spreads = np.nansum(np.abs(values - means), axis=0) / np.maximum(counts, 1)
    is_known = counts >= max(MIN_COMPLETE_SHARE * len(values), MIN_COMPLETE_ROWS)
    return np.where(is_known, spreads, np.inf)


def _rank_total_candidates(values: Floats, target: Floats) -> list[int]:
    """Return the columns that are mostly above the target, by their ridge regression weight."""
    is_known = ~np.isnan(values)
    means = np.nansum(values, axis=0) / np.maximum(is_known.sum(axis=0), 1)
    centered = np.where(is_known, values - means, 0)
    centered /= np.maximum(np.abs(centered).max(axis=0), 1e-300)
    centered /= np.maximum(np.linalg.norm(centered, axis=0), 1e-300)
    gram = centered.T @ centered + 1e-4 * np.eye(values.shape[1])
    weights = np.linalg.solve(gram, centered.T @ (target - target.mean()))
    is_above = (values < target[:, None]).mean(axis=0) <= MAX_NEGATIVE_SHARE
    ranked = [int(index) for index in np.argsort(-weights) if is_above[index]]
    return ranked[:MAX_TOTAL_CANDIDATES]


def _subtract_parts(
    remainder: Floats, values: Floats, total: int | None
) -> tuple[list[int], list[float]]:
    """Greedily subtract columns. Return them, and the remainder's spread before and after each."""
    parts: list[int] = []
    spreads = [float(_compute_spread(remainder))]
    while len(parts) < MAX_TERMS:
        candidate_spreads = _compute_spread(remainder[:, None] - values)
        candidate_spreads[parts if total is None else [total, *parts]] = np.inf
        best = int(candidate_spreads.argmin())
        if not candidate_spreads[best] < MAX_STEP_RATIO * spreads[-1]:
            break
        parts.append(best)
        spreads.append(float(candidate_spreads[best]))
        remainder = remainder - values[:, best]
    return parts, spreads
