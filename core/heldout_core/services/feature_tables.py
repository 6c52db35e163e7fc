"""A run's rows as typed tables, for models that are fitted outside the service.

This is the only code that hands out the features of sealed rows. It never hands out their labels,
and it shuffles them, since the order of a file can reveal its labels.
"""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core.arrays import Floats, Ints
from heldout_core.data.feature_cells import restore_cells
from heldout_core.data.rows import UnsealedRows
from heldout_core.errors import Forbidden
from heldout_core.seal.seen_rows import record_test_features
from heldout_core.store.backend import Backend
from heldout_core.store.queries import find_run
from heldout_core.store.records import RunRecord, ShareRecord

SECRET_BYTES = 32
# A letter keeps spreadsheets and CSV readers from parsing a key as a number.
KEY_PREFIX = "r"


@dataclass(frozen=True)
class RowKeys:
    """Pseudorandom numbers that identify a run's rows. They depend only on the run's secret."""

    unsealed: NDArray[np.uint64]
    sealed: NDArray[np.uint64]
    """In the stored order of the sealed rows, which must not leave the service."""

    @classmethod
    def generate(cls, secret: str, unsealed_count: int, sealed_count: int) -> Self:
        stream = hashlib.shake_256(secret.encode()).digest(8 * (unsealed_count + sealed_count))
        numbers = np.frombuffer(stream, "<u8")
        return cls(numbers[:unsealed_count], numbers[unsealed_count:])

    @property
    def sealed_order(self) -> Ints:
        """The stored indices of the sealed rows, in the order in which they are handed out."""
        return np.argsort(self.sealed)

    def restore_sealed_order(self, outputs: Floats) -> Floats:
        """Reorder `outputs` from the order of `FeatureTables.sealed` to the stored order."""
        return outputs[np.argsort(self.sealed_order)]


@dataclass(frozen=True)
class FeatureTables:
    rows: UnsealedRows
    """The labels and weights of `unsealed`. A fit's row indices refer to both."""
    unsealed: pd.DataFrame
    """The feature columns of the training rows, followed by those of the validation rows."""
    row_numbers: Ints
    """Each row of `unsealed` in the user's file, from 1. Sorting by it gives the file's order."""
    sealed: pd.DataFrame
    """The feature columns of the test rows, shuffled."""
    keys: RowKeys
    withheld_columns: list[str]
    """The run's feature columns that its share does not hand out. Neither table has them."""


def load_feature_tables(backend: Backend, run_id: str) -> FeatureTables:
    """Raises Forbidden if the run is on a share that withholds the features of its test rows."""
    with backend.database.begin_read_session() as session:
        run = find_run(session, run_id)
        withheld_columns = list_withheld_columns(session, run)
    record_test_features(backend.database, run)
    files = backend.files
    rows, sealed_rows = files.load_unsealed_rows(run_id), files.load_sealed_rows(run_id)
    keys = _generate_keys(backend, run, len(rows.labels), len(sealed_rows.labels))
    cells = restore_cells(rows, sealed_rows, files.load_feature_cells(run_id))
    cells = cells.drop(columns=withheld_columns, errors="ignore")
    return FeatureTables(
        rows,
        cells.iloc[: len(rows.labels)],
        files.load_identities(run_id).index.to_numpy(),
        cells.iloc[len(rows.labels) + keys.sealed_order].reset_index(drop=True),
        keys,
        withheld_columns,
    )


def load_row_keys(backend: Backend, run: RunRecord) -> RowKeys:
    context = run.context
    unsealed_count = context["train_row_count"] + context["validation_row_count"]
    sealed_count = len(backend.files.load_sealed_rows(run.id).labels)
    return _generate_keys(backend, run, unsealed_count, sealed_count)


def format_keys(keys: NDArray[np.uint64]) -> list[str]:
    return [f"{KEY_PREFIX}{key:016x}" for key in keys.tolist()]


def list_withheld_columns(session: Session, run: RunRecord) -> list[str]:
    """Raise Forbidden unless the run's owner may have the test rows' features.

    `run` need not be stored yet, so a submission can be checked. It has withheld columns only if
    it started before the share's `released_columns` was set.
    """
    if not run.uses_share:
        return []
    dataset_id = run.spec["dataset"]
    share = session.get(ShareRecord, dataset_id)
    if not (share and share.includes(run.owner) and share.split_digest == run.split_digest):
        raise Forbidden(
            f"The share of data set '{dataset_id}' was withdrawn or has a new split since this "
            "run started, so the run's rows are not handed out."
        )
    if not share.test_features:
        raise Forbidden(
            f"The share of data set '{dataset_id}' withholds the features of its test rows, "
            "which a model outside the service requires. Ask the administrator to set the "
            "share's `test_features`, or use the service's model families."
        )
    released_columns = set(share.released_columns or ())
    # Rows of weight 0 are dropped, so the rows that remain would reveal a withheld column.
    weight = run.spec.get("weight")
    if weight and weight.strip().casefold() not in map(str.casefold, released_columns):
        raise Forbidden(
            f"weight={weight!r} names a column that the share withholds. Remove weight.", "weight"
        )
    features = run.preparation["features"]
    if released_columns.isdisjoint(features):
        raise Forbidden("The share now withholds every feature of this run. Start a new run.")
    return [name for name in features if name not in released_columns]


def _generate_keys(
    backend: Backend, run: RunRecord, unsealed_count: int, sealed_count: int
) -> RowKeys:
    if not (secret := run.row_key_secret):
        with backend.database.begin_write_session() as session:
            run = find_run(session, run.id, lock=True)
            secret = run.row_key_secret = run.row_key_secret or _choose_secret(session, run)
    return RowKeys.generate(secret, unsealed_count, sealed_count)


def _choose_secret(session: Session, run: RunRecord) -> str:
    """Reuse the secret of the owner's runs on these rows, so that one file suits all of them."""

    def describe_dropped_rows(record: RunRecord) -> tuple[str, str] | None:
        weight = record.spec.get("weight")
        return (record.spec["dataset"], weight) if weight else None

    query = select(RunRecord).filter_by(owner=run.owner, split_digest=run.split_digest)
    for other in session.scalars(query.where(RunRecord.row_key_secret.is_not(None))):
        if other.row_key_secret and describe_dropped_rows(other) == describe_dropped_rows(run):
            return other.row_key_secret
    return secrets.token_hex(SECRET_BYTES)
