"""Error pages, which replace problem details when a browser has navigated to the URL."""

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from heldout_api import problems
from heldout_api.pages.rendering import render_site_page
from heldout_api.pages.sign_in import render_sign_in_page
from heldout_core.access.accounts import CREATE_TOKEN_HINT

RETRYABLE_STATUSES = (429, 500, 503)


def add_error_pages(app: ASGIApp) -> ASGIApp:
    """Wraps the whole app, so that it also covers the errors of middleware."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or "text/html" not in Headers(scope=scope).get("accept", ""):
            await app(scope, receive, send)
            return
        problem_start: Message | None = None

        async def send_or_replace(message: Message) -> None:
            nonlocal problem_start
            if message["type"] == "http.response.start" and problems.is_problem(message):
                problem_start = message
            elif problem_start is None:
                await send(message)
            else:
                # A problem's body is one message.
                page = _render_problem(Request(scope), problems.parse_problem(message["body"]))
                for name, value in Headers(raw=problem_start["headers"]).items():
                    page.headers.setdefault(name, value)
                await page(scope, receive, send)

        await app(scope, receive, send_or_replace)

    return handle_request


def _render_problem(request: Request, problem: problems.Problem) -> Response:
    is_get = request.method == "GET"
    if problem.status == 401:
        path = request.scope["raw_path"] + b"?" + request.scope["query_string"]
        redirect_path = path.decode(errors="replace").removesuffix("?") if is_get else "/"
        # The other messages explain tokens to programs.
        message = problem.detail if CREATE_TOKEN_HINT in problem.detail else ""
        return render_sign_in_page(request, redirect_path, message)
    can_retry = is_get and problem.status in RETRYABLE_STATUSES
    page = render_site_page(request, "error.html", problem=problem, can_retry=can_retry)
    page.status_code = problem.status
    return page
