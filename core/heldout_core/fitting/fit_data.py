"""The encoded examples for a fit's training, early stopping and scoring."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from heldout_core.arrays import Floats, Ints, Labels, Values, normalize_weights, select_weights
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.sampling import add_label_noise
from heldout_core.fitting.fit import SamplingSpec, get_training_sample
from heldout_core.fitting.screening import (
    drop_label_issues,
    find_uninformative_columns,
    mask_columns,
)
from heldout_core.fitting.simulated_split import SimulatedSplit
from heldout_core.models.base import Examples, ModelSpec
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.encoders.supervised import SupervisedEncoder
from heldout_core.models.encoders.target import TargetScaler
from heldout_core.models.families import get_encoder_type
from heldout_core.models.preprocessing import Encoder, PreprocessingConfig, TrainingRows
from heldout_core.models.term_selection import select_best_terms

# Scoring more rows after every epoch or round would take longer than training on a subset.
MAX_MONITORED_ROWS = 200_000


@dataclass(frozen=True)
class FitData:
    encoder: Encoder
    target_scaler: TargetScaler
    train: Examples
    # The training rows encoded by `transform`, which differs from `train` if the encoder is
    # cross-fitted. A search's many folds score a sample of them.
    train_for_scoring: Examples
    stopping: Examples | None
    scored: Examples
    train_labels: Labels  # of `train_for_scoring`, in original units, with any label noise
    scored_labels: Labels
    scored_indices: Ints

    @classmethod
    def build(cls, sampling: SamplingSpec, model: ModelSpec, unsealed: UnsealedRows) -> Self:
        rows = sampling.get_source_rows(unsealed.embed_images(model.image_encoder))
        config = model.preprocessing_config
        indices, classes = sampling.draw_indices(rows), rows.feature_schema.classes
        if sampling.drops_label_issues:
            indices = replace(indices, train=drop_label_issues(rows, indices.train))
        values = _select_rows(rows.values, indices.train)
        labels = rows.labels[indices.train]
        if sampling.drops_uninformative_columns:
            names = find_uninformative_columns(rows, indices.train, sampling.seed)
            values = mask_columns(values, rows.feature_schema, names)
        if config.degree and rows.times is not None and not sampling.demonstration:
            _check_class_count(labels, classes)
        if sampling.label_noise:
            labels = add_label_noise(labels, len(classes), sampling.label_noise, sampling.seed)
        weights = normalize_weights(rows.get_weights(indices.train))
        target_scaler = TargetScaler.fit(labels, model.log_target, weights)
        training_rows = TrainingRows(
            rows.feature_schema,
            values,
            target_scaler.transform(labels),
            # A bootstrap sample repeats indices, so grouping by index keeps duplicates in one fold.
            indices.train if rows.groups is None else rows.groups[indices.train],
            weights,
        )
        if sampling.simulated_split is None:
            encoder, features = get_encoder_type(model).fit(config, training_rows)
        else:
            encoder, features = _fit_simulated_encoder(
                sampling.simulated_split, sampling.seed, config, training_rows, rows
            )

        def encode_examples(row_indices: Ints, row_labels: Labels) -> Examples:
            row_features = encoder.transform(_select_rows(rows.values, row_indices))
            scaled_labels = target_scaler.transform(row_labels)
            row_weights = normalize_weights(rows.get_weights(row_indices))
            return Examples(row_features, scaled_labels, encoder.categorical_columns, row_weights)

        train = Examples(features, training_rows.labels, encoder.categorical_columns, weights)
        stopping, scored_labels = None, rows.labels[indices.scored]
        if indices.stopping is not None:
            stopping = encode_examples(indices.stopping, rows.labels[indices.stopping])
        train_for_scoring = train
        if sampling.includes_validation:
            sample = get_training_sample(len(labels))
            labels = labels[sample]
            train_for_scoring = encode_examples(indices.train[sample], labels)
        elif encoder.is_cross_fitted:
            train_for_scoring = encode_examples(indices.train, labels)
        return cls(
            encoder,
            target_scaler,
            train,
            train_for_scoring,
            stopping,
            encode_examples(indices.scored, scored_labels),
            labels,
            scored_labels,
            indices.scored,
        )

    @cached_property
    def eval_set(self) -> Examples | None:
        examples = self.stopping or self.scored
        if (row_count := len(examples.labels)) <= MAX_MONITORED_ROWS:
            return examples if row_count else None
        indices = np.sort(np.random.default_rng(0).permutation(row_count)[:MAX_MONITORED_ROWS])
        return replace(
            examples,
            features=examples.features[indices],
            labels=examples.labels[indices],
            weights=normalize_weights(select_weights(examples.weights, indices)),
        )


def _check_class_count(labels: Labels, classes: list[str]) -> None:
    """Raise if `labels` has one class. Time-ordered folds and stopping splits are unstratified."""
    if classes and labels.min() == labels.max():
        raise ValueError(
            f"Under split.time, this fit trains only on class '{classes[labels[0]]}'. Use fewer "
            "folds, set patience to null, or set split.time to null."
        )


def _fit_simulated_encoder(
    split: SimulatedSplit,
    seed: int,
    config: PreprocessingConfig,
    training_rows: TrainingRows,
    rows: UnsealedRows,
) -> tuple[Encoder, Floats]:
    """Fit the encoder. Only the step in `split.mistake` uses rows outside `training_rows`.

    Standardizing and selecting terms are steps of the dense encoder, so every family uses it here.
    """
    feature_schema = rows.feature_schema
    values = training_rows.values
    labels = training_rows.labels
    supervised, scores = SupervisedEncoder.fit(
        training_rows, feature_schema.high_cardinality_columns
    )
    encoder, features = DenseEncoder.fit_terms(
        config, feature_schema, values, supervised, scores, training_rows.weights
    )
    table_indices = split.select_rows(rows, seed)
    table_values = rows.values[table_indices]
    if split.mistake == "standardizing":
        table_scores = supervised.transform(table_values)
        table_weights = normalize_weights(rows.get_weights(table_indices))
        encoder, _ = DenseEncoder.fit_terms(
            config, feature_schema, table_values, supervised, table_scores, table_weights
        )
        # The solvers need centred training rows, and an intercept would undo any other shift.
        encoder = encoder.center_on(values, scores)
    if split.mistake == "selection":
        features = encoder.transform(table_values)
        labels = rows.labels[table_indices]
    if split.keep:
        encoder = encoder.select_terms(select_best_terms(features, labels, split.keep))
    return encoder, encoder.compute_terms(values, scores)


def _select_rows(values: Values, indices: Ints) -> Values:
    """Return `values[indices]`, as a view if `indices` is contiguous, which it is in most fits."""
    if len(indices) and np.all(np.diff(indices) == 1):
        return values[indices[0] : indices[-1] + 1]
    return values.take(indices, axis=0)
