"""One attempt at a task: execution under a lease, and storage of the result or failure."""

import logging
import time
from collections.abc import Callable
from functools import partial

from sqlalchemy.orm import Session

from heldout_core import parallel
from heldout_core.scheduling import fairness, leases, progress
from heldout_core.scheduling.task_results import ResultWriter, record_fit_results
from heldout_core.services.execution import TaskExecution
from heldout_core.store.backend import Backend
from heldout_core.store.checkpoints import RunCheckpointStore
from heldout_core.store.database import call_after_commit
from heldout_core.store.outages import Outage, format_with_cause, retry_on_outage
from heldout_core.store.records import RunRecord, TaskRecord
from heldout_worker.machine import describe_machine

type TaskTransition = Callable[[Session], list[TaskRecord]]
# An idle worker would have claimed a ready task within this time.
PREEMPTION_MIN_WAIT_SECONDS = 2.0
logger = logging.getLogger(__name__)


class LeaseLost(BaseException):
    """Derives from BaseException, so that the handler for failing fits does not catch it."""


class TaskPreempted(BaseException):
    """Raised after a checkpoint is saved, when another run has priority."""


class Attempt:
    def __init__(self, backend: Backend, task: TaskRecord, run: RunRecord, device: str) -> None:
        self._backend = backend
        self._settings = backend.settings
        self.task = task
        self.run = run
        checkpoint_store = RunCheckpointStore(backend.files, run.id, self._raise_if_preempted)
        self.execution = TaskExecution(
            backend, task, run, device, self._raise_if_lease_lost, checkpoint_store
        )
        self._started_at = time.monotonic()
        self._lease_expires_at = task.lease_until or 0.0
        self._is_lease_lost = False
        self._recorded_fit_count = 0

    def execute(self) -> list[TaskRecord]:
        """Run the task. Returns the tasks that can be claimed as a result."""
        try:
            with (
                parallel.set_thread_count(self.task.threads),
                self._backend.files.guard_writes(self._confirm_lease),
            ):
                write_result = self.execution.execute()
            ready_tasks = self._run_write_transaction(
                partial(
                    leases.complete_task,
                    task=self.task,
                    write_result=self._add_run_metadata(write_result),
                )
            )
        except LeaseLost:
            logger.info("Aborted a task that was cancelled or whose lease expired")
            return []
        except TaskPreempted:
            logger.info("Preempted a task in favor of another run")
            return self._abort_attempt(partial(leases.release_task, task=self.task))
        except Outage as error:
            logger.warning("Postponed a task. %s", format_with_cause(error))
            postpone = partial(
                leases.postpone_task,
                task=self.task,
                outage_message=str(error),
                retry_interval=self._settings.lease_seconds / 4,
                outage_timeout=self._settings.outage_seconds,
            )
            return self._abort_attempt(postpone)
        except Exception as error:
            logger.exception("A task failed")
            reason = f"The {self.task.kind} task raised {type(error).__name__}: {error}"[:500]
            return self._abort_attempt(
                partial(leases.fail_task, task=self.task, reason=f"{reason}.")
            )
        self.execution.checkpoint_store.delete_all()
        logger.info("Finished a task in %.2f s", time.monotonic() - self._started_at)
        return ready_tasks

    def renew_lease(self, session: Session) -> None:
        """Renew the lease, and store the epochs and fits that finished since the last call."""
        expires_at = time.time() + self._settings.lease_seconds
        if not leases.renew_lease(session, self.task, self._settings.lease_seconds):
            self._is_lease_lost = True
            return
        new_fits = self.execution.finished_fits[self._recorded_fit_count :]
        if new_fits or self.execution.epochs.has_pending_epochs:

            def write_progress(session: Session) -> None:
                record_fit_results(session, self.run.id, dict(new_fits))
                self._emit_epochs(session)

            leases.report_progress(
                session, self.task, self.execution.epochs.fraction_done, write_progress
            )

        def update_local_state() -> None:
            self._lease_expires_at, self._recorded_fit_count = (
                expires_at,
                self._recorded_fit_count + len(new_fits),
            )

        call_after_commit(session, update_local_state)

    def _raise_if_lease_lost(self) -> None:
        if self._is_lease_lost:
            raise LeaseLost

    def _confirm_lease(self) -> None:
        """Renew the lease before a file write if it may have expired, as after a suspension."""
        if time.time() > self._lease_expires_at - self._settings.lease_seconds / 2:
            self._run_write_transaction(self.renew_lease)
        self._raise_if_lease_lost()

    def _raise_if_preempted(self) -> None:
        if time.monotonic() - self._started_at >= self._settings.turn_seconds:
            with self._backend.database.begin_read_session() as session:
                if fairness.should_preempt(session, self.task, PREEMPTION_MIN_WAIT_SECONDS):
                    raise TaskPreempted

    def _add_run_metadata(self, write_result: ResultWriter) -> ResultWriter:
        """Extend `write_result` to record the remaining epochs and this machine's description."""
        machine = describe_machine(self.execution.device)

        def write_result_and_metadata(session: Session) -> None:
            self._emit_epochs(session)
            run = session.get_one(RunRecord, self.run.id)
            if machine not in run.machines:
                run.machines = [*run.machines, machine]
            write_result(session)

        return write_result_and_metadata

    def _emit_epochs(self, session: Session) -> None:
        run = session.get_one(RunRecord, self.run.id)
        progress.emit_epochs(session, run, self.execution.epochs.pop_epochs())

    def _abort_attempt(self, transition: TaskTransition) -> list[TaskRecord]:
        def record_fits_and_transition(session: Session) -> list[TaskRecord]:
            self.renew_lease(session)
            return transition(session)

        return self._run_write_transaction(record_fits_and_transition)

    def _run_write_transaction[Result](self, operation: Callable[[Session], Result]) -> Result:
        """Retry without a timeout during a database outage, so that finished work is not lost."""

        def run_transaction() -> Result:
            with self._backend.database.begin_write_session() as session:
                return operation(session)

        return retry_on_outage(run_transaction, self._settings.heartbeat_seconds)
