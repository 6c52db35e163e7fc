"""One network of a stack: its rows, its random generators and its result."""

import math

import numpy as np

from heldout_core.arrays import (
    Arrays,
    Ints,
    decode_json_array,
    encode_json_array,
)
from heldout_core.models.base import TrainingContext, TrainingJob, TrainingResult
from heldout_core.models.mlp.inference import NUMBER_COLUMNS
from heldout_core.models.mlp.model import MlpModel
from heldout_core.models.mlp.parameters import InputColumns
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.networks.epoch_tracker import EpochTracker


class StackMember(EpochTracker[MlpSpec]):
    def __init__(
        self,
        job_index: int,
        job: TrainingJob[MlpSpec],
        columns: InputColumns,
        training_context: TrainingContext,
    ) -> None:
        super().__init__(job, training_context)
        self.job_index, self.columns = job_index, columns
        # Separate generators give models of any shape the same batches under one seed.
        self.weight_generator, self.batch_generator = np.random.default_rng(job.seed).spawn(2)
        self._pending_rows: Ints = np.arange(0)

    def shuffle_rows(self, slot_count: int) -> None:
        """Prepare the rows of `draw_rows`. When this is called has no effect on the rows."""
        if not self.model.updates_per_epoch:
            slot_count = min(slot_count, self.row_count)
        # A pass continues in the next epoch, so that all rows are drawn equally often.
        pass_count = math.ceil((slot_count - len(self._pending_rows)) / self.row_count)
        if pass_count > 0:
            passes = [self.batch_generator.permutation(self.row_count) for _ in range(pass_count)]
            self._pending_rows = np.concatenate([self._pending_rows, *passes])

    def draw_rows(self, slot_count: int) -> Ints:
        """Return the shuffled indices of at most `slot_count` training rows, for one epoch."""
        self.shuffle_rows(slot_count)
        rows, self._pending_rows = self._pending_rows[:slot_count], self._pending_rows[slot_count:]
        return rows

    def get_result(self) -> TrainingResult:
        parameters = self.kept_parameters
        parameter_count = sum(
            array.size for name, array in parameters.items() if name != NUMBER_COLUMNS
        )
        weights = [parameters[f"{2 * layer}.weight"] for layer in range(len(self.model.hidden) + 1)]
        return self.build_result(MlpModel, parameter_count, weights)

    def get_state(self) -> Arrays:
        return super().get_state() | {
            "batch_stream": encode_json_array(self.batch_generator.bit_generator.state),
            "pending_rows": self._pending_rows,
        }

    def restore_state(self, state: Arrays) -> None:
        super().restore_state(state)
        self.batch_generator.bit_generator.state = decode_json_array(state["batch_stream"])
        self._pending_rows = state["pending_rows"]
