"""The sign-in form, which replaces the requested page for an unauthenticated browser."""

from fastapi import Request
from fastapi.responses import HTMLResponse

from heldout_api.pages.rendering import render_site_page
from heldout_api.problems import CHALLENGE


def render_sign_in_page(request: Request, redirect_path: str, message: str = "") -> HTMLResponse:
    response = render_site_page(
        request, "sign-in.html", redirect_path=redirect_path, message=message
    )
    response.status_code = 401
    response.headers.update(CHALLENGE)
    return response
