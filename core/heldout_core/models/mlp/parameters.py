"""The parameters of a stack of S networks in one flat buffer, and each member's part of it.

Members may differ in their columns. The first layer has the inputs of all of them: the feature
columns, then K periodic features for each number column. A member's parameters for an input that it
lacks are 0. That input is 0 too, so they get no gradient and remain 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from heldout_core.arrays import Arrays, Floats, Ints
from heldout_core.models.encoders.scaling import find_non_binary_columns
from heldout_core.models.mlp.inference import FREQUENCY, NUMBER_COLUMNS, PHASE
from heldout_core.models.mlp.spec import MlpSpec

FIRST_WEIGHT, SCALE = "0.weight", "input_scale"


@dataclass(frozen=True, eq=False)
class InputColumns:
    count: int
    numbers: Ints  # the sorted indices of the columns that get periodic features

    @classmethod
    def detect(cls, features: Floats, model: MlpSpec) -> Self:
        if not model.periodic_features:
            return cls(features.shape[1], np.empty(0, dtype=np.int64))
        return cls(features.shape[1], np.flatnonzero(find_non_binary_columns(features)))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        numbers = np.unique(np.concatenate([part.numbers for part in parts]))
        return cls(max(part.count for part in parts), numbers)

    def count_inputs(self, periodic_feature_count: int) -> int:
        return self.count + periodic_feature_count * len(self.numbers)


def initialize_parameters(
    model: MlpSpec, columns: InputColumns, class_count: int, generator: np.random.Generator
) -> Arrays:
    """Return one network's parameters. Layers are named as in a `torch.nn.Sequential`."""
    widths = model.get_layer_widths(columns.count_inputs(model.periodic_features), class_count)
    arrays: Arrays = {}
    for layer, (input_count, output_count) in enumerate(pairwise(widths)):
        if model.init_std is None:
            bound = 1 / math.sqrt(input_count)
            weight = generator.uniform(-bound, bound, (output_count, input_count))
            bias = generator.uniform(-bound, bound, output_count)
        else:
            weight = generator.normal(0, model.init_std, (output_count, input_count))
            bias = np.zeros(output_count)
        arrays[f"{2 * layer}.weight"], arrays[f"{2 * layer}.bias"] = model.init_gain * weight, bias
    if model.input_scale_rate:
        arrays[SCALE] = np.ones(widths[0])
    if len(columns.numbers):
        shape = len(columns.numbers), model.periodic_features
        arrays[FREQUENCY] = generator.normal(0, model.frequency_std or 1.0, shape)
        arrays[PHASE] = generator.uniform(-math.pi, math.pi, shape)
    return arrays


@dataclass(frozen=True)
class ParameterLayout:
    """The buffer has one block (S, ...) for each parameter name."""

    shapes: dict[str, tuple[int, ...]]  # for one member
    columns: InputColumns
    member_count: int

    @classmethod
    def build(
        cls, model: MlpSpec, columns: InputColumns, class_count: int, member_count: int
    ) -> Self:
        widths = model.get_layer_widths(columns.count_inputs(model.periodic_features), class_count)
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (input_count, output_count) in enumerate(pairwise(widths)):
            shapes[f"{2 * layer}.weight"] = output_count, input_count
            shapes[f"{2 * layer}.bias"] = (output_count,)
        if model.input_scale_rate:
            shapes[SCALE] = (widths[0],)
        if len(columns.numbers):
            shapes[FREQUENCY] = shapes[PHASE] = len(columns.numbers), model.periodic_features
        return cls(shapes, columns, member_count)

    def resize(self, member_count: int) -> Self:
        return replace(self, member_count=member_count)

    def split_blocks(self, buffer: Tensor) -> dict[str, Tensor]:
        """Return views of `buffer` by parameter name."""
        sizes = [self.member_count * math.prod(shape) for shape in self.shapes.values()]
        return {
            name: block.view(self.member_count, *shape)
            for (name, shape), block in zip(
                self.shapes.items(), buffer.split_with_sizes(sizes), strict=True
            )
        }

    def broadcast_values(self, values: dict[str, list[float]]) -> Tensor:
        """Return a buffer in which each parameter has the value given for its name and member."""
        return torch.cat(
            [
                torch.tensor(values[name], dtype=torch.float64).repeat_interleave(math.prod(shape))
                for name, shape in self.shapes.items()
            ]
        )

    def select_members(self, buffer: Tensor, member_indices: list[int]) -> Tensor:
        blocks = self.split_blocks(buffer).values()
        return torch.cat([block[member_indices].flatten() for block in blocks])

    def pack_members(self, members: Sequence[tuple[InputColumns, Arrays]]) -> Tensor:
        """Return the buffer that holds each member's arrays from `initialize_parameters`."""
        blocks = {name: np.zeros((len(members), *shape)) for name, shape in self.shapes.items()}
        for member_index, (columns, arrays) in enumerate(members):
            indices = self._locate_member(columns)
            for name, array in arrays.items():
                blocks[name][member_index][indices[name]] = array
        return torch.from_numpy(np.concatenate([block.ravel() for block in blocks.values()]))

    def copy_member(self, buffer: Tensor, member_index: int, columns: InputColumns) -> Arrays:
        """Return the arrays that prediction uses, from a `buffer` on the CPU."""
        blocks = self.split_blocks(buffer)
        arrays = {
            name: blocks[name][member_index].numpy()[index].copy()
            for name, index in self._locate_member(columns).items()
        }
        if SCALE in arrays:
            arrays[FIRST_WEIGHT] *= arrays.pop(SCALE)
        if FREQUENCY in arrays:
            arrays[NUMBER_COLUMNS] = columns.numbers
        return arrays

    def _locate_member(self, columns: InputColumns) -> dict[str, tuple[Ints | slice, ...]]:
        """Return the index of a member's entries in each of its parameters."""
        indices: dict[str, tuple[Ints | slice, ...]] = dict.fromkeys(self.shapes, (slice(None),))
        inputs = np.arange(columns.count)
        if len(columns.numbers):
            numbers = np.searchsorted(self.columns.numbers, columns.numbers)
            shape = self.shapes[FREQUENCY]
            periodic_inputs = np.arange(math.prod(shape)).reshape(shape)[numbers]
            inputs = np.append(inputs, self.columns.count + periodic_inputs)
            indices[FREQUENCY] = indices[PHASE] = (numbers,)
        elif FREQUENCY in indices:
            del indices[FREQUENCY], indices[PHASE]
        indices[FIRST_WEIGHT] = slice(None), inputs
        if SCALE in indices:
            indices[SCALE] = (inputs,)
        return indices
