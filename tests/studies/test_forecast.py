import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout_core.errors import InvalidInput
from heldout_core.studies.context import StudyContext
from heldout_core.studies.forecast.curve import CurveSampling
from heldout_core.studies.forecast.forecasting import compute_forecast
from heldout_core.studies.learning_curve import LearningCurve

SIZES = np.array([250, 500, 1000, 2000, 4000])
LOW_NOISE_SAMPLING = CurveSampling(unit_count=20_000, sample_count=10)
DEFAULT_SAMPLING = CurveSampling(unit_count=1000)


def make_rows(validation_scores, train_scores=None, sizes=SIZES, metric="loss"):
    if train_scores is None:
        train_scores = [0.8 * min(validation_scores)] * len(validation_scores)
    return [
        {
            "state": "fitted",
            "train_size": int(size),
            f"validation_{metric}": validation_score,
            f"train_{metric}": train_score,
        }
        for size, validation_score, train_score in zip(
            sizes, validation_scores, train_scores, strict=False
        )
    ]


def evaluate_power_law(sizes, floor=0.3, exponent=0.5):
    return floor + 0.2 * (np.asarray(sizes) / 4000) ** -exponent


def make_exact_rows(floor=0.3, exponent=0.5):
    return make_rows(evaluate_power_law(SIZES, floor, exponent), [floor] * len(SIZES))


def get_quantiles(point):
    return point.validation_loss_low, point.validation_loss, point.validation_loss_high


@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize(
    ("floor", "exponent"), [(0, 0.3), (0.1, 0.5), (0.3, 0.7), (0.3, 1), (5, 1)]
)
def test_forecast_recovers_exact_power_law(floor, exponent, is_linear):
    forecast = compute_forecast(
        make_exact_rows(floor, exponent), CurveSampling(20_000, 10, is_linear)
    )
    assert [point.train_size for point in forecast.points] == [8000, 16_000]
    for point in forecast.points:
        (low, median, high), expected = (
            get_quantiles(point),
            evaluate_power_law(point.train_size, floor, exponent),
        )
        assert median == pytest.approx(expected, rel=0.03)
        assert low < expected < high
    assert [(check.train_size, check.covered) for check in forecast.backtest] == [(4000, True)]
    assert forecast.widening == 1


def test_intervals_cover_noisy_power_laws():
    generator, covered = np.random.default_rng(0), []
    for _ in range(100):
        floor, exponent = generator.uniform(0.05, 1), generator.uniform(0.3, 1)
        noise = np.exp(0.02 * generator.normal(size=5) * np.sqrt(4000 / SIZES))
        forecast = compute_forecast(
            make_rows(evaluate_power_law(SIZES, floor, exponent) * noise, [floor] * 5),
            DEFAULT_SAMPLING,
        )
        covered += [
            point.validation_loss_low
            < evaluate_power_law(16_000, floor, exponent)
            < point.validation_loss_high
            for point in forecast.points[1:]
        ]
    assert len(covered) >= 90
    assert np.mean(covered) >= 0.9


def test_constant_curve_has_constant_forecast():
    forecast = compute_forecast(make_rows([0.5] * 5, [0.5] * 5), DEFAULT_SAMPLING)
    assert get_quantiles(forecast.points[-1]) == pytest.approx([0.5] * 3, rel=0.02)


def test_backtest_holds_out_largest_size_and_widens_interval_on_miss():
    perturbed_rows = make_exact_rows()
    perturbed_rows[-1]["validation_loss"] *= 0.85
    original, widened = (
        compute_forecast(make_exact_rows(), DEFAULT_SAMPLING),
        compute_forecast(perturbed_rows, DEFAULT_SAMPLING),
    )
    assert get_quantiles(widened.backtest[0]) == get_quantiles(original.backtest[0])
    assert not widened.backtest[0].covered
    assert widened.widening > 1


@pytest.mark.parametrize(
    ("losses", "reason"),
    [
        ([0.9], "it takes 3 sizes, and the curve has 1"),
        ([0.9, 0.7], "the curve has 2"),
        ([0.50, 0.52, 0.54, 0.56, 0.58], "worse at 4,000 rows than at 250"),
        ([0.9, 0.6, 0.4, 0.5, 0.7], "worse at 4,000 rows than at 1,000"),
        ([0.9, 0.6, 0.5, 1.5, 0.5], "worse at 2,000 rows than at 1,000"),
        ([0.9, 0.89, 0.88, 0.87, 0.2], "predict its largest badly"),
        ([0.9, 0.1, 0.0, 0.0, 0.0], "already perfect"),
    ],
)
def test_unusable_curve_is_declined_with_reason(losses, reason):
    forecast = compute_forecast(make_rows(losses), DEFAULT_SAMPLING, goal=-1)
    assert reason in forecast.declined
    assert forecast.text == f"There is no forecast: {forecast.declined}."
    assert (forecast.points, forecast.goal.state, forecast.goal.rows) == ([], "declined", None)


def test_narrow_size_range_is_declined():
    assert (
        "too close"
        in compute_forecast(
            make_rows([0.5, 0.49, 0.48], sizes=[90, 95, 100]), DEFAULT_SAMPLING
        ).declined
    )


def test_failed_fits_constant_models_and_sizes_before_peak_are_excluded():
    diverged = {"state": "diverged", "validation_loss": None, "train_loss": None}
    for change in diverged, {"train_roc_auc": 0.5}, {"train_r2": 1e-16}, {"validation_loss": 0.6}:
        rows = make_exact_rows()
        rows[0] |= change
        assert compute_forecast(rows, DEFAULT_SAMPLING).sizes == [500, 1000, 2000, 4000]
    rows[-1] |= diverged
    assert (
        compute_forecast(rows, DEFAULT_SAMPLING, goal=1).declined
        == "a fit at the largest size diverged"
    )


def test_goal_row_count_inverts_power_law():
    forecast = compute_forecast(
        make_exact_rows(), LOW_NOISE_SAMPLING, goal=evaluate_power_law(12_000)
    )
    assert forecast.goal.state == "likely"
    assert forecast.goal.rows == pytest.approx(12_000, rel=0.1)
    assert 4000 < forecast.goal.rows_low < 12_000 < forecast.goal.rows_high
    assert f"about {forecast.goal.rows:,} rows" in forecast.text


@pytest.mark.parametrize(
    ("goal", "state", "is_defined", "expected_text"),
    [
        (0.71, "reached", [False, True, False], "already met at 1,000 rows"),
        (0.35, "uncertain", [True, True, False], "may level off"),
        (0.28, "uncertain", [True, False, False], "probably lies beyond"),
        (0.0, "out_of_reach", [False, False, False], "out of reach"),
    ],
)
def test_goal_state_depends_on_distance_to_asymptote(goal, state, is_defined, expected_text):
    forecast = compute_forecast(make_exact_rows(), LOW_NOISE_SAMPLING, goal=goal)
    row_counts = forecast.goal.rows_low, forecast.goal.rows, forecast.goal.rows_high
    assert (forecast.goal.state, [count is not None for count in row_counts]) == (state, is_defined)
    assert expected_text in forecast.text


@pytest.mark.parametrize(
    ("metric", "score"), [("accuracy", lambda x: 1 - x), ("r2", lambda x: 1 - x), ("rmse", np.sqrt)]
)
def test_goal_uses_run_metric(metric, score):
    scores = make_rows(score(evaluate_power_law(SIZES) / 2), [score(0.15)] * 5, metric=metric)
    rows = [row | score_row for row, score_row in zip(make_exact_rows(), scores, strict=True)]
    goal = compute_forecast(
        rows, LOW_NOISE_SAMPLING, metric, score(evaluate_power_law(12_000) / 2)
    ).goal
    assert goal.rows == pytest.approx(12_000, rel=0.1)


LOSSES = st.floats(1e-30, 1e30) | st.floats(0.4, 0.6) | st.just(0.0)


@given(
    points=st.dictionaries(
        st.integers(2, 10**9), st.tuples(LOSSES, LOSSES), min_size=1, max_size=8
    ),
    is_decreasing=st.booleans(),
    sampling=st.builds(CurveSampling, st.integers(1, 10**6), st.integers(1, 1000), st.booleans()),
    goal=LOSSES,
)
def test_forecast_is_finite_ordered_and_scale_invariant(points, is_decreasing, sampling, goal):
    values = np.array(
        sorted(points.values(), reverse=True) if is_decreasing else [*points.values()]
    ).T
    forecast, scaled = (
        compute_forecast(make_rows(*(scale * values), sorted(points)), sampling, goal=scale * goal)
        for scale in (1, 1024)
    )
    json.dumps(forecast.model_dump(), allow_nan=False)
    assert bool(forecast.declined) != bool(forecast.points)
    for point, scaled_point in zip(forecast.points, scaled.points, strict=True):
        assert 0 < get_quantiles(point)[0] <= get_quantiles(point)[1] <= get_quantiles(point)[2]
        assert np.divide(get_quantiles(scaled_point), 1024) == pytest.approx(
            get_quantiles(point), rel=1e-3
        )
    row_counts = [forecast.goal.rows_low, forecast.goal.rows, forecast.goal.rows_high]
    assert [*filter(None, row_counts)] == sorted(filter(None, row_counts))


def make_context(row_count, metric="loss"):
    sizes = {
        "train_row_count": row_count,
        "max_fold_count": row_count,
        "validation_row_count": 100,
        "column_count": 3,
    }
    return StudyContext(run_id="r", seed=0, mode="fast", metric=metric, classes=["a", "b"], **sizes)


def test_default_sizes_are_fractions_of_train_size():
    assert LearningCurve().resolve_defaults(make_context(8000)).sizes == [
        500,
        1000,
        2000,
        4000,
        "all",
    ]
    assert LearningCurve().resolve_defaults(make_context(100)).sizes == [
        12,
        25,
        35,
        50,
        63,
        80,
        "all",
    ]


@pytest.mark.parametrize(("metric", "goal"), [("accuracy", 95), ("loss", -0.1)])
def test_goal_outside_metric_bounds_is_rejected(metric, goal):
    with pytest.raises(InvalidInput, match=f"{metric}, is never"):
        LearningCurve(goal=goal).resolve_defaults(make_context(100, metric))
