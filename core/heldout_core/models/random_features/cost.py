"""The time, memory and batching of least squares on random features."""

from collections.abc import Hashable

from heldout_core.models.cost import Cost
from heldout_core.models.random_features.spec import RandomFeaturesSpec


class RandomFeaturesCost(Cost[RandomFeaturesSpec]):
    def get_batching_key(self) -> Hashable:
        return self.spec.family, self.spec.width, self.spec.preprocessing_config

    def count_parameters(self) -> int:
        return self.spec.width * (self.size.class_count or 1)

    def estimate_seconds(self) -> float:
        spec, size = self.spec, self.size
        return 0.005 + size.row_count * spec.width * (
            3e-8 + 3e-10 * min(size.row_count, spec.width)
        )
