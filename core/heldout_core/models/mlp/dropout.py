"""Dropout masks for a whole stack, read from one table of random numbers.

A member's mask is the window of the table at an offset that its seed and the update's index
determine. So a step needs one gather for all members, where a generator for each would dominate
the cost, and the masks are equal on every device and in every stack.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from pandas.util import hash_array
from torch import Tensor

from heldout_core.models.base import TrainingJob
from heldout_core.models.mlp.spec import MlpSpec

WINDOW_COUNT = 2**20


@lru_cache(maxsize=1)
def _build_windows(unit_count: int, device: torch.device) -> Tensor:
    generator = np.random.default_rng(0)
    table = generator.integers(-(2**15), 2**15, WINDOW_COUNT + unit_count, dtype=np.int16)
    return torch.as_tensor(table, device=device).unfold(0, unit_count, 1)


class DropoutMasks:
    def __init__(
        self, jobs: Sequence[TrainingJob[MlpSpec]], batch_size: int, template: Tensor
    ) -> None:
        self._hidden, self._batch_size = jobs[0].model.hidden, batch_size
        self._seeds = np.array([job.seed for job in jobs], dtype=np.uint64)
        rates = [job.model.dropout for job in jobs]
        self._thresholds = template.new_tensor([[round(rate * 2**16) - 2**15] for rate in rates])
        self._factors = template.new_tensor([[1 / (1 - rate)] for rate in rates])
        self._windows = None
        if self._hidden and any(rates):
            unit_count = sum(self._hidden) * batch_size
            self._windows = _build_windows(unit_count, template.device)

    def compute_offsets(self, update_indices: range) -> Tensor:
        """Return each member's offset at each of these updates, (steps, S)."""
        counters = hash_array(self._seeds) + np.array(update_indices, dtype=np.uint64)[:, None]
        offsets = hash_array(counters.ravel()).reshape(counters.shape) % WINDOW_COUNT
        return torch.as_tensor(offsets.astype(np.int64), device=self._factors.device)

    def build_masks(self, offsets: Tensor) -> Sequence[Tensor]:
        """Return one step's factors (S, width, batch) by hidden layer, or none without dropout."""
        if self._windows is None:
            return ()
        draws = self._windows.index_select(0, offsets)
        masks = draws.to(self._factors).ge_(self._thresholds).mul_(self._factors)
        return masks.view(len(offsets), -1, self._batch_size).split_with_sizes(self._hidden, dim=1)
