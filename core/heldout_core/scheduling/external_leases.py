"""Leases on a run's external tasks, which the process of the run's owner holds.

A lease id is a task's id and attempt number. An expired lease stays usable until another claim
takes its task, so a suspended process loses no finished fit.
"""

import time
from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.errors import LeaseExpired
from heldout_core.scheduling import leases
from heldout_core.scheduling.grouping import EXTERNAL_QUEUE
from heldout_core.store.records import TaskRecord


def format_lease_id(task: TaskRecord) -> str:
    return f"{task.id}-{task.attempt}"


def list_claimable_tasks(session: Session, run_id: str, max_count: int) -> list[TaskRecord]:
    """List the unclaimed and the expired tasks, the longest first."""
    is_claimable = TaskRecord.lease_until.is_(None) | (TaskRecord.lease_until < time.time())
    query = select(TaskRecord).filter_by(run_id=run_id, queue=EXTERNAL_QUEUE).where(is_claimable)
    query = query.order_by(TaskRecord.work.desc(), TaskRecord.ready_at)
    return list(session.scalars(query.limit(max_count)))


def claim_tasks(
    session: Session, run_id: str, max_count: int, lease_seconds: float
) -> list[TaskRecord]:
    claimed_tasks = []
    for task in list_claimable_tasks(session, run_id, max_count):
        if task.lease_until is not None:
            leases.release_task(session, task)
        if claimed := leases.claim_task(session, task.id, lease_seconds):
            claimed_tasks.append(claimed[0])
    return claimed_tasks


def list_leased_tasks(session: Session, run_id: str, lease_ids: Iterable[str]) -> list[TaskRecord]:
    """List the tasks of those `lease_ids` that are still held."""
    query = select(TaskRecord).filter_by(run_id=run_id, queue=EXTERNAL_QUEUE)
    tasks = session.scalars(query.where(TaskRecord.lease_until.is_not(None)))
    requested_ids = set(lease_ids)
    return [task for task in tasks if format_lease_id(task) in requested_ids]


def find_leased_task(session: Session, run_id: str, lease_id: str) -> TaskRecord:
    for task in list_leased_tasks(session, run_id, [lease_id]):
        return task
    raise LeaseExpired(
        f"Run '{run_id}' has no such lease: its task is finished, cancelled or claimed again. "
        "Claim another task."
    )
