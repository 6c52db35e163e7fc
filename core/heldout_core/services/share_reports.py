"""Choosing the runs whose reports go into a share's archive."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core import limits
from heldout_core.errors import Conflict
from heldout_core.services.leaderboard import list_entries
from heldout_core.store.queries import filter_shared_runs
from heldout_core.store.records import RunRecord


def list_reported_runs(session: Session, dataset_id: str, every_run: bool) -> list[RunRecord]:
    """List each user's run on the leaderboard, or else their latest run, or all runs."""
    query = filter_shared_runs(select(RunRecord), dataset_id)
    runs = list(session.scalars(query.order_by(RunRecord.owner, RunRecord.created_at)))
    if not every_run:
        ranked_runs = {user: entry.run for user, entry in list_entries(session, dataset_id).items()}
        runs = list(({run.owner: run for run in runs} | ranked_runs).values())
    if len(runs) > limits.ARCHIVED_REPORTS:
        raise Conflict(
            f"An archive allows {limits.ARCHIVED_REPORTS:,} reports, got {len(runs):,}. Use "
            "runs=latest, or download single reports."
        )
    return runs
