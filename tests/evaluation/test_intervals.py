import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks import coverage
from heldout_core.evaluation import jackknife
from heldout_core.evaluation.batches import MAX_BATCHES, TIME_BLOCK_COUNT, ResamplingBatches
from heldout_core.evaluation.intervals import IntervalEstimator, compute_wilson_interval
from heldout_core.evaluation.metrics import (
    CLASS_METRICS,
    DECISION_METRICS,
    REGRESSION_METRICS,
    Scorer,
    get_metric_bounds,
)

BINARY_SCORER = Scorer(positive=1)


def make_binary_outputs(row_count, seed=0, **options):
    noise = coverage.independent(np.random.default_rng(seed), row_count)[1]
    return coverage.two_classes(noise, **options)


def compute_widths(intervals):
    return {metric: high - low for metric, (low, high) in intervals.items()}


@pytest.mark.parametrize(
    ("success_count", "trial_count"), [(1, 1), (0, 10), (7, 20), (1888, 2042), (30, 30)]
)
def test_independent_accuracy_has_scipys_wilson_interval(success_count, trial_count):
    expected = pytest.approx(
        tuple(binomtest(success_count, trial_count).proportion_ci(method="wilson"))
    )
    labels = (np.arange(trial_count) < success_count).astype(int)
    assert compute_wilson_interval(success_count / trial_count, trial_count) == expected
    for units in None, 7 * np.arange(trial_count):
        intervals = IntervalEstimator(labels, units).estimate_intervals(
            np.tile([0.2, 0.8], (trial_count, 1)), BINARY_SCORER
        )
        assert intervals["accuracy"] == expected


@pytest.mark.parametrize("row_count", [300, 3000])
def test_the_auc_has_delongs_standard_error(row_count):
    labels, outputs, _ = make_binary_outputs(row_count, share=0.2)
    scores = outputs[:, 1].round(1)
    concordance = (1 + np.sign(scores[labels == 1, None] - scores[labels == 0])) / 2
    delong_error = np.sqrt(
        sum(concordance.mean(k).var(ddof=1) / concordance.shape[1 - k] for k in (0, 1))
    )
    deltas = jackknife.jackknife_ranking(
        scores, labels == 1, ResamplingBatches(np.arange(row_count), False)
    )["roc_auc"]
    tolerance = 0.01 if row_count <= MAX_BATCHES else 0.06
    assert jackknife.compute_standard_error(deltas) == pytest.approx(delong_error, rel=tolerance)


def test_ranking_deltas_match_leave_one_out_scores():
    labels, outputs, _ = make_binary_outputs(40)
    scores, batches = outputs[:, 1].round(1), ResamplingBatches(np.arange(40), False)
    deltas = jackknife.jackknife_ranking(scores, labels == 1, batches)
    for metric, score in ("roc_auc", roc_auc_score), ("average_precision", average_precision_score):
        leave_one_out_scores = [
            score(np.delete(labels, row), np.delete(scores, row)) for row in range(40)
        ]
        assert deltas[metric][batches.batch_of_row] == pytest.approx(
            score(labels, scores) - np.array(leave_one_out_scores)
        )


@pytest.mark.parametrize(
    "name", ["Rare, tuned", "Five classes", "Groups", "Time", "Heteroscedastic", "Groups, values"]
)
def test_intervals_reach_nominal_coverage(name):
    """The bounds allow for the noise of few simulations. `benchmarks.coverage` runs them all."""
    results = coverage.simulate(coverage.SCENARIOS[name], 200, seed=0, truth_rows=200_000)
    coverages, width = np.array(list(results.values())).T
    assert coverages.min() >= 0.89
    assert coverages.mean() >= 0.925
    assert width.max() <= 1.3


def test_duplicated_rows_do_not_narrow_the_intervals():
    labels, outputs, _ = make_binary_outputs(400)
    row_indices = np.repeat(np.arange(400), 5)
    original = IntervalEstimator(labels, None).estimate_intervals(outputs, BINARY_SCORER)
    duplicated = IntervalEstimator(labels[row_indices], row_indices).estimate_intervals(
        outputs[row_indices], BINARY_SCORER
    )
    assert compute_widths(duplicated) == pytest.approx(compute_widths(original), rel=0.08)


def test_time_blocks_are_ordered_and_do_not_separate_ties():
    times = np.random.default_rng(0).integers(100, size=2000)
    blocks = ResamplingBatches(times, ordered=True).batch_of_row
    assert len(set(blocks)) == TIME_BLOCK_COUNT
    assert len(set(zip(times, blocks, strict=True))) == 100
    assert (np.diff(blocks[np.argsort(times)]) >= 0).all()


@pytest.mark.parametrize("copy_count", [1, 20])
def test_perfect_score_has_an_interval_of_positive_width(copy_count):
    units = np.repeat(np.arange(60), copy_count)
    labels = units % 2
    estimator, model = IntervalEstimator(labels, units), (np.eye(2)[labels], BINARY_SCORER)
    intervals = estimator.estimate_intervals(*model)
    differences = estimator.estimate_difference_intervals(model, model)
    for metric in *DECISION_METRICS, "roc_auc", "average_precision":
        assert 0.85 < intervals[metric][0] < 0.96
        assert intervals[metric][1] == 1
        assert differences[metric][0] < -0.02 < 0.02 < differences[metric][1]
    assert intervals["loss"] == intervals["brier"] == (None, None)
    values = units.astype(float)
    assert set(IntervalEstimator(values, units).estimate_intervals(values, Scorer()).values()) == {
        (None, None)
    }


def test_intervals_of_a_baseline_that_predicts_no_positives():
    labels = (np.arange(500) < 50).astype(int)
    intervals = IntervalEstimator(labels, None).estimate_intervals(
        np.tile([0.9, 0.1], (500, 1)), BINARY_SCORER
    )
    assert intervals["precision"] == (None, None)
    assert intervals["recall"] == pytest.approx((0, 0.05), abs=0.01)
    assert intervals["roc_auc"] == (0.5, 0.5)
    assert intervals["average_precision"] == pytest.approx(
        compute_wilson_interval(0.1, 500), abs=0.005
    )
    uniform_intervals = IntervalEstimator(labels, None).estimate_intervals(
        np.full((500, 2), 0.5), BINARY_SCORER
    )
    assert uniform_intervals["loss"] == pytest.approx((np.log(2), np.log(2)))


def test_intervals_do_not_depend_on_earlier_calls():
    labels, first, second = make_binary_outputs(1500)
    reused_estimator = IntervalEstimator(labels, None)
    reused_estimator.estimate_difference_intervals((second, BINARY_SCORER), (first, Scorer(1, 0.3)))
    assert reused_estimator.estimate_intervals(first, BINARY_SCORER) == IntervalEstimator(
        labels, None
    ).estimate_intervals(first, BINARY_SCORER)


@st.composite
def draw_edge_cases(draw):
    generator = np.random.default_rng(draw(st.integers(0, 1000)))
    row_count = draw(st.sampled_from([0, 1, 2, 3, 4, 5, 40, 300]))
    class_count = draw(st.sampled_from([0, 0, 2, 2, 2, 3, 3, 100]))
    label_count = draw(st.sampled_from([1, 2, class_count + 1, class_count + 2]))
    labels = generator.integers(label_count, size=row_count)
    if class_count:
        perfect = np.eye(class_count)[labels % class_count]
        typical = generator.dirichlet(np.ones(class_count), row_count)
        extremes = [np.roll(perfect, 1, axis=1), np.full_like(typical, 1 / class_count)]
    else:
        labels = perfect = labels.astype(float)
        typical = generator.normal(size=row_count)
        extremes = [labels + 1, typical * 1e100]
    output_variants = [
        typical,
        typical.astype(np.float32),
        perfect,
        typical[:1].repeat(row_count, 0),
        typical * np.nan,
    ]
    scorers = [
        Scorer(),
        BINARY_SCORER,
        *[Scorer(k, t) for k in (0, 1) for t in (0, 2) if class_count == 2],
    ]
    models = st.tuples(st.sampled_from(output_variants + extremes), st.sampled_from(scorers))
    few_units = generator.integers(4, size=row_count)
    imbalanced_units = np.maximum(np.arange(row_count), row_count // 2)
    units = draw(st.sampled_from([None, np.zeros(row_count, int), few_units, imbalanced_units]))
    return labels, units, units is not None and draw(st.booleans()), draw(models), draw(models)


@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(draw_edge_cases())
def test_every_interval_contains_its_score_and_respects_the_metric_bounds(case):
    labels, units, ordered, first, second = case
    estimator = IntervalEstimator(labels, units, ordered)
    intervals = estimator.estimate_intervals(*first)
    differences = estimator.estimate_difference_intervals(first, second)
    assert (
        tuple(intervals)
        == tuple(differences)
        == (REGRESSION_METRICS if first[0].ndim == 1 else CLASS_METRICS)
    )
    scores = [scorer.compute_scores(outputs, labels, "test") for outputs, scorer in (first, second)]
    for metric, (low, high) in intervals.items():
        first_score, second_score = (model_scores[f"test_{metric}"] for model_scores in scores)
        if (low, high) != (None, None):
            assert (
                get_metric_bounds(metric)[0]
                <= low
                <= first_score
                <= high
                <= get_metric_bounds(metric)[1]
            )
            assert np.isfinite([low, high]).all()
            is_exact = metric == "roc_auc" and (first[0] == first[0][0]).all()
            assert low < high or is_exact or metric in (*REGRESSION_METRICS, "brier")
        elif first_score is not None and metric in DECISION_METRICS:
            assert any("too little" in note for note in estimator.list_notes(None))
        if differences[metric] != (None, None):
            assert differences[metric][0] <= first_score - second_score <= differences[metric][1]
    assert all(note.endswith(".") for note in estimator.list_notes(first[1].positive))


ROW_INDICES = np.arange(1000)


@pytest.mark.parametrize(
    ("labels", "units", "ordered", "expected"),
    [
        (ROW_INDICES % 2, None, False, []),
        (ROW_INDICES[:50] / 2, None, False, ["only 50 test rows"]),
        (ROW_INDICES[:2] / 2, None, False, ["With 2 test rows, there is too little"]),
        (ROW_INDICES % 2, ROW_INDICES // 20, False, ["in 50 groups"]),
        (ROW_INDICES % 2, ROW_INDICES // 100, False, ["in 10 groups", "only 10 groups, the"]),
        (ROW_INDICES % 2, np.maximum(ROW_INDICES, 499), False, ["in 501 groups", "count as 4"]),
        (ROW_INDICES % 2, ROW_INDICES, True, ["12 blocks"]),
        (ROW_INDICES % 2, ROW_INDICES // 250, True, ["4 blocks", "only 4 blocks"]),
        (ROW_INDICES[:200] % 2, ROW_INDICES[:200], True, ["12 blocks", "only 200 test rows"]),
        (1 * (ROW_INDICES < 12), None, False, ["12 positive test rows"]),
        (0 * ROW_INDICES, None, False, ["0 positive test rows"]),
        (1 * (ROW_INDICES > 12), None, False, ["One class has fewer than 20"]),
        (
            1 * (ROW_INDICES < 60),
            ROW_INDICES // 20,
            False,
            ["in 50 groups", "fewer than 10 groups"],
        ),
    ],
)
def test_notes_report_the_resampling_unit_and_small_sample_sizes(labels, units, ordered, expected):
    notes = IntervalEstimator(labels, units, ordered).list_notes(
        None if labels.dtype == float else 1
    )
    assert len(notes) == len(expected)
    assert all(fragment in note for fragment, note in zip(expected, notes, strict=True))
