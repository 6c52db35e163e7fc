"""The time, memory and batching of models that ignore the features."""

from heldout_core.models.cost import Cost
from heldout_core.models.trivial.spec import TrivialSpec


class TrivialCost(Cost[TrivialSpec]):
    def count_parameters(self) -> int:
        return {"majority": 0, "frequencies": self.size.class_count - 1, "mean": 1}[
            self.spec.family
        ]

    def estimate_seconds(self) -> float:
        return 1e-7 * self.size.row_count
