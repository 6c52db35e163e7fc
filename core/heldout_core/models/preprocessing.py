"""The interface of an encoder, which converts a table's typed columns to a model's features.

Each family names its encoder in `Model.encoder_type`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Ints, Labels, Values
from heldout_core.data.feature_schema import FeatureSchema

Scaling = Literal["standard", "robust", "center", "none"]
Basis = Literal["polynomial", "splines", "kernel"]
SPLINE_KNOT_COUNT, KERNEL_CENTER_COUNT = 4, 200


@dataclass(frozen=True)
class PreprocessingConfig:
    """The options of an encoder."""

    degree: int = 1  # 0 produces no features
    scaling: Scaling = "standard"
    compact: bool = False  # allows float32 pixel features, or uint8 if they are unscaled
    basis: Basis = "polynomial"

    def count_terms(self, column_count: int) -> int:
        if self.basis == "splines":
            return (1 + SPLINE_KNOT_COUNT) * column_count
        if self.basis == "kernel":
            return column_count + KERNEL_CENTER_COUNT
        return math.comb(column_count + self.degree, self.degree) - 1


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The only data that an encoder may be fitted on."""

    feature_schema: FeatureSchema
    values: Values  # (rows, features of the schema)
    labels: Labels  # standardized in a regression
    groups: Ints  # cross-fitting assigns rows with equal group ids to one fold
    weights: Floats | None = None  # (rows,): positive with a mean of 1


class Encoder(ABC):
    @classmethod
    @abstractmethod
    def fit(cls, config: PreprocessingConfig, rows: TrainingRows) -> tuple[Self, Floats]:
        """Return the fitted encoder and the features (rows, width) to train on."""

    @abstractmethod
    def transform(self, values: Values) -> Floats:
        """Return the features (rows, width) of rows to predict on."""

    @abstractmethod
    def save(self) -> Arrays:
        """Return the fitted state, under names that no model uses."""

    @classmethod
    @abstractmethod
    def load(cls, config: PreprocessingConfig, arrays: Arrays) -> Self: ...

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def is_cross_fitted(self) -> bool:
        """Whether `fit` and `transform` give different features for the training rows."""

    @property
    def categorical_columns(self) -> tuple[int, ...]:
        """The indices of the features that hold category codes."""
        return ()


def to_float32(features: Floats | Values) -> Floats:
    """Convert to float32. The uint8 pixels of a compact config are also scaled to [0, 1]."""
    if features.dtype == np.uint8:
        return np.asarray(np.divide(features, np.float32(255), dtype=np.float32))
    return features.astype(np.float32, copy=False)
