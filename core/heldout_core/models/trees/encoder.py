"""The encoder for trees: unchanged numbers and category codes, with NaN for a missing cell.

The supervised scores of text columns are appended. Trees are scale-invariant, so nothing is scaled.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Ints, Values
from heldout_core.data.feature_schema import FeatureSchema, count_target_columns
from heldout_core.data.text_values import extract_numbers
from heldout_core.models.encoders.supervised import EncoderWithScores, SupervisedEncoder
from heldout_core.models.preprocessing import PreprocessingConfig, TrainingRows


@dataclass(frozen=True, eq=False)
class TreeEncoder(EncoderWithScores):
    supervised: SupervisedEncoder
    columns: Ints  # the indices of the schema's features that pass through
    category_indices: Ints  # indices into `columns`
    # For a numeric column that was complete in training, its mean; otherwise NaN. LightGBM has
    # learned no direction for such a column's missing cells, and would read them as 0.
    fill_values: Floats

    prefix: ClassVar[str] = "tree_encoder"
    array_fields: ClassVar[tuple[str, ...]] = "columns", "category_indices", "fill_values"

    @classmethod
    def fit(cls, config: PreprocessingConfig, rows: TrainingRows) -> tuple[Self, Floats]:
        features = rows.feature_schema.features
        numbers = extract_numbers(rows.values)
        # Trees split on NaN, so they need no indicator of missing cells.
        columns = np.flatnonzero(
            [feature.type != "text" and not feature.is_missing_indicator for feature in features]
        )
        category_indices = np.flatnonzero([features[index].type == "category" for index in columns])
        fill_values = np.average(numbers, axis=0, weights=rows.weights)[columns]
        fill_values[category_indices] = np.nan
        supervised, scores = SupervisedEncoder.fit(rows)
        encoder = cls(supervised, columns, category_indices, fill_values)
        return encoder, encoder._compute_features(numbers, scores)

    @staticmethod
    def count_features(feature_schema: FeatureSchema) -> int:
        """Return an upper bound of `width`."""
        score_count = count_target_columns(len(feature_schema.classes))
        return len(feature_schema.features) + len(feature_schema.text_columns) * (score_count - 1)

    def transform(self, values: Values) -> Floats:
        return self._compute_features(extract_numbers(values), self.supervised.transform(values))

    @property
    def width(self) -> int:
        return len(self.columns) + self.supervised.width

    @property
    def categorical_columns(self) -> tuple[int, ...]:
        return tuple(self.category_indices.tolist())

    @classmethod
    def load(cls, config: PreprocessingConfig, arrays: Arrays) -> Self:
        return cls(**cls.load_fields(arrays))

    def _compute_features(self, numbers: Values, scores: Floats) -> Floats:
        if numbers.dtype == np.uint8:
            return np.asarray(np.divide(numbers, 255.0))
        features = np.hstack([numbers.take(self.columns, axis=1), scores])
        passed_columns = features[:, : len(self.columns)]
        np.copyto(passed_columns, self.fill_values, where=np.isnan(passed_columns))
        codes = features[:, self.category_indices]
        # The codes of missing cells and of unknown categories are negative.
        features[:, self.category_indices] = np.where(codes < 0, np.nan, codes)
        return features
