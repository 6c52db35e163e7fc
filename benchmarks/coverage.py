"""How often the test evaluation's 95% intervals cover the truth, and how wide they are.

Each scenario draws test rows and two models' outputs from a known process. Rows have the same
distribution however they depend on each other, so the truth is the score on many independent rows.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, logit, ndtr, ndtri, softmax
from threadpoolctl import threadpool_limits

from heldout_core.evaluation.intervals import IntervalEstimator
from heldout_core.evaluation.metrics import Scorer

SIMULATION_COUNT = 2000
SEED = 2028
TRUTH_ROWS = 2_000_000
MIN_COVERAGE, MAX_RELATIVE_WIDTH = 0.93, 1.2
# With 10% positives and ROC AUC 0.75, F1 peaks near a threshold of 0.16.
DEFAULT_SCORER, ARGMAX_SCORER, TUNED_SCORER = Scorer(), Scorer(1), Scorer(1, 0.16)


# A layout returns the rows' units, and a standard normal noise sampler with that dependence.


def independent(rng, row_count=500):
    return None, lambda: rng.normal(size=row_count)


def make_grouped_layout(rng, group_count=50, intraclass_correlation=0.3):
    """Groups of about 3 to 70 rows, which share a part of every noise's variance."""
    units = np.repeat(
        np.arange(group_count), np.ceil(rng.lognormal(2.7, 0.8, group_count)).astype(int)
    )
    return (
        units,
        lambda: (
            np.sqrt(intraclass_correlation) * rng.normal(size=group_count)[units]
            + np.sqrt(1 - intraclass_correlation) * rng.normal(size=len(units))
        ),
    )


def make_duplicated_layout(rng, original_count=500):
    """10% of the rows have one to five exact duplicates."""
    copy_counts = (rng.random(original_count) < 0.1) * rng.integers(1, 6, original_count)
    units = np.repeat(np.arange(original_count), 1 + copy_counts)
    return units, lambda: rng.normal(size=original_count)[units]


def make_time_layout(rng, row_count=1000, autocorrelation=0.8):
    """A stationary AR(1) process."""

    def sample_noise():
        shocks = rng.normal(size=row_count)
        shocks[1:] *= np.sqrt(1 - autocorrelation**2)
        return lfilter([1], [1, -autocorrelation], shocks)

    return np.arange(row_count), sample_noise


# A process returns the labels, and the outputs of a model and of a correlated, worse model.


def two_classes(sample_noise, share=0.5, auc=0.85):
    labels = (sample_noise() < ndtri(share)).astype(int)
    separation, score_noise = np.sqrt(2) * ndtri(auc), sample_noise()

    def compute_probabilities(separation, score_noise):
        positive = expit(
            separation * (2 * labels - 1) * (separation / 2 + score_noise) + logit(share)
        )
        return np.column_stack([1 - positive, positive])

    return (
        labels,
        compute_probabilities(separation, score_noise),
        compute_probabilities(0.9 * separation, 0.8 * score_noise + 0.6 * sample_noise()),
    )


def sample_multiclass(sample_noise, class_priors=(0.4, 0.25, 0.2, 0.1, 0.05), separation=2.0):
    labels = np.searchsorted(np.cumsum(class_priors)[:-1], ndtr(sample_noise()))
    score_noise, other_noise = (
        np.column_stack([sample_noise() for _ in class_priors]) for _ in range(2)
    )

    def compute_probabilities(separation, score_noise):
        return softmax(
            separation * (separation * np.eye(len(class_priors))[labels] + score_noise)
            + np.log(class_priors),
            axis=1,
        )

    return (
        labels,
        compute_probabilities(separation, score_noise),
        compute_probabilities(0.9 * separation, 0.8 * score_noise + 0.6 * other_noise),
    )


def sample_regression(sample_noise, error=lambda signal, normal: normal):
    signal = sample_noise()
    labels = 1.5 * signal + error(signal, sample_noise())
    return labels, 1.5 * signal + 0.2 * sample_noise(), 1.3 * signal + 0.3 * sample_noise()


@dataclass(frozen=True)
class Scenario:
    process: Callable
    layout: Callable = independent
    scorer: Scorer = DEFAULT_SCORER
    ordered: bool = False


sample_rare_positives = partial(two_classes, share=0.1, auc=0.75)
sample_high_auc = partial(two_classes, auc=0.996)
sample_heteroscedastic = partial(
    sample_regression, error=lambda signal, normal: normal * np.sqrt(0.5 + 0.5 * signal**2)
)
sample_skewed = partial(
    sample_regression, error=lambda signal, normal: 1.65 * np.exp(normal / 2) - 1.87
)
sample_exponential = partial(
    sample_regression, error=lambda signal, normal: -np.log(ndtr(normal)) - 1
)
sample_lognormal = partial(
    sample_regression, error=lambda signal, normal: (np.exp(normal) - 1.65) / 2.16
)
SCENARIOS = {
    "Balanced": Scenario(two_classes, scorer=ARGMAX_SCORER),
    "Rare, tuned": Scenario(sample_rare_positives, scorer=TUNED_SCORER),
    "Rare, at 0.5": Scenario(sample_rare_positives, scorer=ARGMAX_SCORER),
    "Strong": Scenario(sample_high_auc, scorer=ARGMAX_SCORER),
    "Five classes": Scenario(sample_multiclass),
    "Copies": Scenario(two_classes, make_duplicated_layout, ARGMAX_SCORER),
    "Groups": Scenario(two_classes, make_grouped_layout, ARGMAX_SCORER),
    "Groups, rare": Scenario(sample_rare_positives, make_grouped_layout, TUNED_SCORER),
    "Time": Scenario(two_classes, make_time_layout, ARGMAX_SCORER, ordered=True),
    "Normal errors": Scenario(sample_regression),
    "Heteroscedastic": Scenario(sample_heteroscedastic),
    "Skewed errors": Scenario(sample_skewed),
    "Groups, values": Scenario(sample_regression, make_grouped_layout),
    "Time, values": Scenario(sample_regression, make_time_layout, ordered=True),
    # The methods' constants were chosen on the scenarios above, with other seeds, and not on these.
    "Groups, five classes": Scenario(sample_multiclass, make_grouped_layout),
    "Groups, strong": Scenario(sample_high_auc, make_grouped_layout, ARGMAX_SCORER),
    "Time, rare": Scenario(sample_rare_positives, make_time_layout, TUNED_SCORER, ordered=True),
    "Exponential errors": Scenario(sample_exponential),
    "Lognormal errors": Scenario(sample_lognormal),
}


def _compute_scores(scorer, labels, first_outputs, second_outputs):
    """By (paired, metric): the first model's score, and that minus the second's."""
    first_scores, second_scores = (
        scorer.compute_scores(outputs, labels, "test")
        for outputs in (first_outputs, second_outputs)
    )
    scores = {}
    for name in first_scores:
        metric = name.removeprefix("test_")
        scores[False, metric] = first_scores[name]
        scores[True, metric] = (
            None
            if None in (first_scores[name], second_scores[name])
            else first_scores[name] - second_scores[name]
        )
    return scores


def simulate(scenario, simulation_count=SIMULATION_COUNT, seed=SEED, truth_rows=TRUTH_ROWS):
    """By (paired, metric): coverage, and mean width over 2 x 1.96 x the estimates' deviation.

    Draws where a score is undefined are left out. A score without an interval counts as a miss.
    """
    rng, scorer = np.random.default_rng(seed), scenario.scorer
    true_scores = _compute_scores(scorer, *scenario.process(independent(rng, truth_rows)[1]))
    draws_by_key = defaultdict(list)
    for _ in range(simulation_count):
        units, sample_noise = scenario.layout(rng)
        labels, first_outputs, second_outputs = scenario.process(sample_noise)
        interval_estimator = IntervalEstimator(labels, units, scenario.ordered)
        intervals = {
            False: interval_estimator.estimate_intervals(first_outputs, scorer),
            True: interval_estimator.estimate_difference_intervals(
                (first_outputs, scorer), (second_outputs, scorer)
            ),
        }
        for (paired, metric), estimate in _compute_scores(
            scorer, labels, first_outputs, second_outputs
        ).items():
            if estimate is not None:
                draws_by_key[paired, metric].append((estimate, *intervals[paired][metric]))
    cells = {}
    for key, draws in draws_by_key.items():
        estimate, low, high = np.array(draws, dtype=float).T
        coverage = np.mean((low <= true_scores[key]) & (true_scores[key] <= high))
        cells[key] = coverage, np.nanmean(high - low) / (2 * 1.96 * estimate.std(ddof=1))
    return cells


def _meets_target(coverage, width):
    return coverage >= MIN_COVERAGE and width <= MAX_RELATIVE_WIDTH


def _print_table(results, paired):
    metrics = [metric for is_paired, metric in next(iter(results.values())) if is_paired == paired]
    print(f"\n| {'Difference' if paired else 'One model'} | {' | '.join(metrics)} |")
    print("|---" * (len(metrics) + 1) + "|")
    for name, cells in results.items():
        texts = [
            ("{:.2f} / {:.2f}" if _meets_target(*cell) else "**{:.2f} / {:.2f}**").format(
                100 * cell[0], cell[1]
            )
            for cell in (cells[paired, metric] for metric in metrics)
        ]
        print(f"| {name} | {' | '.join(texts)} |")


def main():
    with threadpool_limits(1):
        results = {
            name: simulate(scenario, seed=[SEED, index])
            for index, (name, scenario) in enumerate(SCENARIOS.items())
        }
    print(
        f"\nCoverage in % / relative width, over {SIMULATION_COUNT:,} simulations. Misses are bold."
    )
    for is_regression in False, True:
        task_results = {
            name: scenario_cells
            for name, scenario_cells in results.items()
            if ((False, "r2") in scenario_cells) == is_regression
        }
        for paired in False, True:
            _print_table(task_results, paired)
    cells = [cell for scenario_cells in results.values() for cell in scenario_cells.values()]
    passing_count = sum(_meets_target(*cell) for cell in cells)
    print(f"\ncoverage: {passing_count} of {len(cells)} cells meet both bounds")


if __name__ == "__main__":
    main()
