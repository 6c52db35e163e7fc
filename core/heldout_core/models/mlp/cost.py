"""The time, memory and batching of multilayer perceptrons."""

from collections.abc import Hashable
from itertools import pairwise
from typing import ClassVar

from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.models.networks.cost import NetworkCost

# A CPU stack's weights and activations should stay in cache; a GPU's only need to fit in memory.
MAX_STACK_FLOATS = {"cpu": 1_000_000, "cuda": 200_000_000}
MAX_DEVICE_DATASET_CELLS = 50_000_000
MIN_MULTIPLICATIONS_FOR_THREADS = 20_000_000
# For one member of a stack. The costs of a parameter and a periodic input are for each row.
SECONDS_PER_UPDATE, SECONDS_PER_PARAMETER, SECONDS_PER_PERIODIC_INPUT = 5e-5, 7e-11, 4e-9
SECONDS_PER_UNIT_OPERATION = 2e-9  # SiLU or dropout, for each hidden unit and row
SECONDS_PER_ENCODED_CELL, SECONDS_PER_CLASS = 4e-8, 1e-8
FORWARD_COST_FRACTION = 0.4
EVAL_ROW_FRACTION = 0.25
# Cautious estimates, not measurements. benchmarks/gpu.py prints them beside the actual times.
GPU_SECONDS_PER_STACK, GPU_SECONDS_PER_EPOCH, GPU_SECONDS_PER_UPDATE = 0.05, 3e-3, 2.5e-4
GPU_SECONDS_PER_CELL, GPU_SECONDS_PER_ROW, GPU_SECONDS_PER_PARAMETER = 2e-9, 2e-8, 3e-12
SECONDS_PER_MEMBER_EPOCH = 1e-4


class MlpCost(NetworkCost[MlpSpec]):
    shares_across_rows: ClassVar[bool] = True

    def get_batching_key(self) -> Hashable:
        """Models in a stack update in lockstep. Rates, penalties, patience and data may differ."""
        spec, size = self.spec, self.size
        requires_equal_budget = spec.updates or spec.schedule != "constant"
        return (
            spec.family,
            tuple(spec.hidden),
            spec.activation,
            spec.input_clip,
            spec.periodic_features,
            spec.input_scale_rate > 0,
            spec.beta2,
            # Unscaled pixels are uint8, and cannot share a tensor with scaled ones.
            spec.scaling == "none",
            spec.optimizer == "sgd",
            spec.schedule,
            spec.get_batch_size(size.row_count),
            spec.count_batches(size.row_count),
            spec.get_update_budget(size.row_count) if requires_equal_budget else None,
        )

    def get_max_group_size(self, device: str) -> int:
        spec, size = self.spec, self.size
        activation_count = spec.get_batch_size(size.row_count) * sum(self._get_layer_widths())
        parameter_floats = (4 + self.count_stored_copies()) * self.count_parameters()
        floats_per_model = parameter_floats + 2 * activation_count
        max_size_for_data = MAX_DEVICE_DATASET_CELLS // (
            size.row_count * size.column_count + self._count_epoch_rows() * size.class_count
        )
        return max(1, min(MAX_STACK_FLOATS[device] // floats_per_model, max_size_for_data))

    def estimate_gpu_seconds(self, model_count: int) -> float:
        spec, size = self.spec, self.size
        update_count = spec.get_update_budget(size.row_count)
        seconds_per_row = GPU_SECONDS_PER_ROW + GPU_SECONDS_PER_PARAMETER * self.count_parameters()
        seconds_per_update = spec.get_batch_size(size.row_count) * model_count * seconds_per_row
        return (
            GPU_SECONDS_PER_STACK
            + GPU_SECONDS_PER_CELL * size.row_count * size.column_count
            + self.get_max_epochs()
            * (GPU_SECONDS_PER_EPOCH + model_count * SECONDS_PER_MEMBER_EPOCH)
            + update_count * (GPU_SECONDS_PER_UPDATE + seconds_per_update)
        )

    def benefits_from_threads(self) -> bool:
        return (
            self.spec.get_batch_size(self.size.row_count) * self.count_parameters()
            >= MIN_MULTIPLICATIONS_FOR_THREADS
        )

    def estimate_working_bytes(self) -> int:
        """Count the activations and their gradients, both in float32."""
        spec, size = self.spec, self.size
        unit_count = sum(spec.hidden) + 2 * self._count_periodic_inputs()
        byte_count = 8 * spec.get_batch_size(size.row_count) * unit_count
        if spec.updates_per_epoch:
            # Such an epoch's indices, weights, targets and batches are not bounded by the table.
            byte_count += self._count_epoch_rows() * (64 + 8 * size.class_count)
            byte_count += 4 * spec.batch_size * size.column_count
        return byte_count

    def count_parameters(self) -> int:
        """The learned input factors are not counted, since they merge into the first layer."""
        return 2 * self._count_periodic_inputs() + sum(
            (input_width + 1) * output_width
            for input_width, output_width in pairwise(self._get_layer_widths())
        )

    def estimate_seconds(self) -> float:
        spec, size = self.spec, self.size
        unit_operation_count = (spec.activation == "silu") + (spec.dropout > 0)
        seconds_per_row = (
            SECONDS_PER_PARAMETER * self.count_parameters()
            + SECONDS_PER_PERIODIC_INPUT * self._count_periodic_inputs()
            + SECONDS_PER_UNIT_OPERATION * unit_operation_count * sum(spec.hidden)
        )
        seconds = spec.get_update_budget(size.row_count) * (
            SECONDS_PER_UPDATE + spec.get_batch_size(size.row_count) * seconds_per_row
        )
        if spec.updates_per_epoch:
            # Such networks are small and take few passes, so the other steps are not negligible.
            trained_row_count = spec.get_update_budget(size.row_count) * spec.batch_size
            seconds += SECONDS_PER_CLASS * size.class_count * trained_row_count
            scoring_pass_count = 1 + EVAL_ROW_FRACTION * self.get_max_epochs()
            seconds += size.row_count * (
                SECONDS_PER_ENCODED_CELL * size.column_count
                + scoring_pass_count * FORWARD_COST_FRACTION * seconds_per_row
            )
        return seconds

    def _get_layer_widths(self) -> list[int]:
        input_count = self.size.column_count + self._count_periodic_inputs()
        return self.spec.get_layer_widths(input_count, self.size.class_count)

    def _count_periodic_inputs(self) -> int:
        size = self.size
        number_count = size.column_count if size.number_count is None else size.number_count
        return self.spec.periodic_features * number_count

    def _count_epoch_rows(self) -> int:
        spec = self.spec
        if spec.updates_per_epoch:
            return spec.updates_per_epoch * spec.batch_size
        return self.size.row_count
