"""The columns that are encoded with the help of the labels: text, and many categories."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from heldout_core.arrays import (
    Arrays,
    Floats,
    Ints,
    Mask,
    Values,
    add_prefix,
    normalize_weights,
    select_weights,
    strip_prefix,
)
from heldout_core.data.feature_schema import FeatureSchema, count_target_columns
from heldout_core.data.text_values import extract_numbers
from heldout_core.models.encoders.categories import CategoryEncoder, compute_residuals
from heldout_core.models.encoders.cross_fitting import assign_folds, build_targets
from heldout_core.models.encoders.text import TextEncoder, fit_text_encoder
from heldout_core.models.preprocessing import Encoder, TrainingRows


@dataclass(frozen=True, eq=False)
class SupervisedEncoder:
    """Gives each of its columns one score for each target column. Categories come first."""

    categories: dict[int, CategoryEncoder] = field(default_factory=dict)  # by column index
    texts: dict[int, TextEncoder] = field(default_factory=dict)

    @classmethod
    def fit(cls, rows: TrainingRows, category_columns: Sequence[int] = ()) -> tuple[Self, Floats]:
        """Encode all text columns and `category_columns`. The returned scores are cross-fitted."""
        text_columns = rows.feature_schema.text_columns
        if not category_columns and not text_columns:
            return cls(), np.empty((len(rows.values), 0))
        targets = build_targets(rows.labels, len(rows.feature_schema.classes))
        folds = assign_folds(rows.groups)
        categories, scores = _fit_categories(rows, category_columns, targets, folds)
        texts = {}
        for column in text_columns:
            cells = rows.values[:, column].tolist()
            texts[column], text_scores = fit_text_encoder(cells, targets, folds, rows.weights)
            scores.append(text_scores)
        return cls(categories, texts), np.hstack(scores)

    def transform(self, values: Values) -> Floats:
        scores: list[Floats] = [np.empty((len(values), 0))]
        for column, category_encoder in self.categories.items():
            scores.append(category_encoder.transform(values[:, column].astype(float)))
        for column, text_encoder in self.texts.items():
            scores.append(text_encoder.transform(values[:, column].tolist()))
        return np.hstack(scores)

    @property
    def width(self) -> int:
        category_width = sum(encoder.effects.shape[1] for encoder in self.categories.values())
        return category_width + sum(len(encoder.intercepts) for encoder in self.texts.values())

    def get_score_names(self, feature_schema: FeatureSchema) -> list[str]:
        class_names = feature_schema.get_class_names()
        score_count = count_target_columns(len(class_names))
        if score_count == len(class_names):
            suffixes = [f"score for {name}" for name in class_names]
        elif score_count == 1:
            suffixes = [f"score for {class_names[1]}" if class_names else "score"]
        else:
            suffixes = [f"score {index + 1}" for index in range(score_count)]
        return [
            f"{feature_schema.get_feature_name(feature_schema.features[column])} ({suffix})"
            for column in (*self.categories, *self.texts)
            for suffix in suffixes
        ]

    def save(self) -> Arrays:
        arrays: Arrays = {}
        for column, category_encoder in self.categories.items():
            arrays |= add_prefix(f"category.{column}", vars(category_encoder))
        for column, text_encoder in self.texts.items():
            arrays |= add_prefix(f"text.{column}", vars(text_encoder))
        return arrays

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        categories, texts = (_group_by_column(kind, arrays) for kind in ("category", "text"))
        return cls(
            {column: CategoryEncoder(**state) for column, state in categories.items()},
            {column: TextEncoder(**state) for column, state in texts.items()},
        )


class EncoderWithScores(Encoder):
    """An encoder whose state is a `SupervisedEncoder` and the arrays named in `array_fields`."""

    supervised: SupervisedEncoder
    prefix: ClassVar[str]
    array_fields: ClassVar[tuple[str, ...]]

    @property
    def is_cross_fitted(self) -> bool:
        return self.supervised.width > 0

    def save(self) -> Arrays:
        arrays = {name: getattr(self, name) for name in self.array_fields}
        return add_prefix(self.prefix, arrays | self.supervised.save())

    @classmethod
    def load_fields(cls, arrays: Arrays) -> dict[str, Any]:
        """Return the constructor arguments that `save` stored."""
        state = strip_prefix(cls.prefix, arrays)
        array_arguments = {name: state[name] for name in cls.array_fields}
        return {"supervised": SupervisedEncoder.load(state), **array_arguments}


def _group_by_column(kind: str, arrays: Arrays) -> dict[int, Arrays]:
    columns = {int(name.split(".")[0]) for name in strip_prefix(kind, arrays)}
    return {column: strip_prefix(f"{kind}.{column}", arrays) for column in sorted(columns)}


def _fit_categories(
    rows: TrainingRows, columns: Sequence[int], targets: Floats, folds: Ints
) -> tuple[dict[int, CategoryEncoder], list[Floats]]:
    """Return the encoders fitted on all rows, and each column's cross-fitted scores."""
    if not columns:
        return {}, []
    features = rows.feature_schema.features
    numbers = np.asarray(extract_numbers(rows.values), dtype=float)
    covariates = numbers[:, rows.feature_schema.numeric_columns]

    def fit_encoders(is_training: Mask) -> dict[int, CategoryEncoder]:
        weights = normalize_weights(select_weights(rows.weights, is_training))
        residuals = compute_residuals(covariates[is_training], targets[is_training], weights)
        return {
            column: CategoryEncoder.fit(
                numbers[is_training, column],
                residuals,
                len(features[column].categories or []),
                weights,
            )
            for column in columns
        }

    scores: dict[int, Floats] = {column: np.zeros(targets.shape) for column in columns}
    for fold in np.unique(folds):
        is_scored = folds == fold
        # Rows that are all one group have no other rows to learn from.
        if not is_scored.all():
            for column, encoder in fit_encoders(~is_scored).items():
                scores[column][is_scored] = encoder.transform(numbers[is_scored, column])
    return fit_encoders(np.ones(len(folds), dtype=bool)), list(scores.values())
