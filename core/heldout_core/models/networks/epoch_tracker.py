"""One network's history by epoch, its early stopping, and the parameters that it keeps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from heldout_core.arrays import (
    Arrays,
    Floats,
    add_prefix,
    decode_json_array,
    encode_json_array,
    strip_prefix,
)
from heldout_core.models.base import EPOCH_PREFIX, TrainingContext, TrainingJob, TrainingResult
from heldout_core.models.networks.model import NetworkModel
from heldout_core.models.networks.spec import NetworkSpec
from heldout_core.models.weights import compute_weight_statistics
from heldout_core.schema import Row


@dataclass
class _TrainingState:
    """The history and the early-stopping counters. Checkpoints store these field names."""

    history: list[Row] = field(default_factory=list)
    kept_epoch: int | None = None
    lowest_loss: float = math.inf
    loss_to_beat: float = math.inf
    epochs_without_gain: int = 0
    diverged: bool = False
    stopped: bool = False


class EpochTracker[SpecT: NetworkSpec]:
    def __init__(self, job: TrainingJob[SpecT], training_context: TrainingContext) -> None:
        self.job, self.model, self.row_count = job, job.model, len(job.train.labels)
        self.kept_parameters: Arrays = {}
        self._training_context = training_context
        self._state = _TrainingState()
        self._epoch_parameters: Arrays = {}

    @property
    def stopped(self) -> bool:
        return self._state.stopped

    def end_epoch(
        self, scores: Row, update_count: int, copy_parameters: Callable[[], Arrays]
    ) -> None:
        model, training_state = self.model, self._state
        epoch = len(training_state.history) + 1
        training_state.history.append({"epoch": epoch, "updates": update_count} | scores)
        self._training_context.on_epoch(self.job, training_state.history[-1])
        if model.checkpoints:
            self._epoch_parameters |= add_prefix(f"{EPOCH_PREFIX}{epoch}", copy_parameters())
        training_state.diverged = not all(math.isfinite(score) for score in scores.values())
        training_state.stopped = (
            training_state.diverged
            or update_count >= model.get_update_budget(self.row_count)
            or epoch == model.stop_epoch
        )
        if model.patience is not None and not training_state.diverged:
            loss = scores["eval_loss"]
            if loss < training_state.lowest_loss:
                training_state.lowest_loss = loss
                self.kept_parameters = copy_parameters()
                training_state.kept_epoch = epoch
            training_state.epochs_without_gain += 1
            if loss < training_state.loss_to_beat:
                training_state.loss_to_beat = loss - model.min_delta
                training_state.epochs_without_gain = 0
            training_state.stopped |= training_state.epochs_without_gain >= model.patience
        if training_state.stopped and not self.kept_parameters:
            self.kept_parameters = copy_parameters()

    def build_result(
        self, model_type: type[NetworkModel[SpecT]], parameter_count: int, weights: Sequence[Floats]
    ) -> TrainingResult:
        """Return the result of a stopped network. `weights` are its parameters without biases."""
        parameters, history = self.kept_parameters, self._state.history
        # Without an eval set, no loss would reveal an overflow in the last update.
        diverged = self._state.diverged or not all(
            np.isfinite(array).all() for array in parameters.values()
        )
        statistics = {
            "parameters": parameter_count,
            "epochs_run": len(history),
            "updates_run": history[-1]["updates"],
            "device": self._training_context.device,
            "best_epoch": self._state.kept_epoch or self._find_best_epoch(),
        }
        class_count = self._training_context.class_count
        return TrainingResult(
            model_type(self.model, class_count, parameters, self._epoch_parameters),
            statistics | compute_weight_statistics(weights),
            history,
            diverged,
        )

    def _find_best_epoch(self) -> int | None:
        history = self._state.history
        scored_epochs = [row for row in history if math.isfinite(row.get("eval_loss", math.nan))]
        return (
            min(scored_epochs, key=lambda row: row["eval_loss"])["epoch"] if scored_epochs else None
        )

    def get_state(self) -> Arrays:
        return {
            "course": encode_json_array(asdict(self._state)),
            **add_prefix("kept", self.kept_parameters),
            **add_prefix("checkpoints", self._epoch_parameters),
        }

    def restore_state(self, state: Arrays) -> None:
        self._state = _TrainingState(**decode_json_array(state["course"]))
        self.kept_parameters = strip_prefix("kept", state)
        self._epoch_parameters = strip_prefix("checkpoints", state)
