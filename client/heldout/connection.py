"""The client's HTTP layer: requests, retries, pagination and event streams."""

import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx
from httpx_sse import EventSource

from heldout.errors import Refused, ServiceError, Unreachable

type Json = dict[str, Any]

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
RETRYABLE_ERRORS = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
MAX_ATTEMPTS = 3
# Long enough for the service to restart while an event stream is open.
MAX_RECONNECTS, RECONNECT_SECONDS = 30, 0.5
PAGE_SIZE = 500
RATE_LIMIT_TIMEOUT_SECONDS = 600


class Event(NamedTuple):
    id: int
    kind: str
    data: Json


def build_path(resource: str, identifier: str) -> str:
    return f"/v1/{resource}/{quote(identifier, safe='').replace('.', '%2E') or '-'}"


def parse_warnings(response: httpx.Response) -> list[str]:
    """A response that is a file has its warnings in a header."""
    return list(json.loads(response.headers.get("Heldout-Warnings", "[]")))


class Connection:
    def __init__(self, url: str, token: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        try:
            parsed_url = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise ServiceError(f"'{url}' is not a URL: {error}") from None
        if token and not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise ServiceError(
                "The token has spaces, control or non-ASCII characters. Check `token` or "
                "HELDOUT_TOKEN."
            )
        self._http = httpx.Client(
            base_url=parsed_url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(600, connect=5),
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=parsed_url.host not in LOOPBACK_HOSTS,
            # Loading certificates is slow, and plain HTTP without redirects has no use for them.
            verify=parsed_url.scheme != "http",
        )

    def close(self) -> None:
        self._http.close()

    def request_json(self, method: str, path: str, **options: Any) -> Json:
        return dict(self.request(method, path, **options).json())

    def create(self, path: str, **options: Any) -> Json:
        """POST with an Idempotency-Key, so that a retry cannot create a second resource."""
        return self.request_json(
            "POST", path, headers={"Idempotency-Key": secrets.token_hex()}, **options
        )

    def fetch_items(self, path: str, limit: int | None = None, **filters: str | None) -> list[Json]:
        """Fetch up to `limit` items of a paginated list."""
        items: list[Json] = []
        query = {name: value for name, value in filters.items() if value is not None}
        while limit is None or len(items) < limit:
            page_size = PAGE_SIZE if limit is None else min(PAGE_SIZE, limit - len(items))
            page = self.request_json(
                "GET", path, params=query | {"limit": page_size, "offset": len(items)}
            )
            items += page["items"]
            if len(items) >= page["total"]:
                break
        return items

    def request(
        self, method: str, path: str, stream: bool = False, **options: Any
    ) -> httpx.Response:
        request = self._http.build_request(method, path, **options)
        remaining_attempts = (
            MAX_ATTEMPTS if method == "GET" or "Idempotency-Key" in request.headers else 1
        )
        deadline = time.monotonic() + RATE_LIMIT_TIMEOUT_SECONDS
        while True:
            try:
                response = self._http.send(request, stream=stream)
                return _check_response(response)
            except Refused as error:
                delay = _get_retry_delay(response, error)
                if delay is None or time.monotonic() + delay > deadline:
                    raise
                time.sleep(delay)
            except httpx.TransportError as error:
                remaining_attempts -= 1
                if not isinstance(error, RETRYABLE_ERRORS) or not remaining_attempts:
                    raise self._build_unreachable_error(error) from error

    def stream_events(self, path: str, after: int = 0) -> Iterator[Event]:
        """Yield server-sent events until the server signals the end, reconnecting after errors."""
        # Reconnect only after a first successful connection.
        remaining_reconnects = 0
        while True:
            try:
                headers = {"Last-Event-ID": str(after)}
                with closing(self.request("GET", path, stream=True, headers=headers)) as response:
                    if response.status_code == httpx.codes.NO_CONTENT:
                        return
                    remaining_reconnects = MAX_RECONNECTS
                    for event in EventSource(response).iter_sse():
                        if event.data:
                            after = int(event.id)
                            yield Event(after, event.event, json.loads(event.data))
            except httpx.TransportError, Unreachable:
                if not remaining_reconnects:
                    raise
                remaining_reconnects -= 1
                time.sleep(RECONNECT_SECONDS)

    def _build_unreachable_error(self, error: Exception) -> Unreachable:
        return Unreachable(
            f"No Heldout service answers at {self.url} ({error}). `heldout serve` starts one."
        )


def _get_retry_delay(response: httpx.Response, error: Refused) -> int | None:
    """Return the seconds to wait after a 429, which has no effect and is safe to repeat.

    A full queue is reported at once, since it may take hours to drain.
    """
    if response.status_code != httpx.codes.TOO_MANY_REQUESTS or error.code == "too-many-runs":
        return None
    retry_after = response.headers.get("Retry-After", "")
    return max(int(retry_after), 1) if retry_after.isdecimal() else 1


def _check_response(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    if "problem+json" in response.headers.get("content-type", ""):
        raise Refused(response.json())
    detail = f"{response.url} answered {response.status_code} {response.reason_phrase}."
    raise Refused({"status": response.status_code, "detail": detail})
