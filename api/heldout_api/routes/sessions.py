"""Signing in and out in a browser."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from heldout_api.authentication import COOKIE
from heldout_api.dependencies import BackendDep
from heldout_api.pages.sign_in import render_sign_in_page
from heldout_api.tables import build_json_response
from heldout_core.access import accounts
from heldout_core.errors import Unauthorized

router = APIRouter(include_in_schema=False)


@router.get("/sign-in")
def show_sign_in_page(request: Request) -> Response:
    return render_sign_in_page(request, "/")


@router.post("/sign-in")
def sign_in(
    request: Request,
    backend: BackendDep,
    token: Annotated[str, Form()],
    redirect_path: Annotated[str, Form(alias="wanted")] = "/",
) -> Response:
    """Set the cookie. The page's script also gets the CSRF token, which changes need."""
    is_script = request.headers.get("accept") == "application/json"
    try:
        accounts.authenticate(backend.database, token := token.strip())
    except Unauthorized as error:
        if is_script:
            raise
        return render_sign_in_page(request, redirect_path, error.message)
    # The "./" prefix prevents an open redirect to another host.
    location = f"./{redirect_path.lstrip('/')}"
    response: Response = RedirectResponse(location, 303)
    if is_script:
        csrf_token = accounts.derive_csrf_token(token)
        response = build_json_response({"location": location, "csrf_token": csrf_token})
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        COOKIE, accounts.derive_cookie(token), httponly=True, samesite="lax", secure=secure
    )
    return response


@router.post("/sign-out")
def sign_out() -> Response:
    response = RedirectResponse("./", 303)
    response.delete_cookie(COOKIE)
    return response
