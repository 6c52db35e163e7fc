"""Example requests for Swagger UI. Each spec runs unchanged, on data that needs no download."""

from fastapi.openapi.models import Example

from heldout_core.schema import Row

LINEAR = {"family": "linear"}
NETWORK = {"family": "mlp", "hidden": [32], "batch_size": 32, "epochs": 30}


def _build_study_example(
    summary: str, dataset: str, kind: str, **fields: object
) -> dict[str, Example]:
    spec: Row = {"dataset": dataset, "studies": [{"kind": kind, **fields}]}
    return {kind: {"summary": f"{kind}: {summary}", "value": spec}}


SPECS: dict[str, Example] = {
    "standard": {
        "summary": "The standard studies",
        "description": "For your own table, put its `id` in `dataset` and a column in `target`.",
        "value": {"dataset": "breast-cancer", "target": "target"},
    },
    **_build_study_example("what must a model beat?", "wine", "baselines"),
    **_build_study_example("what is the best model?", "wine", "search"),
    **_build_study_example("one network, epoch by epoch", "digits", "train", model=NETWORK),
    **_build_study_example(
        "how much regularization?",
        "breast-cancer",
        "sweep",
        model=LINEAR,
        grid={"penalty": ["l1", "l2"], "C": [0.01, 0.1, 1, 10]},
    ),
    **_build_study_example("would more rows help?", "digits", "learning_curve", model=LINEAR),
    **_build_study_example(
        "which family does best?",
        "diabetes",
        "compare",
        models={"linear": LINEAR, "network": NETWORK, "trees": {"family": "boosted_trees"}},
    ),
    **_build_study_example("what should I try next?", "breast-cancer", "diagnosis"),
    **_build_study_example("what drives the model?", "diabetes", "explain", model=LINEAR),
    **_build_study_example("where does the error come from?", "diabetes", "bias_variance"),
    **_build_study_example("what happens past interpolation?", "breast-cancer", "double_descent"),
    **_build_study_example("what would a mistake have cost?", "breast-cancer", "leakage"),
    "gap": {
        "summary": "gap: how far is this model from the best?",
        "value": {
            "dataset": "wine",
            "studies": [
                {"kind": "gap", "model": {"family": "linear", "C": 0.01}},
                {"kind": "baselines"},
            ],
        },
    },
}
EVALUATIONS: dict[str, Example] = {
    "default": {"summary": "The best model of each family", "value": {}},
    "refit": {"summary": "Refitted on training and validation rows", "value": {"refit": True}},
    "threshold": {"summary": "Two classes, at 90% recall", "value": {"threshold": {"recall": 0.9}}},
}
SHARES: dict[str, Example] = {
    "default": {"summary": "Three looks for each user", "value": {"target": "y", "max_looks": 3}},
    "competition": {
        "summary": "Users bring their own models, and see no test score until its release",
        "value": {"target": "y", "max_looks": 3, "test_features": True, "hide_test_scores": True},
    },
}
