"""Each user's limits on the rate of requests and on open requests, counted per API process."""

import math
import time
from collections import Counter
from collections.abc import Callable

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from heldout_api import problems
from heldout_core.errors import TooManyRequests
from heldout_core.settings import Settings

WINDOW_SECONDS = 60
# A request slightly over the rate is delayed, so a program that sends one at a time gets no 429.
MAX_DELAY_SECONDS = 0.1


class RateLimiter:
    """The generic cell rate algorithm: a token bucket that holds one minute's requests."""

    def __init__(self, per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_minute = per_minute
        self._clock = clock
        self._full_at: dict[str, float] = {}
        """When each user's bucket will be full again."""

    def admit_request(self, user: str) -> float:
        """Return the seconds by which to delay the request, or raise TooManyRequests."""
        now = self._clock()
        full_at = max(self._full_at.get(user, now), now) + WINDOW_SECONDS / self._per_minute
        delay = full_at - now - WINDOW_SECONDS
        if delay > MAX_DELAY_SECONDS:
            raise TooManyRequests(
                f"A user may send {self._per_minute:,} requests a minute. Wait and try again, or "
                "ask the administrator to raise HELDOUT_USER_REQUESTS_PER_MINUTE.",
                retry_seconds=math.ceil(delay),
            )
        self._full_at[user] = full_at
        return max(delay, 0)


class RequestLimitMiddleware:
    """Runs after authentication, and before the body is read. Public paths have no user."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._max_open_count = settings.user_open_requests
        self._rate_limiter = RateLimiter(settings.user_requests_per_minute)
        self._open_counts: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (caller := scope["state"]["caller"]) is None:
            await self._app(scope, receive, send)
            return
        try:
            delay = self._admit_request(caller.name)
        except TooManyRequests as error:
            await problems.build_error_response(error)(scope, receive, send)
            return
        self._open_counts[caller.name] += 1
        try:
            if delay:
                await anyio.sleep(delay)
            await self._app(scope, receive, send)
        finally:
            self._open_counts[caller.name] -= 1

    def _admit_request(self, user: str) -> float:
        if self._open_counts[user] >= self._max_open_count:
            raise TooManyRequests(
                f"A user may have {self._max_open_count:,} open requests, including event streams. "
                "Close some, or ask the administrator to raise HELDOUT_USER_OPEN_REQUESTS.",
                retry_seconds=1,
            )
        return self._rate_limiter.admit_request(user)
