"""The variations and the complexity of boosted trees."""

from heldout_core.models.advice import Advice
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.schema import Row


class TreesAdvice(Advice[TreesSpec]):
    def list_variations(self) -> dict[str, list[Row]]:
        spec = self.spec
        regularized_fields = {
            "min_leaf_rows": max(4 * spec.min_leaf_rows, 20),
            "l2": max(10 * spec.l2, 10),
        }
        return {
            "more_capacity": [{"leaves": max(4 * spec.leaves, 16)}],
            "less_capacity": [
                {"leaves": leaf_count}
                for leaf_count in (4, spec.leaves // 4)
                if 2 <= leaf_count < spec.leaves
            ],
            "stronger_regularization": [regularized_fields, {"patience": spec.patience or 10}],
            "weaker_regularization": [
                {"min_leaf_rows": min(spec.min_leaf_rows // 4 or 1, 20), "l2": 0.0}
            ],
            "longer_training": [
                {
                    "rounds": max(4 * spec.rounds, 100),
                    "learning_rate": max(spec.learning_rate, 0.1),
                }
            ],
        }

    def get_complexity(self) -> tuple[float, ...]:
        spec = self.spec
        return (
            spec.leaves,
            -spec.min_leaf_rows,
            -spec.l2,
            spec.rounds * spec.learning_rate,
        )
