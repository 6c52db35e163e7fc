"""The variations and the complexity of an estimator, from conventional parameter names."""

import math
from collections import defaultdict
from collections.abc import Iterator

from heldout_core.models.advice import Advice
from heldout_core.models.external.spec import ExternalSpec, Scalar, get_base_name
from heldout_core.schema import Row

DEPTHS = "max_depth", "depth"
LEAF_COUNTS = "max_leaf_nodes", "num_leaves"
LEAF_SIZES = "min_samples_leaf", "min_child_samples", "min_child_weight"
LEAF_PENALTIES = "reg_lambda", "l2_regularization", "l2_leaf_reg"
ROUND_COUNTS = "n_estimators", "iterations", "max_iter", "max_epochs"
RAISES_COMPLEXITY = "C", *DEPTHS, *LEAF_COUNTS, *ROUND_COUNTS
LOWERS_COMPLEXITY = (
    "alpha",
    "ccp_alpha",
    "n_neighbors",
    "weight_decay",
    *LEAF_SIZES,
    *LEAF_PENALTIES,
)
# The depths to try in place of an unlimited one.
LIMITED_DEPTHS = 4, 8
MAX_VARIATIONS_PER_REMEDY = 2

type Variation = tuple[str, int | float]


class ExternalAdvice(Advice[ExternalSpec]):
    def list_variations(self) -> dict[str, list[Row]]:
        """The estimator validates each value, and a diagnosis offers only those that fitted."""
        params = {name: self.spec.get_setting(name) for name in self.spec.given_params}
        variations = defaultdict(list)
        for name, value in params.items():
            prefix = name.removesuffix(base_name := get_base_name(name))
            siblings = {other.removeprefix(prefix): item for other, item in params.items()}
            for remedy, new_value in _vary_parameter(base_name, value, siblings):
                if new_value != value:
                    variations[remedy].append({name: new_value})
        return {
            remedy: updates[:MAX_VARIATIONS_PER_REMEDY] for remedy, updates in variations.items()
        }

    def get_complexity(self) -> tuple[float, ...]:
        keys = []
        for name, value in self.spec.params.items():
            magnitude = value if isinstance(value, int | float) and value >= 0 else math.inf
            if get_base_name(name) in RAISES_COMPLEXITY:
                keys.append(magnitude)
            elif get_base_name(name) in LOWERS_COMPLEXITY:
                keys.append(-magnitude)
        return tuple(keys)


def _vary_parameter(name: str, value: Scalar, siblings: Row) -> Iterator[Variation]:
    """`siblings` has the parameters of the same estimator."""
    if name in DEPTHS and value in (None, -1, 0):
        if not any(siblings.get(other) for other in LEAF_COUNTS):
            yield from (("less_capacity", depth) for depth in LIMITED_DEPTHS)
    elif isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
        return
    elif isinstance(value, int) and name in (*DEPTHS, *LEAF_COUNTS, *LEAF_SIZES, "n_neighbors"):
        yield from _vary_size(name, value)
    elif isinstance(value, int) and name in ROUND_COUNTS:
        is_boosted = isinstance(siblings.get("learning_rate"), int | float)
        # More trees only steady a forest.
        if is_boosted or name != "n_estimators":
            yield "longer_training", 3 * value
        if is_boosted or name == "max_epochs":
            yield "stronger_regularization", max(value // 3, 1)
    # In gradient boosting, `alpha` is a quantile.
    elif name != "alpha" or "n_estimators" not in siblings:
        yield from _vary_penalty(name, value)


def _vary_size(name: str, size: int) -> Iterator[Variation]:
    if name in DEPTHS:
        yield "less_capacity", max(size // 2, 1)
        yield "more_capacity", size + min(max(size // 2, 2), 4)
    elif name in LEAF_COUNTS:
        yield "less_capacity", max(size // 4, 2)
        yield "more_capacity", 4 * size
    elif name in LEAF_SIZES:
        yield "stronger_regularization", max(4 * size, 5)
        yield "stronger_regularization", max(10 * size, 20)
        yield "weaker_regularization", min(max(size // 4, 1), size)
    else:
        yield "less_capacity", max(3 * size, 15)
        yield "more_capacity", max(size // 3, 1)


def _vary_penalty(name: str, value: float) -> Iterator[Variation]:
    def scale(factor: float) -> float:
        return float(f"{value * factor:.6g}")

    if name in ("C", "alpha"):
        factor = 10 if name == "alpha" else 0.1
        for power in 1, 2:
            yield "stronger_regularization", scale(factor**power)
            yield "weaker_regularization", scale(factor**-power)
    elif name in LEAF_PENALTIES:
        yield "stronger_regularization", max(scale(10), 10.0)
    elif name == "weight_decay":
        yield "stronger_regularization", max(scale(10), 1e-3)
        yield "weaker_regularization", scale(0.1)
