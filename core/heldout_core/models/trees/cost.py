"""The time, memory and batching of boosted trees."""

import math
from collections.abc import Hashable

from heldout_core.models.cost import Cost
from heldout_core.models.trees.spec import TreesSpec

# LightGBM allocates a histogram for each column and each possible leaf, up to this total size.
HISTOGRAM_MEGABYTES = 256


class TreesCost(Cost[TreesSpec]):
    def count_terms(self) -> int:
        return self.size.feature_count or self.size.column_count

    def get_batching_key(self) -> Hashable:
        return repr(self.spec)

    def estimate_working_bytes(self) -> int:
        return min(
            4096 * self.count_terms() * self.spec.get_max_leaves(self.size.row_count),
            HISTOGRAM_MEGABYTES * 2**20,
        )

    def count_parameters(self) -> int:
        spec, size = self.spec, self.size
        return (
            spec.rounds
            * (size.class_count if size.class_count > 2 else 1)
            * spec.get_max_leaves(size.row_count)
        )

    def estimate_seconds(self) -> float:
        spec, size = self.spec, self.size
        round_count: float = spec.rounds
        if spec.patience:
            # More rows support more rounds before the evaluation loss stops falling.
            total_shrinkage = max(math.sqrt(size.row_count) / 6, 6)
            round_count = min(spec.rounds, total_shrinkage / spec.learning_rate)
        seconds_per_tree = spec.leaves * (
            2e-5 + 1e-6 * self.count_terms()
        ) + 3e-9 * size.row_count * (self.count_terms() + 10)
        return round_count * (size.class_count if size.class_count > 2 else 1) * seconds_per_tree
