"""Training boosted trees with LightGBM, one round at a time."""

import re
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np

from heldout_core.arrays import Floats, Ints, Labels, normalize_weights, select_weights
from heldout_core.models.base import Examples, TrainingContext, TrainingJob, TrainingResult
from heldout_core.models.trees.booster import compute_exponents, scale_features
from heldout_core.models.trees.cost import HISTOGRAM_MEGABYTES
from heldout_core.models.trees.model import TreesModel
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.schema import Row

# A smaller decrease of the evaluation loss does not reset the `patience` counter.
MIN_LOSS_DECREASE = 1e-7
# LightGBM reads values below 1e-35 as zero, and keeps its gradients in single precision.
TINY_VALUE, MAX_LOSS = 1e-30, 1e38
# LightGBM's default minimum row count on each side of a categorical split.
MIN_CATEGORY_GROUP_ROWS = 100


def train_trees(job: TrainingJob[TreesSpec], training_context: TrainingContext) -> TrainingResult:
    model, labels = job.model, job.train.labels
    classes = np.unique(labels) if training_context.class_count else None
    initial_scores = _compute_initial_scores(labels, classes, job.compute_row_weights(job.train))
    exponents = _choose_exponents(job.train.features)
    constant_model = TreesModel(
        model, training_context.class_count, "", initial_scores, exponents, classes
    )
    if classes is not None and len(classes) == 1:
        return _build_result(constant_model, 0, [])
    parameters = _build_parameters(model, 0 if classes is None else len(classes), len(labels))
    parameters["seed"] = job.seed % 2**31

    def build_dataset(
        examples: Examples, reference: lightgbm.Dataset | None = None
    ) -> lightgbm.Dataset:
        labels = examples.labels
        return lightgbm.Dataset(
            scale_features(examples.features, exponents),
            labels if classes is None else classes.searchsorted(labels),
            reference,
            job.compute_row_weights(examples),
            init_score=np.repeat(initial_scores, len(labels)),
            categorical_feature=list(job.train.categorical_columns),
            params=parameters,
        )

    booster = lightgbm.Booster(parameters, train_set := build_dataset(job.train))
    if eval_set := _select_eval_set(job, classes):
        booster.add_valid(build_dataset(eval_set, train_set), "eval_set")

    def compute_losses() -> Row:
        results = booster.eval_train() + booster.eval_valid()
        loss_names = "running_loss", "eval_loss"
        return {name: result[2] for name, result in zip(loss_names, results, strict=False)}

    history: list[Row] = []
    best_round = 0
    best_tree_count = 0
    last_improved_round = 0
    lowest_loss = compute_losses().get("eval_loss", np.inf)
    for round_number in range(1, model.rounds + 1):
        training_context.raise_if_cancelled()
        has_no_split = booster.update()
        history.append({"epoch": round_number, "updates": round_number} | compute_losses())
        # Without an evaluation set, the latest round is the best.
        loss = history[-1].get("eval_loss", -round_number)
        if loss < lowest_loss - MIN_LOSS_DECREASE:
            last_improved_round = round_number
        if loss < lowest_loss:
            best_round, lowest_loss = round_number, loss
            # LightGBM discards a round without a split, so its count can be lower.
            best_tree_count = booster.current_iteration()
        # Another sample of rows, columns or thresholds may still find a split.
        is_exhausted = has_no_split and not model.is_seeded
        if is_exhausted or round_number - last_improved_round >= (model.patience or model.rounds):
            break
    model_text = booster.model_to_string(num_iteration=best_tree_count) if best_tree_count else ""
    return _build_result(replace(constant_model, model_text=model_text), best_round, history)


def _choose_exponents(features: Floats) -> Ints:
    """Return a scaling exponent for each column: 0 unless it has values below TINY_VALUE."""
    is_tiny = (features < TINY_VALUE) & (features > -TINY_VALUE) & (features != 0)
    has_tiny_values = is_tiny.any(axis=0)
    exponents = np.zeros(features.shape[1], dtype=np.intp)
    exponents[has_tiny_values] = compute_exponents(
        np.fmax.reduce(np.abs(features[:, has_tiny_values]))
    )
    return exponents


def _compute_initial_scores(
    labels: Labels, classes: Labels | None, weights: Floats | None
) -> Floats:
    """Return the optimal constant raw scores. Two classes have one score, as in LightGBM."""
    if classes is None:
        return np.asarray(np.average(labels, weights=weights, keepdims=True))
    log_counts = np.log(np.bincount(labels, weights)[classes])
    return np.asarray(
        log_counts[1:] - log_counts[0] if len(classes) == 2 else log_counts - log_counts.mean()
    )


def _select_eval_set(job: TrainingJob[TreesSpec], classes: Labels | None) -> Examples | None:
    eval_set = job.eval_set
    if eval_set is None or not job.model.patience:
        return None
    # A class that is absent from the training rows adds the same loss in every round.
    if classes is None or (is_trained_class := np.isin(eval_set.labels, classes)).all():
        return eval_set
    if not is_trained_class.any():
        return None
    return replace(
        eval_set,
        features=eval_set.features[is_trained_class],
        labels=eval_set.labels[is_trained_class],
        weights=normalize_weights(select_weights(eval_set.weights, is_trained_class)),
    )


def _build_parameters(model: TreesSpec, class_count: int, row_count: int) -> dict[str, Any]:
    # LightGBM's default would prevent most categorical splits in a small table.
    min_category_rows = model.min_category_rows or min(
        MIN_CATEGORY_GROUP_ROWS, max(row_count // 4, 1)
    )
    return {
        "objective": {0: "l2", 2: "binary"}.get(class_count, "multiclass"),
        "num_class": class_count if class_count > 2 else 1,
        "learning_rate": model.learning_rate,
        "num_leaves": max(model.get_max_leaves(row_count), 2),
        "histogram_pool_size": HISTOGRAM_MEGABYTES,
        "min_data_in_leaf": model.min_leaf_rows,
        "min_data_in_bin": 1,
        "min_data_per_group": min_category_rows,
        # LightGBM's defaults for both are 10, for groups of 100 rows.
        "cat_smooth": min(min_category_rows / 2, 10) if model.min_category_rows else 10,
        "cat_l2": min_category_rows / 10 if model.min_category_rows else 10,
        "bagging_fraction": max(model.row_fraction, min(2 / row_count, 1)),
        "bagging_freq": int(model.row_fraction < 1),
        "feature_fraction": model.column_fraction,
        "extra_trees": model.random_splits,
        "lambda_l2": model.l2,
        "boost_from_average": False,
        "num_threads": 1,
        # By default, LightGBM benchmarks two summation orders and uses the faster one.
        "force_row_wise": True,
        "deterministic": True,
        "verbosity": -1,
    }


def _build_result(model: TreesModel, best_round: int, history: list[Row]) -> TrainingResult:
    leaf_count = sum(map(int, re.findall(r"\nnum_leaves=(\d+)", model.model_text)))
    statistics = {"parameters": leaf_count, "rounds_run": len(history), "best_round": best_round}
    diverged = best_round > 0 and not history[best_round - 1]["running_loss"] < MAX_LOSS
    return TrainingResult(model, statistics, history, diverged)
