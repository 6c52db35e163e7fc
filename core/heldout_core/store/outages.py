"""Errors for a temporarily unavailable store, which are not caused by the request or task."""

import logging
import math
import time
from collections.abc import Callable

from heldout_core.errors import Unavailable

FREE_SPACE_HINT = "Delete runs or data sets, or free some space."
logger = logging.getLogger(__name__)


class Outage(Unavailable):
    """The message is shown to users, so addresses and paths belong only in `__cause__`."""


class AccessDenied(Outage):
    """The store is reachable and refuses the operation, so a retry alone will not help."""


def retry_on_outage[Result](
    operation: Callable[[], Result], retry_interval: float, timeout: float = math.inf
) -> Result:
    """Retry `operation` on Outage every `retry_interval` seconds, for up to `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return operation()
        except Outage as error:
            if time.monotonic() + retry_interval > deadline:
                raise
            logger.warning("Waiting. %s", format_with_cause(error))
            time.sleep(retry_interval)


def format_with_cause(error: Outage) -> str:
    """Append the underlying error to the message, for logs and terminal output."""
    cause = getattr(error.__cause__, "orig", error.__cause__)
    return f"{error} ({' '.join(str(cause).split())[:300]})" if cause else str(error)
