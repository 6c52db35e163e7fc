"""A fitted convolutional network. Only training requires torch; prediction uses NumPy."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from heldout_core import parallel
from heldout_core.arrays import Floats, strip_prefix
from heldout_core.models.base import TrainingContext, TrainingJob, TrainingResult
from heldout_core.models.cnn.architecture import Architecture
from heldout_core.models.cnn.encoder import CnnEncoder
from heldout_core.models.cnn.inference import NumpyNetwork
from heldout_core.models.cnn.spec import CnnSpec
from heldout_core.models.networks.model import NetworkModel
from heldout_core.models.preprocessing import Encoder

PARAMETER_PREFIX = "cnn"
# A chunk's patch matrices should stay in the cache.
MAX_ACTIVATIONS_PER_CHUNK = 500_000


class CnnModel(NetworkModel[CnnSpec]):
    encoder_type: ClassVar[type[Encoder]] = CnnEncoder

    @classmethod
    def fit(
        cls, jobs: Sequence[TrainingJob[CnnSpec]], training_context: TrainingContext
    ) -> Iterator[tuple[int, TrainingResult]]:
        # Imported here so that the API, which only reads specs, starts without torch.
        from heldout_core.models.cnn.trainer import train_network

        for index, job in enumerate(jobs):
            yield index, train_network(job, training_context)

    def predict(self, features: Floats) -> Floats:
        architecture = Architecture.build(self.spec, features.shape[1:])
        network = NumpyNetwork(architecture, strip_prefix(PARAMETER_PREFIX, self.parameters))
        outputs = np.empty((len(features), self.class_count or 1))

        def fill_outputs(rows: slice) -> None:
            outputs[rows] = network.compute_outputs(features[rows])
            if self.spec.flip:
                outputs[rows] += network.compute_outputs(features[rows, :, ::-1])
                outputs[rows] /= 2

        activation_count = architecture.count_activations()
        chunks = parallel.split_into_blocks(
            len(features), max(MAX_ACTIVATIONS_PER_CHUNK // activation_count, 1)
        )
        parallel.parallel_map(fill_outputs, chunks, len(features) * activation_count)
        return self.convert_outputs(outputs.T)

    @staticmethod
    def is_parameter_name(name: str) -> bool:
        return name.startswith(f"{PARAMETER_PREFIX}.")
