"""A cross-validated forest that takes a fraction of a second, for experiments on a table's rows.

Extremely randomized trees (Geurts et al. 2006) grow deep, so they exploit related rows as the most
flexible model of a run would. Each repeat draws new folds and grows one tree per fold, and a row's
prediction is the mean over the repeats.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score
from sklearn.tree import ExtraTreeRegressor

from heldout_core.arrays import Floats, Ints, Labels
from heldout_core.data.rows import UnsealedRows
from heldout_core.data.text_values import extract_numbers

MAX_ROWS, MAX_COLUMNS, MAX_OUTPUTS = 2400, 32, 12
FOLD_COUNT, REPEAT_COUNT = 3, 8
MIN_LEAF_ROWS, MAX_SPLIT_COLUMNS = 3, 8
MIN_SAMPLED_GROUPS = 60
STRETCH_COUNT = 6

type QuickMetric = Literal["r2", "roc_auc", "accuracy"]
METRIC_NAMES: dict[QuickMetric, str] = {"r2": "R²", "roc_auc": "ROC AUC", "accuracy": "accuracy"}


def encode_targets(labels: Labels) -> Floats:
    """Return (rows, outputs), centered and with a total variance of 1: class codes, or ranks.

    With ranks in place of numbers, a few extreme rows do not decide an experiment.
    """
    if labels.dtype.kind == "f":
        return standardize(rankdata(labels)[:, None])
    return standardize(_build_class_codes(int(labels.max()) + 1)[labels])


def standardize(targets: Floats) -> Floats:
    centered = targets - targets.mean(axis=0)
    return np.asarray(centered / (np.sqrt(centered.var(axis=0).sum()) or 1))


def rank_columns(values: Floats) -> Floats:
    """Return centered ranks with unit variance, as trees draw thresholds uniformly from a range."""
    ranks = rankdata(np.where(np.isnan(values), -np.inf, values), axis=0)
    ranks -= ranks.mean(axis=0)
    return np.asarray(ranks / np.maximum(ranks.std(axis=0), 1e-9))


def select_columns(values: Floats, targets: Floats) -> Ints:
    """Return the indices of the MAX_COLUMNS columns that correlate most with `targets`."""
    if values.shape[1] <= MAX_COLUMNS:
        return np.arange(values.shape[1])
    centered = np.nan_to_num(values - np.nan_to_num(values).mean(axis=0))
    centered /= np.maximum(np.abs(centered).max(axis=0), 1e-300)
    relevance = ((targets.T @ centered) ** 2).sum(axis=0) / ((centered**2).sum(axis=0) + 1e-9)
    return np.sort(np.argsort(-relevance, kind="stable")[:MAX_COLUMNS])


def sample_groups(groups: Ints) -> Ints:
    """Return the indices of up to MAX_ROWS rows, in whole groups unless those are very large."""
    if len(groups) <= MAX_ROWS:
        return np.arange(len(groups))
    generator = np.random.default_rng(0)
    sizes = np.bincount(groups)
    group_of_row, sizes = (np.cumsum(sizes > 0) - 1)[groups], sizes[sizes > 0]
    max_size = MAX_ROWS / min(len(sizes), MIN_SAMPLED_GROUPS)
    indices = np.flatnonzero(generator.random(len(groups)) * sizes[group_of_row] < max_size)
    priorities = generator.permutation(len(sizes))[group_of_row[indices]]
    if len(indices) > MAX_ROWS:
        is_candidate = priorities <= np.partition(priorities, MAX_ROWS)[MAX_ROWS]
        indices, priorities = indices[is_candidate], priorities[is_candidate]
    return np.sort(indices[np.argsort(priorities, kind="stable")[:MAX_ROWS]])


def sample_windows(times: Ints, window_count: int) -> Ints:
    """Return the indices of up to MAX_ROWS rows in time order, in evenly spaced windows.

    A uniform sample of a large table would lose the neighbours whose influence is measured.
    """
    offsets = np.arange(len(times)) * window_count / len(times) % 1
    return np.argsort(times, kind="stable")[offsets < MAX_ROWS / len(times)]


def assign_blocks(times: Ints, block_count: int) -> Ints:
    """Cut the rows into blocks of consecutive `times` and about equal size."""
    return np.asarray(np.sort(times).searchsorted(times) * block_count // len(times))


def sum_by_group(groups: Ints, values: Floats) -> Floats:
    row_count = len(groups)
    return np.asarray(csr_array((np.ones(row_count), (groups, np.arange(row_count)))) @ values)


class CrossValidation:
    """Out-of-fold predictions of `targets` (rows, outputs), on folds of whole `units`."""

    def __init__(self, features: Floats, targets: Floats, units: Ints) -> None:
        self._features = np.ascontiguousarray(features, dtype=np.float32)
        self._targets = targets
        self._units = np.unique(units, return_inverse=True)[1]
        self._prediction_sums = np.zeros_like(targets)
        self._repeat_count = 0

    def predict(self, repeat_count: int = REPEAT_COUNT) -> Floats:
        """Extend the earlier repeats to `repeat_count`, and return the mean predictions."""
        for seed in range(self._repeat_count, repeat_count):
            unit_order = np.random.default_rng(seed).permutation(self._units.max() + 1)
            folds = unit_order[self._units] % FOLD_COUNT
            for fold in np.unique(folds):
                is_scored = folds == fold
                tree = ExtraTreeRegressor(
                    min_samples_leaf=MIN_LEAF_ROWS,
                    max_features=min(MAX_SPLIT_COLUMNS, self._features.shape[1]),
                    random_state=seed,
                ).fit(self._features[~is_scored], self._targets[~is_scored], check_input=False)
                predictions = tree.predict(self._features[is_scored], check_input=False)
                self._prediction_sums[is_scored] += predictions.reshape(len(predictions), -1)
            self._repeat_count += 1
        return self._prediction_sums / self._repeat_count


@dataclass(frozen=True)
class ScoringSample:
    """A sample of a run's unsealed rows, on which a finding's scores are computed."""

    features: Floats
    labels: Labels
    units: Ints
    """The groups, or long stretches of time, that the run's split keeps apart."""
    metric: QuickMetric

    @classmethod
    def draw(cls, rows: UnsealedRows, excluded_columns: tuple[str, ...] = ()) -> Self:
        if rows.groups is None and rows.times is not None:
            indices = sample_windows(rows.times, MIN_SAMPLED_GROUPS)
            units = assign_blocks(rows.times[indices], STRETCH_COUNT)
        else:
            groups = np.arange(len(rows.labels)) if rows.groups is None else rows.groups
            indices = sample_groups(groups)
            units = groups[indices]
        values = np.asarray(extract_numbers(rows.values[indices]), dtype=float)
        is_excluded = [feature.name in excluded_columns for feature in rows.feature_schema.features]
        values[:, is_excluded] = 0
        labels = rows.labels[indices]
        features = rank_columns(values[:, select_columns(values, encode_targets(labels))])
        if labels.dtype.kind == "f":
            return cls(features, labels, units, "r2")
        classes, labels = np.unique(labels, return_inverse=True)
        return cls(features, labels, units, "roc_auc" if len(classes) == 2 else "accuracy")

    @property
    def has_enough_units(self) -> bool:
        return len(np.unique(self.units)) >= FOLD_COUNT

    def compute_score(self, *, shuffle: bool = False, adds_unit_intercepts: bool = False) -> float:
        """Return `metric` on folds of whole units, or with `shuffle` on folds of single rows.

        `adds_unit_intercepts` adds to a prediction the mean residual of its unit's other rows.
        """
        if self.metric == "r2":
            targets = standardize(self.labels[:, None])
        else:
            codes = _build_class_codes(int(self.labels.max()) + 1)
            targets = codes[self.labels]
        fold_units = np.arange(len(self.labels)) if shuffle else self.units
        predictions = CrossValidation(self.features, targets, fold_units).predict()
        if adds_unit_intercepts:
            _, units, sizes = np.unique(self.units, return_inverse=True, return_counts=True)
            residuals = targets - predictions
            predictions += (sum_by_group(units, residuals)[units] - residuals) / sizes[units, None]
        if self.metric == "r2":
            return float(1 - np.mean((targets - predictions) ** 2))
        if self.metric == "roc_auc":
            return float(roc_auc_score(self.labels, predictions[:, 0]))
        return float(np.mean((predictions @ codes.T).argmax(axis=1) == self.labels))


def _build_class_codes(class_count: int) -> Floats:
    """Return a unit vector for each class. Random ones bound the cost of many classes."""
    if class_count == 2:
        return np.array([[-1.0], [1.0]])
    if class_count <= MAX_OUTPUTS:
        return np.eye(class_count)
    codes = np.random.default_rng(0).normal(size=(class_count, MAX_OUTPUTS))
    return np.asarray(codes / np.linalg.norm(codes, axis=1, keepdims=True))
