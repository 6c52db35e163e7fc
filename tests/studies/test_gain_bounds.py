"""No gain or forecast implies a loss below zero."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout_core.studies.diagnosis.gains import Variant, compute_gains
from heldout_core.studies.diagnosis.objective import HeldOutScores, Objective
from heldout_core.studies.forecast.curve import CurveSampling
from heldout_core.studies.forecast.forecasting import compute_forecast

SEEDS = st.integers(0, 2**32 - 1)
SCALES = st.sampled_from([1e-140, 1, 1e140])
REMEDIES = ["none", "fewer_rows", "fewer_rows", "more_capacity", "more_capacity", "other_family"]


@settings(max_examples=500)
@given(SEEDS, SCALES, st.integers(1, 60), st.floats(0, 6))
def test_gain_never_exceeds_the_diagnosed_loss(seed, scale, unit_count, tail_sigma):
    generator = np.random.default_rng(seed)
    levels = generator.choice([0, 1e-30, 0.1, 1, 1, 3, 100], size=(len(REMEDIES), 1))
    all_losses = scale * levels * generator.lognormal(0, tail_sigma, (len(REMEDIES), 60))
    predictions = SimpleNamespace(indices=np.arange(60))
    base, *others = (
        HeldOutScores(predictions, losses, {"validation_loss": float(losses.mean())})
        for losses in all_losses
    )
    variants = [
        Variant(remedy, remedy, "high_bias", {}, held_out, base)
        for remedy, held_out in zip(REMEDIES[1:], others, strict=True)
    ]
    inputs = SimpleNamespace(
        rows=SimpleNamespace(
            get_weights=lambda indices: None, get_units=lambda indices: indices % unit_count
        )
    )
    for gain in compute_gains(base, variants, Objective("loss", inputs)):
        assert gain.low <= gain.mean <= gain.high <= base.scores["validation_loss"]
        assert np.isfinite([gain.mean, gain.high]).all()


@given(SEEDS, SCALES, st.floats(0, 3))
def test_forecast_loss_is_positive(seed, scale, exponent):
    sizes = np.array([50, 100, 200, 400, 800])
    losses = scale * sizes**-exponent * np.random.default_rng(seed).lognormal(0, 0.1, 5)
    rows = [
        {"state": "fitted", "train_size": int(size), "validation_loss": loss, "train_loss": 0}
        for size, loss in zip(sizes, losses, strict=True)
    ]
    result = compute_forecast(rows, CurveSampling(unit_count=200))
    for point in *result.points, *result.backtest:
        assert 0 < point.validation_loss_low <= point.validation_loss <= point.validation_loss_high
