"""Finding a table's ledger by its rows. Keys are salted with the user's name."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.data.hashing import Hashes
from heldout_core.data.identity import TableIdentity, apply_row_aliases
from heldout_core.data.row_aliases import pair_row_ids
from heldout_core.seal import ledger_groups
from heldout_core.store.backend import Backend
from heldout_core.store.records import LedgerKeyRecord, LedgerRecord, generate_id

# A table is indexed by its lowest row hashes and looked up by more, so that a subset is found too.
INDEXED_SAMPLE_COUNT, LOOKUP_SAMPLE_COUNT, MIN_COMMON_SAMPLES = 64, 1024, 6


@dataclass(frozen=True)
class TableMatch:
    """A ledger that covers a table, and the ids that the table's rows have there."""

    ledger_id: str
    row_ids: Hashes


def salt_key(key: int, user: str) -> int:
    """Return a signed 64-bit hash of `key` and `user`, which fits a BIGINT column."""
    content = (key % 2**64).to_bytes(8)
    digest = hashlib.sha256(content + user.encode()).digest() if user else content
    return int.from_bytes(digest[:8], signed=True)


def find_ledger_id(session: Session, salted_fingerprint: int) -> str | None:
    query = select(LedgerKeyRecord.ledger_id).filter_by(fingerprint=salted_fingerprint)
    return session.scalar(query.limit(1))


def find_overlapping_tables(session: Session, identity: TableIdentity, user: str) -> dict[int, str]:
    """Ledger ids by salted fingerprint, for the user's tables that share rows with this one.

    The table itself comes first, if it is known, then the others by the size of the overlap.
    """
    fingerprint = salt_key(identity.fingerprint, user)
    keys = [fingerprint, *(salt_key(sample, user) for sample in identity.samples)]
    query = select(LedgerKeyRecord.fingerprint, LedgerKeyRecord.ledger_id)
    matches = session.execute(query.where(LedgerKeyRecord.key.in_(keys)))
    counts = Counter((table, ledger_id) for table, ledger_id in matches)
    exact_matches = [table for table in counts if table[0] == fingerprint]
    partial_matches = [
        table for table, count in counts.most_common() if count >= MIN_COMMON_SAMPLES
    ]
    return dict(exact_matches + partial_matches)


def register_table(
    backend: Backend,
    identity: TableIdentity,
    user: str,
    parents: Sequence[TableMatch] = (),
    max_looks: int | None = None,
) -> TableMatch:
    """Join every ledger of the user's that covers the table, or create one.

    `parents` are the tables that it edits. A known table keeps its ledger id and row ids.
    """
    files, fingerprint = backend.files, salt_key(identity.fingerprint, user)
    with backend.database.begin_write_session() as session:
        overlapping = find_overlapping_tables(session, identity, user)
        matches, is_known = list(parents), fingerprint in overlapping
        for table, ledger_id in overlapping.items():
            covered_ids = ledger_groups.select_members(*(match.ledger_id for match in matches))
            if table == fingerprint or ledger_id not in set(session.scalars(covered_ids)):
                match = TableMatch(
                    ledger_id, apply_row_aliases(identity.rows, *files.load_aliases(table))
                )
                matches.insert(0 if table == fingerprint else len(matches), match)
        primary = matches[0] if matches else TableMatch(generate_id(), identity.rows)
        if not is_known:
            # A table that spans several ledgers gets an id of its own. Shares derive users' ledgers
            # from that id, and sharing one of its parts must not lead to the others.
            if len({match.ledger_id for match in matches}) != 1:
                primary = TableMatch(generate_id(), primary.row_ids)
                session.add(LedgerRecord(id=primary.ledger_id))
                session.flush()
            if (aliases := pair_row_ids(identity.rows, primary.row_ids)).size:
                files.save_aliases(fingerprint, *aliases)
            samples = identity.samples[:INDEXED_SAMPLE_COUNT]
            session.add_all(
                LedgerKeyRecord(key=key, fingerprint=fingerprint, ledger_id=primary.ledger_id)
                for key in {fingerprint, *(salt_key(sample, user) for sample in samples)}
            )
        pairs = [pair_row_ids(primary.row_ids, match.row_ids) for match in matches]
        ledger_groups.join_ledgers(
            session,
            primary.ledger_id,
            [match.ledger_id for match in matches],
            max_looks,
            ledger_groups.save_row_aliases(files, pairs),
        )
        return primary
