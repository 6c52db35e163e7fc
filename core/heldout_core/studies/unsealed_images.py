"""The tables and galleries of a run's unsealed images. No function here can reach a sealed row."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd

from heldout_core.arrays import Ints, Labels
from heldout_core.evaluation.metrics import Scorer
from heldout_core.evaluation.row_statistics import compute_confusion_matrix
from heldout_core.fitting.predictions import FitStore, Predictions
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.confusion import build_confusion_panel
from heldout_core.plotting.gallery import (
    MAX_GALLERY_IMAGES,
    build_gallery,
    format_image_name,
    load_images,
)
from heldout_core.plotting.plots import GALLERY_COLUMNS, Plot
from heldout_core.readers.images import FILE_NAME_COLUMN
from heldout_core.schema import Row

MAX_TABLE_ROWS = 10_000
# A gallery shows two images of each group, side by side.
MAX_SHOWN_GROUPS, DUPLICATE_COLUMNS = 9, 6


class UnsealedImages:
    """All indices are those of `store.rows`."""

    def __init__(self, store: FitStore) -> None:
        self._rows = store.rows
        identities = store.load_identities()
        self._names = identities.filter([FILE_NAME_COLUMN]).reset_index(names="row")

    def get_names(self, indices: Ints) -> list[Row]:
        """Return each image's `row`, and its `file_name` if it has one."""
        return cast(list[Row], self._names.iloc[indices].to_dict("records"))

    def format_labels(self, labels: Labels) -> list[str]:
        class_names = self._rows.feature_schema.get_class_names()
        return [class_names[label] if class_names else f"{label:.4g}" for label in labels]

    def build_gallery(
        self, title: str, indices: Ints, notes: Sequence[str], column_count: int = GALLERY_COLUMNS
    ) -> Plot:
        """Each caption has the image's name, its label and its entry in `notes`."""
        rows = self._rows
        labels = self.format_labels(rows.labels[indices])
        captions = [
            f"{format_image_name(name['row'], name.get(FILE_NAME_COLUMN))}\nlabel: {label}\n{note}"
            for name, label, note in zip(self.get_names(indices), labels, notes, strict=True)
        ]
        images = load_images(rows.feature_schema, rows.values[indices], rows.images)
        return build_gallery(title, images, captions, column_count)

    def add_sample(self, artifacts: Artifacts) -> None:
        """Show the first training images of each class in turn."""
        labels = pd.Series(self._rows.labels[self._rows.train])
        indices = labels.groupby(labels).cumcount().argsort(kind="stable").to_numpy()
        indices = indices[:MAX_GALLERY_IMAGES]
        artifacts.plots["data.images"] = self.build_gallery(
            "Training images", indices, [""] * len(indices)
        )

    def add_duplicates(self, artifacts: Artifacts) -> None:
        """List the groups of near-duplicates: first those with conflicting labels, then by size."""
        if (groups := self._rows.duplicate_groups) is None:
            return
        members = pd.DataFrame({"group": groups, "label": self._rows.labels})
        by_group = members.groupby("group")["label"]
        members = members.assign(
            has_conflict=by_group.transform("nunique") > 1,
            size=by_group.transform("size"),
            # A group's first two images then have different labels, if any do.
            rank=members.groupby(["group", "label"]).cumcount(),
        )
        members = members[members["size"] > 1].sort_values(
            ["has_conflict", "size", "group", "rank"], ascending=[False, False, True, True]
        )[:MAX_TABLE_ROWS]
        if members.empty:
            return
        # The stored numbers count the sealed images too.
        members["group"] = pd.factorize(members["group"])[0] + 1
        names, labels = (
            self.get_names(members.index.to_numpy()),
            self.format_labels(members["label"].to_numpy()),
        )
        artifacts.tables["data.duplicates"] = [
            {"group": group, **name, "label": label}
            for group, name, label in zip(members["group"].tolist(), names, labels, strict=True)
        ]
        shown = members[members["group"] <= MAX_SHOWN_GROUPS].groupby("group").head(2)
        notes = [
            f"group {group} ({size:,} images)"
            for group, size in shown[["group", "size"]].to_numpy()
        ]
        artifacts.plots["data.duplicates"] = self.build_gallery(
            "Near-duplicates among the training and validation images",
            shown.index.to_numpy(),
            notes,
            DUPLICATE_COLUMNS,
        )

    def add_label_issues(self, artifacts: Artifacts, slug: str, issues: Predictions) -> None:
        shown = issues.select(np.arange(len(issues.indices))[:MAX_GALLERY_IMAGES])
        predicted = shown.outputs.argmax(axis=1) if shown.outputs.ndim == 2 else shown.outputs
        notes = [f"likelier: {label}" for label in self.format_labels(predicted)]
        artifacts.plots[f"{slug}.label_issues"] = self.build_gallery(
            "The most suspect labels", shown.indices, notes
        )

    def add_errors(
        self, artifacts: Artifacts, slug: str, predictions: Predictions, scorer: Scorer
    ) -> None:
        """Add the confusion matrix and the worst mistakes, on the validation rows if any."""
        is_validation = predictions.indices >= self._rows.train_row_count
        part = "validation" if is_validation.any() else "held-out"
        predictions = predictions.select(is_validation) if is_validation.any() else predictions
        outputs, labels = predictions.outputs, predictions.labels
        predicted: Labels
        if class_names := self._rows.feature_schema.get_class_names():
            predicted = classes = scorer.predict_classes(outputs)
            counts = compute_confusion_matrix(
                labels, classes, len(class_names), predictions.weights
            )
            artifacts.plots[f"{slug}.confusion"] = Plot(
                title=f"Confusion on the {part} images",
                panels=[build_confusion_panel("", class_names, counts.tolist())],
            )
            confidences = outputs[np.arange(len(labels)), predicted]
            errors = np.where(predicted != labels, confidences, 0)
        else:
            predicted, errors = outputs, np.abs(outputs - labels)
        order = np.argsort(-errors, kind="stable")[: min(np.count_nonzero(errors), MAX_TABLE_ROWS)]
        if not len(order):
            return
        indices = predictions.indices[order]
        mistakes = [
            name
            | {
                "label": label,
                "prediction": prediction,
                "probability" if class_names else "error": error,
            }
            for name, label, prediction, error in zip(
                self.get_names(indices),
                self.format_labels(labels[order]),
                self.format_labels(predicted[order]),
                errors[order].tolist(),
                strict=True,
            )
        ]
        artifacts.tables[f"{slug}.mistakes"] = mistakes
        notes = [
            f"predicted: {row['prediction']}"
            + (f" ({row['probability']:.0%})" if class_names else "")
            for row in mistakes[:MAX_GALLERY_IMAGES]
        ]
        artifacts.plots[f"{slug}.mistakes"] = self.build_gallery(
            f"The worst mistakes on the {part} images", indices[:MAX_GALLERY_IMAGES], notes
        )
