"""A run's rows as arrays: the unsealed rows that studies use, and the sealed test rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from heldout_core.arrays import Floats, Ints, Labels, Values, select_weights
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.image_values import ImageStore, embed_values
from heldout_core.data.sampling import RowSplitter

MIN_SKEWNESS = 1.0
CACHED_FOLD_COUNT = 5


def is_skewed_amount(labels: Labels) -> bool:
    """Return whether `labels` are non-negative regression labels with a right skew."""
    if labels.dtype.kind != "f" or labels.min() < 0 or labels.min() == labels.max():
        return False
    standardized = (labels - labels.mean()) / labels.std()
    return bool(np.mean(standardized**3) > MIN_SKEWNESS)


@dataclass(frozen=True)
class UnsealedRows:
    """The training rows, in the split's sampling order, followed by the validation rows."""

    feature_schema: FeatureSchema
    values: Values
    labels: Labels
    train_row_count: int
    groups: Ints | None = None
    times: Ints | None = None
    weights: Floats | None = None  # positive, in the units of the weight column
    images: ImageStore | None = None  # set if the schema has an image encoding, once stored
    duplicate_groups: Ints | None = None  # of near-duplicate images, which `groups` may join

    def embed_images(self, image_encoder: str | None) -> Self:
        """Return the rows in which each image is the numbers that `image_encoder` outputs."""
        feature_schema = self.feature_schema.embed_images(image_encoder)
        if feature_schema is self.feature_schema:
            return self
        if image_encoder not in self._embedded_rows:
            values = embed_values(self.feature_schema, self.values, image_encoder, self.images)
            self._embedded_rows[image_encoder] = replace(
                self, feature_schema=feature_schema, values=values, images=None
            )
        return self._embedded_rows[image_encoder]

    @cached_property
    def _embedded_rows(self) -> dict[str | None, Self]:
        return {}

    def get_weights(self, indices: Ints) -> Floats | None:
        return select_weights(self.weights, indices)

    def get_units(self, indices: Ints) -> Ints:
        """Number the independent units of the rows `indices`: groups, blocks of time, or rows."""
        return self.splitter.select_rows(indices).get_units()

    @property
    def train(self) -> Ints:
        return np.arange(self.train_row_count)

    @property
    def validation(self) -> Ints:
        return np.arange(self.train_row_count, len(self.labels))

    @property
    def positive_fraction(self) -> float:
        """The weighted fraction of the training rows that have the positive class."""
        is_positive = self.labels[: self.train_row_count] == self.feature_schema.positive
        return float(np.average(is_positive, weights=self.get_weights(self.train)))

    @property
    def is_imbalanced(self) -> bool:
        """Whether there are two classes, and under a third of the training rows are positive."""
        return len(self.feature_schema.classes) == 2 and self.positive_fraction < 1 / 3

    @property
    def suits_log_target(self) -> bool:
        """Whether the target is skewed, and positive in all the rows that a refit trains on."""
        return is_skewed_amount(self.labels[: self.train_row_count]) and bool(self.labels.min() > 0)

    @property
    def single_class_fraction(self) -> float:
        """In time order, the fraction of the rows up to and including a second class's first."""
        if self.times is None or not self.feature_schema.classes:
            return 0.0
        other_times = self.times[self.labels != self.labels[self.times.argmin()]]
        return float(np.mean(self.times <= other_times.min(initial=self.times.max())))

    def replace_training_rows(self, values: Values, labels: Labels) -> Self:
        """Return a copy with these independent rows as the training rows."""
        all_values = np.concatenate([values, self.values[self.train_row_count :]], dtype=np.float64)
        all_labels = np.append(labels, self.labels[self.train_row_count :])
        return type(self)(self.feature_schema, all_values, all_labels, len(labels))

    @cached_property
    def get_fold(self) -> Callable[[int, int, int], tuple[Ints, Ints]]:
        """`splitter.get_fold` with a cache, since all models of a search have the same folds."""
        return lru_cache(CACHED_FOLD_COUNT)(self.splitter.get_fold)

    @cached_property
    def splitter(self) -> RowSplitter:
        strata = (
            self.labels
            if self.feature_schema.classes
            else np.zeros(len(self.labels), dtype=np.intp)
        )
        return RowSplitter(strata, self.groups, self.times)


@dataclass(frozen=True)
class SealedRows:
    """The test rows. `classes` is `FeatureSchema.classes`, then any that only test rows have."""

    classes: list[str]
    values: Values
    labels: Labels
    groups: Ints | None = None
    times: Ints | None = None
    notes: list[str] = field(default_factory=list)
    weights: Floats | None = None  # positive, in the units of the weight column
