"""Finding uninformative columns and likely wrong labels with small boosted trees.

A fit screens only its own training rows, so its scores include the errors of the screening.
"""

import math

import numpy as np

from heldout_core.arrays import (
    Floats,
    Ints,
    Values,
    get_output_shape,
    normalize_weights,
    select_weights,
)
from heldout_core.data.feature_schema import UNKNOWN, FeatureSchema
from heldout_core.data.rows import UnsealedRows
from heldout_core.models.base import Examples, ProblemSize, TrainingContext, TrainingJob
from heldout_core.models.encoders.target import TargetScaler
from heldout_core.models.families import get_cost
from heldout_core.models.preprocessing import TrainingRows
from heldout_core.models.trees.booster import sum_split_gains
from heldout_core.models.trees.encoder import TreeEncoder
from heldout_core.models.trees.model import TreesModel
from heldout_core.models.trees.spec import TreesSpec

SCREENING_MODEL = TreesSpec(rounds=30, leaves=10, learning_rate=0.2, patience=None)
MAX_SCREENING_ROWS = 20_000
LABEL_FOLD_COUNT = 2
# A label is suspect if its probability is below this fraction of the mean for its class.
MIN_RELATIVE_PROBABILITY = 0.4
# A number is suspect if its absolute error exceeds this multiple of the median.
MAX_RELATIVE_ERROR = 10


def find_uninformative_columns(rows: UnsealedRows, indices: Ints, seed: int) -> list[str]:
    """Return the columns that the trees gain no more from than from shuffled copies.

    This is one iteration of Boruta (Kursa and Rudnicki 2010). Text columns are never returned.
    """
    encoder, examples = _encode_rows(rows, indices[_get_row_sample(len(indices))])
    width, passed_count = examples.features.shape[1], len(encoder.columns)
    categorical_columns = examples.categorical_columns
    shuffled = np.random.default_rng(seed).permuted(examples.features[:, :passed_count], axis=0)
    extended_examples = Examples(
        np.hstack([examples.features, shuffled]),
        examples.labels,
        (*categorical_columns, *(width + column for column in categorical_columns)),
        examples.weights,
    )
    model = _fit_trees(extended_examples, len(rows.feature_schema.classes))
    gains = sum_split_gains(model.model_text, width + passed_count)
    # A column with many categories gains much by chance, so it sets the bar only for itself.
    chance_gain = np.delete(gains[width:], list(categorical_columns)).max(initial=0)
    is_informative = gains[:passed_count] > np.maximum(gains[width:], chance_gain)
    names = [rows.feature_schema.features[index].name for index in encoder.columns]
    kept_names = {name for name, is_kept in zip(names, is_informative, strict=True) if is_kept}
    if not kept_names and not rows.feature_schema.text_columns:
        return []
    return [name for name in dict.fromkeys(names) if name not in kept_names]


def mask_columns(values: Values, feature_schema: FeatureSchema, names: list[str]) -> Values:
    """Return a copy in which these columns are constant, so that no model can learn from them."""
    values = values.copy()
    for index, feature in enumerate(feature_schema.features):
        if feature.name in names:
            values[:, index] = 0.0 if feature.categories is None else float(UNKNOWN)
    return values


def drop_label_issues(rows: UnsealedRows, indices: Ints) -> Ints:
    """Return `indices` without the rows whose out-of-fold prediction contradicts their label."""
    class_count = len(rows.feature_schema.classes)
    folds = rows.get_units(indices) % LABEL_FOLD_COUNT
    if not folds.any():
        return indices
    _, examples = _encode_rows(rows, indices)
    features, labels = examples.features, examples.labels
    outputs: Floats = np.empty(get_output_shape(len(labels), class_count))
    for fold in range(LABEL_FOLD_COUNT):
        train = np.flatnonzero(folds != fold)
        train = train[_get_row_sample(len(train))]
        weights = normalize_weights(select_weights(examples.weights, train))
        fold_examples = Examples(
            features[train], labels[train], examples.categorical_columns, weights
        )
        model = _fit_trees(fold_examples, class_count)
        outputs[folds == fold] = model.predict(features[folds == fold])
    if not class_count:
        errors = np.abs(outputs - labels)
        return np.asarray(indices[errors <= MAX_RELATIVE_ERROR * np.median(errors)])
    probabilities = outputs[np.arange(len(labels)), labels]
    class_means = np.bincount(labels, probabilities)[labels] / np.bincount(labels)[labels]
    is_plausible = probabilities >= MIN_RELATIVE_PROBABILITY * class_means
    return np.asarray(indices[is_plausible | (outputs.argmax(axis=1) == labels)])


def estimate_screening_seconds(size: ProblemSize) -> float:
    """Either screening costs about two fits: on twice the columns, or on two folds."""
    row_count = min(size.row_count, MAX_SCREENING_ROWS)
    sample_size = ProblemSize(row_count, size.column_count, size.class_count, size.feature_count)
    return 2 * get_cost(SCREENING_MODEL, sample_size).estimate_seconds()


def _get_row_sample(row_count: int) -> slice:
    return slice(None, None, math.ceil(row_count / MAX_SCREENING_ROWS))


def _encode_rows(rows: UnsealedRows, indices: Ints) -> tuple[TreeEncoder, Examples]:
    labels = rows.labels[indices]
    weights = normalize_weights(rows.get_weights(indices))
    labels = TargetScaler.fit(labels, False, weights).transform(labels)
    groups = indices if rows.groups is None else rows.groups[indices]
    training_rows = TrainingRows(rows.feature_schema, rows.values[indices], labels, groups, weights)
    encoder, features = TreeEncoder.fit(SCREENING_MODEL.preprocessing_config, training_rows)
    return encoder, Examples(features, labels, encoder.categorical_columns, weights)


def _fit_trees(examples: Examples, class_count: int) -> TreesModel:
    job = TrainingJob(SCREENING_MODEL, 0, examples, None)
    [(_, result)] = TreesModel.fit([job], TrainingContext(class_count))
    assert isinstance(result.model, TreesModel)
    return result.model
