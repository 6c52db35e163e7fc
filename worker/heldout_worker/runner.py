"""The worker loop: it runs one task at a time, while a heartbeat thread renews the lease."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from sqlalchemy import delete, select

from heldout_core import logs
from heldout_core.scheduling import fairness, leases, recovery
from heldout_core.store.backend import Backend
from heldout_core.store.outages import Outage, format_with_cause
from heldout_core.store.records import TaskRecord, WorkerRecord, generate_id
from heldout_worker import cleanup
from heldout_worker.attempt import Attempt
from heldout_worker.machine import get_device_name

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, backend: Backend, queue: str, device: str, worker_id: str = "") -> None:
        self._backend = backend
        self._queue = queue
        self._device = device
        self._id = worker_id or generate_id()
        self._settings = backend.settings
        self._attempt: Attempt | None = None
        self._work_lock = threading.Lock()
        self._shutdown_event = threading.Event()
        self._started_at = time.time()
        self._last_heartbeat_at = self._connected_since = time.monotonic()

    def requeue_own_tasks(self) -> None:
        """Requeue the tasks that this worker id held before a restart, even if still leased."""
        with self._backend.database.begin_write_session() as session:
            requeued_tasks = recovery.requeue_tasks(session, TaskRecord.worker_id == self._id)
        self._backend.broker.publish(requeued_tasks)

    def drain_queue(self, min_wait_seconds: float = 0) -> None:
        """Run tasks until none is ready.

        Start only if a task has been ready for `min_wait_seconds`.
        """
        with self._work_lock, _log_and_suppress_errors("Polling for tasks"):
            # Check in a read transaction first, since most messages are for tasks that are already
            # finished.
            query = (
                select(TaskRecord.id)
                .where(fairness.is_ready(self._queue, min_wait_seconds))
                .limit(1)
            )
            with self._backend.database.begin_read_session() as session:
                has_ready_task = session.scalar(query) is not None
            while has_ready_task:
                has_ready_task = self.run_next_task()

    def run_next_task(self) -> bool:
        """Claim and run the highest-priority task. Returns whether there was one."""
        with self._backend.database.begin_write_session() as session:
            if self._shutdown_event.is_set():
                return False
            # A claim may have been committed although an outage lost its response.
            leases.release_worker_tasks(session, self._id)
            task_id = fairness.select_next_task(session, self._queue)
            claimed = task_id and leases.claim_task(
                session, task_id, self._settings.lease_seconds, self._id
            )
        if not claimed:
            return False
        task, run = claimed
        with logs.bind_fields(run_id=run.id, task_id=task.id, kind=task.kind, attempt=task.attempt):
            logger.info("Started a task")
            self._attempt = Attempt(self._backend, task, run, self._device)
            try:
                ready_tasks = self._attempt.execute()
            finally:
                self._attempt = None
            # This worker claims one of the tasks itself, so that task needs no wake-up message.
            next_task = next((task for task in ready_tasks if task.queue == self._queue), None)
            self._backend.broker.publish(task for task in ready_tasks if task is not next_task)
            with _log_and_suppress_errors("Cleaning up"):
                cleanup.clean_up_after_task(self._backend, run.id)
        return True

    def start_periodic_tasks(self) -> None:
        interval = self._settings.heartbeat_seconds
        self._start_periodic_task("A heartbeat", self.send_heartbeat, interval)
        self._start_periodic_task("Pruning messages", self._backend.broker.prune, 5 * interval)
        # With polling, a lost message or an unavailable broker only delays a task.
        self._start_periodic_task(
            "Polling for tasks", lambda: self.drain_queue(min_wait_seconds=interval), interval
        )
        delete_orphans = partial(cleanup.delete_orphaned_files, self._backend)
        self._start_periodic_task(
            "Deleting orphaned files", delete_orphans, cleanup.ORPHAN_MIN_AGE_SECONDS
        )

    def _start_periodic_task(
        self, description: str, operation: Callable[[], None], interval: float
    ) -> None:
        def repeat_until_shutdown() -> None:
            while not self._shutdown_event.is_set():
                with _log_and_suppress_errors(description):
                    operation()
                self._shutdown_event.wait(interval)

        threading.Thread(target=repeat_until_shutdown, daemon=True).start()

    def send_heartbeat(self) -> None:
        lease_seconds = self._settings.lease_seconds
        with self._backend.database.begin_write_session() as session:
            if self._shutdown_event.is_set():
                return
            session.merge(self._build_worker_record())
            now = time.monotonic()
            elapsed_seconds = now - self._last_heartbeat_at
            if attempt := self._attempt:
                attempt.renew_lease(session)
                fairness.record_usage(session, attempt.run, min(elapsed_seconds, lease_seconds))
        self._last_heartbeat_at = now
        # All leases expire during an outage. Delay recovery by `lease_seconds / 4` so that live
        # workers can renew them.
        if elapsed_seconds > lease_seconds / 2:
            self._connected_since = now
        if now - self._connected_since >= lease_seconds / 4:
            # A separate transaction, so that an error in another worker's task cannot roll back the
            # renewal.
            with self._backend.database.begin_write_session() as session:
                if time.monotonic() - now < lease_seconds / 4:
                    recovery.requeue_expired_tasks(session, lease_seconds)

    def _build_worker_record(self) -> WorkerRecord:
        return WorkerRecord(
            id=self._id,
            queue=self._queue,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=get_device_name(self._device),
            started_at=self._started_at,
            alive_until=time.time() + self._settings.lease_seconds,
        )

    def shutdown(self) -> None:
        """Deregister the worker and release its current task, without counting a failure."""
        self._shutdown_event.set()
        with (
            _log_and_suppress_errors("Deregistering the worker"),
            self._backend.database.begin_write_session() as session,
        ):
            session.execute(delete(WorkerRecord).filter_by(id=self._id))
            if attempt := self._attempt:
                attempt.renew_lease(session)
            leases.release_worker_tasks(session, self._id)


@contextmanager
def _log_and_suppress_errors(description: str) -> Iterator[None]:
    try:
        yield
    except Outage as error:
        logger.warning("%s failed. %s", description, format_with_cause(error))
    except Exception:
        logger.exception("%s failed", description)
