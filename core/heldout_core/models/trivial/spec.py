"""The settings of the models that ignore the features."""

from typing import ClassVar, Literal, Self

from heldout_core.models.base import (
    ModelSpec,
)
from heldout_core.models.preprocessing import PreprocessingConfig

FAMILY_LABELS = {"majority": "majority class", "frequencies": "class frequencies", "mean": "mean"}


class TrivialSpec(ModelSpec):
    family: Literal["majority", "frequencies", "mean"]

    trivial: ClassVar[bool] = True

    @classmethod
    def for_task(cls, class_count: int) -> Self:
        """Return the trivial model with the lowest loss. `class_count` is 0 in a regression."""
        return cls(family="frequencies" if class_count else "mean")

    def resolve_defaults(self, is_image_data: bool) -> Self:
        return self

    @property
    def preprocessing_config(self) -> PreprocessingConfig:
        return PreprocessingConfig(degree=0, scaling="none")

    def get_label(self) -> str:
        return FAMILY_LABELS[self.family]
