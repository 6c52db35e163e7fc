"""A model's predictions, for new rows and for the rows that its fit was scored on."""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from heldout_core.arrays import Floats, Labels
from heldout_core.data.image_contents import index_arrays, index_contents
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.metrics import compute_row_losses
from heldout_core.fitting.predictions import Predictions
from heldout_core.fitting.predictor import MAX_OUTPUT, Predictor
from heldout_core.models.backbones.embedding import RequestImageStore
from heldout_core.serving.calibration import Calibration, check_coverage
from heldout_core.serving.drift import detect_drift
from heldout_core.serving.export import Export
from heldout_core.serving.inputs import PredictionInputs


@dataclass(frozen=True)
class PredictionResult:
    predictions: Labels  # labels of `FeatureSchema.label_type`, or values
    probabilities: Floats | None
    probability_columns: list[str]
    ids: dict[str, Any]
    coverage_columns: dict[str, Any] = field(default_factory=dict)
    """With a coverage: `prediction_low` and `prediction_high`, or `prediction_set`."""
    warnings: list[str] = field(default_factory=list)

    def to_frame(self, **leading_columns: Any) -> pd.DataFrame:
        columns = leading_columns | {"prediction": self.predictions} | self.coverage_columns
        if self.probabilities is not None:
            columns |= zip(self.probability_columns, self.probabilities.T, strict=True)
        ids = {
            f"{name} (id)" if name in columns else name: _preserve_integers(cells)
            for name, cells in self.ids.items()
        }
        return pd.DataFrame(ids | columns)


def _preserve_integers(cells: Any) -> Any:
    """Use a nullable dtype: pandas would convert integers with a None to floats, rounding IDs."""
    return pd.array(cells) if isinstance(cells, list) and None in cells else cells


def use_string_labels(predictor: Predictor) -> Predictor:
    """Return a predictor whose labels are the training file's strings, for untyped CSV output."""
    feature_schema = predictor.feature_schema.model_copy(update={"label_type": "string"})
    return replace(predictor, feature_schema=feature_schema)


def predict(
    export: Export, inputs: PredictionInputs, coverage: float | None = None
) -> PredictionResult:
    predictor, warnings = export.predictor, list_input_warnings(export, inputs)
    outputs = compute_outputs(export, inputs)
    result = _decode_outputs(predictor, outputs, inputs.ids)
    if coverage is None:
        return replace(result, warnings=warnings)
    check_coverage(coverage)
    calibration = _get_calibration(export)
    columns: dict[str, Any]
    if classes := predictor.feature_schema.typed_classes.tolist():
        predicted_classes = predictor.scorer.predict_classes(outputs)
        is_in_set = calibration.predict_sets(outputs, predicted_classes, coverage)
        columns = {"prediction_set": [list(compress(classes, row)) for row in is_in_set.tolist()]}
    else:
        low, high = calibration.predict_ranges(inputs.values, outputs, coverage)
        columns = {"prediction_low": low, "prediction_high": high}
    return replace(result, coverage_columns=columns, warnings=warnings + calibration.caveats)


def _get_calibration(export: Export) -> Calibration:
    if export.calibration is None:
        raise InvalidInput(
            "coverage requires a calibration, which this model lacks: it was tested by Heldout "
            "0.1.0, or its run has no validation rows. Test a new run with validation rows, or "
            "remove coverage.",
            "coverage",
        )
    return export.calibration


def list_input_warnings(export: Export, inputs: PredictionInputs) -> list[str]:
    """Return the assumptions made in parsing, and the columns that are unlike training columns."""
    if export.profile is None:
        return inputs.warnings
    return inputs.warnings + detect_drift(export.profile, export.predictor.feature_schema, inputs)


def attach_images(export: Export, inputs: PredictionInputs) -> Predictor:
    """Return the export's predictor, with the images that `inputs.values` refers to."""
    predictor, feature_schema = export.predictor, export.predictor.feature_schema
    if feature_schema.image_encoding is None:
        return predictor
    assert export.embedder
    if (index := feature_schema.image_index) is not None:
        contents = index_contents(inputs.columns[feature_schema.features[index].name])
    else:
        contents = index_arrays(inputs.values, feature_schema.image_encoding.pixel_shape)
    images = RequestImageStore(contents, feature_schema.image_encoding, export.embedder)
    return replace(predictor, images=images)


def compute_outputs(export: Export, inputs: PredictionInputs) -> Floats:
    outputs = attach_images(export, inputs).predict(inputs.values)
    has_overflow = np.abs(outputs) == MAX_OUTPUT if outputs.ndim == 1 else ~outputs.any(axis=1)
    if has_overflow.any():
        raise InvalidInput(
            f"Row {has_overflow.argmax() + 1} has numbers so large that the model overflows. "
            "Correct its numeric values or remove the row."
        )
    return outputs


def rank_by_loss(
    predictor: Predictor, predictions: Predictions, identities: pd.DataFrame
) -> pd.DataFrame:
    scored_identities = identities.iloc[predictions.indices]
    feature_schema = predictor.feature_schema
    ids = {str(name): column.array for name, column in scored_identities.items()}
    frame = _decode_outputs(predictor, predictions.outputs, ids).to_frame(
        row=scored_identities.index.to_numpy(),
        loss=compute_row_losses(predictions.outputs, predictions.labels),
        true=feature_schema.typed_classes[predictions.labels]
        if feature_schema.classes
        else predictions.labels,
    )
    return frame.sort_values(["loss", "row"], ascending=[False, True], ignore_index=True)


def _decode_outputs(predictor: Predictor, outputs: Floats, ids: dict[str, Any]) -> PredictionResult:
    if not (classes := predictor.feature_schema.classes):
        return PredictionResult(outputs, None, [], ids)
    labels = predictor.feature_schema.typed_classes[predictor.scorer.predict_classes(outputs)]
    return PredictionResult(labels, outputs, [f"probability_{label}" for label in classes], ids)
