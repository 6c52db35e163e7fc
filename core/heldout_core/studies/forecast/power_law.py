"""Extrapolation by Bayesian model averaging over power laws with an asymptote.

With x = n / N for the largest size N, a law is  level · (1 - e + e · x^-b).  Here e is the
fraction of the level that more rows can remove, and b is the exponent. A few noisy points cannot
identify both, so a grid of (e, b) is weighted by its posterior. The constants were fitted to
measured curves.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logsumexp, softmax

from heldout_core.arrays import Floats
from heldout_core.studies.forecast.curve import Curve

REDUCIBLE_FRACTIONS, EXPONENTS = (
    axis.reshape(-1, 1)
    for axis in np.meshgrid(expit(np.linspace(-6.5, 4, 40)), np.geomspace(0.15, 2.5, 20))
)
NOISE_RATIOS = np.exp(np.arange(-4, 2.6, 0.5))
# The scored rows are fixed, so averaging over more training sets removes little more noise.
MAX_SAMPLE_COUNT = 10
QUANTILE_LEVELS = np.array([0.025, 0.5, 0.975])
LOGISTIC_SCALE = np.sqrt(3) / np.pi


@dataclass(frozen=True)
class PowerLawPosterior:
    """Arrays have shape (laws, 1). Levels and noise are on a log scale."""

    max_size: float
    unit_count: int
    weight: Floats
    reducible_fraction: Floats
    exponent: Floats
    level: Floats
    level_variance: Floats
    noise_variance: Floats

    @classmethod
    def fit(cls, curve: Curve) -> Self:
        x = curve.sizes / curve.sizes[-1]
        log_curve, relative_variance = _evaluate_laws(REDUCIBLE_FRACTIONS, EXPONENTS, x)
        residuals = np.log(curve.validation_errors) - log_curve
        precision = 1 / relative_variance
        total_precision = precision.sum(axis=1, keepdims=True)
        level = (precision * residuals).sum(axis=1, keepdims=True) / total_precision
        residual_sum_of_squares = (precision * (residuals - level) ** 2).sum(axis=1, keepdims=True)

        # The level is integrated out under a flat prior, and the noise over its grid.
        noise = _estimate_noise_scale(curve) * NOISE_RATIOS
        noise_log_prior = _compute_student_log_density(np.log(NOISE_RATIOS) / 0.3, 3)
        log_joint = noise_log_prior - (len(x) - 1) * np.log(noise)
        log_joint = log_joint - residual_sum_of_squares / (2 * noise**2)
        log_evidence = logsumexp(log_joint, axis=1, keepdims=True)
        log_evidence += (np.log(precision).sum(axis=1, keepdims=True) - np.log(total_precision)) / 2
        variance = softmax(log_joint, axis=1) @ noise[:, None] ** 2

        weight = softmax(log_evidence + _compute_log_prior(curve))
        is_plausible = weight[:, 0] > 1e-4 * weight.max()
        columns = (
            weight / weight[is_plausible].sum(),
            REDUCIBLE_FRACTIONS,
            EXPONENTS,
            level,
            variance / total_precision,
            variance,
        )
        return cls(
            curve.sizes[-1],
            curve.sampling.unit_count,
            *(column[is_plausible] for column in columns),
        )

    def predict_interval(self, sizes: Floats, widening: float = 1) -> Floats:
        """Return the 2.5%, 50% and 97.5% predictive quantiles of the error, shape (3, sizes)."""
        x = sizes / self.max_size
        log_curve, relative_variance = _evaluate_laws(self.reducible_fraction, self.exponent, x)
        # Model misspecification grows with the predicted decrease and the extrapolation distance.
        distance_variance = 0.1 * self.reducible_fraction * np.log(x) ** 2 / self.unit_count
        misspecification_variance = (0.28 * log_curve) ** 2 + distance_variance
        variance = (
            self.level_variance
            + 1.7 * self.noise_variance * relative_variance
            + misspecification_variance
        )
        quantiles = _compute_mixture_quantiles(
            self.weight[:, 0], self.level + log_curve, LOGISTIC_SCALE * np.sqrt(variance)
        )
        return np.asarray(np.exp(quantiles[1] + widening * (quantiles - quantiles[1])))


def _evaluate_laws(
    reducible_fraction: Floats, exponent: Floats, x: Floats
) -> tuple[Floats, Floats]:
    """Return each law's logarithm at level 1 and its relative noise variance, (laws, sizes)."""
    excess = reducible_fraction * x**-exponent
    value = 1 - reducible_fraction + excess
    return np.log(value), excess / value / x**1.9


def _estimate_noise_scale(curve: Curve) -> float:
    sample_count = min(curve.sampling.sample_count, MAX_SAMPLE_COUNT)
    return float(2.6 / (curve.sampling.unit_count * curve.sizes[-1]) ** 0.25 / sample_count**0.5)


def _compute_log_prior(curve: Curve) -> Floats:
    """The asymptote lies between the training and validation errors, up to their noise."""
    train_error = np.average(curve.train_errors, weights=curve.sizes)
    gap = 1 - min(train_error, curve.validation_errors[-1]) / curve.validation_errors[-1]
    prior_scale = (
        0.02 + 0.11 * gap + 0.7 * np.sqrt(1 / curve.sampling.unit_count + 1 / curve.sizes[-1])
    )
    fraction_log_prior = _compute_student_log_density(
        (REDUCIBLE_FRACTIONS - 0.88 * gap) / prior_scale, 4
    )
    # Parametric models converge faster than trees and networks.
    exponent_log_prior = _compute_student_log_density(
        np.log(EXPONENTS / (2 if curve.sampling.is_linear else 0.58)) / 0.4, 6
    )
    jacobian = REDUCIBLE_FRACTIONS * (1 - REDUCIBLE_FRACTIONS)
    return np.asarray(
        fraction_log_prior
        + 0.7 * np.log(REDUCIBLE_FRACTIONS)
        + np.log(jacobian)
        + exponent_log_prior
    )


def _compute_student_log_density(z: Floats, degrees_of_freedom: int) -> Floats:
    return -(degrees_of_freedom + 1) / 2 * np.log1p(z**2 / degrees_of_freedom)


def _compute_mixture_quantiles(weight: Floats, location: Floats, scale: Floats) -> Floats:
    """Invert each column's mixture of logistic CDFs by bisection; shape (quantiles, columns)."""
    low = np.tile((location - 4 * scale).min(axis=0), (len(QUANTILE_LEVELS), 1))
    high = np.tile((location + 4 * scale).max(axis=0), (len(QUANTILE_LEVELS), 1))
    for _ in range(16):
        middle = (low + high) / 2
        is_below = weight @ expit((middle[:, None] - location) / scale) < QUANTILE_LEVELS[:, None]
        low = np.where(is_below, middle, low)
        high = np.where(is_below, high, middle)
    return np.asarray((low + high) / 2)
