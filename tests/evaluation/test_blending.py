import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import log_loss

from heldout_core.evaluation.blending import Blend, cross_fit_blend


def test_weights_of_independent_errors_are_inverse_variances():
    generator = np.random.default_rng(0)
    labels = generator.normal(size=20_000)
    outputs = labels + generator.normal(size=(2, 20_000)) * [[1], [2]]
    assert Blend.fit(outputs, labels, None).weights == pytest.approx([0.8, 0.2], abs=0.03)


def test_temperature_undoes_scaled_logits():
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(20_000, 3))
    labels = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    blend = Blend.fit(softmax(1.7 * logits, axis=1)[None], labels, None)
    assert blend.temperature == pytest.approx(1.7, abs=0.05)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_blend_is_no_worse_than_its_best_member(seed, member_count):
    generator = np.random.default_rng(seed)
    outputs = softmax(generator.normal(size=(member_count, 30, 3)), axis=2)
    labels, weights = np.arange(30) % 3, generator.integers(1, 4, 30)
    blend = Blend.fit(outputs, labels, weights.astype(float))
    losses = [log_loss(labels, member, sample_weight=weights) for member in outputs]
    assert (
        log_loss(labels, blend.combine_outputs(outputs), sample_weight=weights)
        <= min(losses) + 1e-6
    )
    repeated = Blend.fit(outputs.repeat(weights, axis=1), labels.repeat(weights), None)
    assert repeated.weights == pytest.approx(blend.weights)


def test_cross_fitted_outputs_ignore_their_own_labels():
    generator = np.random.default_rng(0)
    outputs, labels, folds = generator.normal(size=(8, 50)), np.zeros(50), np.arange(50) % 5
    changed_labels = np.where(folds == 0, 100 * outputs[3], labels)
    first, second = (
        cross_fit_blend(outputs, values, None, folds, False) for values in (labels, changed_labels)
    )
    assert np.array_equal(first[folds == 0], second[folds == 0])
    assert not np.allclose(first[folds == 1], second[folds == 1])
