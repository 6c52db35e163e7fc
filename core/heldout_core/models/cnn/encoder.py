"""The encoder of convolutional networks, which restores each row's image axes."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Values
from heldout_core.models.cnn.architecture import complete_image_shape
from heldout_core.models.preprocessing import Encoder, PreprocessingConfig, TrainingRows

SHAPE = "cnn_encoder.shape"


@dataclass(frozen=True, eq=False)
class CnnEncoder(Encoder):
    """Its features are uint8 (rows, height, width, channels). The network standardizes them."""

    shape: tuple[int, ...]

    @classmethod
    def fit(cls, config: PreprocessingConfig, rows: TrainingRows) -> tuple[Self, Floats]:
        assert rows.feature_schema.image_shape
        encoder = cls(complete_image_shape(rows.feature_schema.image_shape))
        return encoder, encoder.transform(rows.values)

    def transform(self, values: Values) -> Floats:
        return values.reshape(len(values), *self.shape)

    def save(self) -> Arrays:
        return {SHAPE: np.array(self.shape)}

    @classmethod
    def load(cls, config: PreprocessingConfig, arrays: Arrays) -> Self:
        return cls(tuple(arrays[SHAPE].tolist()))

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def is_cross_fitted(self) -> bool:
        return False
