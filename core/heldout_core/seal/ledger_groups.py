"""Ledgers that cover the same rows are joined into a group, and never separated.

Records keep the ledger id that they were written with, and every query resolves the group inside
its own transaction. So an id that was read before a join still finds all looks and the right cap.
"""

import hashlib
from collections.abc import Iterable

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from heldout_core.data.hashing import Hashes
from heldout_core.data.row_aliases import RowAliases
from heldout_core.store.files import FileStore
from heldout_core.store.records import LedgerRecord


def select_members(*ledger_ids: str) -> Select[str]:
    """The ids of all ledgers in the groups of `ledger_ids`."""
    group_ids = select(LedgerRecord.group_id).where(LedgerRecord.id.in_(ledger_ids))
    return select(LedgerRecord.id).where(LedgerRecord.group_id.in_(group_ids.correlate(None)))


def get_members(session: Session, *ledger_ids: str) -> list[LedgerRecord]:
    query = select(LedgerRecord).where(LedgerRecord.id.in_(select_members(*ledger_ids)))
    return list(session.scalars(query))


def join_ledgers(
    session: Session,
    ledger_id: str,
    other_ids: Iterable[str] = (),
    max_looks: int | None = None,
    row_alias_ids: Iterable[str] = (),
) -> None:
    """Join the groups under the lowest of their caps and `max_looks`. Unknown ids are ignored."""
    ledger = session.get_one(LedgerRecord, ledger_id)
    ledger.row_alias_ids = sorted({*ledger.row_alias_ids, *row_alias_ids})
    members = get_members(session, ledger_id, *other_ids)
    caps = [max_looks, *(member.max_looks for member in members)]
    lowest_cap = min((cap for cap in caps if cap is not None), default=None)
    for member in members:
        member.group_id, member.max_looks = ledger.group_id, lowest_cap


def set_cap(session: Session, ledger_id: str, max_looks: int | None) -> None:
    """Set `max_looks` for the whole group. No other operation can increase or remove a cap."""
    for member in get_members(session, ledger_id):
        member.max_looks = max_looks


def save_row_aliases(files: FileStore, pairs: Iterable[Hashes]) -> list[str]:
    """Store each nonempty (2, k) array of equivalent row ids. Returns their `row_alias_ids`."""
    alias_ids = []
    for array in pairs:
        if array.size:
            alias_id = int.from_bytes(hashlib.sha256(array.tobytes()).digest()[:12])
            files.save_aliases(alias_id, *array)
            alias_ids.append(str(alias_id))
    return alias_ids


def get_row_alias_ids(session: Session, *ledger_ids: str) -> set[str]:
    members = get_members(session, *ledger_ids)
    return {alias_id for member in members for alias_id in member.row_alias_ids}


def load_row_aliases(files: FileStore, alias_ids: Iterable[str]) -> RowAliases:
    return RowAliases([files.load_aliases(int(alias_id)) for alias_id in alias_ids])
