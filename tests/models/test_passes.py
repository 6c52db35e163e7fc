import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout_core import parallel
from heldout_core.compiled import jit_compile
from heldout_core.models.linear.passes import compute_loss_and_gradient


@settings(max_examples=80)
@given(
    row_count=st.sampled_from([1, 7, 512, 1100]),
    column_count=st.integers(0, 11),
    class_count=st.integers(2, 5),
    has_reference_class=st.booleans(),
    is_weighted=st.booleans(),
    is_float32=st.booleans(),
    scale=st.sampled_from([1e-3, 1, 300]),
    seed=st.integers(0, 1000),
)
def test_loss_and_gradient_match_autograd(
    row_count, column_count, class_count, has_reference_class, is_weighted, is_float32, scale, seed
):
    generator, logit_count = np.random.default_rng(seed), class_count - has_reference_class
    features = generator.normal(size=(column_count, row_count)).astype(
        np.float32 if is_float32 else float
    )
    active, requested = (np.flatnonzero(generator.random(column_count) < 0.7) for _ in range(2))
    parameters = generator.normal(size=(logit_count, 1 + len(active)))
    offsets = generator.normal(size=(logit_count, row_count))
    targets = generator.dirichlet(np.ones(class_count), row_count).T.copy()
    weights = generator.uniform(0.1, 3, row_count if is_weighted else 0)
    outputs = np.empty((logit_count, row_count)), np.empty((class_count, row_count))
    arguments = features, active, parameters, requested, targets, weights, scale * offsets
    loss, gradient = compute_loss_and_gradient(*arguments, outputs)

    all_parameters = torch.zeros(logit_count, 1 + column_count, dtype=torch.float64)
    all_parameters[:, np.append(0, active + 1)] = torch.tensor(parameters)
    design_matrix = torch.tensor(np.vstack([np.ones(row_count), features]))
    logits = all_parameters.requires_grad_() @ design_matrix + torch.tensor(scale * offsets)
    logits = torch.vstack([torch.zeros(class_count - logit_count, row_count), logits])
    losses = -(torch.tensor(targets) * logits.log_softmax(0)).sum(0)
    (expected := (losses * torch.tensor(weights if is_weighted else 1)).mean()).backward()
    tolerances = {"abs": 1e-5 if is_float32 else 1e-12, "rel": 1e-12}
    assert loss == pytest.approx(expected.item(), **tolerances)
    assert gradient == pytest.approx(
        all_parameters.grad[:, np.append(0, requested + 1)].numpy(), **tolerances
    )
    assert np.abs(outputs[1] - logits.softmax(0).detach().numpy()).max() < tolerances["abs"]


@pytest.mark.parametrize("length", [0, 1, 2, 5, 1000])
def test_parallel_map_returns_each_result_once_and_in_order(length, many_threads):
    assert parallel.parallel_map(lambda item: item, range(length), 100) == list(range(length))


def test_parallel_map_propagates_an_exception_from_another_thread(many_threads):
    with pytest.raises(ZeroDivisionError):
        parallel.parallel_map(lambda item: 1 / item, [1, 2, 0], 100)


def test_jit_compile_works_without_a_cache_directory():
    # Numba finds no cache directory for an evaluated function, as for one in a read-only directory.
    double_value = jit_compile(eval("lambda x: 2 * x"))
    assert double_value(21) == 42
    assert double_value.signatures
