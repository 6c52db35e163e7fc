"""Authentication. It runs before the body is read, so an unauthenticated client cannot upload."""

from contextlib import suppress
from functools import partial
from ipaddress import ip_address

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from heldout_api import problems
from heldout_core.access import accounts
from heldout_core.access.accounts import CREATE_TOKEN_HINT, LOCAL_CALLER, Caller
from heldout_core.errors import Forbidden, HeldoutError, InvalidInput, Unauthorized
from heldout_core.store.database import Database

COOKIE = "heldout_session"
CSRF_HEADER = "Heldout-CSRF-Token"
STATIC_PATH = "/static-offline-docs"
PUBLIC_PATHS = {"/health", "/docs", "/openapi.json", "/sign-in", "/sign-out"}
SAFE_METHODS = ("GET", "HEAD")
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def is_public(path: str) -> bool:
    """Whether `path` needs no token. Public paths reveal no user data."""
    return path in PUBLIC_PATHS or path.startswith(f"{STATIC_PATH}/")


class AuthenticationMiddleware:
    """Sets `request.state.caller`. `exposed` is true if the service listens beyond loopback."""

    def __init__(self, app: ASGIApp, database: Database, exposed: bool) -> None:
        self._app = app
        self._database = database
        self._exposed = exposed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                request.state.caller = await self._authenticate_request(request)
            except HeldoutError as error:
                handler = problems.build_error_response(error)
        await handler(scope, receive, send)

    async def _authenticate_request(self, request: Request) -> Caller | None:
        path: str = request.scope["path"]
        if "\0" in path or b"%00" in request.scope["query_string"]:
            raise InvalidInput("The URL has a NUL character. Remove it.")
        if is_public(path):
            error = None if self._exposed else _detect_non_local_request(request)
            if error and not await run_in_threadpool(accounts.has_accounts, self._database):
                raise error
            if request.method not in SAFE_METHODS and (
                error := _detect_cross_site_request(request)
            ):
                raise error
            return None
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        cookie = request.cookies.get(COOKIE)
        # Alone, the cookie authorizes only reads, since other sites can make a browser send it.
        if cookie and request.method not in SAFE_METHODS:
            csrf_token = request.headers.get(CSRF_HEADER, "")
            if not await run_in_threadpool(
                accounts.is_csrf_token_valid, self._database, cookie, csrf_token
            ):
                cookie = None
        # Event streams call this again, since a token can be revoked while they are open.
        request.state.authenticate = partial(accounts.authenticate, self._database, token, cookie)
        caller: Caller = await run_in_threadpool(request.state.authenticate)
        if caller is LOCAL_CALLER and self._exposed:
            raise Unauthorized(
                f"This service listens beyond loopback, so it needs a token. {CREATE_TOKEN_HINT}"
            )
        if caller is LOCAL_CALLER and (error := _detect_non_local_request(request)):
            raise error
        if not token and (error := _detect_cross_site_request(request)):
            raise error
        return caller


def _detect_non_local_request(request: Request) -> Forbidden | None:
    """Check Host against DNS rebinding, and reject proxies, which make any client appear local."""
    host = request.headers.get("host", "").lower()
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if is_loopback(hostname) and not any(header in request.headers for header in PROXY_HEADERS):
        return _detect_cross_site_request(request)
    return Forbidden(
        "Without tokens this service accepts requests only at localhost or 127.0.0.1, and not "
        f"through a proxy. Use that address, or a token. {CREATE_TOKEN_HINT}"
    )


def _detect_cross_site_request(request: Request) -> Forbidden | None:
    """Allow only link navigation from other sites. Scripts cannot forge these browser headers."""
    headers = request.headers
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    is_link = request.method in SAFE_METHODS and headers.get("sec-fetch-dest") == "document"
    if site is None:
        is_allowed = origin is None or origin.partition("://")[2] == headers.get("host")
    else:
        is_allowed = site in ("same-origin", "none") or is_link
    message = "A page from another origin sent this request. Use this service's own pages."
    return None if is_allowed else Forbidden(message)
