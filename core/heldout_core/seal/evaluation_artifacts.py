"""The test evaluation's tables and plots."""

import numpy as np

from heldout_core.arrays import Floats, Ints
from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.data.image_values import ImageStore
from heldout_core.data.rows import SealedRows
from heldout_core.models.trivial.spec import TrivialSpec
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.confusion import build_confusion_panel
from heldout_core.plotting.gallery import MAX_GALLERY_IMAGES, build_gallery, has_images, load_images
from heldout_core.plotting.plots import Curves, Panel, Plot
from heldout_core.seal.scoring import EvaluatedFinalist, TestScores
from heldout_core.studies.model_selection import BASELINE
from heldout_core.studies.panels import add_rmse_columns, build_score_curves
from heldout_core.studies.prediction_plots import build_prediction_plot


def build_evaluation_artifacts(
    scores: TestScores,
    evaluated_finalists: list[EvaluatedFinalist],
    feature_schema: FeatureSchema,
    sealed: SealedRows | None,
    image_store: ImageStore | None = None,
) -> Artifacts:
    """Build the tables and plots. If `sealed` is None, they contain only aggregates.

    Per-row plots are then omitted, since one step of an ROC curve reveals a row's label.
    """
    tables = {
        "test.finalists": scores.rows,
        "test.differences": scores.differences,
        "test.thresholds": scores.thresholds,
        "test.per-class": scores.per_class,
        "test.epochs": scores.curves,
    }
    finalists_by_label = {
        f"{rank}. {evaluated.finalist.fit.model.get_label()}": evaluated
        for rank, evaluated in enumerate(evaluated_finalists, 1)
    }
    plots = {}
    if sealed:
        outputs = {name: evaluated.outputs for name, evaluated in finalists_by_label.items()}
        stem, plot = build_prediction_plot(
            outputs,
            sealed.labels,
            feature_schema,
            "test",
            sealed.weights,
            evaluated_finalists[0].scorer.threshold,
        )
        plots[f"test.{stem}"] = plot
    if scores.confusion:
        matrices: list[Panel] = [
            build_confusion_panel(name, matrix["classes"], matrix["counts"])
            for name, matrix in zip(finalists_by_label, scores.confusion, strict=True)
        ]
        plots["test.confusion"] = Plot(title="Confusion on the test rows", panels=matrices)
    if scores.curves:
        series = {
            name: [
                (row["epoch"], add_rmse_columns(row))
                for row in scores.curves
                if row["model_id"] == model_id
            ]
            for name, evaluated in finalists_by_label.items()
            if (model_id := evaluated.finalist.model_id)
        }
        axis = Curves(x_label="epoch", y_label="", lines=[])
        metrics = ["loss", "accuracy"] if feature_schema.classes else ["rmse", "r2"]
        panels = build_score_curves(series, axis, metrics, ["running", "test"])
        plots["test.curves"] = Plot(title="Test scores by epoch", panels=panels)
    if sealed and has_images(feature_schema) and feature_schema.classes:
        champion = evaluated_finalists[0]
        plots |= _build_image_plots(
            champion.outputs,
            champion.scorer.predict_classes(champion.outputs),
            feature_schema,
            sealed,
            image_store,
        )
    model_labels = {
        evaluated.finalist.model_id: label for label, evaluated in finalists_by_label.items()
    }
    model_labels[BASELINE] = TrivialSpec.for_task(len(feature_schema.classes)).get_label()
    return Artifacts({name: rows for name, rows in tables.items() if rows}, plots, model_labels)


def _build_image_plots(
    probabilities: Floats,
    predicted: Ints,
    feature_schema: FeatureSchema,
    sealed: SealedRows,
    image_store: ImageStore | None,
) -> dict[str, Plot]:
    row_indices = np.arange(len(predicted))
    class_names = feature_schema.get_class_names(sealed.classes)
    confidence = probabilities[row_indices, predicted]

    def build_image_plot(title: str, rows: Ints) -> Plot:
        captions = [
            f"predicted: {class_names[predicted[row]]} ({confidence[row]:.0%})\n"
            f"true: {class_names[sealed.labels[row]]}"
            for row in rows[:MAX_GALLERY_IMAGES]
        ]
        images = load_images(feature_schema, sealed.values[rows[:MAX_GALLERY_IMAGES]], image_store)
        return build_gallery(title, images, captions)

    plots = {"test.images": build_image_plot("The champion on the first test images", row_indices)}
    if len(misclassified := np.flatnonzero(predicted != sealed.labels)):
        most_confident = misclassified[np.argsort(-confidence[misclassified], kind="stable")]
        plots["test.mistakes"] = build_image_plot(
            "The champion's most confident mistakes", most_confident
        )
    return plots
