"""Sharing a dataset: its target and split are fixed, and each user's looks are capped."""

from dataclasses import replace
from typing import Any, cast

from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.access import accounts
from heldout_core.access.accounts import Caller
from heldout_core.data.spec import DataSpec, SplitSpec, Task
from heldout_core.errors import NotFound
from heldout_core.schema import Spec
from heldout_core.seal import hidden_scores, ledger, ledger_groups, share_ledgers
from heldout_core.services import datasets, share_overlaps, shared_runs, shared_splits
from heldout_core.services.score_release import release_scores
from heldout_core.store.backend import Backend
from heldout_core.store.records import DatasetRecord, ShareRecord

SPLIT_COLUMNS = ("target", "task", "split", "split_digest", "sizes", "columns", "fingerprint")
RULE_FIELDS = {"group", "group_stem", "time", "adjacent_rows"}


class ShareTerms(Spec):
    """When the dataset is shared already, a term that is left out keeps its value."""

    max_looks: int = Field(default=1, ge=0, le=10**9)
    """The test evaluations that each user may have, the past ones included."""
    target: str | None = None
    """The column to predict. A built-in data set supplies its own."""
    task: Task | None = None
    """By default, inferred from the target's values."""
    split: SplitSpec = SplitSpec()
    """How rows are assigned to training, validation and test, in every user's runs."""
    users: list[str] | None = Field(default=None, min_length=1)
    """Null for all users, also those who get a token later."""
    test_features: bool = False
    """Let users download the rows, so that they can bring their own models. Test rows come
    shuffled and without labels. IDs and copies of the target are withheld."""
    released_columns: list[str] | None = Field(default=None, min_length=1)
    """The only features that users' models get. If null, with `test_features` all but IDs and the
    columns that give the target away, and without it all."""
    hide_test_scores: bool = False
    """Hide their test scores from users until you release them. Setting it to false does that."""


def share_dataset(backend: Backend, dataset_id: str, terms: ShareTerms, admin: Caller) -> None:
    lineage = datasets.get_lineage(backend, dataset_id, admin)
    # Reading and matching rows takes too long for a write transaction. So the share is built from
    # a snapshot, and built again if any share has changed since.
    while True:
        with backend.database.begin_read_session() as session:
            snapshot = _snapshot_shares(session)
            previous_share = _find_previous_share(session, lineage)
        record, related_ids = _build_share(backend, lineage, terms, previous_share)
        with backend.database.begin_write_session() as session:
            if _snapshot_shares(session) == snapshot:
                _store_share(session, record, related_ids, "max_looks" in terms.model_fields_set)
                if "hide_test_scores" in terms.model_fields_set and not terms.hide_test_scores:
                    release_scores(session, dataset_id)
                return


def withdraw_share(backend: Backend, dataset_id: str) -> None:
    """Block new runs on the dataset. Existing runs, looks and caps remain."""
    with backend.database.begin_write_session() as session:
        if not (record := session.get(ShareRecord, dataset_id)):
            raise NotFound(f"The data set '{dataset_id}' is not shared.")
        # The links to other shares are lost with the record, so they become joins first.
        related_shares = share_ledgers.find_related_shares(session, record)
        for user in record.users or accounts.list_users(session):
            share_ledgers.open_ledger(session, record, user, related_shares)
        session.delete(record)


def _snapshot_shares(session: Session) -> list[tuple[Any, ...]]:
    query = select(ShareRecord.__table__).order_by(ShareRecord.dataset_id)
    return [tuple(row) for row in session.execute(query)]


def _find_previous_share(session: Session, lineage: ledger.Lineage) -> ShareRecord | None:
    """Return the dataset's share, or else the administrator's share of an identical upload."""
    query = select(ShareRecord).filter_by(ledger_id=lineage.ledger_id).join(DatasetRecord)
    query = query.where(DatasetRecord.fingerprint == lineage.dataset.fingerprint)
    latest_query = query.order_by(DatasetRecord.created_at.desc()).limit(1)
    return session.get(ShareRecord, lineage.dataset.id) or session.scalar(latest_query)


def _build_share(
    backend: Backend, lineage: ledger.Lineage, terms: ShareTerms, previous_share: ShareRecord | None
) -> tuple[ShareRecord, list[str]]:
    """Return the share, and the data set ids of the stored shares of its rows."""

    def get_term(name: str) -> Any:
        uses_previous_value = previous_share and name not in terms.model_fields_set
        return getattr(previous_share if uses_previous_value else terms, name)

    record = ShareRecord(
        dataset_id=lineage.dataset.id,
        ledger_id=lineage.ledger_id,
        users=get_term("users"),
        max_looks=get_term("max_looks"),
        hide_test_scores=get_term("hide_test_scores"),
        test_features=get_term("test_features"),
    )
    target, task, split = terms.target, terms.task, terms.split
    column_names = terms.released_columns
    if previous_share and "split" not in terms.model_fields_set:
        split = shared_runs.get_split(previous_share)
    if (
        previous_share
        and (target or previous_share.target).strip().casefold() == previous_share.target.casefold()
    ):
        target, task = previous_share.target, task or cast(Task, previous_share.task)
        column_names = get_term("released_columns")
        if not split.model_fields_set & RULE_FIELDS:
            # Another outcome of the dependence check would seal rows that users have seen.
            rule_fields = shared_runs.get_split(previous_share).model_dump(include=RULE_FIELDS)
            split = split.model_copy(update=rule_fields)
    spec = DataSpec(dataset=record.dataset_id, target=target, task=task, split=split)
    shared_splits.check_test_dataset(backend, spec)
    record.split = split.model_dump(mode="json")
    with backend.database.begin_read_session() as session:
        overlaps = share_overlaps.find_overlaps(backend, session, record)
    record.related_ledger_ids, record.row_alias_ids = overlaps.ledger_ids, overlaps.row_alias_ids
    if (
        previous_share
        and previous_share.dataset_id == record.dataset_id
        and _has_split(previous_share, spec)
    ):
        for name in SPLIT_COLUMNS:
            setattr(record, name, getattr(previous_share, name))
        # Format 1 could seal rows that users had seen. Such a share can still be changed or closed.
        if record.users == previous_share.users:
            overlaps = replace(overlaps, seen_splits=[])
        share_overlaps.check_test_rows(backend.files, record, overlaps)
    else:
        shared_splits.draw_split(lineage, spec, record, overlaps, "split" in terms.model_fields_set)
    record.released_columns = None
    if record.test_features or column_names:
        record.released_columns = shared_runs.list_released_columns(
            backend, lineage, record, column_names
        )
    return record, [other_share.dataset_id for other_share in overlaps.shares]


def _has_split(record: ShareRecord, spec: DataSpec) -> bool:
    stored_fields = record.target, record.task, shared_runs.get_split(record)
    return (spec.target, spec.task, spec.split) == stored_fields


def _store_share(
    session: Session, record: ShareRecord, related_dataset_ids: list[str], sets_caps: bool
) -> None:
    accounts.check_users(session, record.users or (), "users")
    for dataset_id in filter(None, [record.dataset_id, record.split["test_dataset"]]):
        datasets.get_record(session, dataset_id)
    users = record.users or accounts.list_users(session)
    stored_share = session.get(ShareRecord, record.dataset_id)
    new_users = {user for user in users if not (stored_share and stored_share.includes(user))}
    # An update keeps the ledger that holds the users' caps, even if another administrator makes it.
    record.ledger_id = stored_share.ledger_id if stored_share else record.ledger_id
    record = session.merge(record)
    for dataset_id in related_dataset_ids:
        other_share = session.get_one(ShareRecord, dataset_id)
        other_share.related_ledger_ids = sorted({*other_share.related_ledger_ids, record.ledger_id})
        # Shares of two uploads of one table have the same caps, also for users who come later.
        is_covered = record.includes_users_of(other_share)
        if sets_caps and is_covered and other_share.ledger_id == record.ledger_id:
            other_share.max_looks = record.max_looks
    related_shares = share_ledgers.find_related_shares(session, record)
    for user in users:
        # Set before the join, so that a new share of already shared rows cannot increase a cap.
        if sets_caps:
            ledger_id = share_ledgers.derive_ledger_id(record.ledger_id, user)
            ledger_groups.set_cap(session, ledger_id, record.max_looks)
        ledger_id = share_ledgers.open_ledger(session, record, user, related_shares)
        if user in new_users:
            ledger_groups.join_ledgers(session, ledger_id, max_looks=record.max_looks)
        # Only a release shows scores that an earlier share of these rows has hidden.
        if not stored_share and hidden_scores.is_ledger_hiding(session, [ledger_id]):
            record.hide_test_scores = True
