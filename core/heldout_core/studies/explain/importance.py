"""Permutation importance: the rise in error when a column's cells come from other rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.evaluation.metrics import compute_row_scores
from heldout_core.fitting.predictions import Predictions
from heldout_core.studies.averaging import estimate_mean_over_units
from heldout_core.studies.explain.association import (
    MAX_SAMPLE_ROWS,
    group_similar_columns,
    rank_columns,
)
from heldout_core.studies.explain.held_out_model import HeldOutModel, Replacement
from heldout_core.studies.explain.variables import Column

ImportanceMetric = Literal["loss", "rmse", "mae"]

MAX_COLUMNS, MIN_COLUMNS = 100, 30
PRECISE_GROUP_COUNT = 10
# The fractions of the predicted rows for the unchanged rows and for the screening of all groups.
REFERENCE_FRACTION, SCREENING_FRACTION = 0.15, 0.3
MIN_SCREENING_ROWS = 20
MAX_REPEATS = 10


@dataclass(frozen=True)
class GroupImportance:
    columns: list[Column]
    importance: float
    low: float | None
    high: float | None
    row_count: int
    output_change: float
    """The mean squared change in the outputs, which ranks groups precisely on few rows."""


def compute_importances(
    columns: Sequence[Column],
    model: HeldOutModel,
    predictions: Predictions,
    metric: ImportanceMetric,
    row_budget: int,
    generator: np.random.Generator,
) -> list[GroupImportance]:
    """Predict about `row_budget` rows, and return the groups with the largest importance first.

    Of many columns, only those most associated with the predictions or labels are permuted. Their
    groups are screened on few rows, and those that change the outputs most are measured on more.
    """
    rows = model.rows
    shuffled = predictions.select(generator.permutation(len(predictions.indices))[:MAX_SAMPLE_ROWS])
    screening_budget = int(SCREENING_FRACTION * row_budget)
    column_count = min(max(screening_budget // MIN_SCREENING_ROWS, MIN_COLUMNS), MAX_COLUMNS)
    columns = rank_columns(columns, rows, shuffled.indices, _stack_outputs_and_labels(shuffled))
    groups = group_similar_columns(columns[:column_count], rows, shuffled.indices)
    sample_size = int(REFERENCE_FRACTION * row_budget)
    sample = _Sample.draw(model, predictions, metric, sample_size, generator)
    row_budget -= len(sample.indices)
    importances = []
    if len(groups) > PRECISE_GROUP_COUNT:
        screened = sample.measure_groups(groups, screening_budget // len(groups), generator)
        screened.sort(key=lambda group: -group.output_change)
        groups = [group.columns for group in screened[:PRECISE_GROUP_COUNT]]
        importances = screened[PRECISE_GROUP_COUNT:]
        row_budget = row_budget - screening_budget
    importances += sample.measure_groups(groups, row_budget // len(groups), generator)
    return sorted(importances, key=lambda group: -group.importance)


def _stack_outputs_and_labels(predictions: Predictions) -> Floats:
    """Scale both to equal variance. A weak model's outputs alone would hide columns in noise."""
    outputs, labels = predictions.outputs, predictions.labels
    if outputs.ndim == 1:
        blocks = outputs[:, None], labels[:, None]
    else:
        blocks = outputs, np.eye(outputs.shape[1])[labels]
    return np.hstack([block / (np.sqrt(block.var(axis=0).sum()) or 1) for block in blocks])


def beats_constant(predictions: Predictions) -> bool:
    """Whether the loss is clearly below the best constant's. Otherwise importances are noise."""
    outputs = predictions.outputs
    labels = predictions.labels
    weights = predictions.weights
    if outputs.ndim == 1:
        constant_losses = np.square(labels - np.average(labels, weights=weights))
    else:
        totals = np.bincount(labels, weights)
        constant_losses = -np.log(totals[labels] / totals.sum())
    units = predictions.rows.get_units(predictions.indices)
    gains = constant_losses - compute_row_scores(outputs, labels, "loss")
    estimate = estimate_mean_over_units(gains, units, weights)
    return estimate.mean > (estimate.half_width or 0)


@dataclass(frozen=True)
class _Sample:
    """Held-out rows in random order, with weights that make them represent all held-out rows."""

    model: HeldOutModel
    predictions: Predictions
    metric: ImportanceMetric
    indices: Ints
    weights: Floats
    outputs: Floats

    @classmethod
    def draw(
        cls,
        model: HeldOutModel,
        predictions: Predictions,
        metric: ImportanceMetric,
        size: int,
        generator: np.random.Generator,
    ) -> Self:
        """Draw a priority sample, which favours heavy rows and rare classes."""
        labels, weights = predictions.labels, predictions.weights
        weights = np.ones(len(labels)) if weights is None else weights
        rates = weights
        if predictions.outputs.ndim == 2:
            rates = weights / np.sqrt(np.bincount(labels, weights)[labels])
        selected = np.arange(len(labels))
        if size < len(labels):
            priorities = rates / (1 - generator.random(len(labels)))
            ranking = np.argpartition(-priorities, size)
            selected = ranking[:size]
            weights = weights / np.minimum(rates / priorities[ranking[size]], 1)
        selected = generator.permutation(selected)
        indices = predictions.indices[selected]
        # Stored outputs would not do: an ensemble's have the blend weights of other folds.
        [outputs] = model.predict([Replacement(indices, indices, [])])
        return cls(model, predictions, metric, indices, weights[selected], outputs)

    def measure_groups(
        self, groups: Sequence[list[Column]], max_changed_count: int, generator: np.random.Generator
    ) -> list[GroupImportance]:
        """Each group gets the same pairs of a row and a donor, until enough pairs change its cells.

        An unchanged row needs no prediction, so a rarely set column is measured on more pairs.
        """
        indices = np.tile(self.indices, MAX_REPEATS)
        donors = generator.choice(self.indices, len(indices), p=self.weights / self.weights.sum())
        replacements, change_masks = [], []
        for group in groups:
            features = [index for column in group for index in column.feature_indices]
            own, donated = (
                self.model.rows.values[np.ix_(source, features)] for source in (indices, donors)
            )
            are_both_missing = (own != own) & (donated != donated)
            is_changed = ((own != donated) & ~are_both_missing).any(axis=1)
            is_changed = is_changed[is_changed.cumsum() <= max_changed_count]
            changed = np.flatnonzero(is_changed)
            replacements.append(Replacement(indices[changed], donors[changed], features))
            change_masks.append(is_changed)
        all_outputs = self.model.predict(replacements)
        units = self.model.rows.get_units(self.indices)
        mean_error = float(
            np.average(
                self._compute_errors(self.predictions.outputs, self.predictions.indices),
                weights=self.predictions.weights,
            )
        )
        return [
            self._summarize_group(group, is_changed, outputs, units, mean_error)
            for group, is_changed, outputs in zip(groups, change_masks, all_outputs, strict=True)
        ]

    def _summarize_group(
        self, group: list[Column], is_changed: Mask, outputs: Floats, units: Ints, mean_error: float
    ) -> GroupImportance:
        positions = np.arange(len(is_changed)) % len(self.indices)
        changed, weights = positions[is_changed], self.weights[positions]
        rises, squared_changes = np.zeros((2, len(positions)))
        if len(changed):
            indices, reference = self.indices[changed], self.outputs[changed]
            rises[is_changed] = self._compute_errors(outputs, indices)
            rises[is_changed] -= self._compute_errors(reference, indices)
            changes = (outputs - reference).reshape(len(changed), -1)
            squared_changes[is_changed] = np.square(changes).sum(axis=1)
        estimate = estimate_mean_over_units(
            rises, np.unique(units[positions], return_inverse=True)[1], weights
        )

        def convert_rise(rise: float) -> float:
            if self.metric != "rmse":
                return rise
            return math.sqrt(max(mean_error + rise, 0)) - math.sqrt(mean_error)

        half_width = estimate.half_width or 0
        is_bounded = math.isfinite(half_width)
        return GroupImportance(
            group,
            convert_rise(estimate.mean),
            convert_rise(estimate.mean - half_width) if is_bounded else None,
            convert_rise(estimate.mean + half_width) if is_bounded else None,
            min(len(positions), len(self.indices)),
            float(np.average(squared_changes, weights=weights)),
        )

    def _compute_errors(self, outputs: Floats, indices: Ints) -> Floats:
        row_metric = "mae" if self.metric == "mae" else "loss"
        return compute_row_scores(outputs, self.model.rows.labels[indices], row_metric)
