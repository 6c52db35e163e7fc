"""A model of the size of a regression's error, by which prediction ranges widen and narrow.

Small boosted trees predict the held-out absolute errors from the prediction and the row's values.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Ints, Values, normalize_weights
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.fitting.predictions import Predictions
from heldout_core.models.trees import booster
from heldout_core.models.trees.forest import Forest, LightGbmForest, load_forest

FOLD_COUNT = 5
MIN_ROWS, MAX_TRAINING_ROWS, MAX_COLUMNS = 50, 20_000, 100
MAX_ROUNDS, EARLY_STOPPING_ROUNDS = 150, 10
# The trees fit the square root of the absolute error, so that a few outliers do not decide them.
ERROR_POWER = 0.5
# Below 1, which would give every row the same coverage: that makes the mean range wider.
SCALE_POWER = 0.85
# As a fraction of the mean. The gamma objective requires positive targets.
MIN_TARGET = 0.05
PARAMETERS = {
    "objective": "gamma",
    "learning_rate": 0.1,
    "num_leaves": 6,
    "min_data_in_leaf": 20,
    "lambda_l2": 10,
    "max_bin": 63,
    "extra_trees": True,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}


@dataclass(frozen=True, eq=False)
class ErrorScale:
    """`arrays` has a stored booster, and `columns`: the indices of the values that it reads."""

    arrays: Arrays

    @classmethod
    def fit(cls, predictions: Predictions) -> tuple[Self, Floats] | None:
        """Return the model, and each row's scale from trees that did not train on that row.

        Return None if the rows are too few, or if the trees are no better than a constant.
        """
        # Imported here, since a process that only predicts never loads LightGBM.
        import lightgbm

        rows, rng = predictions.rows, np.random.default_rng(0)
        units = rows.get_units(predictions.indices)
        folds = rng.permutation(units.max() + 1)[units] % FOLD_COUNT
        sample = np.sort(rng.permutation(len(units))[:MAX_TRAINING_ROWS])
        targets = np.abs(predictions.labels - predictions.outputs) ** ERROR_POWER
        if (
            len(sample) < MIN_ROWS
            or len(np.unique(folds[sample])) < FOLD_COUNT
            or not targets.any()
        ):
            return None
        targets = np.maximum(targets / targets.mean(), MIN_TARGET)
        columns = _select_columns(rows.feature_schema)
        features = _build_features(
            rows.values[np.ix_(predictions.indices, columns)], predictions.outputs
        )
        exponents = booster.compute_exponents(np.abs(np.nan_to_num(features)).max(axis=0))
        features = booster.scale_features(features, exponents)

        weights = normalize_weights(rows.get_weights(predictions.indices[sample]))
        dataset = lightgbm.Dataset(features[sample], targets[sample], weight=weights)
        result = lightgbm.cv(
            PARAMETERS,
            dataset,
            MAX_ROUNDS,
            folds=[
                (np.flatnonzero(folds[sample] != fold), np.flatnonzero(folds[sample] == fold))
                for fold in range(FOLD_COUNT)
            ],
            callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
            return_cvbooster=True,
        )
        fold_models = result["cvbooster"]
        assert isinstance(fold_models, lightgbm.CVBooster)
        if (round_count := fold_models.best_iteration) <= 1:
            return None
        scales = np.empty(len(targets))
        for fold, fold_model in enumerate(fold_models.boosters):
            raw_scores = fold_model.predict(features[folds == fold], raw_score=True, num_threads=1)
            scales[folds == fold] = _convert_to_scales(np.asarray(raw_scores))
        model_text = lightgbm.train(PARAMETERS, dataset, round_count).model_to_string()
        return cls(booster.save_booster(model_text, exponents) | {"columns": columns}), scales

    @cached_property
    def _forest(self) -> Forest | LightGbmForest:
        return load_forest(booster.read_model_text(self.arrays))

    def predict(self, values: Values, outputs: Floats) -> Floats:
        features = _build_features(values[:, self.arrays["columns"]], outputs)
        features = booster.scale_features(features, self.arrays["exponents"])
        return _convert_to_scales(self._forest.predict(features, 1)[0])


def _select_columns(feature_schema: FeatureSchema) -> Ints:
    excluded = [*feature_schema.text_columns, *feature_schema.high_cardinality_columns]
    if feature_schema.image_index is not None:
        excluded.append(feature_schema.image_index)
    return np.setdiff1d(np.arange(len(feature_schema.features)), excluded)[:MAX_COLUMNS]


def _build_features(values: Values, outputs: Floats) -> Floats:
    return np.column_stack([outputs, values.astype(float)])


def _convert_to_scales(raw_scores: Floats) -> Floats:
    """The raw scores of the gamma objective are the logarithms of the expected targets."""
    return np.asarray(np.exp(raw_scores * SCALE_POWER / ERROR_POWER))
