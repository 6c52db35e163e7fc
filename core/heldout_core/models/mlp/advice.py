"""The variations and the complexity of multilayer perceptrons."""

import numpy as np

from heldout_core.models.advice import Advice
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.schema import Row


class MlpAdvice(Advice[MlpSpec]):
    def list_variations(self) -> dict[str, list[Row]]:
        spec = self.spec
        larger_widths = [max(2 * width, 64) for width in spec.hidden] + [64] * (
            2 - len(spec.hidden)
        )
        regularizer_names = "dropout", "weight_decay", "l1", "l2", "label_smoothing"
        disabled_regularizers: Row = {
            name: 0.0 for name in regularizer_names if getattr(spec, name)
        }
        budget_update = (
            {"updates": 4 * spec.updates} if spec.updates else {"epochs": max(4 * spec.epochs, 20)}
        )
        default_learning_rate = 0.1 if spec.optimizer == "sgd" else 0.003
        return {
            "more_capacity": [{"hidden": larger_widths}],
            "less_capacity": [{"hidden": [max(width // 4, 1) for width in spec.hidden]}],
            "stronger_regularization": [
                {"dropout": max(spec.dropout, min(spec.dropout + 0.3, 0.8))},
                {"l2": max(10 * spec.l2, 0.01)},
                {"patience": spec.patience or 10},
            ],
            "weaker_regularization": [
                disabled_regularizers | ({"max_norm": None} if spec.max_norm else {})
            ],
            "longer_training": [
                budget_update,
                budget_update | {"learning_rate": max(spec.learning_rate, default_learning_rate)},
            ],
        }

    def get_complexity(self) -> tuple[float, ...]:
        spec = self.spec
        regularizers = (
            spec.weight_decay,
            spec.l2,
            spec.l1,
            spec.dropout,
            spec.label_smoothing,
        )
        return (
            self.cost.count_parameters(),
            *(-strength for strength in regularizers),
            spec.max_norm or np.inf,
            spec.get_update_budget(self.cost.size.row_count),
        )
