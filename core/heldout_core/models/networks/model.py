"""A fitted network's parameters, and those of its earlier epochs."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

import numpy as np

from heldout_core.arrays import Arrays, Floats, strip_prefix
from heldout_core.models.base import EPOCH_PREFIX, Model
from heldout_core.models.logits import compute_class_probabilities
from heldout_core.models.networks.spec import NetworkSpec


@dataclass(frozen=True, eq=False)
class NetworkModel[SpecT: NetworkSpec](Model[SpecT]):
    parameters: Arrays
    epoch_parameters: Arrays  # with `checkpoints`, those of each epoch, under EPOCH_PREFIX

    @staticmethod
    @abstractmethod
    def is_parameter_name(name: str) -> bool:
        """Whether the stored array `name` belongs to `parameters`."""

    def convert_outputs(self, outputs: Floats) -> Floats:
        """Convert the last layer's `outputs` (outputs, rows) to the result of `predict`."""
        outputs = outputs.astype(np.float64)
        if not self.class_count:
            return np.asarray(outputs[0])
        return compute_class_probabilities(outputs, np.arange(self.class_count), self.class_count)

    def save(self) -> Arrays:
        return self.parameters | self.epoch_parameters

    @classmethod
    def load(cls, spec: SpecT, arrays: Arrays, class_count: int) -> Self:
        parameters = {name: array for name, array in arrays.items() if cls.is_parameter_name(name)}
        epoch_parameters = {
            name: array for name, array in arrays.items() if name.startswith(EPOCH_PREFIX)
        }
        return cls(spec, class_count, parameters, epoch_parameters)

    def iterate_epoch_models(self) -> Iterator[Self]:
        for epoch in count(1):
            parameters = strip_prefix(f"{EPOCH_PREFIX}{epoch}", self.epoch_parameters)
            if not parameters:
                return
            yield replace(self, parameters=parameters, epoch_parameters={})
