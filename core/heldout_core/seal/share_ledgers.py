"""Each user's ledger for shared rows.

It is separate from the ledgers of the user's uploads, since a link between them would let the user
test whether an uploaded row is a test row.
"""

import hashlib
from collections.abc import Collection, Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.seal import ledger_groups
from heldout_core.store.records import DatasetRecord, LedgerRecord, ShareRecord


def derive_ledger_id(administrator_ledger_id: str, user: str) -> str:
    return hashlib.sha256(f"{administrator_ledger_id} {user}".encode()).hexdigest()[:16]


def find_related_shares(session: Session, share: ShareRecord) -> list[ShareRecord]:
    """The stored shares that cover some of the same rows, including this one."""
    query = select(ShareRecord).where(ShareRecord.ledger_id.in_(share.related_ledger_ids))
    return list(session.scalars(query))


def find_opened_ledgers(
    session: Session, administrator_ledger_ids: Collection[str], users: Iterable[str]
) -> dict[str, str]:
    """Map the id of each existing ledger of `users` to the id that it is derived from."""
    opened_ids: dict[str, str] = {}
    for user in users:
        source_ids = {derive_ledger_id(source, user): source for source in administrator_ledger_ids}
        query = select(LedgerRecord.id).where(LedgerRecord.id.in_(source_ids))
        opened_ids |= {ledger_id: source_ids[ledger_id] for ledger_id in session.scalars(query)}
    return opened_ids


def open_ledger(
    session: Session, share: ShareRecord, user: str, related_shares: list[ShareRecord]
) -> str:
    """Return the user's ledger id, joined with those of all shares of the rows, past ones too."""
    ledger_id = derive_ledger_id(share.ledger_id, user)
    terms = [other for other in (share, *related_shares) if other.includes(user)]
    administrator_ledger_ids = {other.ledger_id for other in terms}
    # A later share may have only the test rows in common with this one.
    if test_dataset_id := share.split["test_dataset"]:
        administrator_ledger_ids.add(session.get_one(DatasetRecord, test_dataset_id).ledger_id)
    for administrator_ledger_id in administrator_ledger_ids:
        derived_id = derive_ledger_id(administrator_ledger_id, user)
        caps = [other.max_looks for other in terms if other.ledger_id == administrator_ledger_id]
        if not session.get(LedgerRecord, derived_id):
            session.add(LedgerRecord(id=derived_id, max_looks=min(caps, default=None)))
    for other in terms:
        if other.hide_test_scores:
            derived_id = derive_ledger_id(other.ledger_id, user)
            session.get_one(LedgerRecord, derived_id).hides_test_scores = True
    administrator_ledger_ids.update(share.related_ledger_ids)
    related_ids = [derive_ledger_id(other_id, user) for other_id in administrator_ledger_ids]
    ledger_groups.join_ledgers(session, ledger_id, related_ids, row_alias_ids=share.row_alias_ids)
    return ledger_id
