"""What a fit costs, for checking limits and for grouping fits into tasks."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from heldout_core.models.base import ModelSpec, ProblemSize

SECONDS_PER_ENCODED_CELL, SECONDS_PER_SCORED_OUTPUT = 1e-8, 5e-8


@dataclass(frozen=True)
class Cost[SpecT: ModelSpec](ABC):
    """The cost of fitting `spec` to a problem of `size`."""

    spec: SpecT
    size: ProblemSize

    # Whether jobs on different rows can be trained together.
    shares_across_rows: ClassVar[bool] = False

    def get_batching_key(self) -> Hashable:
        """Models with equal keys are cheaper to train together."""
        return self.spec.family

    def get_max_group_size(self, device: str) -> int | None:
        """Return the maximum job count of one `Model.fit` call, or None if a group must stay whole.

        A group may be split over workers only if that repeats no computation.
        """
        return None

    def estimate_gpu_seconds(self, model_count: int) -> float | None:
        """Estimate the training time of a group on a GPU. None if the family cannot use one."""
        return None

    def benefits_from_threads(self) -> bool:
        return False

    def get_max_epochs(self) -> int:
        return 0

    def count_stored_copies(self) -> int:
        """Return the maximum number of parameter sets that a fit stores."""
        return 1

    def estimate_working_bytes(self) -> int:
        """Estimate the training memory, excluding features, outputs and parameters."""
        return 0

    def count_terms(self) -> int:
        """Return the maximum width of the encoded features."""
        return self.spec.preprocessing_config.count_terms(self.size.column_count)

    def estimate_overhead_seconds(self, scored_row_count: int) -> float:
        """Estimate the time to encode the training and scored rows, and to score them."""
        seconds_per_row = (
            SECONDS_PER_ENCODED_CELL * self.count_terms()
            + SECONDS_PER_SCORED_OUTPUT * self.size.class_count
        )
        return (self.size.row_count + scored_row_count) * seconds_per_row

    @abstractmethod
    def count_parameters(self) -> int: ...

    @abstractmethod
    def estimate_seconds(self) -> float:
        """Estimate the training time on one core, for ordering and batching tasks."""
