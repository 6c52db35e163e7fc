"""What a run's spec records about a user's own estimators, and the findings on them."""

from collections.abc import Iterable

from heldout_core.models.external.spec import ExternalSpec, Scalar
from heldout_core.schema import Finding, Spec


class CategoricalDtype(Spec):
    values_dtype: str
    """The dtype of the categories."""
    categories: list[Scalar] | None = None
    """In their declared order. Null if they are the column's sorted values."""
    ordered: bool = False
    """Whether that order is meaningful."""


def list_estimator_findings(
    models: Iterable[ExternalSpec], metric: str, class_count: int, has_weights: bool
) -> list[Finding]:
    findings = []
    for model in {model.fingerprint: model for model in models}.values():
        if class_count and not model.has_probabilities:
            message = (
                f"{model.name} has no predict_proba, so its scores stand in for probabilities, and "
                f"its loss and calibration mean little. The run judges by metric={metric!r}. "
                "CalibratedClassifierCV adds probabilities."
            )
            findings.append(Finding(code="no_probabilities", message=message))
        if has_weights and not model.accepts_weights:
            message = (
                f"{model.name} takes no sample_weight, so it is fitted without the row weights. "
                "Its scores are weighted."
            )
            findings.append(Finding(code="weights_not_fitted", message=message))
    return findings
