"""The settings of least squares on random features."""

from typing import ClassVar, Literal, Self

from heldout_core.models.base import (
    ModelSpec,
)


class RandomFeaturesSpec(ModelSpec):
    """Minimizes ‖Φw - y‖² + ridge · ‖w‖², choosing the minimum-norm w if it is not unique."""

    family: Literal["random_features"] = "random_features"
    width: int
    ridge: float = 0.0

    demonstrates: ClassVar[str] = "double descent"

    @property
    def is_seeded(self) -> bool:
        return True

    def resolve_defaults(self, is_image_data: bool) -> Self:
        return self.model_copy(update={"scaling": "center" if is_image_data else "standard"})

    def get_label(self) -> str:
        return f"{self.width} random features, ridge {self.ridge:g}"
