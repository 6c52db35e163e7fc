"""The plots of the `explain` study."""

from collections.abc import Sequence

import numpy as np

from heldout_core.data.feature_schema import FeatureSchema
from heldout_core.plotting.plots import Bars, Curves, Line, Panel
from heldout_core.plotting.style import COLOURS
from heldout_core.studies.explain.importance import GroupImportance, ImportanceMetric
from heldout_core.studies.explain.partial_dependence import PartialDependence
from heldout_core.studies.explain.schema import ERROR_LABELS

MAX_BARS, MAX_NAMED_COLUMNS = 10, 2
MAX_CLASS_LINES = 3


def build_importance_bars(groups: Sequence[GroupImportance], metric: ImportanceMetric) -> Bars:
    groups = groups[:MAX_BARS]
    return Bars(
        x_label=f"rise in {ERROR_LABELS[metric]} when permuted",
        labels=[_format_group(group) for group in groups],
        series={"importance": [group.importance for group in groups]},
        intervals=[(group.low, group.high) for group in groups],
    )


def _format_group(group: GroupImportance) -> str:
    labels = [column.label for column in group.columns]
    if len(labels) > MAX_NAMED_COLUMNS:
        return f"{labels[0]} + {len(labels) - 1} related"
    return " + ".join(labels)


def build_dependence_panel(curve: PartialDependence, feature_schema: FeatureSchema) -> Panel:
    """Show the prediction, the positive class, or else the classes that move the most."""
    variable, class_names = curve.variable, feature_schema.get_class_names()
    colours = list(range(MAX_CLASS_LINES))
    if not class_names:
        output_label = f"predicted {feature_schema.get_column_name(feature_schema.target)}"
        series = {"": curve.outputs[:, 0].tolist()}
    elif feature_schema.positive is not None:
        output_label = f"probability of '{class_names[feature_schema.positive]}'"
        series = {"": curve.outputs[:, feature_schema.positive].tolist()}
    else:
        output_label = "probability"
        shown = np.sort(np.argsort(-np.ptp(curve.outputs, axis=0))[:MAX_CLASS_LINES])
        series = {class_names[index]: curve.outputs[:, index].tolist() for index in shown}
        if len(class_names) <= len(COLOURS):
            # A class then has the same colour in every panel.
            colours = shown.tolist()
    names = [variable.format_value(value) for value in curve.values]
    if variable.categories is not None:
        return Bars(x_label=output_label, y_label=variable.label, labels=names, series=series)
    date_ticks = [(curve.values[index], names[index].split()[0]) for index in (0, -1)]
    return Curves(
        x_label=variable.label,
        y_label=output_label,
        lines=[
            Line(label=name, x=curve.values, y=outputs, colour=colour)
            for colour, (name, outputs) in zip(colours, series.items(), strict=False)
        ],
        ticks=date_ticks if variable.kind == "date" else None,
    )
