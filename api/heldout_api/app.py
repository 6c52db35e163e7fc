"""The FastAPI application."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from heldout_api import authentication, openapi, permissions, problems
from heldout_api.pages.errors import add_error_pages
from heldout_api.query_validation import validate_query
from heldout_api.request_limits import RequestLimitMiddleware
from heldout_api.routes import (
    accounts,
    artifacts,
    competitions,
    datasets,
    evaluations,
    events,
    external_jobs,
    health,
    ledgers,
    models,
    operations,
    pages,
    predictions,
    results,
    runs,
    sessions,
    shares,
    site,
    uploaded_models,
)
from heldout_api.run_watcher import RunWatcher
from heldout_api.uploads import ReaderQueue
from heldout_core import limits
from heldout_core.store.backend import Backend

DESCRIPTION = """\
Heldout tells you how well a model generalizes. [Its pages](./) take these steps without JSON.

1. **POST /v1/datasets** with your file, and copy the `id` from the response.
2. **POST /v1/runs** with `{"dataset": "<that id>", "target": "<a column>"}`, or with an example \
unchanged.
3. Open the run's report from [the list of runs](./). It comes from training and validation rows.
4. When you have chosen, spend the run's one **test evaluation**.

If you were given a token, press **Authorize** first.
"""


@asynccontextmanager
async def _manage_readers(app: FastAPI) -> AsyncIterator[None]:
    with app.state.reader_queue.pool.keep_warm():
        yield


def create_app(
    backend: Backend, exposed: bool, is_stopping: Callable[[], bool] = lambda: False
) -> ASGIApp:
    """Build the ASGI app.

    `is_stopping` lets event streams end cleanly when the server shuts down.
    """
    app = FastAPIOffline(
        title="Heldout",
        description=DESCRIPTION,
        version=version("heldout"),
        lifespan=_manage_readers,
        redoc_url=None,
        static_url=authentication.STATIC_PATH,
        dependencies=[Depends(permissions.authorize), Depends(validate_query)],
        max_body_size=limits.SPEC_BYTES,
        responses=problems.DEFAULT_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )
    app.state.backend, app.state.is_stopping = backend, is_stopping
    app.state.reader_queue = ReaderQueue(backend.settings)
    app.state.run_watcher = RunWatcher(backend.database, is_stopping)
    problems.register_error_handlers(app)
    # The middleware that is added last runs first.
    app.add_middleware(RequestLimitMiddleware, backend.settings)
    app.add_middleware(authentication.AuthenticationMiddleware, backend.database, exposed)
    for route_module in (
        datasets,
        runs,
        events,
        pages,
        results,
        artifacts,
        evaluations,
        external_jobs,
        models,
        predictions,
        uploaded_models,
        ledgers,
        shares,
        competitions,
        accounts,
        sessions,
        site,
        health,
        operations,
    ):
        app.include_router(route_module.router)
    generate_openapi = app.openapi
    app.openapi = cache(lambda: openapi.complete_document(generate_openapi()))  # type: ignore[method-assign]
    return operations.add_request_timing(add_error_pages(problems.add_size_limit_responses(app)))
