"""An overview of a run's data, computed from its training rows, and its unsealed duplicates."""

from itertools import pairwise

import numpy as np
from matplotlib.ticker import MaxNLocator
from pydantic import ConfigDict, Field

from heldout_core.data.rows import UnsealedRows
from heldout_core.data.text_values import extract_numbers
from heldout_core.fitting.predictions import FitStore
from heldout_core.plotting.artifacts import Artifacts
from heldout_core.plotting.gallery import has_images
from heldout_core.plotting.plots import Bars, Plot
from heldout_core.schema import ResponseModel, Row
from heldout_core.studies.unsealed_images import UnsealedImages

OVERVIEW_STEMS = "data.sample", "data.classes", "data.correlations", "data.images"
SAMPLE_ROW_COUNT = 5
MAX_CORRELATIONS = 8
MAX_CORRELATED_CELLS = 30_000_000
MAX_TARGET_BINS = 10
COLUMN_BLOCK_SIZE = 256


class ClassCount(ResponseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    class_name: str = Field(alias="class")
    """The class label, or in a regression a range of the target."""
    rows: int
    """The number of training rows."""
    share: float
    """Their fraction of all training rows."""


class FeatureCorrelation(ResponseModel):
    first: str
    """The first feature's name."""
    second: str
    """The second feature's name."""
    correlation: float
    """Their Pearson correlation on the training rows, or on a sample of 30 million cells."""


class Overview(ResponseModel):
    sample: list[Row]
    """A few training rows."""
    class_counts: list[ClassCount]
    """Training rows in each class, or in each range of a regression's target."""
    correlations: list[FeatureCorrelation]
    """The pairs of numeric features with the strongest Pearson correlation."""

    def build_artifacts(self, store: FitStore) -> Artifacts:
        artifacts, rows = Artifacts(), store.rows
        if self.sample:
            artifacts.tables["data.sample"] = self.sample
        artifacts.tables["data.classes"] = [row.model_dump() for row in self.class_counts]
        if has_images(rows.feature_schema):
            images = UnsealedImages(store)
            images.add_sample(artifacts)
            images.add_duplicates(artifacts)
        bars = Bars(
            x_label="training rows",
            labels=[row.class_name for row in self.class_counts],
            series={"rows": [row.rows for row in self.class_counts]},
        )
        target = rows.feature_schema.get_column_name(rows.feature_schema.target)
        artifacts.plots["data.classes"] = Plot(title=f"Training rows by '{target}'", panels=[bars])
        if self.correlations:
            artifacts.tables["data.correlations"] = [row.model_dump() for row in self.correlations]
            bars = Bars(
                x_label="Pearson correlation on training rows",
                labels=[f"{row.first} ~ {row.second}" for row in self.correlations],
                series={"correlation": [row.correlation for row in self.correlations]},
            )
            artifacts.plots["data.correlations"] = Plot(
                title="Strongest correlations", panels=[bars]
            )
        return artifacts


def build_overview(rows: UnsealedRows) -> Overview:
    labels = bins = rows.labels[rows.train]
    if not (classes := rows.feature_schema.get_class_names()):
        edges = MaxNLocator(MAX_TARGET_BINS).tick_values(labels.min(), labels.max())
        bins = np.digitize(labels, edges[1:-1])
        classes = [f"{low:.8g} to {high:.8g}" for low, high in pairwise(edges)]
    counts = np.bincount(bins, minlength=len(classes))
    totals = np.bincount(bins, rows.get_weights(rows.train), len(classes))
    is_table = rows.feature_schema.image_shape is None
    return Overview(
        sample=[_decode_row(rows, index) for index in rows.train[:SAMPLE_ROW_COUNT]]
        if is_table
        else [],
        class_counts=[
            ClassCount(class_name=name, rows=int(count), share=float(share))
            for name, count, share in zip(classes, counts, totals / totals.sum(), strict=True)
        ],
        correlations=_find_strongest_correlations(rows) if is_table else [],
    )


def _decode_row(rows: UnsealedRows, index: int) -> Row:
    feature_schema, row = rows.feature_schema, Row()
    for feature, value in zip(feature_schema.features, rows.values[index].tolist(), strict=True):
        name = feature_schema.get_feature_name(feature)
        if feature.type == "image":
            continue
        if feature.categories is not None:
            row[name] = None if value < 0 else feature.categories[int(value)]
        elif feature.type == "text":
            row[name] = value or None
        elif np.isnan(value):
            row[name] = None
        else:
            is_date = feature.type == "date" and not feature.cycle
            row[name] = str(np.datetime64(round(value * 86_400), "s")) if is_date else value
    label = rows.labels[index].item()
    target = feature_schema.get_class_names()[label] if feature_schema.classes else label
    return row | {feature_schema.get_column_name(feature_schema.target): target}


def _find_strongest_correlations(rows: UnsealedRows) -> list[FeatureCorrelation]:
    """Missing values are imputed with the column mean, as they are in the fits."""
    features = rows.feature_schema.features
    row_step = rows.train_row_count * len(features) // MAX_CORRELATED_CELLS + 1
    values = extract_numbers(rows.values[: rows.train_row_count : row_step])
    highest, lowest = np.fmax.reduce(values), np.fmin.reduce(values)
    is_number = [feature.type == "number" for feature in features]
    column_indices = np.flatnonzero((highest > lowest) & is_number)
    columns = values.take(column_indices, axis=1).astype(float, copy=False)
    columns /= np.maximum(highest, -lowest)[column_indices]
    is_missing = np.isnan(columns)
    columns[is_missing] = 0
    value_counts = len(is_missing) - is_missing.sum(axis=0) if is_missing.any() else len(is_missing)
    columns -= np.ones(len(is_missing)) @ columns / value_counts
    columns[is_missing] = 0
    columns /= np.sqrt(np.einsum("np,np->p", columns, columns))
    pairs = []
    for start in range(0, len(column_indices), COLUMN_BLOCK_SIZE):
        block = columns[:, start : start + COLUMN_BLOCK_SIZE].T @ columns[:, start:]
        block[np.tril_indices(len(block))] = 0
        max_magnitudes = np.maximum(block.max(axis=1), -block.min(axis=1))
        for first in np.argsort(-max_magnitudes, kind="stable")[:MAX_CORRELATIONS]:
            partners = first + 1 + np.argsort(-np.abs(block[first, first + 1 :]), kind="stable")
            pairs += [
                (
                    column_indices[start + first],
                    column_indices[start + second],
                    block[first, second],
                )
                for second in partners[:MAX_CORRELATIONS]
            ]
    names = [rows.feature_schema.get_feature_name(feature) for feature in features]
    pairs.sort(key=lambda pair: (-abs(pair[2]), pair))
    return [
        FeatureCorrelation(
            first=names[first], second=names[second], correlation=float(correlation.clip(-1, 1))
        )
        for first, second, correlation in pairs[:MAX_CORRELATIONS]
    ]
