"""Training one convolutional network on images held on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from heldout_core import parallel
from heldout_core.arrays import Arrays, Floats, Ints, add_prefix, strip_prefix
from heldout_core.models.base import Examples, TrainingContext, TrainingJob, TrainingResult
from heldout_core.models.cnn.architecture import Architecture
from heldout_core.models.cnn.augmentation import augment_images
from heldout_core.models.cnn.model import PARAMETER_PREFIX, CnnModel
from heldout_core.models.cnn.network import ConvolutionalNetwork
from heldout_core.models.cnn.optimizer import Optimizer
from heldout_core.models.cnn.spec import CnnSpec
from heldout_core.models.mlp.losses import CrossEntropy, SquaredError
from heldout_core.models.mlp.optimizer import compute_rate_factor
from heldout_core.models.networks.checkpointer import Checkpointer
from heldout_core.models.networks.epoch_tracker import EpochTracker
from heldout_core.schema import Row

MAX_ACTIVATIONS_PER_CHUNK = {"cpu": 4_000_000, "cuda": 100_000_000}
# The normalization statistics average over ten batches, or over less than half of a shorter epoch.
MIN_NORMALIZATION_MOMENTUM, NORMALIZATION_WINDOWS_PER_EPOCH = 0.1, 3


def train_network(
    job: TrainingJob[CnnSpec], training_context: TrainingContext, dtype: torch.dtype | None = None
) -> TrainingResult:
    """`dtype` is that of the convolutions. By default it is bfloat16 where that is faster."""
    checkpointer = Checkpointer([job], training_context)
    trainer = _Trainer(job, training_context, dtype or _choose_dtype(training_context.device))
    if state := checkpointer.load_state():
        trainer.restore_state(state)
    with _configure_torch():
        while not trainer.tracker.stopped:
            checkpointer.save_if_due(trainer.get_state)
            trainer.run_epoch()
        return trainer.build_result()


def _choose_dtype(device: str) -> torch.dtype:
    if device == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


@contextmanager
def _configure_torch() -> Iterator[None]:
    torch.set_num_threads(parallel.get_thread_count())
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class _Trainer:
    def __init__(
        self, job: TrainingJob[CnnSpec], training_context: TrainingContext, dtype: torch.dtype
    ) -> None:
        self.job, self.training_context, self.dtype = job, training_context, dtype
        self.tracker, self.update_count = EpochTracker(job, training_context), 0
        self.device, class_count = training_context.device, training_context.class_count
        self.architecture = Architecture.build(job.model, job.train.features.shape[1:])
        momentum = NORMALIZATION_WINDOWS_PER_EPOCH / job.model.count_batches(len(job.train.labels))
        self.network = ConvolutionalNetwork(
            self.architecture, class_count, min(max(momentum, MIN_NORMALIZATION_MOMENTUM), 1)
        )
        self.network.initialize(job.train.features, np.random.default_rng(job.seed))
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = Optimizer(self.network, job.model, dtype)
        self.loss_type: type[CrossEntropy | SquaredError] = (
            CrossEntropy if class_count else SquaredError
        )
        self.images = torch.tensor(job.train.features, device=self.device)

    def run_epoch(self) -> None:
        scores = _convert_scores("running", self._train_epoch())
        if eval_set := self.job.eval_set:
            outputs = self._compute_outputs(eval_set.features).T[None, None]
            rows = np.arange(len(eval_set.labels))[None]
            eval_scores = self.loss_type.compute_scores(outputs, *self._load_labels(eval_set, rows))
            scores |= _convert_scores("eval", eval_scores)
        self.tracker.end_epoch(scores, self.update_count, cache(self._copy_parameters))

    def _train_epoch(self) -> dict[str, Tensor]:
        """Make one epoch's updates, and return the running scores."""
        model, row_count = self.job.model, self.tracker.row_count
        update_budget = model.get_update_budget(row_count)
        step_count = min(model.count_batches(row_count), update_budget - self.update_count)
        updates = range(self.update_count, self.update_count + step_count)
        # A generator for each epoch leaves no random state to store in a checkpoint.
        generator = np.random.default_rng([self.job.seed, updates.stop])
        # The epoch's first rows fill its last batch: a small batch has noisy normalization.
        rows = np.resize(
            generator.permutation(row_count), (step_count, model.get_batch_size(row_count))
        )
        images = augment_images(self.images, model, generator)
        loss = self.loss_type(
            *self._load_labels(self.job.train, rows),
            self.training_context.class_count,
            torch.tensor(model.label_smoothing, device=self.device),
        )
        rate_factors = [
            compute_rate_factor(model.schedule, index, update_budget) for index in updates
        ]
        self.network.train()
        for batch_rows, *step_inputs in zip(
            torch.tensor(rows, device=self.device),
            torch.tensor(rate_factors, device=self.device),
            loss.targets,
            loss.normalized_weights,
            loss.outputs,
            strict=True,
        ):
            self.training_context.raise_if_cancelled()
            self._run_step(images[batch_rows], *step_inputs)
        self.update_count = updates.stop
        return loss.compute_running_scores()

    def _run_step(
        self, images: Tensor, rate_factor: Tensor, targets: Tensor, weights: Tensor, output: Tensor
    ) -> None:
        # The losses take a stack of networks, with outputs (1, outputs, batch).
        outputs = self.network(images, self.dtype).T[None]
        outputs.backward(
            self.loss_type.compute_gradient(outputs.detach().clone(), targets, weights, output)
        )
        self.optimizer.step(rate_factor)

    def _load_labels(self, examples: Examples, rows: Ints) -> tuple[Tensor, Tensor]:
        """Return the labels and loss weights of `rows` (steps, batch), as (steps, 1, 1, batch)."""
        rows, row_weights = rows[:, None, None], self.job.compute_row_weights(examples)
        weights = np.ones(rows.shape) if row_weights is None else row_weights[rows]
        label_dtype = torch.int64 if self.training_context.class_count else torch.float32
        return (
            torch.tensor(examples.labels[rows], dtype=label_dtype, device=self.device),
            torch.tensor(weights, dtype=torch.float32, device=self.device),
        )

    @torch.no_grad()
    def _compute_outputs(self, images: Floats) -> Tensor:
        """Return the outputs (rows, outputs) that `CnnModel.predict` converts."""
        self.network.eval()
        activation_count = self.architecture.count_activations()
        chunk_row_count = max(MAX_ACTIVATIONS_PER_CHUNK[self.device] // activation_count, 1)
        output_count = self.network.head.out_features
        outputs = torch.empty(len(images), output_count, device=self.device)
        for rows in parallel.split_into_blocks(len(images), chunk_row_count):
            self.training_context.raise_if_cancelled()
            chunk = torch.tensor(images[rows], device=self.device)
            outputs[rows] = self.network(chunk, self.dtype)
            if self.job.model.flip:
                outputs[rows] = (outputs[rows] + self.network(chunk.flip(2), self.dtype)) / 2
        return outputs

    def build_result(self) -> TrainingResult:
        self._load_parameters(self.tracker.kept_parameters)
        result = self.tracker.build_result(
            CnnModel,
            self.architecture.count_parameters(self.training_context.class_count),
            [_copy_to_host(weight) for weight in self.network.list_weights()],
        )
        assert isinstance(result.model, CnnModel)
        # In NumPy, scoring the training rows would take as long as two epochs.
        outputs = _copy_to_host(self._compute_outputs(self.job.train.features))
        result.train_outputs = result.model.convert_outputs(outputs.T)
        return result

    def _copy_parameters(self) -> Arrays:
        state = self.network.state_dict()
        return add_prefix(PARAMETER_PREFIX, {name: _copy_to_host(state[name]) for name in state})

    def _load_parameters(self, arrays: Arrays) -> None:
        parameters = strip_prefix(PARAMETER_PREFIX, arrays)
        self.network.load_state_dict({name: torch.tensor(parameters[name]) for name in parameters})

    def get_state(self) -> Arrays:
        state = self.tracker.get_state() | self._copy_parameters()
        for index, tensor in enumerate(self.optimizer.list_state_tensors()):
            state[f"optimizer.{index}"] = _copy_to_host(tensor)
        return state | {"updates": np.array([self.update_count])}

    def restore_state(self, state: Arrays) -> None:
        self.tracker.restore_state(state)
        self._load_parameters(state)
        for index, tensor in enumerate(self.optimizer.list_state_tensors()):
            tensor.copy_(torch.tensor(state[f"optimizer.{index}"]).view(tensor.shape))
        self.update_count = int(state["updates"][0])


def _copy_to_host(tensor: Tensor) -> Floats:
    return np.array(tensor.numpy(force=True), order="C")


def _convert_scores(prefix: str, scores: dict[str, Tensor]) -> Row:
    return {f"{prefix}_{name}": score.item() for name, score in scores.items()}
