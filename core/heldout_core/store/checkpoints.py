"""Checkpoint storage for long fits."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from heldout_core.arrays import Arrays
from heldout_core.models.base import CheckpointStore
from heldout_core.store.files import FileStore
from heldout_core.store.outages import Outage, format_with_cause

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunCheckpointStore(CheckpointStore):
    """Checkpoints are an optimization, so a fit continues without them during a store outage."""

    files: FileStore
    run_id: str
    on_saved: Callable[[], None] = lambda: None
    _accessed_names: set[str] = field(default_factory=set)

    def load(self, name: str) -> Arrays | None:
        with _log_and_suppress_outage(), suppress(FileNotFoundError):
            arrays = self.files.load_checkpoint(self.run_id, name)
            self._accessed_names.add(name)
            return arrays
        return None

    def save(self, name: str, arrays: Arrays) -> None:
        self._accessed_names.add(name)
        with _log_and_suppress_outage():
            self.files.save_checkpoint(self.run_id, name, arrays)
            self.on_saved()

    def delete(self, name: str) -> None:
        with _log_and_suppress_outage():
            self.files.delete_checkpoint(self.run_id, name)

    def delete_all(self) -> None:
        """Delete the checkpoints that this object loaded or saved, but not those of other tasks."""
        for name in self._accessed_names:
            self.delete(name)


@contextmanager
def _log_and_suppress_outage() -> Iterator[None]:
    try:
        yield
    except Outage as error:
        logger.warning("Continuing without a checkpoint. %s", format_with_cause(error))
