"""The model card of an export: the model's configuration, training data and test scores."""

from heldout_core.fitting.predictor import Predictor
from heldout_core.schema import Row


def build_model_card(
    predictor: Predictor, model_row: Row, baseline_row: Row, run_metadata: Row
) -> Row:
    feature_schema = predictor.feature_schema
    positive_index = predictor.feature_schema.positive
    classes = feature_schema.typed_classes.tolist()

    def select_test_scores(result_row: Row) -> Row:
        return {name: value for name, value in result_row.items() if name.startswith("test_")}

    return {
        "model_id": model_row["model_id"],
        "model": predictor.model.get_settings(),
        "estimators": model_row.get("estimators"),
        "task": feature_schema.task,
        "target": feature_schema.target,
        "classes": classes,
        "positive": None if positive_index is None else classes[positive_index],
        "threshold": predictor.threshold,
        "columns": feature_schema.columns,
        "image_shape": feature_schema.image_shape,
        "trained_rows": model_row.get("refit_size", model_row["train_size"]),
        "test": select_test_scores(model_row),
        "baseline": select_test_scores(baseline_row),
        **run_metadata,
    }
