"""Choosing an ensemble's weights and temperature from its members' held-out outputs.

Outputs have the shape (members, rows, classes), or (members, rows) in a regression.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from heldout_core.arrays import EPSILON, Floats, Ints, Labels
from heldout_core.evaluation.metrics import compute_row_losses

SELECTION_STEP_COUNT = 20
# Without a lower bound, separable classes would get probabilities of exactly 0 and 1.
TEMPERATURE_BOUNDS = 0.5, 3.0
# A few weights are determined well enough by this many outputs of each member.
MAX_FITTED_CELLS = 200_000


@dataclass(frozen=True, eq=False)
class Blend:
    weights: Floats  # (members,), which sum to 1
    temperature: float = 1.0

    @classmethod
    def fit(
        cls, outputs: Floats, labels: Labels, row_weights: Floats | None, is_absolute: bool = False
    ) -> Self:
        """Minimize the cross-entropy, or in a regression the squared or absolute error."""
        sample = slice(None, None, 1 + outputs[0].size // MAX_FITTED_CELLS)
        outputs, labels = outputs[:, sample], labels[sample]
        row_weights = np.ones(len(labels)) if row_weights is None else row_weights[sample]
        weights = _select_greedily(outputs, labels, row_weights, is_absolute)
        if outputs.ndim == 2:
            return cls(weights)
        probabilities = np.tensordot(weights, outputs, 1)

        def compute_loss(temperature: float) -> float:
            calibrated = apply_temperature(probabilities, temperature)
            return float(compute_row_losses(calibrated, labels) @ row_weights)

        optimum = minimize_scalar(compute_loss, bounds=TEMPERATURE_BOUNDS, options={"xatol": 1e-3})
        return cls(weights, float(optimum.x))

    def combine_outputs(self, outputs: Floats) -> Floats:
        return apply_temperature(np.tensordot(self.weights, outputs, 1), self.temperature)


def apply_temperature(outputs: Floats, temperature: float) -> Floats:
    if temperature == 1:
        return outputs
    return np.asarray(softmax(np.log(np.maximum(outputs, EPSILON)) / temperature, axis=1))


def cross_fit_blend(
    outputs: Floats, labels: Labels, row_weights: Floats | None, folds: Ints, is_absolute: bool
) -> Floats:
    """Blend each fold's outputs with weights from the other folds, so that scores are unbiased."""
    blended = outputs.mean(axis=0)
    for fold in np.unique(folds):
        is_fitted = folds != fold
        if is_fitted.any():
            fitted_weights = None if row_weights is None else row_weights[is_fitted]
            blend = Blend.fit(outputs[:, is_fitted], labels[is_fitted], fitted_weights, is_absolute)
            blended[~is_fitted] = blend.combine_outputs(outputs[:, ~is_fitted])
    return np.asarray(blended)


def _select_greedily(
    outputs: Floats, labels: Labels, row_weights: Floats, is_absolute: bool
) -> Floats:
    """Forward selection with replacement (Caruana et al. 2004). Returns the best step's weights."""
    is_regression = outputs.ndim == 2
    # The loss of a mean depends only on the mean of these terms (members, rows).
    terms = outputs - labels if is_regression else outputs[:, np.arange(len(labels)), labels]
    counts, total = np.zeros(len(terms)), np.zeros(len(labels))
    steps = []
    for step in range(1, SELECTION_STEP_COUNT + 1):
        means = (total + terms) / step
        if is_regression:
            losses = (np.abs(means) if is_absolute else np.square(means)) @ row_weights
        else:
            losses = -np.log(np.maximum(means, EPSILON)) @ row_weights
        best_index = losses.argmin()
        counts[best_index] += 1
        total += terms[best_index]
        steps.append((losses[best_index], counts / step))
    return min(steps, key=lambda step: step[0])[1]
