"""The time, memory and batching of convolutional networks."""

from heldout_core.models.cnn.architecture import Architecture
from heldout_core.models.cnn.spec import CnnSpec
from heldout_core.models.networks.cost import NetworkCost

# For a forward and a backward pass in bfloat16. Processors without it take 1.5 times as long.
SECONDS_PER_MULTIPLICATION, SECONDS_PER_ACTIVATION = 2e-11, 3e-9
SECONDS_PER_BLOCK_UPDATE, SECONDS_PER_PARAMETER_UPDATE = 3e-4, 1e-8
GPU_SECONDS_PER_BLOCK = 1e-3  # a cautious estimate, not a measurement
FORWARD_COST_FRACTION, NUMPY_FORWARD_COST_FRACTION = 0.3, 1.0
EVAL_ROW_FRACTION = 0.2
MIN_MULTIPLICATIONS_FOR_THREADS = 20_000_000
# Training keeps a block's output before and after pooling and normalization, and their gradients.
BYTES_PER_ACTIVATION = 24


class CnnCost(NetworkCost[CnnSpec]):
    @property
    def _architecture(self) -> Architecture:
        return Architecture.build(self.spec, self.size.image_shape)

    def get_max_group_size(self, device: str) -> int:
        """Networks share no computation, so each is a task of its own."""
        return 1

    def estimate_gpu_seconds(self, model_count: int) -> float:
        """Kernel launches dominate, so the time does not depend on the images' size."""
        update_count = self.spec.get_update_budget(self.size.row_count)
        return model_count * update_count * len(self._architecture.blocks) * GPU_SECONDS_PER_BLOCK

    def benefits_from_threads(self) -> bool:
        batch_size = self.spec.get_batch_size(self.size.row_count)
        multiplication_count = batch_size * self._architecture.count_multiplications()
        return multiplication_count >= MIN_MULTIPLICATIONS_FOR_THREADS

    def estimate_working_bytes(self) -> int:
        batch_size = self.spec.get_batch_size(self.size.row_count)
        return BYTES_PER_ACTIVATION * batch_size * self._architecture.count_activations()

    def count_parameters(self) -> int:
        return self._architecture.count_parameters(self.size.class_count)

    def estimate_seconds(self) -> float:
        spec, row_count = self.spec, self.size.row_count
        seconds_per_update = (
            SECONDS_PER_BLOCK_UPDATE * len(self._architecture.blocks)
            + SECONDS_PER_PARAMETER_UPDATE * self.count_parameters()
            + spec.get_batch_size(row_count) * self._estimate_image_seconds()
        )
        scored_row_count = row_count * (1 + EVAL_ROW_FRACTION * self.get_max_epochs())
        scoring_seconds = FORWARD_COST_FRACTION * self._estimate_scoring_seconds(scored_row_count)
        return spec.get_update_budget(row_count) * seconds_per_update + scoring_seconds

    def estimate_overhead_seconds(self, scored_row_count: int) -> float:
        seconds = NUMPY_FORWARD_COST_FRACTION * self._estimate_scoring_seconds(scored_row_count)
        return super().estimate_overhead_seconds(scored_row_count) + seconds

    def _estimate_scoring_seconds(self, row_count: float) -> float:
        """Estimate at the cost of training passes, of which a forward pass is a fraction."""
        orientation_count = 2 if self.spec.flip else 1
        return orientation_count * row_count * self._estimate_image_seconds()

    def _estimate_image_seconds(self) -> float:
        architecture = self._architecture
        return (
            SECONDS_PER_MULTIPLICATION * architecture.count_multiplications()
            + SECONDS_PER_ACTIVATION * architecture.count_activations()
        )
