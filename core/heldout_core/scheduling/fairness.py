"""Fair scheduling: select an owner first, then one of that owner's runs.

Priority goes to the fewest claimed tasks, then to the least recent worker time. This determines
when a task runs, never which fits it contains.
"""

import time
from collections import Counter

from sqlalchemy import ColumnElement, case, delete, func, select
from sqlalchemy.orm import Session

from heldout_core import limits
from heldout_core.errors import TooManyRuns
from heldout_core.store.queries import ACTIVE_STATES
from heldout_core.store.records import (
    RunRecord,
    TaskRecord,
    UsageRecord,
)

HALF_LIFE_SECONDS = 60
USAGE_RETENTION_SECONDS = 20 * HALF_LIFE_SECONDS
# Usage is rounded down to multiples of this, so that many small runs finish one after another and
# not all at the end.
STEP_SECONDS = 3


def is_ready(queue: str, min_wait_seconds: float = 0) -> ColumnElement[bool]:
    """SQL filter for the unclaimed tasks of `queue` that have been ready for `min_wait_seconds`."""
    is_unclaimed = (TaskRecord.queue == queue) & TaskRecord.lease_until.is_(None)
    is_due = TaskRecord.ready_at <= time.time() - min_wait_seconds
    # A new task is due immediately, even if it was created on a machine whose clock is ahead.
    return is_unclaimed & (is_due if min_wait_seconds else is_due | (TaskRecord.outage_count == 0))


def select_next_task(session: Session, queue: str) -> str | None:
    """Return a task id of the highest-priority run: a study task, or else the longest task."""
    run_owners = _get_run_owners(session, is_ready(queue))
    if not run_owners:
        return None
    run_id = (
        _select_next_run(session, queue, run_owners)
        if len(run_owners) > 1
        else next(iter(run_owners))
    )
    query = select(TaskRecord.id).filter_by(run_id=run_id).where(is_ready(queue))
    studies_first = case((TaskRecord.kind == "study", 0), else_=1)
    sort_keys = studies_first, TaskRecord.work.desc(), TaskRecord.ready_at
    return session.scalar(query.order_by(*sort_keys).limit(1))


def should_preempt(session: Session, task: TaskRecord, min_wait_seconds: float) -> bool:
    """Whether another run with a waiting task would have priority if `task` were released."""
    run_owners = _get_run_owners(
        session, is_ready(task.queue, min_wait_seconds) | (TaskRecord.id == task.id)
    )
    return (
        len(run_owners) > 1
        and _select_next_run(session, task.queue, run_owners, task.id) != task.run_id
    )


def record_usage(session: Session, run: RunRecord, seconds: float) -> None:
    now = time.time()
    session.execute(
        delete(UsageRecord).where(UsageRecord.counted_at < now - USAGE_RETENTION_SECONDS)
    )
    for account in _get_account_keys(run.owner, run.id):
        previous_seconds = (
            _compute_decayed_usage(usage) if (usage := session.get(UsageRecord, account)) else 0
        )
        session.merge(
            UsageRecord(account=account, seconds=previous_seconds + seconds, counted_at=now)
        )


def _get_run_owners(session: Session, task_filter: ColumnElement[bool]) -> dict[str, str]:
    """Map run id to owner for the runs with a task that matches `task_filter`, oldest run first."""
    has_matching_task = RunRecord.id.in_(select(TaskRecord.run_id).where(task_filter))
    query = (
        select(RunRecord.id, RunRecord.owner)
        .where(has_matching_task)
        .order_by(RunRecord.created_at)
    )
    return dict(session.execute(query).all())


def _select_next_run(
    session: Session, queue: str, run_owners: dict[str, str], excluded_task_id: str = ""
) -> str:
    claimed_query = select(RunRecord.owner, RunRecord.id).join(TaskRecord).filter_by(queue=queue)
    claimed_query = claimed_query.where(
        TaskRecord.lease_until.is_not(None), TaskRecord.id != excluded_task_id
    )
    worker_counts = Counter(
        account for row in session.execute(claimed_query) for account in _get_account_keys(*row)
    )
    usage_seconds = {
        usage.account: _compute_decayed_usage(usage)
        for usage in session.scalars(select(UsageRecord))
    }

    def get_priority_key(run_id: str) -> list[tuple[int, float]]:
        accounts = _get_account_keys(run_owners[run_id], run_id)
        return [
            (worker_counts[account], usage_seconds.get(account, 0) // STEP_SECONDS)
            for account in accounts
        ]

    return min(run_owners, key=get_priority_key)


def _get_account_keys(owner: str, run_id: str) -> tuple[str, str]:
    return f"owner {owner}", f"run {run_id}"


def _compute_decayed_usage(usage: UsageRecord) -> float:
    return float(usage.seconds * 0.5 ** ((time.time() - usage.counted_at) / HALF_LIFE_SECONDS))


def check_queue_limit(session: Session, owner: str) -> None:
    """Raise TooManyRuns if `owner` has reached the limit of queued or running runs."""
    max_runs = limits.QUEUED_RUNS if owner else limits.QUEUED_RUNS_WITHOUT_ACCOUNTS
    count_query = select(func.count()).where(
        RunRecord.state.in_(ACTIVE_STATES), RunRecord.owner == owner
    )
    if (session.scalar(count_query) or 0) >= max_runs:
        raise TooManyRuns(
            f"The limit of {max_runs:,} runs queued or running per user is reached. Wait for a "
            "run to finish, or cancel one."
        )
