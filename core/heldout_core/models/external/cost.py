"""The cost of an external model. It is unknown, so this assumes that of a typical forest."""

from heldout_core.models.cost import Cost
from heldout_core.models.external.spec import ExternalSpec

SECONDS_PER_CELL = 2e-6


class ExternalCost(Cost[ExternalSpec]):
    def count_parameters(self) -> int:
        return 0

    def estimate_seconds(self) -> float:
        column_count = self.size.feature_count or self.size.column_count
        return SECONDS_PER_CELL * self.size.row_count * column_count
