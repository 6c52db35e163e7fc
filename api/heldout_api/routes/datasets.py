"""Dataset routes. Only the preview returns rows, and never a sealed one."""

from datetime import datetime
from functools import partial
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Form, Query, Response
from sqlalchemy import select
from sqlalchemy.orm import Session

from heldout_api.dependencies import BackendDep, DatasetId, Page, PagingDep
from heldout_api.forms import FORM_LIMITS, UploadForm
from heldout_api.idempotency import IdempotentRequest, IdempotentRequestDep
from heldout_api.permissions import CallerDep
from heldout_api.problems import DOWNLOAD_FAILED, Responses, document_conflict
from heldout_api.uploads import ReaderQueueDep, StorageCheckedRoute
from heldout_core import limits
from heldout_core.access import ownership
from heldout_core.access.accounts import Caller
from heldout_core.data.catalog import CATALOG
from heldout_core.data.spec import SplitSpec, Task
from heldout_core.readers.options import Reading, ReadOptions
from heldout_core.readers.table import ColumnType
from heldout_core.schema import ResponseModel, Row
from heldout_core.services import datasets, uploads
from heldout_core.services.previews import Preview, build_preview
from heldout_core.services.reader_pool import ReaderPool
from heldout_core.store.backend import Backend
from heldout_core.store.records import DatasetRecord, ShareRecord

router = APIRouter(prefix="/v1", tags=["data sets"])

NOT_OWNER: Responses = {403: {"description": "The data set belongs to another user."}}


class Column(ResponseModel):
    name: str
    """The column's name, as used in specs."""
    type: ColumnType
    """The inferred type, or the one that the upload's `types` declared."""
    missing: int
    """The number of missing values."""


class Share(ResponseModel):
    target: str
    """The column that users' runs predict."""
    task: Task
    """The task of users' runs."""
    split: SplitSpec
    """The split of users' runs."""
    sizes: dict[str, int]
    """The row counts of `train`, `validation` and `test`."""
    max_looks: int
    """The test evaluations that each user may have."""
    users: list[str] | None
    """Null for all users. Only administrators see the names of others."""
    test_features: bool
    """Whether users can download the rows, with the test rows shuffled and without labels."""
    released_columns: list[str] | None
    """The only columns that users can download or use as features. Null for no such limit."""
    hide_test_scores: bool
    """Whether users' test scores are hidden until an administrator releases them."""


class Dataset(ResponseModel):
    id: str
    """Goes into a spec's `dataset`."""
    name: str
    """The uploaded file's name."""
    kind: Literal["table", "images"]
    """An npz file holds images."""
    rows: int
    """The number of rows or images."""
    columns: list[Column]
    """One of them goes into a spec's `target`."""
    reading: Reading | None
    """How the file was read; null for a built-in set, or one that is shared with you."""
    read_options: Row | None
    """The options that the file was read with. Null unless your upload had `keep_file`."""
    fingerprint: str
    """Equal for tables with the same rows, in any order and format."""
    parent: str | None
    """The data set that this is an edit of."""
    created_at: datetime
    """When it was stored."""
    owner: str
    """The user who uploaded it. Empty for a built-in set, and without tokens."""
    stored_bytes: int | None
    """What it counts against its owner's storage. Null if it is another's, or not yet measured."""
    share: Share | None = None
    """The terms on which it is shared, if it is."""


class BuiltInDataset(ResponseModel):
    name: str
    """Goes into a spec's `dataset`."""
    target: str
    """The column that runs predict by default."""
    credit: str
    """Who published it."""


def _serialize_dataset(session: Session, record: DatasetRecord, caller: Caller) -> Dataset:
    dataset = Dataset.model_validate(record)
    share = session.get(ShareRecord, record.id)
    if share and (caller.is_admin or share.includes(caller.name)):
        dataset.share = Share.model_validate(share)
        if share.users and not caller.is_admin:
            dataset.share.users = [caller.name]
    if not caller.can_access(record.owner):
        # The reading notes quote cells, which may belong to test rows.
        dataset.reading = dataset.read_options = dataset.parent = dataset.stored_bytes = None
    if share and datasets.find_binding_share(session, record, caller):
        dataset.columns = [Column(**column) for column in share.columns]
        dataset.fingerprint = share.fingerprint
    return dataset


async def upload_dataset(
    form: Annotated[UploadForm, Form(media_type="multipart/form-data")],
    backend: BackendDep,
    caller: CallerDep,
    reader_queue: ReaderQueueDep,
    idempotent_request: IdempotentRequestDep,
    response: Response,
) -> Dataset:
    """Upload a table or images. The file is enough; the response says how it was read."""
    name, file = form.file.filename or "upload", form.file.file
    upload = uploads.Upload(
        caller, name, form.get_read_options(), form.parent, form.max_looks, form.keep_file
    )
    # The cap may have changed since an earlier upload, so `max_looks` has to be applied again.
    reuse = form.reuse and form.max_looks is None
    store_upload = partial(_store_upload, backend, idempotent_request, upload, file, reuse)
    return _set_location(response, await reader_queue.run(caller.name, store_upload))


async def reread_dataset(
    dataset_id: DatasetId,
    options: ReadOptions,
    backend: BackendDep,
    caller: CallerDep,
    reader_queue: ReaderQueueDep,
    idempotent_request: IdempotentRequestDep,
    response: Response,
) -> Dataset:
    """Read a kept file with other options, such as `types`. Equal to an upload with `reuse`."""

    def store_upload(readers: ReaderPool) -> Dataset:
        upload, file = uploads.open_kept_file(backend, dataset_id, options, caller)
        return _store_upload(backend, idempotent_request, upload, file, reuse=True, readers=readers)

    return _set_location(response, await reader_queue.run(caller.name, store_upload))


def _set_location(response: Response, dataset: Dataset) -> Dataset:
    response.headers["Location"] = f"/v1/datasets/{dataset.id}"
    return dataset


def _store_upload(
    backend: Backend,
    idempotent_request: IdempotentRequest,
    upload: uploads.Upload,
    file: IO[bytes],
    reuse: bool,
    readers: ReaderPool,
) -> Dataset:
    digest = uploads.hash_upload(upload, file)
    dataset_id = uploads.find_upload(backend, upload.caller, digest) if reuse else None
    dataset_id = dataset_id or idempotent_request.create(
        partial(uploads.store_upload, backend, readers, upload, file, digest), digest
    )
    return get_dataset(dataset_id, backend, upload.caller)


router.add_api_route(
    "/datasets",
    upload_dataset,
    methods=["POST"],
    status_code=201,
    max_body_size=limits.UPLOAD_BYTES,
    form_limits=FORM_LIMITS,
    route_class_override=StorageCheckedRoute,
)
router.add_api_route(
    "/datasets/{dataset_id}/rereads",
    reread_dataset,
    methods=["POST"],
    status_code=201,
    responses=document_conflict("The file was not kept.") | NOT_OWNER | DOWNLOAD_FAILED,
    route_class_override=StorageCheckedRoute,
)


@router.get("/datasets")
def list_datasets(
    backend: BackendDep,
    caller: CallerDep,
    paging: PagingDep,
    shared: Annotated[bool | None, Query(description="Only shared sets, or only others.")] = None,
) -> Page[Dataset]:
    """Yours and those shared with you, the newest first. An administrator gets all."""
    query = select(DatasetRecord).order_by(DatasetRecord.created_at.desc())
    if shared is not None:
        is_shared = DatasetRecord.id.in_(select(ShareRecord.dataset_id))
        query = query.where(is_shared if shared else ~is_shared)
    with backend.database.begin_read_session() as session:
        query = ownership.filter_visible_datasets(session, query, caller)
        return paging.fetch_page(
            session, query, lambda record: _serialize_dataset(session, record, caller)
        )


@router.get("/built-in-datasets")
def list_built_in_datasets() -> list[BuiltInDataset]:
    """The data sets that a spec can name without an upload."""
    return [
        BuiltInDataset(name=name, target=entry.target, credit=entry.credit)
        for name, entry in CATALOG.items()
    ]


@router.get("/datasets/{dataset_id}", responses=DOWNLOAD_FAILED)
def get_dataset(dataset_id: DatasetId, backend: BackendDep, caller: CallerDep) -> Dataset:
    """Its columns, and how it was read."""
    record = datasets.find_dataset(backend, dataset_id, caller)
    with backend.database.begin_read_session() as session:
        return _serialize_dataset(session, record, caller)


@router.get(
    "/datasets/{dataset_id}/preview",
    responses=document_conflict("It is an array of images.") | NOT_OWNER | DOWNLOAD_FAILED,
)
def get_preview(dataset_id: DatasetId, backend: BackendDep, caller: CallerDep) -> Preview:
    """The first rows as they were parsed, without those that a run or a share has sealed."""
    return build_preview(backend, dataset_id, caller)


@router.delete(
    "/datasets/{dataset_id}", status_code=204, responses=document_conflict("It is shared.")
)
def delete_dataset(dataset_id: DatasetId, backend: BackendDep, caller: CallerDep) -> None:
    """Its runs keep their own copy of the rows until they are deleted too. Its ledger stays."""
    datasets.delete_dataset(backend, dataset_id, caller)
