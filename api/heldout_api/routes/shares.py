"""Sharing a data set with users."""

from typing import Annotated

from fastapi import APIRouter, Body

from heldout_api import examples
from heldout_api.dependencies import BackendDep, DatasetId
from heldout_api.permissions import CallerDep
from heldout_api.problems import DOWNLOAD_FAILED, document_conflict
from heldout_api.routes.datasets import Dataset, get_dataset
from heldout_core.services import sharing

router = APIRouter(prefix="/v1/datasets/{dataset_id}/share", tags=["users"])

CONFLICT_RESPONSES = document_conflict("These rows are shared already, with other test rows.")


@router.put("", responses=CONFLICT_RESPONSES | DOWNLOAD_FAILED)
def share_dataset(
    dataset_id: DatasetId,
    terms: Annotated[sharing.ShareTerms, Body(openapi_examples=examples.SHARES)],
    backend: BackendDep,
    caller: CallerDep,
) -> Dataset:
    """Let users run on it, with a fixed target and split and a cap on each user's looks."""
    sharing.share_dataset(backend, dataset_id, terms, caller)
    return get_dataset(dataset_id, backend, caller)


@router.delete("", status_code=204)
def unshare_dataset(dataset_id: DatasetId, backend: BackendDep) -> None:
    """Users can start no more runs on it. Their runs, looks and caps stay."""
    sharing.withdraw_share(backend, dataset_id)
