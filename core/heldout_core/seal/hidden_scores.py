"""Test scores that a share hides from its users until an administrator releases them.

The state is in each user's ledger. So it also covers other shares of the same rows, and runs that
are evaluated after the share is withdrawn.
"""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.schema import Row
from heldout_core.seal import ledger_groups
from heldout_core.seal.share_ledgers import derive_ledger_id
from heldout_core.store.records import LedgerRecord, RunRecord, ShareRecord

# An allowlist, so that a new field of an evaluation is hidden too.
VISIBLE_EVALUATION_FIELDS = {
    *("champion", "finalists", "refit", "state", "error"),
    *("threshold_rule", "prior_looks", "previously_used"),
}
TEST_ARTIFACT_PREFIX = "test."


def are_scores_hidden(session: Session, run: RunRecord, is_admin: bool = False) -> bool:
    return run.uses_share and not is_admin and is_ledger_hiding(session, run.ledgers)


def is_ledger_hiding(session: Session, ledger_ids: Iterable[str]) -> bool:
    is_member = LedgerRecord.id.in_(ledger_groups.select_members(*ledger_ids))
    query = select(LedgerRecord.id).where(is_member, LedgerRecord.hides_test_scores)
    return session.scalar(query.limit(1)) is not None


def release_ledger(session: Session, user: str, ledger_ids: Iterable[str]) -> bool:
    """Show `user` the scores in these ledgers. Returns False if a stored share still hides them."""
    shares = session.scalars(select(ShareRecord).filter_by(hide_test_scores=True))
    hiding_ids = {
        derive_ledger_id(share.ledger_id, user) for share in shares if share.includes(user)
    }
    members = ledger_groups.get_members(session, *ledger_ids)
    for member in members:
        member.hides_test_scores = member.id in hiding_ids
    return not any(member.hides_test_scores for member in members)


def redact_evaluation(evaluation: Row) -> Row:
    visible = {name: evaluation[name] for name in evaluation if name in VISIBLE_EVALUATION_FIELDS}
    return visible | {"scores_hidden": True}


def redact_model_card(card: Row) -> Row:
    """The notes are removed too, since they count the classes of the test rows."""
    return card | {"test": {}, "baseline": {}, "notes": [], "scores_hidden": True}
