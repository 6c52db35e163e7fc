"""The four classes that make up a model family."""

from dataclasses import dataclass

from heldout_core.models.advice import Advice
from heldout_core.models.base import Model, ModelSpec
from heldout_core.models.cost import Cost


@dataclass(frozen=True)
class Family[SpecT: ModelSpec]:
    spec_type: type[SpecT]
    model_type: type[Model[SpecT]] | None  # None if the service never fits the family
    cost_type: type[Cost[SpecT]]
    advice_type: type[Advice[SpecT]] = Advice

    @property
    def is_learner(self) -> bool:
        """Whether a user can choose this family as a study's `model`."""
        return not (self.spec_type.trivial or self.spec_type.demonstrates)
