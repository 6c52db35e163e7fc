"""Least squares on a frozen random ReLU layer: a minimal model that shows double descent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import svd
from scipy.special import softmax

from heldout_core.arrays import EPSILON, Arrays, Floats
from heldout_core.models.base import (
    Examples,
    Model,
    TrainingContext,
    TrainingJob,
    TrainingResult,
)
from heldout_core.models.random_features.spec import RandomFeaturesSpec
from heldout_core.models.weights import compute_weight_statistics

CELLS_PER_CHUNK = 2_000_000
# With larger biases, some units are inactive on every row, which shifts the test error's peak.
BIAS_STANDARD_DEVIATION = 0.25
# A fit interpolates if its mean squared error on targets of about unit scale is below this.
INTERPOLATION_TOLERANCE = 1e-10
# The softmax is scaled so that an exact one-hot score gives these odds for its class.
ONE_HOT_ODDS = 99


@dataclass(frozen=True, eq=False)
class RandomFeaturesModel(Model[RandomFeaturesSpec]):
    seed: int  # determines the random layer
    weights: Floats  # (width, outputs)

    @classmethod
    def fit(
        cls, jobs: Sequence[TrainingJob[RandomFeaturesSpec]], training_context: TrainingContext
    ) -> Iterator[tuple[int, TrainingResult]]:
        """Train jobs with the same rows and width. Jobs with the same seed reuse one SVD."""
        train, width = jobs[0].train, jobs[0].model.width
        # Weighted least squares scales each row by the square root of its weight.
        row_scales = 1.0 if train.weights is None else np.sqrt(train.weights)[:, None]
        targets = row_scales * _build_targets(train, training_context.class_count)
        for seed in dict.fromkeys(job.seed for job in jobs):
            training_context.raise_if_cancelled()
            activations = _compute_activations(
                train.features, _build_random_layer(seed, width, train.features.shape[1])
            )
            activations *= row_scales
            left_vectors, singular_values, right_vectors = svd(activations, full_matrices=False)
            rank = np.count_nonzero(
                singular_values > max(activations.shape) * EPSILON * singular_values[0]
            )
            singular_values = singular_values[:rank, None]
            projected_targets = left_vectors[:, :rank].T @ targets
            for index, job in enumerate(jobs):
                if job.seed == seed:
                    denominators = singular_values**2 + job.model.ridge
                    weights = right_vectors[:rank].T @ (
                        projected_targets * singular_values / denominators
                    )
                    model = cls(job.model, training_context.class_count, seed, weights)
                    yield index, _build_result(job, model)

    def predict(self, features: Floats) -> Floats:
        scores = self.compute_scores(features)
        if not self.class_count:
            return scores[:, 0]
        return np.asarray(
            softmax(scores * np.log(ONE_HOT_ODDS * max(self.class_count - 1, 1)), axis=1)
        )

    def compute_scores(self, features: Floats) -> Floats:
        weights = self.weights
        layer = _build_random_layer(self.seed, len(weights), features.shape[1])
        chunk_row_count = max(1, CELLS_PER_CHUNK // len(weights))
        chunks = np.split(features, range(chunk_row_count, len(features), chunk_row_count))
        return np.concatenate([_compute_activations(chunk, layer) @ weights for chunk in chunks])

    def save(self) -> Arrays:
        return {"seed": np.array([self.seed]), "weights": self.weights}

    @classmethod
    def load(cls, spec: RandomFeaturesSpec, arrays: Arrays, class_count: int) -> Self:
        return cls(spec, class_count, int(arrays["seed"][0]), arrays["weights"])


def _build_random_layer(seed: int, width: int, input_count: int) -> Floats:
    """Return (width, input_count + 1): each unit's weights, then its bias.

    With the same seed, a wider layer starts with the units of a narrower one.
    """
    layer = np.random.default_rng(seed).standard_normal((width, input_count + 1))
    layer[:, :-1] /= np.sqrt(input_count)
    layer[:, -1] *= BIAS_STANDARD_DEVIATION
    # This keeps a row's feature norm, and so the effect of `ridge`, independent of `width`.
    return np.asarray(layer / np.sqrt(width))


def _compute_activations(features: Floats, layer: Floats) -> Floats:
    preactivations = features @ layer[:, :-1].T
    preactivations += layer[:, -1]
    return np.asarray(np.maximum(preactivations, 0, out=preactivations))


def _build_targets(examples: Examples, class_count: int) -> Floats:
    labels = examples.labels[:, None]
    return np.asarray(labels == np.arange(class_count) if class_count else labels, dtype=float)


def _build_result(
    job: TrainingJob[RandomFeaturesSpec], model: RandomFeaturesModel
) -> TrainingResult:
    weights, class_count = model.weights, model.class_count

    def compute_squared_error(examples: Examples) -> float:
        residuals = model.compute_scores(examples.features) - _build_targets(examples, class_count)
        return float(np.average(np.square(residuals).sum(axis=1), weights=examples.weights))

    train_error = compute_squared_error(job.train)
    statistics = {
        "parameters": weights.size,
        "interpolated": train_error < INTERPOLATION_TOLERANCE,
    } | compute_weight_statistics([weights])
    if class_count:
        # In a regression, the loss already reports these values.
        statistics["train_squared_error"] = train_error
        statistics["validation_squared_error"] = job.eval_set and compute_squared_error(
            job.eval_set
        )
    return TrainingResult(model, statistics)
