"""The settings of an ensemble: a weighted mean of other models' outputs.

It has no encoder and no training of its own, so it is not in `families.py`.
`fitting/composition.py` builds it from the fits of its estimators.
"""

from typing import Annotated, Literal, Self

from pydantic import Field

from heldout_core.models.base import ModelSpec
from heldout_core.models.families import AnyModel
from heldout_core.models.uploaded import UploadedSpec
from heldout_core.schema import Row


class EnsembleSpec(ModelSpec):
    family: Literal["ensemble"] = "ensemble"
    estimators: list[AnyModel]
    weights: list[float] | None = None
    """One for each estimator. None chooses them, and the temperature, on held-out predictions."""
    temperature: float = 1.0
    """Divides the logarithms of the mean probabilities."""
    minimizes_absolute_error: bool = False
    """In a regression, whether weights are chosen by absolute instead of squared error."""

    def resolve_defaults(self, is_image_data: bool) -> Self:
        return self

    @property
    def is_seeded(self) -> bool:
        return any(estimator.is_seeded for estimator in self.estimators)

    @property
    def stops_early(self) -> bool:
        return any(estimator.stops_early for estimator in self.estimators)

    def get_settings(self) -> Row:
        return {"family": self.family}

    def get_label(self) -> str:
        return "ensemble"


ModelOrEnsemble = Annotated[AnyModel | EnsembleSpec | UploadedSpec, Field(discriminator="family")]
