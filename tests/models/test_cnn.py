from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import log_loss
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.lr_scheduler import OneCycleLR

from heldout_core.arrays import strip_prefix
from heldout_core.models.base import Examples, ProblemSize, TrainingContext, TrainingJob
from heldout_core.models.cnn.architecture import Architecture
from heldout_core.models.cnn.augmentation import augment_images
from heldout_core.models.cnn.cost import CnnCost
from heldout_core.models.cnn.network import ConvolutionalNetwork
from heldout_core.models.cnn.optimizer import Optimizer
from heldout_core.models.cnn.spec import CnnSpec
from heldout_core.models.cnn.trainer import train_network
from heldout_core.models.networks import checkpointer
from tests.models.test_mlp import InMemoryCheckpointStore

AUGMENTATION = {"flip": True, "shift": 1, "rotation": 10, "color_jitter": 0.2}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def make_examples(row_count, seed=0, shape=(8, 8, 1)):
    """Noise with a bright band, which is at the top, in the middle or at the bottom by class."""
    generator = np.random.default_rng(seed)
    images = generator.integers(128, size=(row_count, *shape), dtype=np.uint8)
    labels = generator.integers(3, size=row_count)
    images[np.arange(row_count), labels * (shape[0] - 1) // 2] += 100
    return Examples(images, labels)


TRAIN_SET, EVAL_SET = make_examples(48), make_examples(40, seed=1)


def make_job(train=TRAIN_SET, eval_set=EVAL_SET, **settings):
    defaults = {"channels": [4, 6], "batch_size": 16, "epochs": 4, "learning_rate": 0.02}
    return TrainingJob(CnnSpec(**defaults | settings), 3, train, eval_set)


def build_network(job, class_count=3):
    architecture = Architecture.build(job.model, job.train.features.shape[1:])
    network = ConvolutionalNetwork(architecture, class_count, momentum=1)
    network.initialize(job.train.features, np.random.default_rng(job.seed))
    return network


def train_with_torch(job, class_count):
    """Full-batch training with torch's own losses, AdamW and scheduler."""
    spec, network = job.model, build_network(job, class_count)
    groups = [
        {"params": [p for p in network.parameters() if p.ndim > 1]},
        {"params": [p for p in network.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=spec.weight_decay)
    scheduler = OneCycleLR(optimizer, spec.learning_rate, spec.epochs, cycle_momentum=False)
    labels = torch.tensor(job.train.labels)
    weights = torch.tensor(job.train.weights)
    if job.class_weights is not None:
        weights = weights * torch.tensor(job.class_weights)[labels]
    for _ in range(spec.epochs):
        outputs = network(torch.tensor(job.train.features))
        if class_count:
            smoothing = spec.label_smoothing
            losses = cross_entropy(outputs, labels, reduction="none", label_smoothing=smoothing)
        else:
            losses = mse_loss(outputs[:, 0], labels.float(), reduction="none") / 2
        optimizer.zero_grad()
        (losses * weights / weights.sum()).sum().backward()
        optimizer.step()
        scheduler.step()
    return network.state_dict()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("class_count", [3, 0])
def test_weighted_training_matches_torch(class_count, device):
    train = replace(TRAIN_SET, weights=np.linspace(0.1, 1.9, 48))
    job = make_job(train, None, optimizer="adamw", batch_size=48, epochs=8, learning_rate=0.01)
    if class_count:
        spec = job.model.model_copy(update={"label_smoothing": 0.2})
        job = replace(job, model=spec, class_weights=np.array([1, 3, 0.5]))
    result = train_network(job, TrainingContext(class_count, device), torch.float32)
    parameters = strip_prefix("cnn", result.model.save())
    for name, expected in train_with_torch(job, class_count).items():
        np.testing.assert_allclose(parameters[name], expected, atol=1e-4, rtol=1e-3, err_msg=name)


def test_muon_matches_torch():
    job = make_job(channels=[2, 24])
    network = build_network(job)
    optimizer, weights = Optimizer(network, job.model, torch.bfloat16), network.list_weights()[1:-1]
    initial_matrices = [weight.detach().flatten(1).clone() for weight in weights]
    matrices = [nn.Parameter(matrix.clone()) for matrix in initial_matrices]
    reference = torch.optim.Muon(matrices, 0.02, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for weight, matrix in zip(weights, matrices, strict=True):
            weight.grad = torch.randn(weight.shape, generator=generator)
            matrix.grad = weight.grad.flatten(1).clone()
        optimizer.step(torch.tensor(1.0))
        reference.step()
    for weight, matrix, initial in zip(weights, matrices, initial_matrices, strict=True):
        assert (weight.flatten(1) - matrix).norm() < 0.05 * (matrix - initial).norm()


@pytest.mark.parametrize("seed", range(10))
def test_numpy_prediction_and_parameter_count_match_torch_for_any_shape(seed):
    generator = np.random.default_rng(seed)
    shape = (*generator.integers(1, 45, 2).tolist(), 1 + 2 * (seed % 2))
    examples = make_examples(5, seed, shape)
    channels = generator.integers(1, 6, generator.integers(1, 5)).tolist()
    stride = min(seed % 4, *shape[:2]) or None
    job = make_job(examples, examples, channels=channels, depth=1 + seed % 3, stride=stride)
    result = train_network(job, TrainingContext(3), torch.float32)
    network, parameters = build_network(job).eval(), strip_prefix("cnn", result.model.save())
    network.load_state_dict({name: torch.tensor(array) for name, array in parameters.items()})
    expected = softmax(network(torch.tensor(examples.features)).detach().numpy(), axis=1)
    np.testing.assert_allclose(result.model.predict(examples.features), expected, atol=1e-4)
    cost = CnnCost(job.model, ProblemSize(5, 0, 3, image_shape=shape))
    assert cost.count_parameters() == sum(tensor.numel() for tensor in network.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_augmented_network_learns_and_reports_the_scores_of_its_predictions(device):
    eval_set = replace(EVAL_SET, weights=np.linspace(0.1, 1.9, 40))
    job = make_job(eval_set=eval_set, epochs=12, **AUGMENTATION)
    result = train_network(job, TrainingContext(3, device))
    probabilities = result.model.predict(eval_set.features)
    assert np.mean(probabilities.argmax(axis=1) == eval_set.labels) > 0.9
    expected_loss = log_loss(eval_set.labels, probabilities, sample_weight=eval_set.weights)
    assert result.history[-1]["eval_loss"] == pytest.approx(expected_loss, abs=0.01)
    train_probabilities = result.model.predict(TRAIN_SET.features)
    np.testing.assert_allclose(result.train_outputs, train_probabilities, atol=0.03)
    np.testing.assert_allclose(result.model.predict(eval_set.features[:, :, ::-1]), probabilities)
    assert result.statistics["device"] == device


@pytest.mark.parametrize("device", DEVICES)
def test_early_stopping_restores_the_best_epoch(device):
    wrong_labels = replace(EVAL_SET, labels=(EVAL_SET.labels + 1) % 3)
    job = make_job(eval_set=wrong_labels, epochs=20, patience=2, checkpoints=True)
    result = train_network(job, TrainingContext(3, device), torch.float32)
    best_epoch = 1 + np.argmin([row["eval_loss"] for row in result.history])
    assert result.statistics["epochs_run"] == best_epoch + 2 < 20
    best_model = list(result.model.iterate_epoch_models())[best_epoch - 1]
    np.testing.assert_equal(result.model.parameters, best_model.parameters)
    train_probabilities = best_model.predict(TRAIN_SET.features)
    np.testing.assert_allclose(result.train_outputs, train_probabilities, atol=1e-4)
    frozen_job = replace(job, model=job.model.freeze_iteration_count(result.statistics))
    refit = train_network(frozen_job, TrainingContext(3, device), torch.float32)
    np.testing.assert_equal(refit.model.parameters, best_model.parameters)


@pytest.mark.parametrize("device", DEVICES)
def test_cancelled_training_resumes_from_its_checkpoint_with_equal_results(monkeypatch, device):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_INTERVAL_SECONDS", -1)
    job, epochs = make_job(updates=11, **AUGMENTATION), []

    def cancel_after_two_epochs():
        if len(epochs) == 2:
            raise InterruptedError

    training_context = TrainingContext(
        3,
        device,
        on_epoch=lambda _job, scores: epochs.append(scores["epoch"]),
        checkpoint_store=InMemoryCheckpointStore(),
    )
    with pytest.raises(InterruptedError):
        train_network(job, replace(training_context, raise_if_cancelled=cancel_after_two_epochs))
    resumed = train_network(job, training_context)
    assert epochs == [1, 2, 3, 4]
    uninterrupted = train_network(job, TrainingContext(3, device))
    assert [row["updates"] for row in resumed.history] == [3, 6, 9, 11]
    assert resumed.history == uninterrupted.history
    np.testing.assert_equal(resumed.model.save(), uninterrupted.model.save())


def test_excessive_learning_rate_is_reported_as_divergence():
    assert train_network(make_job(learning_rate=1e12), TrainingContext(3)).diverged


def test_one_constant_pixel_trains_to_finite_predictions():
    examples = Examples(np.zeros((1, 1, 1, 1), np.uint8), np.array([1]))
    result = train_network(make_job(examples, None), TrainingContext(3))
    assert result.model.predict(examples.features).argmax() == 1


def test_flips_and_shifts_move_each_image_and_cover_all_combinations():
    images = make_examples(300, shape=(6, 7, 3)).features
    spec = CnnSpec(flip=True, shift=1)
    augmented = augment_images(torch.tensor(images), spec, np.random.default_rng(0)).numpy()
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    variants = [
        oriented[:, top : top + 6, left : left + 7]
        for oriented in (padded, padded[:, :, ::-1])
        for top, left in np.ndindex(3, 3)
    ]
    is_match = (np.array(variants) == augmented).all(axis=(2, 3, 4))
    assert is_match.any(axis=0).all()
    assert is_match.any(axis=1).all()


def test_rotation_stays_within_its_limit_and_keeps_the_background():
    images = torch.full((40, 21, 21, 1), 50, dtype=torch.uint8)
    images[:, 10, 18] = 250
    augmented = augment_images(images, CnnSpec(rotation=30), np.random.default_rng(0)).numpy()
    assert augmented.min() == 50
    rows, columns = np.divmod(augmented.reshape(40, -1).argmax(axis=1), 21)
    angles = np.degrees(np.arctan2(rows - 10, columns - 10))
    assert -35 < angles.min() < -20
    assert 20 < angles.max() < 35


def test_color_jitter_scales_brightness_within_its_limit():
    images = torch.full((40, 2, 2, 1), 100, dtype=torch.uint8)
    augmented = augment_images(images, CnnSpec(color_jitter=0.3), np.random.default_rng(0))
    assert 68 <= augmented.min() < 80
    assert 120 < augmented.max() <= 130
