"""Saving a trainer's state between epochs, so that it can resume after a crash."""

import hashlib
import time
from collections.abc import Callable, Sequence

from heldout_core.arrays import Arrays
from heldout_core.models.base import ModelSpec, TrainingContext, TrainingJob

CHECKPOINT_INTERVAL_SECONDS = 10.0


class Checkpointer:
    def __init__(
        self, jobs: Sequence[TrainingJob[ModelSpec]], training_context: TrainingContext
    ) -> None:
        self._store = training_context.checkpoint_store
        self._name = _compute_checkpoint_name(jobs, training_context.device)
        self._saved_at = time.monotonic()

    def load_state(self) -> Arrays | None:
        return self._store.load(self._name)

    def save_if_due(self, get_state: Callable[[], Arrays]) -> None:
        if time.monotonic() - self._saved_at > CHECKPOINT_INTERVAL_SECONDS:
            self._store.save(self._name, get_state())
            self._saved_at = time.monotonic()


def _compute_checkpoint_name(jobs: Sequence[TrainingJob[ModelSpec]], device: str) -> str:
    """Return a hash that, within a run, is equal only for the same jobs and data."""
    digest = hashlib.sha256(device.encode())
    for job in jobs:
        digest.update(f"{job.model!r} {job.seed}".encode())
        for examples in filter(None, (job.train, job.eval_set)):
            sample = examples.features[:: len(examples.labels) // 64 + 1]
            digest.update(examples.labels.tobytes() + sample.tobytes())
            if examples.weights is not None:
                digest.update(examples.weights.tobytes())
    return digest.hexdigest()[:24]
