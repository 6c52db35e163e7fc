"""The rows that users of shares have seen, which must never be their test rows afterwards.

The source is each user's own ledger, which outlasts shares, data sets and runs, and which format 1
wrote too.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.data.hashing import Hashes, is_in
from heldout_core.data.row_aliases import RowAliases
from heldout_core.data.split_selection import CheckResult
from heldout_core.errors import Conflict
from heldout_core.seal import ledger, ledger_groups
from heldout_core.seal.share_ledgers import derive_ledger_id
from heldout_core.store.database import Database
from heldout_core.store.files import FileStore
from heldout_core.store.records import RunRecord, SplitRecord

# In place of a rule, this marks a split whose test rows' features the user has downloaded.
TEST_FEATURES = "test features"


@dataclass(frozen=True)
class SeenSplit:
    """A shared split whose training and validation rows `user` has had."""

    user: str
    digest: str
    rule: str
    target: str

    @classmethod
    def from_record(cls, user: str, record: SplitRecord) -> Self:
        return cls(user, record.digest, record.rule, record.target)


def list_seen_splits(
    session: Session, administrator_ledger_ids: Collection[str], users: Iterable[str]
) -> list[SeenSplit]:
    """List the distinct splits that any of `users` has had through a share of these ledgers."""
    splits: dict[tuple[str, str, str], SeenSplit] = {}
    for user in users:
        ledger_ids = [derive_ledger_id(ledger_id, user) for ledger_id in administrator_ledger_ids]
        for record in _list_split_records(session, ledger_ids):
            key = record.digest, record.rule, record.target
            splits.setdefault(key, SeenSplit.from_record(user, record))
    return list(splits.values())


def record_test_features(database: Database, run: RunRecord) -> None:
    """Record that a share's user gets test rows' features, of which any could be a later target."""
    if not run.uses_share:
        return
    [ledger_id] = run.ledgers
    entry = {"ledger_id": ledger_id, "digest": run.split_digest, "rule": TEST_FEATURES}
    entry["target"] = run.preparation["target"].casefold()
    with database.begin_write_session() as session:
        if not session.scalar(select(SplitRecord.id).filter_by(**entry).limit(1)):
            session.add(SplitRecord(**entry, dependence_check=CheckResult().model_dump_json()))


def count_exposed_rows(split: list[Hashes], test_row_ids: Hashes) -> int:
    """Count the `test_row_ids` that `split` trains or validates on, and does not test on."""
    is_unsealed = is_in(test_row_ids, np.append(*split[:2]))
    return int((is_unsealed & ~is_in(test_row_ids, split[2])).sum())


def find_exposure(
    files: FileStore,
    seen_splits: Iterable[SeenSplit],
    digest: str,
    target: str,
    aliases: RowAliases,
) -> tuple[SeenSplit, int] | None:
    """Return the first split that exposes test rows of the split `digest`, and their count."""
    train, validation, test_row_ids = ledger.load_split(files, digest, aliases)
    # A test data set can repeat rows of its own training data, if only by chance.
    test_row_ids = test_row_ids[~is_in(test_row_ids, np.append(train, validation))]
    for seen in seen_splits:
        split = ledger.load_split(files, seen.digest, aliases)
        row_count = count_exposed_rows(split, test_row_ids)
        if seen.rule == TEST_FEATURES and seen.target != target.casefold():
            row_count += int(is_in(test_row_ids, split[2]).sum())
        if row_count:
            return seen, row_count
    return None


def check_test_rows_unseen(session: Session, files: FileStore, run: RunRecord) -> None:
    """Raise Conflict if another share has given the run's owner some of its test rows."""
    if not run.uses_share:
        return
    seen_splits = [
        SeenSplit.from_record(run.owner, record)
        for record in _list_split_records(session, run.ledgers)
        # Format 1 allowed a new split, and its runs must still evaluate. `previously_used` says so.
        if record.dependence_check is not None
    ]
    aliases = ledger.load_aliases(session, files, run.ledgers)
    target = run.preparation["target"]
    if exposure := find_exposure(files, seen_splits, run.split_digest, target, aliases):
        raise Conflict(
            f"Run '{run.id}' cannot be evaluated: another share has given user '{run.owner}' "
            f"{exposure[1]:,} of its test rows with their '{target}'. Start a run on the current "
            "share."
        )


def _list_split_records(session: Session, ledger_ids: Iterable[str]) -> list[SplitRecord]:
    is_member = SplitRecord.ledger_id.in_(ledger_groups.select_members(*ledger_ids))
    return list(session.scalars(select(SplitRecord).where(is_member).order_by(SplitRecord.id)))
