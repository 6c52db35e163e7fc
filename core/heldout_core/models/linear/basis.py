"""Nonlinear bases for a linear model: piecewise linear splines, and Gaussian kernel features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Values, add_prefix, strip_prefix
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.preprocessing import (
    KERNEL_CENTER_COUNT,
    SPLINE_KNOT_COUNT,
    Encoder,
    PreprocessingConfig,
    TrainingRows,
)

PREFIX = "basis_encoder"
ARRAY_FIELDS = "scales", "anchors", "projection", "means"
# A standardized number z becomes z / sqrt(1 + (z / CLIP_LIMIT)²), which bounds outliers.
CLIP_LIMIT = 3.0
# An indicator keeps a fixed scale, since standardizing would amplify rare categories.
INDICATOR_SCALE = 1.4
HINGE_SCALE = 0.5
# The kernel is exp(-KERNEL_RATE * squared distance / total variance).
KERNEL_RATE = 0.5
KERNEL_LINEAR_SCALE = 0.3
MIN_RELATIVE_EIGENVALUE = 1e-8
MAX_QUANTILE_ROW_COUNT = 20_000


@dataclass(frozen=True, eq=False)
class BasisEncoder(Encoder):
    """Appends basis functions of the dense encoder's columns to those columns, and centres all."""

    dense: DenseEncoder
    scales: Floats  # (columns,)
    anchors: Floats  # splines: knots (knots, numeric columns); kernel: centres (centres, columns)
    projection: Floats  # kernel: the Nyström map (centres, rank); splines: empty
    means: Floats  # (terms,)

    @classmethod
    def fit(cls, config: PreprocessingConfig, rows: TrainingRows) -> tuple[Self, Floats]:
        dense, standardized = DenseEncoder.fit(replace(config, basis="polynomial"), rows)
        numeric_count, empty = len(dense.numeric_columns), np.empty((0, 0))
        indicators = slice(numeric_count, numeric_count + dense.indicators.shape[1])
        scales = np.ones(dense.width)
        factors = dense.factors[indicators]
        scales[indicators] = INDICATOR_SCALE / np.where(factors > 0, factors, np.inf)
        encoder = cls(dense, scales, empty, empty, np.zeros(0))
        columns = encoder._scale_columns(standardized)
        if config.basis == "splines":
            levels = np.linspace(0, 1, SPLINE_KNOT_COUNT + 2)[1:-1]
            sample = columns[:: len(columns) // MAX_QUANTILE_ROW_COUNT + 1, :numeric_count]
            encoder = replace(encoder, anchors=np.quantile(sample, levels, axis=0))
        else:
            # With unit total variance, one kernel width and one penalty suit any column count.
            factor = 1 / np.sqrt(columns.var(axis=0).sum() or 1)
            columns *= factor
            centers = np.random.default_rng(0).permutation(len(columns))[:KERNEL_CENTER_COUNT]
            anchors = columns[centers]
            projection = _compute_nystrom_map(anchors)
            encoder = replace(
                encoder, scales=scales * factor, anchors=anchors, projection=projection
            )
        terms = encoder._expand_columns(columns)
        means = terms.mean(axis=0)
        terms -= means
        return replace(encoder, means=means), terms

    def transform(self, values: Values) -> Floats:
        terms = self._expand_columns(self._scale_columns(self.dense.transform(values)))
        terms -= self.means
        return terms

    @property
    def width(self) -> int:
        return len(self.means)

    @property
    def is_cross_fitted(self) -> bool:
        return self.dense.is_cross_fitted

    def save(self) -> Arrays:
        arrays = {name: getattr(self, name) for name in ARRAY_FIELDS}
        return add_prefix(PREFIX, arrays | self.dense.save())

    @classmethod
    def load(cls, config: PreprocessingConfig, arrays: Arrays) -> Self:
        state = strip_prefix(PREFIX, arrays)
        dense = DenseEncoder.load(replace(config, basis="polynomial"), state)
        return cls(dense, *(state[name] for name in ARRAY_FIELDS))

    def _scale_columns(self, standardized: Floats) -> Floats:
        columns = standardized * self.scales
        numbers = standardized[:, : len(self.dense.numeric_columns)]
        columns[:, : numbers.shape[1]] /= np.hypot(1, numbers / CLIP_LIMIT)
        return np.asarray(columns)

    def _expand_columns(self, columns: Floats) -> Floats:
        """Return column-major terms, which the linear solvers read fastest."""
        if self.projection.size:
            kernel_terms = self.projection.T @ _compute_kernel(self.anchors, columns)
            return np.vstack([KERNEL_LINEAR_SCALE * columns.T, kernel_terms]).T
        numbers = columns.T[: self.anchors.shape[1]]
        hinges = [HINGE_SCALE * np.abs(numbers - knots[:, None]) for knots in self.anchors]
        return np.vstack([columns.T, *hinges]).T


def _compute_kernel(first: Floats, second: Floats) -> Floats:
    exponents = (2 * KERNEL_RATE * first) @ second.T
    exponents -= KERNEL_RATE * np.square(first).sum(axis=1)[:, None]
    exponents -= KERNEL_RATE * np.square(second).sum(axis=1)
    return np.asarray(np.exp(exponents, out=exponents))


def _compute_nystrom_map(centers: Floats) -> Floats:
    """Return K^(-1/2) on the range of the centres' kernel matrix K."""
    eigenvalues, eigenvectors = np.linalg.eigh(_compute_kernel(centers, centers))
    is_kept = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    return np.asarray(eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))
