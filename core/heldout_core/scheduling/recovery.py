"""Recovery of tasks whose worker died. It is safe to run on any worker at any time."""

import logging
import time

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from heldout_core import logs
from heldout_core.scheduling import fairness, leases, schedule
from heldout_core.scheduling.grouping import EXTERNAL_QUEUE
from heldout_core.store.records import TaskRecord, WorkerRecord

WORKER_DIED_MESSAGE = "The worker died during this task, most likely for lack of memory."
logger = logging.getLogger(__name__)


def requeue_expired_tasks(session: Session, lease_seconds: float) -> list[TaskRecord]:
    """Requeue tasks with expired leases, and return the tasks that can be claimed again."""
    now = time.time()
    session.execute(delete(WorkerRecord).where(WorkerRecord.alive_until < now))
    # The next claim takes over an expired external task, and counts no failure.
    is_expired = (TaskRecord.lease_until < now) & (TaskRecord.queue != EXTERNAL_QUEUE)
    requeued_tasks = requeue_tasks(session, is_expired)
    if not schedule.count_live_workers(session, "gpu"):
        # Without a GPU worker these tasks would never run. This includes runs with device='cuda'.
        statement = update(TaskRecord).where(
            fairness.is_ready("gpu", min_wait_seconds=lease_seconds)
        )
        requeued_tasks += session.scalars(statement.values(queue="cpu").returning(TaskRecord))
    return requeued_tasks


def requeue_tasks(session: Session, task_filter: ColumnElement[bool]) -> list[TaskRecord]:
    requeued_tasks = []
    for task in session.scalars(select(TaskRecord).where(task_filter)).all():
        with logs.bind_fields(run_id=task.run_id, task_id=task.id, worker_id=task.worker_id):
            logger.warning("Requeueing a task of a dead or unresponsive worker")
        requeued_tasks += leases.fail_task(session, task, WORKER_DIED_MESSAGE)
    return requeued_tasks
