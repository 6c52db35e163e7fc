"""Detection of other shares that cover or have covered the same rows, across all users."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.access import accounts
from heldout_core.data.hashing import Hashes, is_in
from heldout_core.data.identity import TableIdentity, identify_table, match_parent_rows
from heldout_core.data.row_aliases import RowAliases, pair_row_ids
from heldout_core.errors import Conflict
from heldout_core.seal import ledger, ledger_groups, ledger_keys, seen_rows, share_ledgers
from heldout_core.seal.seen_rows import SeenSplit, count_exposed_rows
from heldout_core.services import datasets
from heldout_core.store.backend import Backend
from heldout_core.store.files import FileStore
from heldout_core.store.records import DatasetRecord, LookRecord, ShareRecord, TokenRecord


@dataclass(frozen=True)
class SharedTable:
    """A share's dataset or its test dataset."""

    backend: Backend
    dataset: DatasetRecord

    @cached_property
    def frame(self) -> pd.DataFrame:
        return datasets.to_frame(datasets.load_dataset(self.backend, self.dataset))

    @cached_property
    def identity(self) -> TableIdentity:
        return identify_table(self.frame, ledger_keys.LOOKUP_SAMPLE_COUNT)

    @cached_property
    def row_ids(self) -> Hashes:
        return datasets.load_row_ids(self.backend, self.dataset.id)


@dataclass(frozen=True)
class Overlaps:
    shares: list[ShareRecord]
    seen_splits: list[SeenSplit]
    ledger_ids: list[str]
    row_alias_ids: list[str]
    aliases: RowAliases
    """Makes the row ids of all these shares and splits comparable."""


def get_tables(backend: Backend, session: Session, share: ShareRecord) -> list[SharedTable]:
    dataset_ids = filter(None, [share.dataset_id, share.split["test_dataset"]])
    return [
        SharedTable(backend, datasets.get_record(session, dataset_id)) for dataset_id in dataset_ids
    ]


def add_ancestors(session: Session, tables: list[SharedTable]) -> list[SharedTable]:
    """Return `tables` and the stored datasets that they are edits of, at any depth."""
    tables = list(tables)
    # The loop also visits the parents that it appends.
    for table in tables:
        if table.dataset.parent and (parent := session.get(DatasetRecord, table.dataset.parent)):
            tables.append(SharedTable(table.backend, parent))
    return tables


def find_related_ledger_ids(session: Session, tables: list[SharedTable]) -> set[str]:
    """Return the ids of all users' ledgers that cover `tables` or their ancestors."""
    owner_queries = (select(record.owner) for record in (DatasetRecord, LookRecord))
    users = {"", *session.scalars(select(TokenRecord.owner).union(*owner_queries))}
    ledger_ids = set()
    for table in add_ancestors(session, tables):
        ledger_ids.add(table.dataset.ledger_id)
        for user in users:
            overlapping = ledger_keys.find_overlapping_tables(session, table.identity, user)
            ledger_ids.update(overlapping.values())
        # A user's ledger covers built-in datasets and other users' datasets without an upload.
        for edit in datasets.find_column_edits(session, table.identity):
            keys = (ledger_keys.salt_key(int(edit.fingerprint, 16), user) for user in users)
            user_ledger_ids = (ledger_keys.find_ledger_id(session, key) for key in keys)
            ledger_ids.update([edit.ledger_id, *filter(None, user_ledger_ids)])
    return ledger_ids


def find_overlapping_shares(
    backend: Backend, session: Session, ledger_ids: set[str]
) -> list[ShareRecord]:
    """Return the stored shares of tables that one of `ledger_ids` covers, or of their edits."""
    shares = []
    for share in session.scalars(select(ShareRecord)):
        tables = add_ancestors(session, get_tables(backend, session, share))
        if ledger_ids & {share.ledger_id, *(table.dataset.ledger_id for table in tables)}:
            shares.append(share)
    return shares


def match_rows(tables: list[SharedTable], other_tables: list[SharedTable]) -> list[Hashes]:
    """Return pairs of row ids that different uploads assigned to the same row."""
    pairs = [pair_row_ids(table.row_ids, table.identity.rows) for table in (*tables, *other_tables)]
    for table in tables:
        for other in other_tables:
            is_same = table.dataset.fingerprint == other.dataset.fingerprint
            if not is_same and datasets.is_column_edit(table.identity, other.dataset):
                indices = match_parent_rows(table.frame, other.frame)
                is_matched = indices >= 0
                pairs.append(
                    pair_row_ids(table.row_ids[is_matched], other.row_ids[indices[is_matched]])
                )
    return pairs


def find_overlaps(backend: Backend, session: Session, share: ShareRecord) -> Overlaps:
    """Find the shares of the same rows, and what the share's users have seen of them.

    Of `share`, only the data sets, the ledger and the users are read.
    """
    files, tables = backend.files, get_tables(backend, session, share)
    ledger_ids = {share.ledger_id} | find_related_ledger_ids(session, tables)
    other_shares = find_overlapping_shares(backend, session, ledger_ids)
    alias_ids = ledger_groups.get_row_alias_ids(
        session, *(table.dataset.ledger_id for table in tables)
    )
    other_tables = []
    for other_share in other_shares:
        alias_ids.update(other_share.row_alias_ids)
        if other_share.dataset_id == share.dataset_id:
            ledger_ids.update(other_share.related_ledger_ids)
        other_tables += get_tables(backend, session, other_share)
    ledger_ids |= {other_share.ledger_id for other_share in other_shares}
    users = share.users or accounts.list_users(session)
    if seen_splits := seen_rows.list_seen_splits(session, ledger_ids, users):
        # A withdrawn share has no record, but its users' ledgers have its row ids.
        opened_ids = share_ledgers.find_opened_ledgers(session, ledger_ids, users)
        alias_ids.update(ledger_groups.get_row_alias_ids(session, *opened_ids))
        other_tables += _list_uploads(backend, session, set(opened_ids.values()))
    if other_tables:
        alias_ids.update(ledger_groups.save_row_aliases(files, match_rows(tables, other_tables)))
    aliases = ledger_groups.load_row_aliases(files, alias_ids)
    return Overlaps(other_shares, seen_splits, sorted(ledger_ids), sorted(alias_ids), aliases)


def _list_uploads(backend: Backend, session: Session, ledger_ids: set[str]) -> list[SharedTable]:
    """Return one upload of each table in these ledgers."""
    query = select(DatasetRecord).where(DatasetRecord.ledger_id.in_(ledger_ids))
    uploads = {(upload.ledger_id, upload.fingerprint): upload for upload in session.scalars(query)}
    return [SharedTable(backend, upload) for upload in uploads.values()]


def check_test_rows(files: FileStore, share: ShareRecord, overlaps: Overlaps) -> None:
    """Raise Conflict if a user has seen test rows of `share`, or would see those of any share."""
    split = ledger.load_split(files, share.split_digest, overlaps.aliases)
    for other in overlaps.shares:
        if other.users and share.users and {*other.users}.isdisjoint(share.users):
            continue
        other_split = ledger.load_split(files, other.split_digest, overlaps.aliases)
        if count_exposed_rows(split, other_split[2]) or count_exposed_rows(other_split, split[2]):
            raise Conflict(
                f"These rows are shared as '{other.dataset_id}' with another split, so users would "
                "see test rows. Use the same target and split, or withdraw that share first."
            )
        if _exposes_target(share, other) and is_in(split[2], other_split[2]).any():
            raise Conflict(
                f"These rows are shared as '{other.dataset_id}' with target='{other.target}', so "
                "`test_features` would expose one share's test labels as the other's features. "
                "Use the same target, or withdraw that share first."
            )
    exposure = seen_rows.find_exposure(
        files, overlaps.seen_splits, share.split_digest, share.target, overlaps.aliases
    )
    if exposure:
        seen_split, row_count = exposure
        raise Conflict(
            f"User '{seen_split.user}' has seen {row_count:,} of the {len(split[2]):,} test rows "
            "of this split, through an earlier share. Keep that share's target and remove "
            "`split`, set `users` to those who have not run on it, or give new rows as "
            "split.test_dataset."
        )


def _exposes_target(share: ShareRecord, other: ShareRecord) -> bool:
    """Whether two shares have different targets, and one of them hands out test features."""
    if share.dataset_id == other.dataset_id or share.target.casefold() == other.target.casefold():
        return False
    return share.test_features or other.test_features
