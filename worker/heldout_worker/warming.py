"""Worker warm-up: run lazy imports, compile loops and load fonts before the first task.

The loops are compiled once for each installation, which takes several seconds, and then cached.
"""

from dataclasses import replace

import numpy as np

from heldout_core.data.feature_schema import Feature, FeatureSchema
from heldout_core.data.rows import UnsealedRows
from heldout_core.fitting.fit import Fit, SamplingSpec
from heldout_core.fitting.training import run_fits
from heldout_core.models.base import TrainingContext
from heldout_core.models.families import AnyModel
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.plotting.plots import Curves, Line, Plot
from heldout_core.plotting.rendering import render_plot


class DeviceUnusable(Exception):
    """A network cannot be trained on the worker's device."""


def warm_up(device: str) -> None:
    """Raises DeviceUnusable if the sample network fails on a GPU."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 4))
    feature_schema = FeatureSchema(
        target="y", classes=[*"abc"], features=[Feature(name=name) for name in "pqrs"]
    )
    classification_rows = UnsealedRows(feature_schema, values, values[:, :3].argmax(axis=1), 50)
    regression_rows = replace(
        classification_rows,
        feature_schema=feature_schema.model_copy(update={"classes": []}),
        labels=values[:, 0],
    )
    lasso = LinearSpec(degree=2, penalty="l1", C=10)
    sample_fits: list[tuple[AnyModel, UnsealedRows, SamplingSpec]] = [
        (LinearSpec(C=10), classification_rows, SamplingSpec()),
        (lasso, classification_rows, SamplingSpec()),
        (lasso, regression_rows, SamplingSpec(size=10)),
        (TreesSpec(rounds=1), classification_rows, SamplingSpec()),
        (MlpSpec(epochs=1), classification_rows, SamplingSpec()),
    ]
    for model, rows, sampling in sample_fits:
        training_context = TrainingContext(len(rows.feature_schema.classes), device)
        [(_, result, _)] = run_fits([Fit(model=model, sampling=sampling)], rows, training_context)
        if result.state != "fitted" and device != "cpu" and isinstance(model, MlpSpec):
            raise DeviceUnusable(f"Training a network on device={device!r} failed: {result.error}")
    curves = Curves(x_label="x", y_label="y", lines=[Line(label="line", x=[1, 2], y=[1, 2])])
    render_plot(Plot(title="Warm-up", panels=[curves]), "svg")


if __name__ == "__main__":
    warm_up("cpu")
