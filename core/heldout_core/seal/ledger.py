"""The ledger, which records the splits and test evaluations of a table's rows across runs."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from heldout_core.arrays import Ints, Mask
from heldout_core.data.hashing import Hashes, is_in
from heldout_core.data.row_aliases import RowAliases
from heldout_core.data.split import PARTS, Parts
from heldout_core.data.split_rule import SplitRule
from heldout_core.data.split_selection import CheckHistory, CheckResult
from heldout_core.errors import LooksExhausted
from heldout_core.schema import Row
from heldout_core.seal.ledger_groups import get_row_alias_ids, load_row_aliases, select_members
from heldout_core.store.backend import Backend
from heldout_core.store.database import Database
from heldout_core.store.files import FileStore
from heldout_core.store.records import (
    DatasetRecord,
    LedgerRecord,
    LookRecord,
    RunRecord,
    ShareRecord,
    SplitRecord,
)

MIN_SAME_TABLE_OVERLAP = 0.9


@dataclass(frozen=True)
class Lineage:
    """A dataset with its row ids in one user's ledger."""

    backend: Backend
    dataset: DatasetRecord
    row_ids: Hashes
    ledger_id: str
    share: ShareRecord | None = None
    """The share's terms, if the dataset is shared with this user."""

    def load_previous_split(self, rule: SplitRule) -> Parts | None:
        """Return the row indices of each part, if earlier runs split the table with `rule`."""
        conditions = [SplitRecord.rule == describe_rule(rule)]
        if not self.dataset.parent:
            conditions.append(SplitRecord.target == rule.target.casefold())
        splits = [parts for _, parts in self._load_splits(rule, conditions)]
        return merge_parts([item for split in splits for item in enumerate(split)])

    def load_check_history(self, rule: SplitRule) -> CheckHistory:
        """Return what earlier runs on these rows found, for the name-based `rule`."""
        is_same_target = SplitRecord.target == rule.target.casefold()
        # A target of format 1 may have been a regression, and now be inferred as classes.
        rules = {describe_rule(rule), describe_rule(replace(rule, task="regression"))}
        is_format_1 = SplitRecord.dependence_check.is_(None) & SplitRecord.rule.in_(rules)
        is_checked = SplitRecord.dependence_check.is_not(None) & is_same_target
        if not self.dataset.parent:
            is_format_1 &= is_same_target
        splits = self._load_splits(rule, [is_format_1 | is_checked])
        checks = [record.dependence_check for record, _ in splits]
        results = [CheckResult.model_validate_json(check) for check in checks if check]
        return CheckHistory(results, has_format_1_split=None in checks)

    def _load_splits(
        self, rule: SplitRule, conditions: Sequence[ColumnElement[bool]]
    ) -> list[tuple[SplitRecord, Parts]]:
        """Load the matching splits of mostly these rows, oldest first, as row indices."""
        query = select(SplitRecord).where(SplitRecord.ledger_id.in_(select_members(self.ledger_id)))
        with self.backend.database.begin_read_session() as session:
            records = session.scalars(query.where(*conditions).order_by(SplitRecord.id)).all()
            aliases = load_aliases(session, self.backend.files, [self.ledger_id])
        row_ids, parts_by_digest = aliases.canonicalize(self.row_ids), {}
        for digest in {record.digest for record in records}:
            split = load_split(self.backend.files, digest, aliases)
            parts = [find_rows(row_ids, part) for part in split]
            # The rows of a test data set are in another table.
            own_parts = split[:2] if rule.spec.test_dataset and not len(parts[2]) else split
            row_count = sum(map(len, own_parts))
            # Every split leaves out unlabelled rows. One by both group and time leaves out more.
            if not (rule.spec.group and rule.spec.time):
                row_count = max(row_count, rule.labelled_row_count or len(row_ids))
            if self.dataset.parent or sum(map(len, parts)) >= MIN_SAME_TABLE_OVERLAP * row_count:
                parts_by_digest[digest] = parts
        return [
            (record, parts_by_digest[record.digest])
            for record in records
            if record.digest in parts_by_digest
        ]

    def count_rows(self) -> tuple[int, int]:
        """Count the dataset's rows that were tested on, and those trained or validated on."""
        with self.backend.database.begin_read_session() as session:
            tested_digests = {look.digest for look in list_looks(session, self.ledger_id)}
        is_tested, is_used = np.zeros((2, len(self.row_ids)), dtype=bool)
        for digest, is_unsealed, is_sealed in self._iterate_split_masks():
            is_used |= is_unsealed
            is_tested |= is_sealed & (digest in tested_digests)
        return int(is_tested.sum()), int(is_used.sum())

    def find_sealed_rows(self) -> Mask:
        """A mask of the dataset's rows that are test rows in any split of the ledger."""
        is_test_row = np.zeros(len(self.row_ids), dtype=bool)
        for _, _, is_sealed in self._iterate_split_masks():
            is_test_row |= is_sealed
        return is_test_row

    def _iterate_split_masks(self) -> Iterator[tuple[str, Mask, Mask]]:
        """Yield each split's digest, with masks of the dataset's unsealed and sealed rows."""
        files, members = self.backend.files, select_members(self.ledger_id)
        with self.backend.database.begin_read_session() as session:
            query = select(SplitRecord.digest).where(SplitRecord.ledger_id.in_(members))
            digests = set(session.scalars(query))
            aliases = load_aliases(session, files, [self.ledger_id])
        row_ids = aliases.canonicalize(self.row_ids)
        for digest in digests:
            train, validation, test = load_split(files, digest, aliases)
            yield digest, is_in(row_ids, np.append(train, validation)), is_in(row_ids, test)


def merge_parts(indexed_parts: Sequence[tuple[int, Ints]]) -> Parts | None:
    """Merge (index in PARTS, row indices) pairs. A row keeps the first part that lists it."""
    if not indexed_parts:
        return None
    rows = np.concatenate([part for _, part in indexed_parts])
    part_indices = np.concatenate([np.full(len(part), index) for index, part in indexed_parts])
    is_first = ~pd.Index(rows).duplicated()
    return [rows[is_first & (part_indices == index)] for index in range(len(PARTS))]


def save_split(files: FileStore, row_ids: Hashes, test_row_ids: Hashes, parts: Parts) -> str:
    """Store the row ids of each part. Returns the split's digest."""
    split = [row_ids[parts[0]], row_ids[parts[1]], test_row_ids[parts[2]]]
    digest = hashlib.sha256(b"|".join(part.tobytes() for part in split)).hexdigest()[:24]
    files.save_split(digest, split)
    return digest


def load_split(files: FileStore, digest: str, aliases: RowAliases) -> list[Hashes]:
    return [aliases.canonicalize(part) for part in files.load_split(digest)]


def record_split(session: Session, run: RunRecord, rule: SplitRule, check: CheckResult) -> None:
    for ledger_id in run.ledgers:
        entry = {"ledger_id": ledger_id, "digest": run.split_digest, "rule": describe_rule(rule)}
        entry["target"] = rule.target.casefold()
        entry["dependence_check"] = check.model_dump_json()
        if not session.scalar(select(SplitRecord.id).filter_by(**entry).limit(1)):
            session.add(SplitRecord(**entry))


def list_looks(session: Session, *ledger_ids: str) -> list[LookRecord]:
    """List the looks, oldest first and one per run, even if a run is in several ledgers."""
    query = select(LookRecord).where(LookRecord.ledger_id.in_(select_members(*ledger_ids)))
    looks: dict[str, LookRecord] = {}
    for look in session.scalars(query.order_by(LookRecord.id)):
        looks.setdefault(look.run_id, look)
    return list(looks.values())


def list_earlier_looks(session: Session, run: RunRecord) -> list[LookRecord]:
    """List the looks in the run's ledgers that precede its look, or all if it has none."""
    looks = list_looks(session, *run.ledgers)
    run_ids = [look.run_id for look in looks]
    return looks[: run_ids.index(run.id)] if run.id in run_ids else looks


def record_test_evaluation(session: Session, run: RunRecord) -> None:
    """Record a look, or raise LooksExhausted at a cap. Serialized writes make the check atomic."""
    for ledger_id in run.ledgers:
        max_looks = session.get_one(LedgerRecord, ledger_id).max_looks
        look_count = len(list_looks(session, ledger_id))
        if max_looks is not None and look_count >= max_looks:
            raise LooksExhausted(
                f"This data has had {look_count} test evaluation(s), and its cap is {max_looks}. "
                f"GET /v1/datasets/{run.spec['dataset']}/ledger lists them."
            )
    look_fields = {"run_id": run.id, "owner": run.owner, "dataset_id": run.spec["dataset"]}
    session.add_all(
        LookRecord(ledger_id=ledger_id, digest=run.split_digest, **look_fields)
        for ledger_id in run.ledgers
    )


def record_champion(database: Database, run_id: str, label: str, row: Row) -> None:
    """Store the scores in the look, so that they stay in the roster if the run is deleted."""
    scores = {
        name: value for name, value in row.items() if name.startswith(("validation_", "test_"))
    }
    champion = {"champion": row["model_id"], "model": label} | scores
    with database.begin_write_session() as session:
        session.execute(update(LookRecord).filter_by(run_id=run_id).values(champion=champion))


def count_prior_looks(session: Session, files: FileStore, run: RunRecord) -> int:
    """Count the earlier looks that scored any of the run's test rows."""
    digests = [look.digest for look in list_earlier_looks(session, run)]
    overlapping_digests = {run.split_digest}
    if other_digests := set(digests) - overlapping_digests:
        aliases = load_aliases(session, files, run.ledgers)
        test = load_split(files, run.split_digest, aliases)[2]
        overlapping_digests |= {
            digest
            for digest in other_digests
            if is_in(test, load_split(files, digest, aliases)[2]).any()
        }
    return sum(digest in overlapping_digests for digest in digests)


def compute_used_fraction(session: Session, files: FileStore, run: RunRecord) -> float:
    """The fraction of an evaluated run's test rows that other runs had trained or validated on."""
    evaluated_at = session.scalars(select(LookRecord.created_at).filter_by(run_id=run.id)).first()
    query = select(SplitRecord.digest).where(
        SplitRecord.ledger_id.in_(select_members(*run.ledgers)),
        SplitRecord.created_at <= evaluated_at,
    )
    aliases = load_aliases(session, files, run.ledgers)
    test = load_split(files, run.split_digest, aliases)[2]
    is_used = np.zeros(len(test), dtype=bool)
    for digest in set(session.scalars(query)) - {run.split_digest}:
        is_used |= is_in(test, np.concatenate(load_split(files, digest, aliases)[:2]))
    return float(is_used.mean())


def describe_rule(rule: SplitRule) -> str:
    """The string is stored and compared for equality, so changing it draws new test rows."""
    spec = rule.spec
    if spec.time or spec.column:
        return "by content"
    if rule.is_in_file_order:
        return "by order"
    fractions = spec.validation, "apart" if spec.test_dataset else spec.test
    fields = [rule.task, *fractions, spec.seed, spec.duplicates, spec.group]
    if spec.group_stem:
        fields.append(f"stem {spec.group_stem}")
    return " ".join(map(str, fields))


def load_aliases(session: Session, files: FileStore, ledger_ids: Iterable[str]) -> RowAliases:
    return load_row_aliases(files, get_row_alias_ids(session, *ledger_ids))


def find_rows(row_ids: Hashes, part: Hashes) -> Ints:
    """The indices of the `row_ids` that are in `part`, in its order. Either may have repeats."""
    ranks = pd.Index(pd.unique(part)).get_indexer(pd.Index(row_ids))
    indices = np.flatnonzero(ranks >= 0)
    return indices[np.argsort(ranks[indices], kind="stable")]
