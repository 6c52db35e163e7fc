"""Releasing the test scores that a share has hidden from its users."""

from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.access import accounts
from heldout_core.schema import ResponseModel
from heldout_core.seal import hidden_scores
from heldout_core.seal.share_ledgers import derive_ledger_id
from heldout_core.store.queries import filter_shared_runs
from heldout_core.store.records import RunRecord, ShareRecord


class ScoreRelease(ResponseModel):
    still_hidden_from: list[str]
    """The users from whom another share of these rows hides the scores. Release that one too."""


def release_scores(session: Session, dataset_id: str) -> ScoreRelease:
    """Release the scores to the share's users, and to those who have runs from an earlier one."""
    ledger_ids: dict[str, set[str]] = defaultdict(set)
    query = filter_shared_runs(select(RunRecord.owner, RunRecord.ledgers), dataset_id)
    for user, run_ledger_ids in session.execute(query):
        ledger_ids[user].update(run_ledger_ids)
    if share := session.get(ShareRecord, dataset_id):
        # This includes shares of other uploads of the table, which have inherited the term.
        for other in session.scalars(select(ShareRecord).filter_by(ledger_id=share.ledger_id)):
            if share.includes_users_of(other):
                other.hide_test_scores = False
        for user in share.users or accounts.list_users(session):
            ledger_ids[user].add(derive_ledger_id(share.ledger_id, user))
    return ScoreRelease(
        still_hidden_from=[
            user
            for user in sorted(ledger_ids)
            if not hidden_scores.release_ledger(session, user, ledger_ids[user])
        ]
    )
