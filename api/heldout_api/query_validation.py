"""Rejects unknown query parameters (422) and unknown ids in a query (404), on every route."""

from collections.abc import Callable

from fastapi import Request, params
from fastapi.concurrency import run_in_threadpool
from fastapi.dependencies.utils import get_flat_params

from heldout_api.dependencies import BackendDep
from heldout_core.access import id_checks
from heldout_core.access.accounts import Caller
from heldout_core.errors import InvalidInput, suggest_choice
from heldout_core.store.database import Database

# By parameter name, so that a new route with one of these parameters is checked too.
ID_CHECKS: dict[str, Callable[[Database, Caller, str], None]] = {
    "dataset": id_checks.check_dataset_id,
    "model_id": id_checks.check_model_id,
    "owner": id_checks.check_owner_name,
    "run_id": id_checks.check_run_id,
    "user": id_checks.check_user_name,
}


async def validate_query(request: Request, backend: BackendDep) -> None:
    """A dependency of every route. It runs after authentication and authorization."""
    if not request.query_params:
        return
    declared_names = [
        parameter.alias
        for parameter in get_flat_params(request.scope["route"].dependant)
        if isinstance(parameter.field_info, params.Query)
    ]
    for name in request.query_params:
        if name not in declared_names:
            suggestion = (
                suggest_choice(name, declared_names) if declared_names else "This route takes none."
            )
            raise InvalidInput(f"There is no such query parameter. {suggestion}", name[:100])
    for name, value in dict.fromkeys(request.query_params.multi_items()):
        # HTML forms and httpx send an unset filter as an empty value.
        if value and name in ID_CHECKS:
            await run_in_threadpool(ID_CHECKS[name], backend.database, request.state.caller, value)
