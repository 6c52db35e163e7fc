"""A fitted multilayer perceptron. Only training requires torch; prediction uses NumPy."""

from collections.abc import Iterator, Sequence

import numpy as np

from heldout_core import parallel
from heldout_core.arrays import Floats
from heldout_core.models.base import (
    TrainingContext,
    TrainingJob,
    TrainingResult,
)
from heldout_core.models.mlp.inference import INPUT_PREFIX, compute_outputs
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.networks.model import NetworkModel

MAX_ACTIVATIONS_PER_CHUNK = 2_000_000


class MlpModel(NetworkModel[MlpSpec]):
    @classmethod
    def fit(
        cls, jobs: Sequence[TrainingJob[MlpSpec]], training_context: TrainingContext
    ) -> Iterator[tuple[int, TrainingResult]]:
        # Imported here so that the API, which only reads specs, starts without torch.
        from heldout_core.models.mlp.trainer import train_stack

        return train_stack(jobs, training_context)

    def predict(self, features: Floats) -> Floats:
        max_width = max([self.parameters["0.weight"].shape[1], *self.spec.hidden])
        chunk_row_count = max(1, MAX_ACTIVATIONS_PER_CHUNK // max_width)
        if len(features) > chunk_row_count:
            chunks = np.split(features, range(chunk_row_count, len(features), chunk_row_count))
            return np.concatenate(parallel.parallel_map(self.predict, chunks, features.size))
        return self.convert_outputs(compute_outputs(self.spec, self.parameters, features))

    @staticmethod
    def is_parameter_name(name: str) -> bool:
        """Parameters are named as in a `torch.nn.Sequential`, or under INPUT_PREFIX."""
        return name.split(".")[0].isdigit() or name.startswith(INPUT_PREFIX)
