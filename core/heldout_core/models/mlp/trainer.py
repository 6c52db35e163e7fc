"""Training a stack of networks on data held on the device. A single network is a stack of one."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from heldout_core import parallel
from heldout_core.arrays import Arrays, add_prefix, strip_prefix
from heldout_core.models.base import TrainingContext, TrainingJob, TrainingResult
from heldout_core.models.mlp.device_dataset import DeviceDataset
from heldout_core.models.mlp.dropout import DropoutMasks
from heldout_core.models.mlp.losses import CrossEntropy, SquaredError
from heldout_core.models.mlp.member import StackMember
from heldout_core.models.mlp.network import NetworkStack
from heldout_core.models.mlp.optimizer import Optimizer, compute_rate_factor
from heldout_core.models.mlp.parameters import (
    InputColumns,
    ParameterLayout,
    initialize_parameters,
)
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.mlp.step_graph import StepGraph
from heldout_core.models.networks.checkpointer import Checkpointer
from heldout_core.schema import Row

GRAPH_DEVICES = ("cuda",)


def train_stack(
    jobs: Sequence[TrainingJob[MlpSpec]],
    training_context: TrainingContext,
    dtype: torch.dtype = torch.float32,
) -> Iterator[tuple[int, TrainingResult]]:
    """Yield each job's index and result when it stops. The remaining members continue."""
    checkpointer = Checkpointer(jobs, training_context)
    torch.set_num_threads(parallel.get_thread_count())
    with torch.inference_mode():
        trainer = _Trainer(jobs, training_context, dtype)
        if state := checkpointer.load_state():
            trainer.restore_state(state)
    stopped_members = [member for member in trainer.all_members if member.stopped]
    yield from ((member.job_index, member.get_result()) for member in stopped_members)
    while trainer.active_members:
        checkpointer.save_if_due(trainer.get_state)
        # Adam's moments for inactive units decay to subnormal numbers, which are slow on some CPUs.
        torch.set_flush_denormal(True)
        try:
            with torch.inference_mode():
                stopped_members = trainer.run_epoch()
        finally:
            torch.set_flush_denormal(False)
        yield from ((member.job_index, member.get_result()) for member in stopped_members)


class _Trainer:
    def __init__(
        self,
        jobs: Sequence[TrainingJob[MlpSpec]],
        training_context: TrainingContext,
        dtype: torch.dtype,
    ):
        self.training_context, self.update_count = training_context, 0
        model, class_count = jobs[0].model, training_context.class_count
        columns = {
            examples: InputColumns.detect(examples.features, model)
            for examples in {job.train for job in jobs}
        }
        self.all_members = [
            StackMember(job_index, job, columns[job.train], training_context)
            for job_index, job in enumerate(jobs)
        ]
        self.active_members = self.all_members
        self.dataset = DeviceDataset(jobs, training_context, dtype)
        self.loss_type: type[CrossEntropy | SquaredError] = (
            CrossEntropy if class_count else SquaredError
        )
        self.layout = ParameterLayout.build(
            model, InputColumns.merge(list(columns.values())), class_count, len(jobs)
        )
        buffer = self.layout.pack_members(
            [
                (
                    member.columns,
                    initialize_parameters(
                        member.model, member.columns, class_count, member.weight_generator
                    ),
                )
                for member in self.all_members
            ]
        )
        self._build_stack(buffer.to(self.dataset.template))

    def _build_stack(self, parameters: Tensor, *moments: Tensor) -> None:
        models = [member.model for member in self.active_members]
        self.layout = self.layout.resize(len(models))
        self.stack = NetworkStack(self.layout, models[0], parameters)
        self.eval_batches = self.dataset.build_eval_batches(self.active_members)
        self.optimizer = Optimizer(self.stack, models, list(moments))
        self.smoothing = parameters.new_tensor([[[model.label_smoothing]] for model in models])
        self.dropout = DropoutMasks(
            [member.job for member in self.active_members],
            models[0].get_batch_size(self.active_members[0].row_count),
            parameters,
        )
        self.step_graph = StepGraph()

    @property
    def _buffers(self) -> list[Tensor]:
        return [self.stack.parameters, *self.optimizer.moments]

    def get_state(self) -> Arrays:
        state = {
            "updates": np.array([self.update_count]),
            "buffers": torch.stack(self._buffers).cpu().numpy(),
        }
        for member in self.all_members:
            state |= add_prefix(f"member{member.job_index}", member.get_state())
        return state

    def restore_state(self, state: Arrays) -> None:
        for member in self.all_members:
            member.restore_state(strip_prefix(f"member{member.job_index}", state))
        self.active_members = [member for member in self.all_members if not member.stopped]
        self.update_count = int(state["updates"][0])
        self._build_stack(*torch.tensor(state["buffers"], device=self.training_context.device))

    def run_epoch(self) -> list[StackMember]:
        """Train for one epoch, and return the members that stop after it."""
        active_members, running_tensors = self.active_members, self._train_epoch()
        eval_scores = _split_scores("eval", self._score_eval_sets())
        running_scores = _split_scores("running", running_tensors)
        # The parameters leave the device at most once in an epoch, and only if a member keeps them.
        get_host_buffer = cache(self.stack.parameters.cpu)

        def copy_parameters(index: int) -> Arrays:
            return self.layout.copy_member(get_host_buffer(), index, active_members[index].columns)

        for index, member in enumerate(active_members):
            scores = running_scores[index] | (eval_scores[index] if member.job.eval_set else {})
            member.end_epoch(scores, self.update_count, partial(copy_parameters, index))
        active_indices = [
            index for index, member in enumerate(active_members) if not member.stopped
        ]
        self.active_members = [active_members[index] for index in active_indices]
        if 0 < len(active_indices) < len(active_members):
            self._build_stack(
                *(self.layout.select_members(buffer, active_indices) for buffer in self._buffers)
            )
        return [member for member in active_members if member.stopped]

    def _train_epoch(self) -> dict[str, Tensor]:
        """Make one epoch's updates, and return the members' running scores."""
        active_members = self.active_members
        model, row_count = active_members[0].model, active_members[0].row_count
        update_budget = model.get_update_budget(row_count)
        batch_size = model.get_batch_size(row_count)
        step_count = min(model.count_batches(row_count), update_budget - self.update_count)
        update_indices = range(self.update_count, self.update_count + step_count)
        batches = self.dataset.draw_training_batches(active_members, step_count, batch_size)
        loss = self.loss_type(
            batches.labels, batches.row_weights, self.training_context.class_count, self.smoothing
        )
        step_factors = [
            self.optimizer.compute_step_factors(
                update_index, compute_rate_factor(model.schedule, update_index, update_budget)
            )
            for update_index in update_indices
        ]
        mask_offsets = self.dropout.compute_offsets(update_indices)
        inputs = [batches.row_indices, mask_offsets, loss.targets, loss.normalized_weights]
        raise_if_cancelled = self.training_context.raise_if_cancelled
        if self.training_context.device in GRAPH_DEVICES:
            inputs.insert(0, self.dataset.template.new_tensor(step_factors))
            self.step_graph.run_steps(self._run_step, inputs, loss.outputs, raise_if_cancelled)
        else:
            for step, factors in enumerate(step_factors):
                raise_if_cancelled()
                self._run_step(factors, *(tensor[step] for tensor in inputs), loss.outputs[step])
        self.update_count += step_count
        # A GPU is still busy with the steps, so the next epoch's rows are shuffled meanwhile.
        for member in active_members:
            member.shuffle_rows(step_count * batch_size)
        return loss.compute_running_scores()

    def _run_step(self, step_factors: list[float] | Tensor, *tensors: Tensor) -> None:
        row_indices, mask_offsets, targets, weights, output = tensors
        logits = self.stack.forward(
            self.dataset.gather_inputs(row_indices), self.dropout.build_masks(mask_offsets)
        )
        self.stack.backward(self.loss_type.compute_gradient(logits, targets, weights, output))
        self.optimizer.step(step_factors)

    def _score_eval_sets(self) -> dict[str, Tensor]:
        if (batches := self.eval_batches) is None:
            return {}
        outputs = [
            self.stack.forward(self.dataset.gather_inputs(row_indices))
            for row_indices in batches.row_indices
        ]
        return self.loss_type.compute_scores(
            torch.stack(outputs), batches.labels, batches.row_weights
        )


def _split_scores(prefix: str, scores: dict[str, Tensor]) -> list[Row]:
    """Convert scores (S,) to one row for each member, with one transfer from the device."""
    if not scores:
        return []
    names = [f"{prefix}_{name}" for name in scores]
    member_scores = torch.stack(list(scores.values()), 1).tolist()
    return [dict(zip(names, values, strict=True)) for values in member_scores]
