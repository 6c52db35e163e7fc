"""The settings that a search tries, the most useful first, sized to the problem."""

import math
from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np

from heldout_core.formatting import round_significant
from heldout_core.models.base import ModelSpec, ProblemSize
from heldout_core.models.families import get_cost
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.mlp.portfolio import list_networks
from heldout_core.models.trees.spec import TreesSpec

MIN_ROUNDS, MAX_ROUNDS = 30, 1000
TREE_PATIENCE = 20
# Where time allows only few rounds, the rate rises so that rounds times rate reaches this.
MIN_TOTAL_SHRINKAGE, MAX_LEARNING_RATE = 18, 0.3
# Above this many rows, trees get more leaves.
LEAF_GROWTH_ROW_COUNT, MAX_LEAF_FACTOR = 20_000, 3
# Random splits and a kernel reduce variance, which is worth their time on few rows only.
MAX_SMOOTH_MODEL_ROW_COUNT = 4000
SAMPLED_TREE_COUNT = 16


def list_default_models(size: ProblemSize, suits_log_target: bool) -> list[ModelSpec]:
    """Return a few models that make different errors, which is what a blend gains from."""
    leaf_factor = min(max(math.sqrt(size.row_count / LEAF_GROWTH_ROW_COUNT), 1), MAX_LEAF_FACTOR)
    leaf_count = round(24 * leaf_factor)
    models = [
        _make_trees(
            leaves=leaf_count,
            learning_rate=0.07,
            min_leaf_rows=10,
            column_fraction=0.7,
            row_fraction=0.8 if leaf_factor == 1 else 1,
        ),
        # Not on the logarithm, where one extreme row would get an exponentially large error.
        LinearSpec(C=0.1),
        _list_networks(size)[0],
        _make_trees(leaves=8, learning_rate=0.1, min_leaf_rows=2, l2=0.3),
        LinearSpec(basis="splines", C=0.3, log_target=suits_log_target),
    ]
    if size.row_count <= MAX_SMOOTH_MODEL_ROW_COUNT:
        models += [
            _make_trees(
                leaves=24,
                learning_rate=0.12,
                min_leaf_rows=3,
                column_fraction=0.8,
                random_splits=True,
            ),
            LinearSpec(basis="kernel", C=10, log_target=suits_log_target),
        ]
    return models


def list_embedding_models(size: ProblemSize, suits_log_target: bool) -> list[ModelSpec]:
    """Return the default models for a backbone's embeddings, which are nearly linear in labels."""
    trees, *_ = list_default_models(size, suits_log_target)
    models = [LinearSpec(C=0.1), _list_networks(size)[0], trees, LinearSpec(basis="splines", C=0.3)]
    if size.row_count <= MAX_SMOOTH_MODEL_ROW_COUNT:
        models.append(LinearSpec(basis="kernel", C=300))
    return models


def list_further_models(size: ProblemSize, suits_log_target: bool, seed: int) -> list[ModelSpec]:
    """Return the models of larger budgets, with the families interleaved."""
    generator = np.random.default_rng(seed)
    trees = [_sample_trees(generator, suits_log_target) for _ in range(SAMPLED_TREE_COUNT)]
    networks = _list_networks(size)[1:]
    linear_models = [
        LinearSpec(basis="kernel", C=300),
        LinearSpec(basis="splines", C=10),
        LinearSpec(C=30),
        LinearSpec(penalty="l1", C=0.2),
        LinearSpec(basis="splines", C=0.03),
        LinearSpec(basis="kernel", C=1),
    ]
    rounds = zip_longest(networks, trees[::2], linear_models, trees[1::2])
    return [model for model in chain.from_iterable(rounds) if model is not None]


def limit_training_time(
    model: ModelSpec, size: ProblemSize, max_seconds: float
) -> ModelSpec | None:
    """Return `model`, with fewer boosting rounds if needed, or None if it takes too long."""
    if not isinstance(model, TreesSpec):
        return model if get_cost(model, size).estimate_seconds() <= max_seconds else None
    one_round = model.model_copy(update={"rounds": 1})
    round_count = int(max_seconds / get_cost(one_round, size).estimate_seconds())
    if round_count >= model.rounds:
        return model
    if round_count < MIN_ROUNDS:
        return None
    learning_rate = min(round(MIN_TOTAL_SHRINKAGE / round_count, 2), MAX_LEARNING_RATE)
    return model.model_copy(
        update={"rounds": round_count, "learning_rate": max(learning_rate, model.learning_rate)}
    )


def _list_networks(size: ProblemSize) -> Sequence[ModelSpec]:
    return list_networks(size.row_count, size.column_count, size.class_count, size.number_count)


def _make_trees(**settings: float | bool) -> TreesSpec:
    defaults = {"rounds": MAX_ROUNDS, "patience": TREE_PATIENCE, "min_category_rows": 10}
    return TreesSpec.model_validate(defaults | settings)


def _sample_trees(generator: np.random.Generator, suits_log_target: bool) -> TreesSpec:
    def sample_log_uniform(low: float, high: float) -> float:
        return round_significant(math.exp(generator.uniform(math.log(low), math.log(high))), 2)

    has_random_splits = generator.random() < 0.3
    return _make_trees(
        rounds=2 * MAX_ROUNDS,
        patience=2 * TREE_PATIENCE,
        leaves=round(sample_log_uniform(4, 100)),
        learning_rate=sample_log_uniform(0.03, 0.06) * (2 if has_random_splits else 1),
        min_leaf_rows=round(sample_log_uniform(2, 30)),
        l2=sample_log_uniform(0.1, 5),
        column_fraction=sample_log_uniform(0.3, 1),
        row_fraction=sample_log_uniform(0.7, 1),
        random_splits=has_random_splits,
        min_category_rows=round(sample_log_uniform(3, 100)),
        log_target=suits_log_target and generator.random() < 0.3,
    )
