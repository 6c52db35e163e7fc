"""The settings of logistic regression or least squares on polynomial terms."""

from typing import Literal, Self

from pydantic import Field

from heldout_core.errors import InvalidInput
from heldout_core.models.base import ModelSpec
from heldout_core.models.preprocessing import Basis, PreprocessingConfig
from heldout_core.schema import Row


class LinearSpec(ModelSpec):
    """Logistic regression or least squares, at the optimum of mean loss + penalty / (C · n)."""

    family: Literal["linear"] = "linear"
    degree: int = Field(default=1, ge=1, le=10)
    """Use all products of up to this many features."""
    penalty: Literal["l2", "l1", "elasticnet", "none"] = "l2"
    """`l2` shrinks the weights, `l1` sets many to zero, `elasticnet` mixes the two."""
    C: float = Field(default=1.0, ge=1e-12, le=1e12)
    """The inverse strength of the penalty, as in scikit-learn."""
    l1_ratio: float | None = Field(default=None, ge=0, le=1)
    """The fraction of L1 in an `elasticnet` penalty; 0.5 if not given."""
    basis: Basis = "polynomial"
    """`splines` bends each number at 4 quantiles. `kernel` adds 200 Gaussian kernel features."""

    def check_task(self, classes: list[str]) -> None:
        super().check_task(classes)
        if self.basis != "polynomial" and (self.degree > 1 or self.scaling != "standard"):
            raise InvalidInput(
                f"basis={self.basis!r} requires degree=1 and scaling='standard', got "
                f"degree={self.degree} and scaling={self.scaling!r}.",
                "model.basis",
            )

    def resolve_defaults(self, is_image_data: bool) -> Self:
        return super().resolve_defaults(is_image_data and self.basis == "polynomial")

    @property
    def preprocessing_config(self) -> PreprocessingConfig:
        return PreprocessingConfig(self.degree, self.scaling or "standard", basis=self.basis)

    @property
    def l1_fraction(self) -> float:
        if self.penalty == "elasticnet":
            return 0.5 if self.l1_ratio is None else self.l1_ratio
        return float(self.penalty == "l1")

    @property
    def strength(self) -> float:
        return 0.0 if self.penalty == "none" else 1 / self.C

    def find_unused_fields(self) -> dict[str, str]:
        if self.l1_ratio is not None and self.penalty != "elasticnet":
            return {"l1_ratio": "Set penalty to 'elasticnet'"}
        return {}

    def get_settings(self) -> Row:
        return super().get_settings() | {
            "C": None if self.penalty == "none" else self.C,
            "l1_ratio": self.l1_fraction if self.penalty == "elasticnet" else None,
        }

    def get_label(self) -> str:
        penalty_label = "no penalty" if self.penalty == "none" else f"{self.penalty}, C={self.C:g}"
        terms_label = f"degree {self.degree}" if self.basis == "polynomial" else self.basis
        return f"linear, {terms_label}, {penalty_label}{self.label_suffix}"
