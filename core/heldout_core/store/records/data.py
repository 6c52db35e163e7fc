"""Data sets and their ledgers."""

import time

from sqlalchemy import BigInteger, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from heldout_core.store.records.base import Json, Record


def _make_ledger_id_column() -> Mapped[str]:
    return mapped_column(ForeignKey("ledgers.id"), index=True)


class LedgerRecord(Record):
    """One user's ledger for a table and its edits. Joined ledgers share a `group_id` and a cap."""

    __tablename__ = "ledgers"

    id: Mapped[str] = mapped_column(primary_key=True)
    max_looks: Mapped[int | None]
    group_id: Mapped[str] = mapped_column(
        index=True, default=lambda context: context.get_current_parameters()["id"]
    )
    row_alias_ids: Mapped[list[str]] = mapped_column(default=list)
    """Ids of the files that list pairs of equivalent row ids."""
    hides_test_scores: Mapped[bool] = mapped_column(default=False)
    """Set by a share. It applies to the whole group until an administrator releases the scores."""


class LedgerKeyRecord(Record):
    """A lookup key for a table: its fingerprint, or the hash of one of its rows."""

    __tablename__ = "ledger_keys"

    key: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    fingerprint: Mapped[int] = mapped_column(BigInteger, primary_key=True, index=True)
    ledger_id: Mapped[str] = _make_ledger_id_column()


class SplitRecord(Record):
    """A split that a run has used. `digest` names the file that lists its rows."""

    __tablename__ = "splits"

    id: Mapped[int] = mapped_column(primary_key=True)
    ledger_id: Mapped[str] = _make_ledger_id_column()
    digest: Mapped[str]
    rule: Mapped[str]
    target: Mapped[str]
    dependence_check: Mapped[str | None]
    """A `CheckResult` as JSON. Null for a split of format 1."""
    created_at: Mapped[float] = mapped_column(default=time.time)


class LookRecord(Record):
    """A test evaluation.

    It has no foreign key to its run, so it remains after the run is deleted.
    """

    __tablename__ = "looks"

    id: Mapped[int] = mapped_column(primary_key=True)
    ledger_id: Mapped[str] = _make_ledger_id_column()
    run_id: Mapped[str] = mapped_column(index=True)
    owner: Mapped[str] = mapped_column(default="")
    dataset_id: Mapped[str]
    digest: Mapped[str]
    champion: Mapped[Json | None]
    created_at: Mapped[float] = mapped_column(default=time.time)


class DatasetRecord(Record):
    __tablename__ = "datasets"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(default="", index=True)
    name: Mapped[str]
    kind: Mapped[str] = mapped_column(default="table")
    rows: Mapped[int]
    columns: Mapped[list[Json]]
    reading: Mapped[Json | None]
    read_options: Mapped[Json | None]  # None unless the uploaded file is kept
    fingerprint: Mapped[str]
    column_hashes: Mapped[list[str]] = mapped_column(default=list)
    parent: Mapped[str | None]
    upload_digest: Mapped[str | None]  # of the file with its name and options
    stored_bytes: Mapped[int | None] = mapped_column(BigInteger)  # None: not measured yet
    ledger_id: Mapped[str] = _make_ledger_id_column()
    created_at: Mapped[float] = mapped_column(default=time.time, index=True)
