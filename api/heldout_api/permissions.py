"""Authorization. A route is restricted to administrators unless this module allows it."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from heldout_api.authentication import is_public
from heldout_core.access import ownership
from heldout_core.access.accounts import Caller
from heldout_core.errors import Forbidden

# These routes pass the caller to the services, which restrict access to the caller's resources.
USER_ROUTES = {
    "show_home_page",
    "show_dataset_page",
    "get_caller",
    "list_built_in_datasets",
    "upload_dataset",
    "list_datasets",
    "get_dataset",
    "get_preview",
    "reread_dataset",
    "delete_dataset",
    "get_ledger",
    "set_cap_on_looks",
    "create_run",
    "list_runs",
    "compare_runs",
    "compare_models",
    "list_models",
}


def requires_administrator(route_name: str, path: str) -> bool:
    """Whether the route is for administrators only. Run and model routes also allow the owner."""
    is_owned_resource = "{run_id}" in path or "{model_id}" in path
    return not (is_owned_resource or route_name in USER_ROUTES or is_public(path))


async def _get_caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


CallerDep = Annotated[Caller, Depends(_get_caller)]


async def authorize(request: Request) -> None:
    """Raise unless the caller may use the route and its run or model.

    A dependency of every route.
    """
    caller: Caller | None = request.state.caller
    if caller is None or caller.is_admin:
        return
    route, path_params = request.scope["route"], request.path_params
    database = request.app.state.backend.database
    if requires_administrator(route.name, route.path):
        raise Forbidden(f"{request.method} {route.path} needs an administrator's token.")
    if "run_id" in path_params:
        await run_in_threadpool(
            ownership.check_run_access, database, caller, [path_params["run_id"]]
        )
    if "model_id" in path_params:
        await run_in_threadpool(
            ownership.check_model_access, database, caller, path_params["model_id"]
        )
