"""Test set reuse: the optimism of reporting the best of several looks at the same test rows.

A fold's scored rows are halved at random. The leaky procedure chooses a setting on one half and
reports that half's score. The clean one chooses on the other half, as on validation rows. Both
report scores of the same rows and fits, so they differ only in the choice.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.stats import hypergeom

from heldout_core.arrays import Floats, Ints
from heldout_core.evaluation.metrics import compute_row_scores, convert_to_loss
from heldout_core.models.base import ModelSpec
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.networks.spec import NetworkSpec
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.plotting.plots import RED, Curves, Panel, Plot
from heldout_core.schema import Row
from heldout_core.studies.averaging import Trial, estimate_mean
from heldout_core.studies.context import StudyContext
from heldout_core.studies.panels import build_line
from heldout_core.studies.study import StudyInputs
from heldout_core.studies.teaching.optimism import (
    OptimismScores,
    get_metric_label,
    list_optimism_columns,
)

DEFAULT_LOOK_COUNT = 16
HALVINGS_PER_SPLIT = 64


class ReuseRow(OptimismScores):
    """The expected scores after this many looks, at settings drawn from the grid at random."""

    looks: int
    """The number of settings that are scored on the test rows."""
    test_size: int
    """The number of simulated test rows."""


def build_default_grid(model: ModelSpec) -> Row:
    """Return the settings that are usually tuned, or nothing for another family."""
    if isinstance(model, NetworkSpec):
        fractions = np.arange(1, DEFAULT_LOOK_COUNT + 1) / DEFAULT_LOOK_COUNT
        epochs = np.unique(np.ceil(fractions * (model.stop_epoch or model.epochs)).astype(int))
        return {"stop_epoch": epochs.tolist(), "patience": [None]}
    if isinstance(model, TreesSpec):
        return {"leaves": [4, 8, 16, 32], "column_fraction": [0.25, 0.5, 0.75, 1.0]}
    if isinstance(model, LinearSpec):
        penalties = ["l2", "elasticnet" if model.penalty == "elasticnet" else "l1"]
        return {"penalty": penalties, "C": [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0]}
    return {}


def compute_choice_probabilities(setting_count: int, look_counts: Ints) -> Floats:
    """Return P(the setting of rank r is the best of k random ones), shape (look counts, ranks).

    It is the best if none of the r better settings is drawn, and it is among the remaining draws.
    """
    ranks, draws = np.arange(setting_count), look_counts[:, np.newaxis]
    return np.asarray(
        hypergeom.pmf(0, setting_count, ranks, draws) * draws / (setting_count - ranks)
    )


def simulate_choices(
    losses: Floats, units: Ints, weights: Floats, look_counts: Ints, generator: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the mean clean and leaky loss after each of `look_counts` looks.

    `losses` has the shape (settings, rows). The rows of each of at least two `units` stay together.
    """
    unit_losses = np.array([np.bincount(units, row_losses * weights) for row_losses in losses])
    unit_weights = np.bincount(units, weights)
    probabilities = compute_choice_probabilities(len(losses), look_counts)
    clean, leaky = np.zeros((2, len(look_counts)))
    for _ in range(HALVINGS_PER_SPLIT):
        is_first = generator.permutation(len(unit_weights)) % 2
        halves = np.array([is_first, 1 - is_first]).T
        first, second = (unit_losses @ halves / (unit_weights @ halves)).T
        for test, other in (first, second), (second, first):
            # Ties, which are common in accuracy, go to whichever setting was tried first.
            order_by_other = np.lexsort((generator.random(len(other)), other))
            clean += probabilities @ test[order_by_other]
            leaky += probabilities @ np.sort(test)
    return clean / (2 * HALVINGS_PER_SPLIT), leaky / (2 * HALVINGS_PER_SPLIT)


def measure_curve(
    trials_by_setting: Sequence[list[Trial]], context: StudyContext, inputs: StudyInputs
) -> list[Row]:
    """Return a `ReuseRow`'s fields for 1, 2, 4... looks, or nothing if too few rows are scored."""
    setting_count = len(trials_by_setting)
    generator = np.random.default_rng(context.seed)
    look_counts = np.unique([*2 ** np.arange(setting_count.bit_length()), setting_count])
    losses_by_metric: dict[str, list[tuple[Floats, Floats]]] = {
        metric: [] for metric in context.row_metrics
    }
    test_sizes = []
    for trials in zip(*trials_by_setting, strict=True):
        predictions = [inputs.get_predictions(trial.fit) for trial in trials]
        indices, weights = predictions[0].indices, predictions[0].weights
        if len(indices) < 2 or (units := inputs.rows.get_units(indices)).max() < 1:
            continue
        test_sizes.append(len(indices) / 2)
        weights = np.ones(len(indices)) if weights is None else weights
        for metric, split_losses in losses_by_metric.items():
            scores = [compute_row_scores(item.outputs, item.labels, metric) for item in predictions]
            losses = convert_to_loss(metric, 1) * np.array(scores)
            split_losses.append(simulate_choices(losses, units, weights, look_counts, generator))
    if len(test_sizes) < 2:
        return []
    fold_count = trials_by_setting[0][0].fit.sampling.folds
    rows: list[Row] = []
    for index, look_count in enumerate(look_counts.tolist()):
        row: Row = {"looks": look_count, "test_size": round(np.mean(test_sizes))}
        for metric, split_losses in losses_by_metric.items():
            clean, leaky = np.array(split_losses)[..., index].T
            row |= _summarize_splits(clean, leaky, metric, fold_count)
        rows.append(row)
    return rows


def _summarize_splits(clean: Floats, leaky: Floats, metric: str, fold_count: int | None) -> Row:
    """Return the optimism columns of `metric`, from each split's clean and leaky loss."""
    # With one look, the two are sums of the same terms in another order.
    differences = np.where(np.isclose(clean, leaky, rtol=1e-9, atol=0), 0, clean - leaky)
    estimate = estimate_mean(differences.tolist(), range(len(differences)), fold_count)
    # Choosing on the reported rows cannot worsen their score, so the optimism is not negative, and
    # its interval is symmetric in the logarithm.
    factor = math.exp((estimate.half_width or 0) / estimate.mean) if estimate.mean > 0 else 1
    values = [
        *(convert_to_loss(metric, float(losses.mean())) for losses in (clean, leaky)),
        estimate.mean,
        estimate.mean / factor,
        estimate.mean * factor,
    ]
    return dict(zip(list_optimism_columns(metric), values, strict=True))


def build_curve_plot(study_name: str, curve: list[Row], context: StudyContext) -> Plot:
    points = [(row["looks"], row) for row in curve]
    panels: list[Panel] = [
        Curves(
            x_label=f"looks at {curve[0]['test_size']:,} simulated test rows",
            y_label=f"optimism in {get_metric_label(metric, context)}",
            log_x=True,
            ticks=[(look_count, str(look_count)) for look_count, _ in points],
            lines=[build_line("", points, f"{metric}_optimism", RED)],
        )
        for metric in context.row_metrics
    ]
    title = f"{study_name}: how much the best of several looks flatters, with 95% intervals"
    return Plot(title=title, panels=panels)
