"""Per-epoch losses of the running task. Training buffers them and the heartbeat stores them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from heldout_core.data.rows import UnsealedRows
from heldout_core.fitting.fit import Fit
from heldout_core.fitting.training import convert_epoch_metrics
from heldout_core.models.base import ModelSpec, TrainingJob
from heldout_core.models.encoders.target import TargetScaler
from heldout_core.schema import Row
from heldout_core.studies.context import StudyContext

# Limits the live curves only. Every fit's full history is stored with its result.
MAX_TRACKED_FITS = 8


@dataclass
class _TrackedFit:
    identifiers: Row
    eval_set_name: str
    target_variance: float
    max_epochs: int
    epoch: int = 0


class EpochLog:
    def __init__(self) -> None:
        self._tracked_fits: dict[int, _TrackedFit] = {}
        self._pending_epochs: deque[tuple[_TrackedFit, Row]] = deque()

    def track_fits(self, fits: Sequence[Fit], context: StudyContext, rows: UnsealedRows) -> None:
        # Keyed by identity: a job references its model but not its fit, and equal models can be
        # fitted on different rows.
        self._tracked_fits = {
            id(fit.model): _TrackedFit(
                {"model_id": context.get_model_id(fit), "model": fit.model.get_label()},
                "stopping" if fit.sampling.uses_stopping_split else "validation",
                1 if context.class_count else _compute_target_variance(fit, rows),
                max_epochs,
            )
            for fit in fits[:MAX_TRACKED_FITS]
            if (max_epochs := context.get_cost(fit).get_max_epochs())
        }

    def record_epoch(self, job: TrainingJob[ModelSpec], scores: Row) -> None:
        if tracked_fit := self._tracked_fits.get(id(job.model)):
            tracked_fit.epoch = scores["epoch"]
            self._pending_epochs.append((tracked_fit, scores))

    @property
    def has_pending_epochs(self) -> bool:
        return bool(self._pending_epochs)

    @property
    def fraction_done(self) -> float:
        """The progress of the longest fit, since the networks of a stack train in lockstep."""
        tracked_fits = self._tracked_fits.values()
        max_epochs = max((tracked_fit.max_epochs for tracked_fit in tracked_fits), default=1)
        return min(
            max((tracked_fit.epoch for tracked_fit in tracked_fits), default=0) / max_epochs, 1
        )

    def pop_epochs(self) -> list[Row]:
        """Remove and return the buffered epochs. Their losses equal those of the fit's history."""
        return [
            _build_epoch_row(*self._pending_epochs.popleft())
            for _ in range(len(self._pending_epochs))
        ]


def _compute_target_variance(fit: Fit, rows: UnsealedRows) -> float:
    indices = fit.sampling.draw_indices(rows).train
    labels = rows.labels[indices]
    # The fit reports a label that has no logarithm.
    is_logarithmic = fit.model.log_target and labels.min() > 0
    return TargetScaler.fit(labels, is_logarithmic, rows.get_weights(indices)).scale ** 2


def _build_epoch_row(tracked_fit: _TrackedFit, scores: Row) -> Row:
    losses = {name: value for name, value in scores.items() if name.endswith("_loss")}
    row = convert_epoch_metrics(losses, tracked_fit.target_variance, tracked_fit.eval_set_name)
    return tracked_fit.identifiers | {"epoch": scores["epoch"]} | row
