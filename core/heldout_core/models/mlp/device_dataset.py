"""A stack's training and evaluation rows on its device, and each member's batches of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heldout_core.arrays import Floats, Ints
from heldout_core.models.base import Examples, TrainingContext, TrainingJob
from heldout_core.models.mlp.inference import clip_smoothly
from heldout_core.models.mlp.member import StackMember
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.preprocessing import to_float32

MAX_SCORING_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Batches:
    """Each tensor is (steps, S, 1, batch). Padding has weight 0."""

    row_indices: Tensor
    labels: Tensor
    row_weights: Tensor


class _Sample(NamedTuple):
    """One member's rows: `indices` into the examples at `offset`, and their weights in its loss."""

    indices: Ints
    offset: int = 0
    weights: Floats | None = None


class DeviceDataset:
    """Members that use the same rows share one copy of them. Narrower rows are padded with 0."""

    def __init__(
        self,
        jobs: Sequence[TrainingJob[MlpSpec]],
        training_context: TrainingContext,
        dtype: torch.dtype,
    ):
        device, input_clip = training_context.device, jobs[0].model.input_clip
        self.template = torch.empty(0, dtype=dtype, device=device)
        example_sets = dict.fromkeys(
            examples for job in jobs for examples in (job.train, job.eval_set) if examples
        )
        # Unclipped pixels stay uint8, which is faster to gather.
        keeps_pixels = jobs[0].train.features.dtype == np.uint8 and input_clip is None
        self._features = torch.zeros(
            sum(len(examples.labels) for examples in example_sets),
            max(examples.features.shape[1] for examples in example_sets),
            dtype=torch.uint8 if keeps_pixels else dtype,
            device=device,
        )
        self._row_offsets: dict[Examples, int] = {}
        offset = 0
        for examples in example_sets:
            features = examples.features
            if input_clip is not None:
                features = to_float32(features) if dtype == torch.float32 else features
                features = clip_smoothly(features, input_clip)
            row_count, column_count = features.shape
            self._features[offset : offset + row_count, :column_count] = torch.as_tensor(features)
            self._row_offsets[examples] = offset
            offset += row_count
        self._labels = torch.as_tensor(
            np.concatenate([examples.labels for examples in example_sets]),
            dtype=torch.int64 if training_context.class_count else dtype,
            device=device,
        )

    def gather_inputs(self, row_indices: Tensor) -> Tensor:
        """Return the features (S, columns, batch) of one step's `row_indices`."""
        rows = self._features.index_select(0, row_indices.view(-1))
        if rows.dtype == torch.uint8:
            rows = rows.to(self.template).div_(255)
        return rows.view(len(row_indices), -1, rows.shape[1]).mT

    def draw_training_batches(
        self, members: Sequence[StackMember], step_count: int, batch_size: int
    ) -> Batches:
        samples = [
            self._select_rows(member, member.job.train, member.draw_rows(step_count * batch_size))
            for member in members
        ]
        return self._build_batches(samples, step_count, batch_size)

    def build_eval_batches(self, members: Sequence[StackMember]) -> Batches | None:
        """Return all rows of each member's eval set, or None if no member has one."""
        samples = [
            self._select_rows(member, eval_set, np.arange(len(eval_set.labels)))
            if (eval_set := member.job.eval_set)
            else _Sample(np.arange(0))
            for member in members
        ]
        row_count = max(len(sample.indices) for sample in samples)
        if not row_count:
            return None
        step_count = math.ceil(row_count / MAX_SCORING_BATCH_SIZE)
        batch_size = math.ceil(row_count / step_count)
        return self._build_batches(samples, step_count, batch_size)

    def _select_rows(self, member: StackMember, examples: Examples, indices: Ints) -> _Sample:
        weights = member.job.compute_row_weights(examples)
        row_weights = None if weights is None else weights[indices]
        return _Sample(indices, self._row_offsets[examples], row_weights)

    def _build_batches(
        self, samples: Sequence[_Sample], step_count: int, batch_size: int
    ) -> Batches:
        """Pad each member's rows with its last row, which cannot cause a new overflow."""
        shape, device = (len(samples), step_count * batch_size), self.template.device
        host_indices = np.zeros(shape, dtype=np.int32)
        row_weights = self.template.new_ones(shape)
        for member_index, sample in enumerate(samples):
            if row_count := len(sample.indices):
                host_indices[member_index, :row_count] = sample.indices + sample.offset
                host_indices[member_index, row_count:] = sample.indices[-1] + sample.offset
        if any(sample.weights is not None for sample in samples):
            host_weights = np.ones(shape)
            for member_weights, sample in zip(host_weights, samples, strict=True):
                if sample.weights is not None:
                    member_weights[: len(sample.weights)] = sample.weights
            row_weights.copy_(torch.from_numpy(host_weights))
        row_counts = torch.tensor([[len(sample.indices)] for sample in samples], device=device)
        row_weights *= torch.arange(shape[1], device=device) < row_counts

        def order_by_step(tensor: Tensor) -> Tensor:
            return tensor.view(len(samples), step_count, 1, batch_size).transpose(0, 1).contiguous()

        row_indices = order_by_step(torch.as_tensor(host_indices, device=device)).long()
        return Batches(row_indices, self._labels[row_indices], order_by_step(row_weights))
