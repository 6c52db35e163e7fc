"""Standardizing a regression's target, or its logarithm. Class labels pass through."""

from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Labels, compute_variance
from heldout_core.data.rows import is_skewed_amount


@dataclass(frozen=True)
class TargetScaler:
    mean: float = 0.0
    scale: float = 1.0
    min_value: float = -np.inf  # of a prediction, or with a logarithm, of a label
    is_logarithmic: bool = False

    @classmethod
    def fit(cls, labels: Labels, log_target: bool = False, weights: Floats | None = None) -> Self:
        if labels.dtype.kind != "f":
            return cls()
        if not log_target:
            # Least squares on a long tail predicts below zero for the smallest amounts.
            min_value = 0.0 if is_skewed_amount(labels) else -np.inf
            return cls(*_compute_mean_and_scale(labels, weights), min_value)
        if labels.min() <= 0:
            raise ValueError(
                f"log_target=true requires a positive target, but a training row has "
                f"{labels.min():g}. Remove log_target."
            )
        mean, scale = _compute_mean_and_scale(np.log(labels), weights)
        return cls(mean, scale, labels.min(), is_logarithmic=True)

    def transform(self, labels: Labels) -> Labels:
        if labels.dtype.kind != "f":
            return labels
        if self.is_logarithmic:
            # Scored rows can have labels that have no logarithm.
            labels = np.log(np.where(labels > 0, labels, self.min_value))
        return (labels - self.mean) / self.scale

    def inverse_transform(self, outputs: Floats) -> Floats:
        """Convert values (rows,) to the target's units. Probabilities pass through."""
        if outputs.ndim != 1:
            return outputs
        unscaled = outputs * self.scale + self.mean
        return np.exp(unscaled) if self.is_logarithmic else np.maximum(unscaled, self.min_value)

    def save(self) -> Arrays:
        return {"target_scaler": np.array(astuple(self), dtype=float)}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        mean, scale, min_value, is_logarithmic = arrays["target_scaler"]
        return cls(mean, scale, min_value, bool(is_logarithmic))


def _compute_mean_and_scale(values: Floats, weights: Floats | None) -> tuple[float, float]:
    scale = float(np.sqrt(compute_variance(values, weights)))
    return float(np.average(values, weights=weights)), scale or 1.0
