"""Tokens, and the data sets that are shared with their users."""

import time

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from heldout_core.store.records.base import Json, Record


class TokenRecord(Record):
    """A revoked token is kept, so that revoking the last one does not disable authentication."""

    __tablename__ = "tokens"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    is_admin: Mapped[bool]
    digest: Mapped[str] = mapped_column(index=True)
    cookie_digest: Mapped[str] = mapped_column(index=True)
    created_at: Mapped[float] = mapped_column(default=time.time)
    revoked_at: Mapped[float | None]


class ShareRecord(Record):
    """The terms under which other users may start runs on a dataset."""

    __tablename__ = "shares"

    dataset_id: Mapped[str] = mapped_column(
        ForeignKey("datasets.id", ondelete="CASCADE"), primary_key=True
    )
    users: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))  # None: all users
    max_looks: Mapped[int]
    test_features: Mapped[bool] = mapped_column(default=False)
    released_columns: Mapped[list[str] | None]  # None: runs can use any column
    hide_test_scores: Mapped[bool] = mapped_column(default=False)
    target: Mapped[str]
    task: Mapped[str]
    split: Mapped[Json]
    split_digest: Mapped[str]
    sizes: Mapped[Json]
    ledger_id: Mapped[str]  # the administrator's, from which those of the users are derived
    related_ledger_ids: Mapped[list[str]]  # the same for every share of these rows, past ones too
    row_alias_ids: Mapped[list[str]]  # copied to the users' ledgers
    # These replace the dataset's values, which depend on the test rows.
    columns: Mapped[list[Json]]
    fingerprint: Mapped[str]

    def includes(self, user: str) -> bool:
        return self.users is None or user in self.users

    def includes_users_of(self, other: ShareRecord) -> bool:
        return self.users is None or (other.users is not None and {*other.users} <= {*self.users})
