"""What a diagnosis tries with a model, and how a sweep orders its candidates."""

from dataclasses import dataclass

from heldout_core.models.base import ModelSpec
from heldout_core.models.cost import Cost
from heldout_core.schema import Row


@dataclass(frozen=True)
class Advice[SpecT: ModelSpec]:
    spec: SpecT
    cost: Cost[SpecT]

    def list_variations(self) -> dict[str, list[Row]]:
        """Return the field updates that a diagnosis evaluates, by remedy."""
        return {}

    def get_complexity(self) -> tuple[float, ...]:
        """Return a sort key that orders candidates from the simplest to the most flexible."""
        return (self.cost.count_parameters(),)
