"""Logistic regression or least squares on polynomial terms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, Ints
from heldout_core.models.base import (
    Model,
    TrainingContext,
    TrainingJob,
    TrainingResult,
)
from heldout_core.models.linear.basis import BasisEncoder
from heldout_core.models.linear.lasso import solve_lasso_path
from heldout_core.models.linear.least_squares import solve_least_squares_path
from heldout_core.models.linear.problem import LogisticProblem, Penalty, Solution
from heldout_core.models.linear.products import multiply_features
from heldout_core.models.linear.ridge import solve_ridge_path
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.logits import compute_class_probabilities, expand_to_all_classes
from heldout_core.models.preprocessing import Encoder
from heldout_core.models.weights import compute_weight_statistics


@dataclass(frozen=True, eq=False)
class LinearModel(Model[LinearSpec]):
    weights: Floats  # (outputs, terms)
    intercepts: Floats  # (outputs,)
    classes: Ints | None  # the classes of the training rows; None in a regression

    @classmethod
    def get_encoder_type(cls, spec: LinearSpec) -> type[Encoder]:
        return cls.encoder_type if spec.basis == "polynomial" else BasisEncoder

    @classmethod
    def fit(
        cls, jobs: Sequence[TrainingJob[LinearSpec]], training_context: TrainingContext
    ) -> Iterator[tuple[int, TrainingResult]]:
        """Train jobs with the same rows and features as one path, from strong penalty to weak."""
        job_order = sorted(range(len(jobs)), key=lambda index: -jobs[index].model.strength)
        examples, model = jobs[0].train, jobs[0].model
        features = np.ascontiguousarray(examples.features.T)
        class_count, classes = training_context.class_count, None
        labels, row_weights = examples.labels, jobs[0].compute_row_weights(examples)
        means: Floats = np.zeros(len(features))
        if model.preprocessing_config.scaling in ("none", "robust") or examples.weights is not None:
            # Centring changes only the unpenalized intercept. Least squares requires the weighted
            # means, and the logistic solvers the unweighted ones.
            means = _compute_means(features, None if class_count else row_weights)
            features = features - means[:, None]
        total_weight = len(labels) if row_weights is None else float(row_weights.sum())
        strengths = [jobs[index].model.strength / total_weight for index in job_order]
        penalties = [
            Penalty(model.l1_fraction * strength, (1 - model.l1_fraction) * strength)
            for strength in strengths
        ]
        if class_count:
            is_present = np.bincount(labels) > 0
            classes = np.flatnonzero(is_present)
            labels = (is_present.cumsum() - 1)[labels]
            path = _solve_logistic_path(
                LogisticProblem(features, labels, row_weights),
                penalties,
                training_context.raise_if_cancelled,
            )
        else:
            path = solve_least_squares_path(
                features, labels, penalties, training_context.raise_if_cancelled, row_weights
            )
        for index, solution in zip(job_order, path, strict=True):
            weights = solution.weights
            intercepts = solution.intercepts - weights @ means
            statistics = {
                "parameters": weights.size + len(weights),
                "objective": solution.objective,
                "converged": solution.converged,
            } | compute_weight_statistics([weights])
            if classes is None:
                outputs = solution.outputs[0]
            else:
                outputs = expand_to_all_classes(solution.outputs, classes, class_count)
            fitted_model = cls(jobs[index].model, class_count, weights, intercepts, classes)
            yield index, TrainingResult(fitted_model, statistics, train_outputs=outputs)

    def predict(self, features: Floats) -> Floats:
        raw_scores = multiply_features(self.weights, features.T)
        raw_scores += self.intercepts[:, None]
        if self.classes is None:
            return np.asarray(raw_scores[0])
        return compute_class_probabilities(raw_scores, self.classes, self.class_count)

    def save(self) -> Arrays:
        arrays: Arrays = {"weights": self.weights, "intercepts": self.intercepts}
        if self.classes is not None:
            arrays["classes"] = self.classes
        return arrays

    @classmethod
    def load(cls, spec: LinearSpec, arrays: Arrays, class_count: int) -> Self:
        return cls(
            spec, class_count, arrays["weights"], arrays["intercepts"], arrays.get("classes")
        )


def _compute_means(features: Floats, row_weights: Floats | None) -> Floats:
    """Return the mean of each row of `features` (p, n), exactly if the row is constant."""
    means = np.average(features, axis=1, weights=row_weights)
    return np.where(np.ptp(features, axis=1) == 0, features[:, 0], means)


def _solve_logistic_path(
    problem: LogisticProblem, penalties: list[Penalty], raise_if_cancelled: Callable[[], None]
) -> Iterator[Solution]:
    if problem.class_count == 1:
        constant_solution = Solution(
            np.zeros((1, len(problem.features))), np.zeros(1), 0.0, True, np.ones((1, problem.n))
        )
        return (constant_solution for _ in penalties)
    if penalties[0].l1:
        return solve_lasso_path(problem, penalties, raise_if_cancelled)
    return solve_ridge_path(problem, [penalty.l2 for penalty in penalties], raise_if_cancelled)
