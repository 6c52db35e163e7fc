"""Models that ignore the features: the majority class, the class frequencies, and the mean."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats
from heldout_core.models.base import (
    Model,
    ProblemSize,
    TrainingContext,
    TrainingJob,
    TrainingResult,
)
from heldout_core.models.trivial.cost import TrivialCost
from heldout_core.models.trivial.spec import TrivialSpec


@dataclass(frozen=True, eq=False)
class TrivialModel(Model[TrivialSpec]):
    outputs: Floats  # (classes,), or (1,) in a regression

    @classmethod
    def fit(
        cls, jobs: Sequence[TrainingJob[TrivialSpec]], training_context: TrainingContext
    ) -> Iterator[tuple[int, TrainingResult]]:
        for index, job in enumerate(jobs):
            labels, weights = job.train.labels, job.train.weights
            if job.model.family == "mean":
                outputs = np.average(labels, weights=weights, keepdims=True)
            else:
                outputs = np.bincount(labels, weights, training_context.class_count) / len(labels)
            if job.model.family == "majority":
                outputs = np.eye(training_context.class_count)[outputs.argmax()]
            size = ProblemSize(len(labels), 0, training_context.class_count)
            statistics = {"parameters": TrivialCost(job.model, size).count_parameters()}
            yield index, TrainingResult(cls(job.model, size.class_count, outputs), statistics)

    def predict(self, features: Floats) -> Floats:
        return np.tile(self.outputs, (len(features), 1) if self.class_count else len(features))

    def save(self) -> Arrays:
        return {"outputs": self.outputs}

    @classmethod
    def load(cls, spec: TrivialSpec, arrays: Arrays, class_count: int) -> Self:
        return cls(spec, class_count, arrays["outputs"])
