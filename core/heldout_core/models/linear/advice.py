"""The variations and the complexity of linear models."""

from heldout_core.formatting import round_significant
from heldout_core.models.advice import Advice
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.schema import Row


class LinearAdvice(Advice[LinearSpec]):
    def list_variations(self) -> dict[str, list[Row]]:
        spec = self.spec
        current_c = 100.0 if spec.penalty == "none" else spec.C
        penalty_update = {"penalty": "l2"} if spec.penalty == "none" else {}
        smaller_c_values = current_c / 10, min(current_c / 100, 1.0), min(current_c / 1000, 0.01)
        l1_updates = [
            {"penalty": "l1", "C": round_significant(min(current_c, 1.0) * factor, 2)}
            for factor in (0.3, 0.05)
        ]
        degree_update = {"degree": spec.degree + 1}
        higher_degree_updates: list[Row] = [
            degree_update,
            degree_update | penalty_update | {"C": min(current_c / 10, 1.0)},
            {"degree": spec.degree + 2},
        ]
        return {
            "more_capacity": higher_degree_updates if spec.basis == "polynomial" else [],
            "less_capacity": [
                {"degree": degree} for degree in {1, spec.degree - 1} if 0 < degree < spec.degree
            ],
            "stronger_regularization": [penalty_update | {"C": value} for value in smaller_c_values]
            + l1_updates,
            "weaker_regularization": []
            if penalty_update
            else [{"C": 10 * current_c}, {"C": max(100 * current_c, 1.0)}],
        }

    def get_complexity(self) -> tuple[float, ...]:
        return self.spec.degree, -self.spec.strength, -self.spec.l1_fraction
