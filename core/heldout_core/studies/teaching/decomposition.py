"""Decomposition of a model's expected squared error into bias², variance and noise."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from heldout_core.arrays import Floats, Ints, Labels
from heldout_core.schema import ResponseModel
from heldout_core.studies.averaging import estimate_mean, estimate_mean_over_units


class Decomposition(ResponseModel):
    """Every field is null if a fit of the candidate failed."""

    expected_loss: float | None = None
    """The mean loss of one fit: `bias2` + `variance`, + `noise` where that is known."""
    expected_loss_low: float | None = None
    """The lower end of its 95% interval."""
    expected_loss_high: float | None = None
    """The upper end of its 95% interval."""
    bias2: float | None = None
    """The squared error of the mean prediction. Under `bootstrap` it includes the noise."""
    bias2_low: float | None = None
    """The lower end of its 95% interval."""
    bias2_high: float | None = None
    """The upper end of its 95% interval."""
    variance: float | None = None
    """The variance of the predictions: `variance_data` + `variance_seed`."""
    variance_low: float | None = None
    """The lower end of its 95% interval."""
    variance_high: float | None = None
    """The upper end of its 95% interval."""
    variance_data: float | None = None
    """The variance due to the training set; null for a network with one seed."""
    variance_seed: float | None = None
    """The variance due to the seed; null for a network with one seed."""
    noise: float | None = None
    """The loss of the true function; null under `bootstrap`."""


@dataclass(frozen=True)
class SquaredErrors:
    """Arrays of shape (rounds, rows), with unbiased means for any number of rounds and seeds."""

    loss: Floats
    variance: Floats
    seed_variance: Floats


def convert_outputs_to_points(outputs: Floats) -> Floats:
    """Return points (rows, k) whose squared distance is the squared error or the Brier score."""
    if outputs.ndim == 1:
        return outputs[:, None]
    return outputs[:, 1:] if outputs.shape[1] == 2 else outputs


def convert_labels_to_points(labels: Labels, class_count: int) -> Floats:
    return convert_outputs_to_points(np.eye(class_count)[labels] if class_count else labels)


def compute_errors(rounds: Iterable[Sequence[Floats]], targets: Floats) -> SquaredErrors:
    """Each item of `rounds` has shape (seeds, rows, k), and `targets` has shape (rows, k)."""
    round_means = []
    losses = []
    within_variances = []
    seed_count = 1
    for predictions in rounds:
        points, seed_count = np.array(predictions), len(predictions)
        round_means.append(points.mean(axis=0))
        losses.append(_compute_squared_norms(points - targets).mean(axis=0))
        within_variances.append(_compute_squared_norms(points - round_means[-1]).mean(axis=0))
    round_count = len(round_means)
    grand_mean = sum(round_means) / round_count
    deviations = np.array([_compute_squared_norms(mean - grand_mean) for mean in round_means])
    # Without Bessel's correction, 1 / round_count of the variance would be attributed to bias.
    between_variance = deviations * round_count / (round_count - 1)
    within_variance = np.array(within_variances)
    return SquaredErrors(
        loss=np.array(losses),
        variance=between_variance + within_variance,
        seed_variance=within_variance * seed_count / max(seed_count - 1, 1),
    )


def _compute_squared_norms(vectors: Floats) -> Floats:
    return np.asarray(np.einsum("...k,...k->...", vectors, vectors))


def decompose_error(
    folds: Sequence[SquaredErrors], units: Ints, noise: Floats | None, weights: Floats | None = None
) -> Decomposition:
    """With `noise` (rows,), the errors are relative to the true function instead of the labels."""
    losses = np.hstack([fold.loss for fold in folds])
    variances = np.hstack([fold.variance for fold in folds])
    seed_variances = np.hstack([fold.seed_variance for fold in folds])

    def compute_mean(samples: Floats) -> float:
        return float(np.mean(samples if weights is None else samples * weights / weights.mean()))

    mean_noise = 0.0 if noise is None else compute_mean(noise)
    # Unbiased estimates of a small component can be negative, so they are clipped at zero.
    variance = min(compute_mean(variances), compute_mean(losses))
    seed_variance = min(compute_mean(seed_variances), variance)
    bias2 = compute_mean(losses) - variance
    fields: dict[str, float | None] = {}
    for name, value, samples in (
        (
            "expected_loss",
            bias2 + variance + mean_noise,
            losses if noise is None else losses + noise,
        ),
        ("bias2", bias2, losses - variances),
        ("variance", variance, variances),
    ):
        fields[name] = value
        if math.isfinite(half_width := _compute_half_width(samples, units, weights)):
            fields[f"{name}_low"] = max(value - half_width, 0.0)
            fields[f"{name}_high"] = value + half_width
    return Decomposition(
        **fields,
        variance_data=variance - seed_variance,
        variance_seed=seed_variance,
        noise=None if noise is None else mean_noise,
    )


def _compute_half_width(samples: Floats, units: Ints, weights: Floats | None) -> float:
    """Combine the 95% half-widths over both axes of `samples` (rounds, rows) in quadrature."""
    scale = float(np.abs(samples).max()) or 1.0
    round_means = np.average(samples, axis=1, weights=weights) / scale
    row_means = samples.mean(axis=0) / scale
    round_estimate = estimate_mean(round_means.tolist(), range(len(round_means)), None)
    row_estimate = estimate_mean_over_units(row_means, units, weights)
    return scale * math.hypot(round_estimate.half_width or 0, row_estimate.half_width or 0)
