"""Fitted boosted trees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Ints
from heldout_core.models.base import (
    Model,
    TrainingContext,
    TrainingJob,
    TrainingResult,
)
from heldout_core.models.logits import compute_class_probabilities
from heldout_core.models.preprocessing import Encoder
from heldout_core.models.trees.booster import (
    read_model_text,
    save_booster,
    scale_features,
)
from heldout_core.models.trees.encoder import TreeEncoder
from heldout_core.models.trees.forest import Forest, LightGbmForest, load_forest
from heldout_core.models.trees.spec import TreesSpec


@dataclass(frozen=True, eq=False)
class TreesModel(Model[TreesSpec]):
    model_text: str  # LightGBM's format; empty without trees
    initial_scores: Floats  # (outputs,)
    exponents: Ints  # each feature is multiplied by 2 to this power before LightGBM reads it
    classes: Ints | None  # the classes of the training rows; None in a regression

    encoder_type: ClassVar[type[Encoder]] = TreeEncoder

    @cached_property
    def forest(self) -> Forest | LightGbmForest:
        return load_forest(self.model_text)

    @classmethod
    def fit(
        cls, jobs: Sequence[TrainingJob[TreesSpec]], training_context: TrainingContext
    ) -> Iterator[tuple[int, TrainingResult]]:
        # Imported here, since most processes that read a spec never load LightGBM.
        from heldout_core.models.trees.boosting import train_trees

        return enumerate(train_trees(job, training_context) for job in jobs)

    def predict(self, features: Floats) -> Floats:
        raw_scores = np.repeat(self.initial_scores.astype(float)[:, None], len(features), axis=1)
        if self.model_text and len(features):
            scaled_features = scale_features(features, self.exponents)
            raw_scores += self.forest.predict(scaled_features, len(self.initial_scores))
        if self.classes is None:
            return np.asarray(raw_scores[0])
        return compute_class_probabilities(raw_scores, self.classes, self.class_count)

    def save(self) -> Arrays:
        arrays = {"start": self.initial_scores} | save_booster(self.model_text, self.exponents)
        if self.classes is not None:
            arrays["classes"] = self.classes
        return arrays

    @classmethod
    def load(cls, spec: TreesSpec, arrays: Arrays, class_count: int) -> Self:
        return cls(
            spec,
            class_count,
            read_model_text(arrays),
            arrays["start"],
            arrays["exponents"],
            arrays.get("classes"),
        )
