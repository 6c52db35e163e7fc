"""Parsing later rows together with their labels and weights, to score a tested model on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Labels, Mask
from heldout_core.data.feature_schema import MISSING, UNKNOWN, Feature, FeatureSchema
from heldout_core.data.row_weights import REQUIREMENT, find_invalid_weights, find_weighted_rows
from heldout_core.data.target import MAX_TARGET_MAGNITUDE
from heldout_core.errors import InvalidInput
from heldout_core.formatting import format_count, format_list
from heldout_core.serving.export import Export
from heldout_core.serving.inputs import PredictionInputs

# Above this fraction, labels that no training row has are the classes under other names.
MAX_UNKNOWN_FRACTION = 0.5
# Each new label adds a row and a column to the confusion matrix.
MAX_UNKNOWN_LABEL_COUNT = 100

type InputParser = Callable[[FeatureSchema], PredictionInputs]


@dataclass(frozen=True)
class LabelledRows:
    """Excluded rows stay in the arrays, so that messages have the input's row numbers."""

    inputs: PredictionInputs
    labels: Labels
    weights: Floats | None
    is_scored: Mask
    warnings: list[str]

    def exclude_rows(self, is_excluded: Mask, reason: str) -> Self:
        """`reason` follows a count of rows in a message, as "with no target" does."""
        if not (count := int((is_excluded & self.is_scored).sum())):
            return self
        description = f"{format_count(count, 'row')} {reason}"
        if count == self.is_scored.sum():
            raise InvalidInput(
                f"No row is left to score without the {description}. Send later rows with their "
                "labels."
            )
        return replace(
            self,
            is_scored=self.is_scored & ~is_excluded,
            warnings=[*self.warnings, f"Left out: {description}."],
        )


def parse_labelled_rows(export: Export, parse_inputs: InputParser) -> LabelledRows:
    schema = export.predictor.feature_schema
    weight_column = export.card["spec"].get("weight")
    target = Feature(name=schema.target)
    if schema.classes:
        target = Feature(name=schema.target, type="category", categories=schema.classes)
    if schema.image_shape:
        inputs = parse_inputs(schema)
        if schema.target not in inputs.columns:
            raise InvalidInput(
                "Scoring images requires an npz file with their labels, or a zip with a "
                "subdirectory for each class.",
                "file",
            )
        targets = target.encode(inputs.columns[schema.target], has_format=False)
        weights = None
    else:
        extra_features = [target, Feature(name=weight_column)] if weight_column else [target]
        inputs, extra_values = _parse_with_features(schema, extra_features, parse_inputs)
        targets = extra_values[:, 0]
        weights = extra_values[:, 1] if weight_column else None
    if schema.classes:
        labels, warnings = _encode_classes(schema, targets, inputs.columns[schema.target])
        is_missing = targets == MISSING
    else:
        labels = targets
        warnings = []
        is_missing = np.isnan(targets)
        _check_rows(
            np.abs(targets) > MAX_TARGET_MAGNITUDE,
            schema.target,
            f"magnitudes up to {MAX_TARGET_MAGNITUDE:g}",
        )
    rows = LabelledRows(inputs, labels, weights, np.ones(len(labels), dtype=bool), warnings)
    rows = rows.exclude_rows(is_missing, f"with no value for target='{schema.target}'")
    if weights is None:
        return rows
    _check_rows(find_invalid_weights(weights) & rows.is_scored, weight_column, REQUIREMENT)
    return rows.exclude_rows(~find_weighted_rows(weights), f"with weight 0 in '{weight_column}'")


def _parse_with_features(
    schema: FeatureSchema, extra_features: list[Feature], parse_inputs: InputParser
) -> tuple[PredictionInputs, Floats]:
    """Return the model's inputs, and the values (rows, extra features)."""
    inputs = parse_inputs(schema.replace_fields(features=schema.features + extra_features))
    values, extra_values = np.hsplit(inputs.values, [len(schema.features)])
    return replace(inputs, values=values), extra_values.astype(float)


def _encode_classes(schema: FeatureSchema, codes: Floats, cells: Any) -> tuple[Labels, list[str]]:
    """Return class indices and warnings. New labels follow the classes, as in the test rows."""
    labels, is_unknown = codes.astype(np.intp), codes == UNKNOWN
    if not is_unknown.any():
        return labels, []
    new_codes, new_labels = pd.factorize(np.asarray(cells, dtype=object)[is_unknown])
    labels[is_unknown] = len(schema.classes) + new_codes
    message = (
        f"In target='{schema.target}', {is_unknown.sum():,} of {len(labels):,} rows have a label "
        f"that no training row has: {_quote_labels(list(new_labels))}."
    )
    is_mostly_unknown = is_unknown.sum() > MAX_UNKNOWN_FRACTION * np.sum(codes != MISSING)
    if is_mostly_unknown or len(new_labels) > MAX_UNKNOWN_LABEL_COUNT:
        raise InvalidInput(f"{message} Use the training labels: {_quote_labels(schema.classes)}.")
    return labels, [f"{message} They count as errors."]


def _quote_labels(labels: list[str]) -> str:
    return format_list([f"'{label[:40]}'" for label in labels])


def _check_rows(is_invalid: Mask, column: str, requirement: str) -> None:
    if is_invalid.any():
        raise InvalidInput(
            f"Column '{column}' requires {requirement}. Correct row {is_invalid.argmax() + 1:,}."
        )
