"""The budget and the stopping rule of the families that train by epochs."""

import math
from typing import TYPE_CHECKING, Self

from heldout_core.errors import InvalidInput
from heldout_core.models.base import ModelSpec
from heldout_core.schema import Row


class NetworkSpec(ModelSpec):
    # Each family defines these fields itself, which sets their defaults and their order.
    if TYPE_CHECKING:
        batch_size: int
        epochs: int
        updates: int | None
        patience: int | None
        stop_epoch: int | None
        min_delta: float
        label_smoothing: float
        checkpoints: bool

    @property
    def is_seeded(self) -> bool:
        return True

    @property
    def stops_early(self) -> bool:
        return self.patience is not None

    def check_task(self, classes: list[str]) -> None:
        super().check_task(classes)
        if self.label_smoothing and not classes:
            raise InvalidInput(
                f"label_smoothing={self.label_smoothing} requires task='classification', but "
                "task='regression' has no classes. Remove label_smoothing.",
                "model.label_smoothing",
            )

    def freeze_iteration_count(self, statistics: Row) -> Self:
        epoch_count = statistics["best_epoch"] if self.stops_early else statistics["epochs_run"]
        if not self.updates:
            return self.model_copy(update={"patience": None, "stop_epoch": epoch_count})
        # Convert the `updates` budget to the equivalent number of epochs.
        updates_per_epoch = statistics["updates_run"] / statistics["epochs_run"]
        budget_update = {
            "updates": None,
            "epochs": max(round(self.updates / updates_per_epoch), epoch_count),
        }
        return self.model_copy(update={"patience": None, "stop_epoch": epoch_count} | budget_update)

    def get_settings(self) -> Row:
        return super().get_settings() | {"epochs": None if self.updates else self.epochs}

    def get_batch_size(self, row_count: int) -> int:
        return min(self.batch_size, row_count)

    def count_batches(self, row_count: int) -> int:
        return math.ceil(row_count / self.batch_size)

    def get_update_budget(self, row_count: int) -> int:
        return self.updates or self.epochs * self.count_batches(row_count)
