"""Ledgers can be joined. Those that format 1 kept apart for one table are joined here."""

import hashlib
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("ledgers", sa.Column("group_id", sa.String, nullable=False, server_default=""))
    op.create_index("ix_ledgers_group_id", "ledgers", ["group_id"])
    for table, column in (
        ("ledgers", "row_alias_ids"),
        ("shares", "row_alias_ids"),
        ("shares", "related_ledger_ids"),
    ):
        op.add_column(table, sa.Column(column, sa.JSON, nullable=False, server_default="[]"))
    op.execute("UPDATE ledgers SET group_id = id")
    _join_ledgers_by_fingerprint(op.get_bind())


def _join_ledgers_by_fingerprint(connection: sa.Connection) -> None:
    def query(statement: str) -> list[Any]:
        return list(connection.execute(sa.text(statement)))

    users = {user for [user] in query("SELECT owner FROM tokens UNION SELECT owner FROM looks")}
    users |= {"", *(user for [user] in query("SELECT owner FROM runs"))}
    known_ids = {ledger_id for [ledger_id] in query("SELECT id FROM ledgers")}
    indexed = dict(query("SELECT DISTINCT fingerprint, ledger_id FROM ledger_keys"))
    # By a table's fingerprint, then by user.
    ledger_ids: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    fingerprints = {}
    for dataset_id, owner, fingerprint, ledger_id in query(
        "SELECT id, owner, fingerprint, ledger_id FROM datasets"
    ):
        fingerprints[dataset_id] = fingerprint
        ledger_ids[fingerprint][owner].add(ledger_id)
    for fingerprint, by_user in ledger_ids.items():
        for user in users:
            if indexed_id := indexed.get(_salt_key(fingerprint, user)):
                by_user[user].add(indexed_id)
    related_ids = {key: set().union(*by_user.values()) for key, by_user in ledger_ids.items()}
    groups = [ids for by_user in ledger_ids.values() for ids in by_user.values()]

    shares = sa.table(
        "shares",
        *map(sa.column, ("dataset_id", "ledger_id")),
        *(sa.column(name, sa.JSON) for name in ("split", "related_ledger_ids")),
    )
    tables_of_shares = [
        (share, {fingerprints.get(i) for i in (share.dataset_id, share.split["test_dataset"])})
        for share in connection.execute(sa.select(shares)).all()
    ]
    administrator_groups = list(related_ids.values())
    for share, tables in tables_of_shares:
        related = set(related_ids[fingerprints[share.dataset_id]])
        related |= {other.ledger_id for other, own in tables_of_shares if own & tables - {None}}
        administrator_groups.append(related)
        update = sa.update(shares).where(shares.c.dataset_id == share.dataset_id)
        connection.execute(update.values(related_ledger_ids=sorted(related)))
    for related in administrator_groups:
        if len(related) > 1:
            groups += [{_derive_id(each, user) for each in related} & known_ids for user in users]
    for group in groups:
        if len(group) > 1:
            _join_ledgers(connection, group)


def _join_ledgers(connection: sa.Connection, ledger_ids: set[str]) -> None:
    ledgers = sa.table("ledgers", *map(sa.column, ("id", "group_id", "max_looks")))
    query = sa.select(ledgers.c.group_id).where(ledgers.c.id.in_(ledger_ids))
    group_ids = set(connection.scalars(query))
    is_member = ledgers.c.group_id.in_(group_ids)
    lowest_cap = connection.scalar(sa.select(sa.func.min(ledgers.c.max_looks)).where(is_member))
    update = sa.update(ledgers).where(is_member)
    connection.execute(update.values(group_id=min(group_ids), max_looks=lowest_cap))


# A migration must not change with the application, so it has its own copies of these two hashes.
def _salt_key(fingerprint: str, user: str) -> int:
    content = bytes.fromhex(fingerprint)
    digest = hashlib.sha256(content + user.encode()).digest() if user else content
    return int.from_bytes(digest[:8], signed=True)


def _derive_id(administrator_ledger_id: str, user: str) -> str:
    return hashlib.sha256(f"{administrator_ledger_id} {user}".encode()).hexdigest()[:16]
