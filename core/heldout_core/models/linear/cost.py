"""The time, memory and batching of linear models."""

from collections.abc import Hashable

from heldout_core.models.cost import Cost
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.parallel import MIN_CELLS_PER_THREAD


class LinearCost(Cost[LinearSpec]):
    def get_batching_key(self) -> Hashable:
        spec = self.spec
        return (
            spec.family,
            spec.preprocessing_config,
            spec.l1_fraction,
            spec.penalty == "none",
            repr(spec.class_weight),
            spec.log_target,
        )

    def benefits_from_threads(self) -> bool:
        return (
            self.size.row_count * self.spec.preprocessing_config.count_terms(self.size.column_count)
            >= 2 * MIN_CELLS_PER_THREAD
        )

    def count_parameters(self) -> int:
        spec, size = self.spec, self.size
        return (spec.preprocessing_config.count_terms(size.column_count) + 1) * (
            size.class_count if size.class_count > 2 else 1
        )

    def estimate_seconds(self) -> float:
        spec, size = self.spec, self.size
        term_count = spec.preprocessing_config.count_terms(size.column_count)
        seconds_per_cell = 5e-9 * (size.class_count or 0.2)
        if spec.l1_fraction:
            seconds_per_cell *= 3
            # Finding the nonzero weights takes many more passes where weights outnumber rows.
            if term_count * size.class_count > size.row_count:
                seconds_per_cell *= max(size.class_count / 4, 1)
        return 0.005 + size.row_count * (term_count + 30) * (
            seconds_per_cell + 3e-11 * min(term_count, size.row_count, 2000)
        )
