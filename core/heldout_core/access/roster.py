"""The roster: each user's run count, looks and evaluated champions."""

from collections import defaultdict
from datetime import UTC, datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from heldout_core.access import accounts
from heldout_core.schema import Row
from heldout_core.store.records import LookRecord, RunRecord

EMPTY_LOOK_FIELDS = dict.fromkeys(["look", "looked_at", "dataset", "run_id", "champion", "model"])


def build_roster(session: Session, dataset_id: str | None, every_look: bool) -> list[Row]:
    """Return a row for each user's latest look, or for all looks with `every_look`.

    Reporting the best look would reward repeated evaluations.
    """
    run_count_query = select(RunRecord.owner, func.count()).group_by(RunRecord.owner)
    look_query = select(LookRecord).order_by(LookRecord.id)
    if dataset_id:
        run_count_query = run_count_query.where(RunRecord.spec["dataset"].as_string() == dataset_id)
        look_query = look_query.filter_by(dataset_id=dataset_id)
    run_counts = dict(session.execute(run_count_query).all())
    # Deduplicate by run id: a look at two tables is recorded in both ledgers.
    looks_by_user: dict[str, dict[str, LookRecord]] = defaultdict(dict)
    for look in session.scalars(look_query):
        looks_by_user[look.owner][look.run_id] = look
    rows: list[Row] = []
    for user in sorted({*accounts.list_users(session), *run_counts, *looks_by_user}):
        look_rows = [
            _serialize_look(look_number, look)
            for look_number, look in enumerate(looks_by_user[user].values(), 1)
        ]
        user_row = {
            "user": user,
            "runs": run_counts.get(user, 0),
            "looks": len(look_rows),
        } | EMPTY_LOOK_FIELDS
        rows += [user_row | look for look in (look_rows if every_look else look_rows[-1:]) or [{}]]
    return rows


def _serialize_look(look_number: int, look: LookRecord) -> Row:
    return {
        "look": look_number,
        "looked_at": datetime.fromtimestamp(look.created_at, UTC).isoformat(timespec="seconds"),
        "dataset": look.dataset_id,
        "run_id": look.run_id,
    } | (look.champion or {})
