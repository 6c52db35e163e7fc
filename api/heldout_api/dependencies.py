"""Dependencies and types shared by routes: the backend, path ids and pagination."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request
from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from heldout_core.schema import ResponseModel
from heldout_core.store.backend import Backend


async def _get_backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


BackendDep = Annotated[Backend, Depends(_get_backend)]
DatasetId = Annotated[str, Path(description="The id of an upload, or a built-in name.")]
RunId = Annotated[str, Path(description="The run's id.")]
ModelId = Annotated[str, Path(description="A `model_id` from a run's results.")]


class Page[Item](ResponseModel):
    items: list[Item]
    """The items on this page."""
    total: int
    """The number of items on all pages."""
    limit: int
    """The maximum number of items on a page."""
    offset: int
    """The number of items before this page."""


class Paging:
    def __init__(
        self,
        limit: Annotated[int, Query(ge=1, le=500, description="Items on a page.")] = 50,
        offset: Annotated[int, Query(ge=0, le=10**9, description="Items to skip.")] = 0,
    ) -> None:
        self.limit = limit
        self.offset = offset

    def fetch_page[Item](
        self, session: Session, query: Select[Any], serialize_record: Callable[[Any], Item]
    ) -> Page[Item]:
        total_count = session.scalar(
            select(func.count()).select_from(query.order_by(None).subquery())
        )
        records = session.scalars(query.limit(self.limit).offset(self.offset)).all()
        items = [serialize_record(record) for record in records]
        return Page(items=items, total=total_count or 0, limit=self.limit, offset=self.offset)


PagingDep = Annotated[Paging, Depends()]
