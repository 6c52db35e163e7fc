"""A tested model's conformal calibration: ranges for numbers and sets for classes.

It is computed from predictions for held-out unsealed rows, never from test rows.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from heldout_core.arrays import (
    Arrays,
    Floats,
    Ints,
    Mask,
    Values,
    add_prefix,
    decode_json_array,
    encode_json_array,
    strip_prefix,
)
from heldout_core.errors import InvalidInput
from heldout_core.evaluation.conformal import ScoreQuantiles, compute_class_nonconformity
from heldout_core.evaluation.metrics import Scorer
from heldout_core.fitting.predictions import Predictions
from heldout_core.serving.error_scale import ErrorScale

# Groups also keep duplicate rows together. Those few pairs do not affect the coverage.
MIN_MEAN_GROUP_SIZE = 2


@dataclass(frozen=True, eq=False)
class Calibration:
    quantiles: ScoreQuantiles
    error_scale: ErrorScale | None
    """None for classes, and for ranges of one width."""
    is_non_negative: bool
    """Whether no unsealed row has a negative target."""
    caveats: list[str]
    """Why new rows may not be exchangeable with the calibration rows."""

    @classmethod
    def fit(cls, predictions: Predictions, scorer: Scorer) -> Self | None:
        """Return None if there are no held-out `predictions`."""
        outputs = predictions.outputs
        labels = predictions.labels
        error_scale = None
        if not len(labels):
            return None
        if outputs.ndim == 2:
            class_scores = compute_class_nonconformity(outputs, scorer.predict_classes(outputs))
            scores = class_scores[np.arange(len(labels)), labels]
        else:
            scores = np.abs(labels - outputs)
            if fitted := ErrorScale.fit(predictions):
                error_scale, scales = fitted
                scores = scores / scales
        return cls(
            ScoreQuantiles.fit(scores, predictions.weights),
            error_scale,
            bool(predictions.rows.labels.min() >= 0),
            _list_caveats(predictions),
        )

    def predict_ranges(
        self, values: Values, outputs: Floats, coverage: float
    ) -> tuple[Floats, Floats]:
        """Return the lower and upper ends (rows,), which enclose `outputs`."""
        scales = self.error_scale.predict(values, outputs) if self.error_scale else 1.0
        half_widths = self.quantiles.get_quantile(coverage) * scales
        low = outputs - half_widths
        if self.is_non_negative:
            low = np.maximum(low, np.minimum(outputs, 0))
        return low, outputs + half_widths

    def predict_sets(self, outputs: Floats, predicted_classes: Ints, coverage: float) -> Mask:
        """Return whether each class is in each row's set, as (rows, classes)."""
        scores = compute_class_nonconformity(outputs, predicted_classes)
        return scores <= self.quantiles.get_quantile(coverage)

    def save(self) -> Arrays:
        return {
            "scores": self.quantiles.scores,
            "levels": self.quantiles.levels,
            "is_non_negative": np.array([self.is_non_negative]),
            "caveats": encode_json_array(self.caveats),
            **add_prefix("error_scale", self.error_scale.arrays if self.error_scale else {}),
        }

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        scale_arrays = strip_prefix("error_scale", arrays)
        return cls(
            ScoreQuantiles(arrays["scores"], arrays["levels"]),
            ErrorScale(scale_arrays) if scale_arrays else None,
            bool(arrays["is_non_negative"][0]),
            decode_json_array(arrays["caveats"]),
        )


def check_coverage(coverage: object) -> None:
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise InvalidInput(
            f"coverage must be a number above 0 and below 1, such as 0.9, got {coverage!r}.",
            "coverage",
        )


def _list_caveats(predictions: Predictions) -> list[str]:
    rows, caveats = predictions.rows, []
    if rows.times is not None:
        caveats.append(
            "The run's rows are ordered in time or by position, so coverage is not guaranteed: "
            "it holds only while the model's errors stay as they were on the held-out rows."
        )
    if rows.groups is not None:
        row_count = len(predictions.indices)
        group_count = len(np.unique(rows.groups[predictions.indices]))
        if row_count >= MIN_MEAN_GROUP_SIZE * group_count:
            caveats.append(
                f"The {row_count:,} rows that calibrate coverage are in only {group_count:,} "
                "groups. Coverage is approximate, and is an average over new groups: within one "
                "group it can be much lower."
            )
    return caveats
