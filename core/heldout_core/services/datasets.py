"""Storing, finding and deleting data sets."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pandas as pd
from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_core import limits, parallel
from heldout_core.access import storage_quota
from heldout_core.access.accounts import LOCAL_CALLER, Caller
from heldout_core.data.catalog import CATALOG
from heldout_core.data.hashing import Hashes
from heldout_core.data.identity import (
    TableIdentity,
    apply_row_aliases,
    identify_table,
    inherit_row_ids,
    match_parent_rows,
)
from heldout_core.data.near_duplicates import add_duplicate_groups
from heldout_core.errors import (
    Conflict,
    Forbidden,
    InvalidInput,
    NotFound,
    Unavailable,
    suggest_choice,
)
from heldout_core.readers.files import read_file
from heldout_core.readers.images import GROUP_COLUMN, TARGET, Images
from heldout_core.readers.options import ReadOptions
from heldout_core.readers.table import Table
from heldout_core.seal import ledger, ledger_groups, ledger_keys, share_ledgers
from heldout_core.seal.ledger_keys import TableMatch
from heldout_core.services.idempotency import IdempotencyCallback, skip_recording
from heldout_core.store.backend import Backend
from heldout_core.store.records import DatasetRecord, ShareRecord, generate_id


def upload_dataset(
    backend: Backend,
    name: str,
    content: bytes,
    options: ReadOptions,
    parent: str | None = None,
    max_looks: int | None = None,
    caller: Caller = LOCAL_CALLER,
    on_created: IdempotencyCallback = skip_recording,
    *,
    dataset_id: str | None = None,
    upload_digest: str | None = None,
    keep_file: bool = False,
) -> DatasetRecord:
    """Read and store a file in this process. The API calls this in a reader, through `uploads`."""
    data, reading = read_file(content, options)
    data = add_duplicate_groups(data)
    record = DatasetRecord(
        id=dataset_id or generate_id(),
        name=name[:200].replace("\0", ""),
        parent=parent,
        upload_digest=upload_digest,
        reading=reading.model_dump(mode="json"),
    )
    if keep_file:
        record.read_options = options.model_dump(mode="json", exclude_defaults=True)
    source_file = content if keep_file else None
    return _store_dataset(backend, record, data, caller, max_looks, on_created, source_file)


def find_dataset(
    backend: Backend, dataset_id: str, caller: Caller, field: str | None = None
) -> DatasetRecord:
    """Return the dataset's record. A built-in dataset is stored under its name on first use.

    An unknown id raises InvalidInput for the request field `field`, or NotFound if that is None.
    """
    with backend.database.begin_read_session() as session:
        if dataset_id not in CATALOG or session.get(DatasetRecord, dataset_id) is not None:
            return _get_visible_record(session, dataset_id, caller, field)
    record = DatasetRecord(id=dataset_id, name=dataset_id)
    return _store_dataset(backend, record, CATALOG[dataset_id].load(backend.settings), LOCAL_CALLER)


def find_binding_share(
    session: Session, dataset: DatasetRecord, caller: Caller
) -> ShareRecord | None:
    """Return the share that applies to `caller`. None applies to owners and administrators."""
    share = None if caller.can_access(dataset.owner) else session.get(ShareRecord, dataset.id)
    return share if share and share.includes(caller.name) else None


def get_lineage(
    backend: Backend, dataset_id: str, caller: Caller, field: str | None = None
) -> ledger.Lineage:
    """Return the dataset with its row ids in the caller's ledger."""
    dataset, files = find_dataset(backend, dataset_id, caller, field), backend.files
    row_ids = load_row_ids(backend, dataset.id, field)
    with backend.database.begin_read_session() as session:
        is_shared = find_binding_share(session, dataset, caller) is not None
    # Only a share needs the write lock. It is read again there, since its cap may have changed.
    if is_shared:
        with backend.database.begin_write_session() as session:
            if share := find_binding_share(session, dataset, caller):
                related_shares = share_ledgers.find_related_shares(session, share)
                ledger_id = share_ledgers.open_ledger(session, share, caller.name, related_shares)
                return ledger.Lineage(backend, dataset, row_ids, ledger_id, share)
    # The share may have been withdrawn since the dataset was found.
    if not _has_full_access(dataset, caller):
        raise _build_not_found_error(dataset_id, field)
    if dataset.owner == caller.name:
        return ledger.Lineage(backend, dataset, row_ids, dataset.ledger_id)
    salted_fingerprint = ledger_keys.salt_key(int(dataset.fingerprint, 16), caller.name)
    with backend.database.begin_read_session() as session:
        caller_ledger_id = ledger_keys.find_ledger_id(session, salted_fingerprint)
    if caller_ledger_id is None:
        frame = to_frame(load_dataset(backend, dataset, field))
        identity = identify_table(frame, ledger_keys.LOOKUP_SAMPLE_COUNT)
        caller_ledger_id = ledger_keys.register_table(backend, identity, caller.name).ledger_id
    return ledger.Lineage(
        backend,
        dataset,
        apply_row_aliases(row_ids, *files.load_aliases(salted_fingerprint)),
        caller_ledger_id,
    )


def get_unshared_lineage(
    backend: Backend, dataset_id: str, caller: Caller, field: str
) -> ledger.Lineage:
    """Like `get_lineage`, for uses that read all rows. Raises Forbidden for a shared dataset."""
    if (lineage := get_lineage(backend, dataset_id, caller, field)).share:
        raise Forbidden(
            f"The shared data set '{dataset_id}' can only be a run's `dataset`. Remove `{field}`.",
            field,
        )
    return lineage


def get_record(session: Session, dataset_id: str) -> DatasetRecord:
    """Return the record without an ownership check."""
    return _get_visible_record(session, dataset_id, LOCAL_CALLER)


def load_dataset(
    backend: Backend, dataset: DatasetRecord, field: str | None = None
) -> Table | Images:
    files = backend.files
    with _detect_deletion(backend, dataset.id, field):
        return (
            files.load_images(dataset.id)
            if dataset.kind == "images"
            else files.load_table(dataset.id)
        )


def load_source_file(backend: Backend, dataset_id: str) -> bytes:
    with _detect_deletion(backend, dataset_id, None):
        return backend.files.load_source_file(dataset_id)


def load_row_ids(backend: Backend, dataset_id: str, field: str | None = None) -> Hashes:
    """Load the row ids that the dataset has in its owner's ledger."""
    with _detect_deletion(backend, dataset_id, field):
        return backend.files.load_row_ids(dataset_id)


def is_column_edit(identity: TableIdentity, dataset: DatasetRecord) -> bool:
    """Whether the table has as many rows as `dataset`, and half of its varied columns or more."""
    common_count = len({*dataset.column_hashes} & {*identity.columns})
    column_count = min(len(dataset.column_hashes), len(identity.columns))
    return dataset.rows == len(identity.rows) and common_count >= max(2, column_count / 2)


def find_column_edits(
    session: Session, identity: TableIdentity, owner: str | None = None
) -> list[DatasetRecord]:
    """List the uploads that differ from the table only in their columns, oldest first."""
    query = select(DatasetRecord).filter_by(rows=len(identity.rows))
    query = query if owner is None else query.filter_by(owner=owner)
    uploads = session.scalars(query.order_by(DatasetRecord.created_at))
    return [upload for upload in uploads if is_column_edit(identity, upload)]


def set_cap(backend: Backend, ledger_id: str, max_looks: int | None) -> None:
    with backend.database.begin_write_session() as session:
        ledger_groups.set_cap(session, ledger_id, max_looks)


def delete_dataset(backend: Backend, dataset_id: str, caller: Caller) -> None:
    """Delete the record and its files.

    Runs are unaffected, since each stores a copy of its rows.
    """
    with backend.database.begin_write_session() as session:
        if not caller.can_access(
            (dataset := _get_visible_record(session, dataset_id, caller)).owner
        ):
            raise Forbidden(
                f"Only an administrator can delete the shared or built-in data set '{dataset_id}'."
            )
        for share in session.scalars(select(ShareRecord)):
            if dataset_id in (share.dataset_id, share.split["test_dataset"]):
                raise Conflict(
                    f"The data set '{dataset_id}' is used by a share. An administrator must "
                    "withdraw the share first."
                )
        session.delete(dataset)
    backend.files.delete_dataset(dataset_id)


def to_frame(data: Table | Images) -> pd.DataFrame:
    """The cells that identify the table and its rows."""
    return (data.to_table() if isinstance(data, Images) else data).build_identity_frame()


def describe_columns(data: Table | Images) -> list[dict[str, Any]]:
    if isinstance(data, Images):
        types = dict.fromkeys(data.get_pixel_names(), "number") | {TARGET: "category"}
        if data.group_names:
            types[GROUP_COLUMN] = "category"
        return [
            {"name": name, "type": column_type, "missing": 0} for name, column_type in types.items()
        ]
    return [
        {"name": name, "type": column_type, "missing": data.count_missing(name)}
        for name, column_type in data.types.items()
    ]


def format_fingerprint(fingerprint: int) -> str:
    return f"{fingerprint % 2**64:016x}"


def _has_full_access(dataset: DatasetRecord, caller: Caller) -> bool:
    return caller.can_access(dataset.owner) or dataset.id in CATALOG


def _get_visible_record(
    session: Session, dataset_id: str, caller: Caller, field: str | None = None
) -> DatasetRecord:
    # PostgreSQL rejects NUL characters in a query.
    dataset = None if "\0" in dataset_id else session.get(DatasetRecord, dataset_id)
    if dataset and (
        _has_full_access(dataset, caller) or find_binding_share(session, dataset, caller)
    ):
        return dataset
    raise _build_not_found_error(dataset_id, field)


def _build_not_found_error(dataset_id: str, field: str | None) -> Exception:
    message = (
        f"There is no data set '{dataset_id}'. Use the id of an upload (POST /v1/datasets) or a "
        f"built-in name. {suggest_choice(dataset_id, CATALOG)}"
    )
    return InvalidInput(message, field) if field else NotFound(message)


@parallel.set_thread_count(parallel.MAX_THREADS)
def _store_dataset(
    backend: Backend,
    record: DatasetRecord,
    data: Table | Images,
    caller: Caller,
    max_looks: int | None = None,
    on_created: IdempotencyCallback = skip_recording,
    source_file: bytes | None = None,
) -> DatasetRecord:
    frame = to_frame(data)
    identity = identify_table(frame, ledger_keys.LOOKUP_SAMPLE_COUNT)
    record.column_hashes = list(identity.columns)
    parents = {}
    if record.parent:
        parents[record.parent] = _match_parent(backend, record.parent, caller, frame, identity)
    if record.id not in CATALOG:
        for dataset_id in _find_undeclared_parents(backend, identity, caller, [*parents.values()]):
            with suppress(InvalidInput, NotFound):
                parents[dataset_id] = _match_parent(backend, dataset_id, caller, frame, identity)
    record.parent = next(iter(parents), None)
    record.kind = "images" if isinstance(data, Images) else "table"
    record.rows = len(frame)
    record.columns = describe_columns(data)
    record.fingerprint = format_fingerprint(identity.fingerprint)
    record.owner = caller.name
    _check_description_size(record)
    backend.files.save_dataset(record.id, data)
    if source_file is not None:
        backend.files.save_source_file(record.id, source_file)
    # Checked before the ledger changes, and again in the transaction against concurrent uploads.
    stored_bytes = storage_quota.measure_files(backend, DatasetRecord, record.id)
    record.stored_bytes = 0 if record.id in CATALOG else stored_bytes + identity.rows.nbytes
    with backend.database.begin_read_session() as session:
        _check_quota(backend, session, record)
    match = ledger_keys.register_table(
        backend, identity, caller.name, [*parents.values()], max_looks
    )
    # Both ids are in one group now. Shares of an edit are linked through the parent's id.
    record.ledger_id = parents[record.parent].ledger_id if record.parent else match.ledger_id
    backend.files.save_row_ids(record.id, match.row_ids)
    with backend.database.begin_write_session() as session:
        _check_quota(backend, session, record)
        on_created(session, record.id)
        return session.merge(record)


def _check_quota(backend: Backend, session: Session, record: DatasetRecord) -> None:
    """A built-in dataset counts for no user."""
    if record.stored_bytes:
        storage_quota.check_quota(backend, session, record.owner, record.stored_bytes)


def _check_description_size(record: DatasetRecord) -> None:
    """The API loads the whole record, so its size must not grow with the file's."""
    if len(json.dumps([record.columns, record.reading])) > limits.DESCRIPTION_BYTES:
        raise InvalidInput(
            f"The column names and reading notes take more than {limits.DESCRIPTION_BYTES // 2**20}"
            " MiB. Shorten the names, or check the `header` and `delimiter` options.",
            "file",
        )


def _find_undeclared_parents(
    backend: Backend, identity: TableIdentity, caller: Caller, declared_parents: list[TableMatch]
) -> list[str]:
    """For a new table, return one upload per other ledger group that it is a column edit of."""
    with backend.database.begin_read_session() as session:
        if ledger_keys.find_ledger_id(
            session, ledger_keys.salt_key(identity.fingerprint, caller.name)
        ):
            return []
        dataset_ids, ledger_ids = [], [match.ledger_id for match in declared_parents]
        for upload in find_column_edits(session, identity, caller.name):
            if upload.ledger_id not in set(
                session.scalars(ledger_groups.select_members(*ledger_ids))
            ):
                dataset_ids.append(upload.id)
                ledger_ids.append(upload.ledger_id)
        return dataset_ids


def _match_parent(
    backend: Backend, parent_id: str, caller: Caller, frame: pd.DataFrame, identity: TableIdentity
) -> TableMatch:
    parent = get_unshared_lineage(backend, parent_id, caller, "parent")
    indices = match_parent_rows(frame, to_frame(load_dataset(backend, parent.dataset, "parent")))
    if indices.max() < 0:
        message = (
            f"No row matches a row of the parent data set '{parent_id}'. Keep an ID column, or "
            "some columns unchanged."
        )
        raise InvalidInput(message, "parent")
    return TableMatch(parent.ledger_id, inherit_row_ids(identity.rows, parent.row_ids, indices))


@contextmanager
def _detect_deletion(backend: Backend, dataset_id: str, field: str | None) -> Iterator[None]:
    """Another request can delete a dataset between the reads of its record and its files."""
    try:
        yield
    except FileNotFoundError as error:
        with backend.database.begin_read_session() as session:
            _get_visible_record(session, dataset_id, LOCAL_CALLER, field)
        raise Unavailable(
            f"The files of data set '{dataset_id}' are missing. Try again, or upload it again."
        ) from error
