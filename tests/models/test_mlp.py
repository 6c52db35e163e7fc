from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from sklearn.metrics import log_loss
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, OneCycleLR

from heldout_core.models.base import (
    CheckpointStore,
    Examples,
    ProblemSize,
    TrainingContext,
    TrainingJob,
)
from heldout_core.models.mlp import trainer
from heldout_core.models.mlp.cost import MlpCost
from heldout_core.models.mlp.dropout import DropoutMasks
from heldout_core.models.mlp.inference import FREQUENCY, PHASE
from heldout_core.models.mlp.model import MlpModel
from heldout_core.models.mlp.parameters import SCALE, InputColumns, initialize_parameters
from heldout_core.models.mlp.products import multiply_batched
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.mlp.torch_modules import build_sequential
from heldout_core.models.mlp.trainer import train_stack
from heldout_core.models.networks import checkpointer
from tests.models.emulated_graph import emulate_cuda_graphs


@pytest.fixture(params=["cpu", "emulated graph", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "emulated graph":
        monkeypatch.setattr(trainer, "GRAPH_DEVICES", ["cpu"])
        emulate_cuda_graphs(monkeypatch)
        return "cpu"
    return request.param


def make_examples(row_count, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(row_count, 5))
    return Examples(x, (x[:, :3] + generator.normal(size=(row_count, 3))).argmax(axis=1))


# 65 rows in batches of 16 leave a last batch of one row.
TRAIN_SET, EVAL_SET = make_examples(65), make_examples(80, seed=1)


TABULAR_SETTINGS = {
    "activation": "silu",
    "input_clip": 3,
    "periodic_features": 2,
    "input_scale_rate": 5,
    "input_scale_l1": 0.01,
    "beta2": 0.95,
    "schedule": "one_cycle",
    "updates_per_epoch": 5,
    "weight_decay": 0.1,
}


def make_job(seed=3, train=TRAIN_SET, **settings):
    defaults = {
        "hidden": [7, 6],
        "batch_size": 16,
        "epochs": 4,
        "patience": None,
        "learning_rate": 0.03,
    }
    return TrainingJob(MlpSpec(**defaults | settings), seed, train, EVAL_SET)


def train_jobs(*jobs, device="cpu", class_count=3):
    results = dict(train_stack(jobs, TrainingContext(class_count, device), torch.float64))
    return [results[index] for index in range(len(jobs))]


def draw_dropout_masks(job, update_count):
    """Return each update's factors (batch, width) by hidden layer."""
    dropout = DropoutMasks([job], job.model.batch_size, torch.empty(0, dtype=torch.float64))
    return [
        [mask[0].T for mask in dropout.build_masks(offsets)]
        or [torch.ones(1, 1)] * len(job.model.hidden)
        for offsets in dropout.compute_offsets(range(update_count))
    ]


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_are_independent_between_units_updates_and_seeds(rate):
    def draw_factors(seed):
        masks = draw_dropout_masks(make_job(seed, hidden=[8], batch_size=4, dropout=rate), 2000)
        return np.array([mask.flatten().numpy() for [mask] in masks])

    factors = draw_factors(1)
    assert set(np.unique(factors)) == {0, 1 / (1 - rate)}
    assert (factors == 0).mean(axis=0) == pytest.approx(rate, abs=0.045)
    correlations = np.corrcoef(np.hstack([factors[1:], factors[:-1], draw_factors(2)[1:]]).T)
    # The standard error of each correlation is 1 / √2000 = 0.022.
    assert np.abs(correlations - np.eye(96)).max() < 0.11


def compute_logits(model, parameters, columns, activations, masks):
    if model.input_clip:
        activations = activations / (1 + (activations / model.input_clip) ** 2).sqrt()
    if model.periodic_features:
        angles = activations[:, columns.numbers, None] * parameters[FREQUENCY] + parameters[PHASE]
        activations = torch.cat([activations, angles.sin().flatten(1)], 1)
    activations = activations * parameters.get(SCALE, 1)
    for layer in range(len(model.hidden) + 1):
        if layer:
            activations = getattr(nn.functional, model.activation)(activations) * masks[layer - 1]
        weight, bias = parameters[f"{2 * layer}.weight"], parameters[f"{2 * layer}.bias"]
        activations = nn.functional.linear(activations, weight, bias)
    return activations


def train_with_torch(job, class_count=3):
    """Train `job` with torch.nn, autograd and torch.optim. Return the parameters and losses."""
    model, budget = job.model, job.model.get_update_budget(65)
    weight_generator, batch_generator = np.random.default_rng(job.seed).spawn(2)
    x, y = torch.tensor(job.train.features), torch.tensor(job.train.labels)
    is_number = [model.periodic_features and len(column.unique()) > 2 for column in x.T]
    columns = InputColumns(x.shape[1], np.flatnonzero(is_number))
    initial_parameters = initialize_parameters(model, columns, class_count, weight_generator)
    parameters = {
        name: nn.Parameter(torch.tensor(array)) for name, array in initial_parameters.items()
    }
    penalized_suffixes = ("weight", "bias") if model.decay_biases else "weight"
    penalized = [p for name, p in parameters.items() if name.endswith(penalized_suffixes)]
    groups = [
        {
            "params": [parameter],
            "lr": model.learning_rate * (model.input_scale_rate if name == SCALE else 1),
            "weight_decay": model.weight_decay * name.endswith(penalized_suffixes),
        }
        for name, parameter in parameters.items()
    ]
    optimizer_classes = {
        "sgd": torch.optim.SGD,
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
    }
    momentum = {"betas": (0.9, model.beta2)}
    if model.optimizer == "sgd":
        momentum = {"momentum": model.momentum or 0}
    optimizer = optimizer_classes[model.optimizer](
        groups, model.learning_rate, weight_decay=0, **momentum
    )
    schedule = {
        "constant": lambda: ConstantLR(optimizer, 1),
        "cosine": lambda: CosineAnnealingLR(optimizer, budget),
        "one_cycle": lambda: OneCycleLR(
            optimizer, [group["lr"] for group in groups], budget, cycle_momentum=False
        ),
    }[model.schedule]()
    weight = None if job.class_weights is None else torch.tensor(job.class_weights)
    row_weights = torch.tensor(np.ones(65) if job.train.weights is None else job.train.weights)
    passes = [torch.tensor(batch_generator.permutation(65)) for _ in range(2 * budget)]
    if model.updates_per_epoch:
        passes = [torch.cat(passes)]
    batches = [batch for rows in passes for batch in rows.split(model.batch_size)]
    losses = []
    for row_indices, masks in zip(batches, draw_dropout_masks(job, budget), strict=False):
        masks = [mask[: len(row_indices)] for mask in masks]
        logits = compute_logits(model, parameters, columns, x[row_indices], masks)
        targets, batch_weights = y[row_indices], row_weights[row_indices]
        if class_count:
            losses += cross_entropy(logits, targets, reduction="none").tolist()
            row_losses = cross_entropy(
                logits, targets, weight, reduction="none", label_smoothing=model.label_smoothing
            )
        else:
            losses += mse_loss(logits[:, 0], targets, reduction="none").tolist()
            row_losses = mse_loss(logits[:, 0], targets, reduction="none") / 2
        total_weight = (batch_weights * (1 if weight is None else weight[targets])).sum()
        loss = row_losses @ batch_weights / total_weight
        loss = loss + sum(
            model.l1 * p.abs().sum() + model.l2 / 2 * p.square().sum() for p in penalized
        )
        if model.input_scale_l1:
            loss = loss + model.input_scale_l1 * parameters[SCALE].abs().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if model.max_norm:
            with torch.no_grad():
                norm = nn.utils.get_total_norm(penalized)
                for parameter in penalized:
                    parameter *= min(1, model.max_norm / norm)
    arrays = {name: parameter.detach().numpy() for name, parameter in parameters.items()}
    arrays["0.weight"] *= arrays.pop(SCALE, 1)
    return arrays, losses


def assert_arrays_close(arrays, expected):
    for name, array in expected.items():
        assert arrays[name] == pytest.approx(array, abs=1e-10), name


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_decay": 0.3},
        {"weight_decay": 0.3, "decay_biases": True},
        {"optimizer": "adam", "l2": 0.1},
        {"optimizer": "sgd", "weight_decay": 0.2},
        {"optimizer": "sgd", "momentum": 0.9, "l1": 0.01, "l2": 0.02, "decay_biases": True},
        {"activation": "sigmoid", "init_std": 0.5},
        {"activation": "tanh", "hidden": [4, 9, 5], "label_smoothing": 0.2},
        {"hidden": []},
        {"schedule": "cosine", "weight_decay": 0.3},
        {"schedule": "one_cycle", "optimizer": "sgd", "momentum": 0.5, "updates": 23},
        {"max_norm": 1.5},
        {"max_norm": 1.5, "decay_biases": True},
        {"dropout": 0.25},
        {"dropout": 0.5, "activation": "sigmoid"},
        {"dropout": 0.25, "activation": "silu"},
        {"beta2": 0.9, "input_clip": 0.5},
        {"periodic_features": 3, "hidden": [], "max_norm": 1.5},
        {"input_scale_rate": 4, "optimizer": "sgd", "momentum": 0.5, "l2": 0.1},
        {"updates_per_epoch": 5},
        TABULAR_SETTINGS,
    ],
    ids=str,
)
def test_matches_torch_step_for_step(settings, device):
    [result] = train_jobs(make_job(**settings), device=device)
    arrays, losses = train_with_torch(make_job(**settings))
    assert_arrays_close(result.model.save(), arrays)
    epoch_row_count = 80 if "updates_per_epoch" in settings else 65
    second_epoch_losses = losses[epoch_row_count : 2 * epoch_row_count]
    assert result.history[1]["running_loss"] == pytest.approx(np.mean(second_epoch_losses))
    assert result.statistics["updates_run"] == settings.get("updates", 20)


def test_class_weights_match_torch_in_a_stack_with_an_unweighted_member(device):
    weighted = replace(make_job(), class_weights=np.array([1, 7, 0.3]))
    for member, result in zip(
        [weighted, make_job()], train_jobs(weighted, make_job(), device=device), strict=True
    ):
        assert_arrays_close(result.model.save(), train_with_torch(member)[0])


@pytest.mark.parametrize("class_weights", [None, np.array([1, 7, 0.3])], ids=["rows", "classes"])
def test_row_weights_match_torch_and_weight_the_eval_loss(class_weights, device):
    generator = np.random.default_rng(0)
    train, eval_set = (
        replace(examples, weights=generator.exponential(size=len(examples.labels)))
        for examples in (TRAIN_SET, EVAL_SET)
    )
    job = replace(make_job(train=train), eval_set=eval_set, class_weights=class_weights)
    result, unweighted = train_jobs(job, make_job(), device=device)
    assert_arrays_close(result.model.save(), train_with_torch(job)[0])
    assert_arrays_close(unweighted.model.save(), train_with_torch(make_job())[0])
    weights = eval_set.weights * (1 if class_weights is None else class_weights[eval_set.labels])
    probabilities = result.model.predict(eval_set.features)
    expected = log_loss(eval_set.labels, probabilities, sample_weight=weights)
    assert result.history[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_regression_matches_torch_step_for_step(device):
    train, eval_set = (
        Examples(examples.features, np.sin(examples.features[:, 0]))
        for examples in (TRAIN_SET, EVAL_SET)
    )
    member = replace(make_job(train=train, weight_decay=0.1), eval_set=eval_set)
    [result] = train_jobs(member, device=device, class_count=0)
    arrays, losses = train_with_torch(member, class_count=0)
    assert_arrays_close(result.model.save(), arrays)
    assert result.history[1]["running_loss"] == pytest.approx(np.mean(losses[65:130]))
    errors = result.model.predict(eval_set.features) - eval_set.labels
    assert result.history[-1]["eval_loss"] == pytest.approx(np.mean(errors**2), rel=1e-5)


@pytest.mark.parametrize("budget", [{"epochs": 40}, {"updates": 200}])
def test_frozen_iteration_count_reproduces_the_weights_without_an_eval_set(budget):
    member = make_job(patience=3, schedule="one_cycle", **budget)
    [result] = train_jobs(member)
    frozen = replace(
        member, model=member.model.freeze_iteration_count(result.statistics), eval_set=None
    )
    assert result.statistics["best_epoch"] < result.statistics["epochs_run"]
    assert_arrays_close(train_jobs(frozen)[0].model.save(), result.model.save())


def test_an_l2_penalty_is_weight_decay_under_sgd_and_not_under_adam():
    def compute_distance(optimizer):
        penalty, decay = (
            train_jobs(make_job(optimizer=optimizer, **{name: 0.2}))[0]
            for name in ("l2", "weight_decay")
        )
        return np.abs(penalty.model.save()["0.weight"] - decay.model.save()["0.weight"]).max()

    assert compute_distance("sgd") < 1e-12
    assert compute_distance("adam") > 0.05


def test_member_weights_do_not_depend_on_the_other_members(device):
    jobs = [
        make_job(epochs=1, l1=0.01),
        make_job(seed=4, dropout=0.3, weight_decay=0.1),
        make_job(seed=5, train=make_examples(71, seed=2), learning_rate=0.1, max_norm=2, epochs=6),
        make_job(label_smoothing=0.1, l2=0.1, decay_biases=True, patience=1, min_delta=1),
    ]
    for member, stacked in zip(jobs, train_jobs(*jobs, device=device), strict=True):
        [separate] = train_jobs(member, device=device)
        assert_arrays_close(stacked.model.save(), separate.model.save())
        assert stacked.history == [pytest.approx(epoch) for epoch in separate.history]


def make_fold_job(seed, row_count, column_kinds, **settings):
    """`column_kinds` has `n` for each number column and `i` for each indicator."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(row_count + 9 * seed, len(column_kinds)))
    labels = np.digitize(x[:, 0], [-0.5, 0.5])
    x = np.where([kind == "i" for kind in column_kinds], x > 0, x)
    train, eval_set = (
        Examples(x[rows], labels[rows]) for rows in (slice(row_count), slice(row_count, None))
    )
    return replace(make_job(seed, train, **TABULAR_SETTINGS | settings), eval_set=eval_set)


def test_folds_with_different_rows_and_columns_train_in_one_stack_as_they_do_alone(device):
    jobs = [
        make_fold_job(1, 65, "nniin", l1=0.01),
        make_fold_job(2, 200, "nniiin", dropout=0.2, patience=1, min_delta=1),
        make_fold_job(3, 9, "nii", max_norm=2),
        replace(make_fold_job(4, 40, "iiii"), eval_set=None),
    ]
    sizes = [ProblemSize(*job.train.features.shape, 3) for job in jobs]
    costs = [MlpCost(job.model, size) for job, size in zip(jobs, sizes, strict=True)]
    assert len({cost.get_batching_key() for cost in costs}) == 1
    for job, stacked in zip(jobs, train_jobs(*jobs, device=device), strict=True):
        [separate] = train_jobs(job, device=device)
        assert stacked.model.save().keys() == separate.model.save().keys()
        assert_arrays_close(stacked.model.save(), separate.model.save())
        assert stacked.history == [pytest.approx(epoch) for epoch in separate.history]


def test_indicators_get_no_periodic_features(device):
    job = make_fold_job(1, 65, "niinn")
    [result] = train_jobs(job, device=device)
    assert result.model.parameters["0.weight"].shape == (7, 5 + 3 * 2)
    assert_arrays_close(result.model.save(), train_with_torch(job)[0])


def test_saved_tabular_network_predicts_as_in_training_and_as_torch_modules():
    job = make_fold_job(5, 65, "niinn")
    [(_, result)] = train_stack([job], TrainingContext(3))
    model = MlpModel.load(job.model, result.model.save(), 3)
    probabilities = model.predict(job.eval_set.features)
    loss = log_loss(job.eval_set.labels, probabilities)
    assert loss == pytest.approx(result.history[-1]["eval_loss"], abs=1e-5)
    extreme_features = np.vstack([job.eval_set.features, [1e30, 0, 1, -1e30, 0]])
    logits = build_sequential(job.model, model.parameters)(torch.tensor(extreme_features).float())
    expected = logits.softmax(1).detach().numpy()
    assert model.predict(extreme_features) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "ends_early"),
    [
        ({"patience": 3, "epochs": 60}, True),
        ({"patience": 100, "epochs": 60}, False),
        ({"patience": 100, "updates": 298}, False),
    ],
)
def test_early_stopping_restores_the_best_weights_for_every_stop_reason(settings, ends_early):
    member = make_job(**settings)
    [result] = train_jobs(member)
    losses = [epoch["eval_loss"] for epoch in result.history]
    assert result.statistics["best_epoch"] == np.argmin(losses) + 1 < len(losses)
    assert len(losses) == (result.statistics["best_epoch"] + 3 if ends_early else 60)
    probabilities = result.model.predict(EVAL_SET.features)
    assert log_loss(EVAL_SET.labels, probabilities) == pytest.approx(min(losses), abs=1e-6)


def test_without_patience_the_last_weights_are_kept():
    member = make_job(epochs=60)
    [result] = train_jobs(member)
    probabilities = result.model.predict(EVAL_SET.features)
    true_probabilities = probabilities[np.arange(80), EVAL_SET.labels]
    assert -np.log(true_probabilities).mean() == pytest.approx(
        result.history[-1]["eval_loss"], abs=1e-5
    )


def test_diverging_member_keeps_its_best_weights_and_does_not_affect_the_others():
    # Each step multiplies the weights by -99, so the loss overflows after some finite epochs.
    diverging_job = make_job(
        optimizer="sgd", learning_rate=1, weight_decay=100, epochs=50, patience=50
    )
    stable_job = make_job(optimizer="sgd", epochs=50)
    diverged, stable = train_jobs(diverging_job, stable_job)
    assert diverged.diverged
    assert diverged.statistics["best_epoch"] == 1 < diverged.statistics["epochs_run"] < 50
    assert all(np.isfinite(array).all() for array in diverged.model.save().values())
    assert not stable.diverged
    assert_arrays_close(stable.model.save(), train_jobs(stable_job)[0].model.save())


def test_initial_weights_have_the_specified_standard_deviation():
    def initialize_weights(**settings):
        model, columns = MlpSpec(hidden=[], **settings), InputColumns(400, np.arange(0))
        return initialize_parameters(model, columns, 300, np.random.default_rng(0))

    default = initialize_weights()
    normal = initialize_weights(init_std=0.01)
    reference = nn.Linear(400, 300).weight.std().item()
    assert default["0.weight"].std() == pytest.approx(reference, rel=0.02)
    assert normal["0.weight"].std() == pytest.approx(0.01, rel=0.02)
    assert not normal["0.bias"].any()
    he_std = nn.init.kaiming_uniform_(torch.empty(300, 400)).std().item()
    assert initialize_weights(init_gain=6**0.5)["0.weight"].std() == pytest.approx(he_std, rel=0.02)


def test_large_products_match_double_precision():
    left, right = torch.randn(2, 200, 300), torch.randn(2, 150, 300).mT
    expected = (left.double() @ right.double()).numpy()
    assert multiply_batched(left, right).numpy() == pytest.approx(expected, abs=1e-3)


class InMemoryCheckpointStore(CheckpointStore, dict):
    def load(self, name):
        return safetensors.numpy.load(self[name]) if name in self else None

    def save(self, name, arrays):
        self[name] = safetensors.numpy.save(arrays)


@pytest.mark.parametrize("settings", [{}, TABULAR_SETTINGS | {"schedule": "constant"}], ids=str)
def test_stack_resumed_from_a_checkpoint_matches_uninterrupted_training(
    monkeypatch, settings, device
):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_INTERVAL_SECONDS", -1)
    jobs = [
        make_job(1, epochs=2, **settings),
        make_job(2, epochs=9, dropout=0.3, checkpoints=True, **settings),
        make_job(3, epochs=9, patience=9, **settings),
    ]
    epochs, checkpoint_store = [], InMemoryCheckpointStore()

    def crash_once(_job, scores):
        epochs.append(scores["epoch"])
        if epochs.count(6) == 1:
            raise MemoryError

    training_context = TrainingContext(
        3, device, on_epoch=crash_once, checkpoint_store=checkpoint_store
    )
    with pytest.raises(MemoryError):
        list(train_stack(jobs, training_context))
    epoch_count, resumed = len(epochs), dict(train_stack(jobs, training_context))
    assert epochs[epoch_count:] == [6, 6, 7, 7, 8, 8, 9, 9]
    for index, uninterrupted in train_stack(jobs, TrainingContext(3, device)):
        assert resumed[index].history == uninterrupted.history
        assert resumed[index].statistics == uninterrupted.statistics
        np.testing.assert_equal(resumed[index].model.save(), uninterrupted.model.save())


def test_checkpoints_are_the_weights_after_each_epoch():
    member = make_job(checkpoints=True)
    epochs = [model.save() for model in train_jobs(member)[0].model.iterate_epoch_models()]
    assert len(epochs) == 4
    assert_arrays_close(epochs[1], train_jobs(make_job(epochs=2))[0].model.save())
