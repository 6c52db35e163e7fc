"""Errors that a user can correct. The API maps each class to an HTTP status."""

from collections.abc import Iterable
from difflib import get_close_matches

from heldout_core.formatting import format_list


class HeldoutError(Exception):
    """`message` states the cause and the correction. `field` is the path in the request."""

    code = "error"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.message = message
        self.field = field


class InvalidInput(HeldoutError):
    code = "invalid-input"


class Unauthorized(HeldoutError):
    code = "unauthorized"


class Forbidden(HeldoutError):
    code = "forbidden"


class NotFound(HeldoutError):
    code = "not-found"


class Sealed(NotFound):
    code = "sealed"


class Conflict(HeldoutError):
    code = "conflict"


class AlreadyEvaluated(Conflict):
    code = "already-evaluated"


class RunNotSucceeded(Conflict):
    code = "run-not-succeeded"


class LooksExhausted(Conflict):
    code = "looks-exhausted"


class LeaseExpired(Conflict):
    code = "lease-expired"


class NotTested(Conflict):
    code = "not-tested"


class TooManyRuns(HeldoutError):
    code = "too-many-runs"


class TooManyRequests(HeldoutError):
    code = "too-many-requests"

    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class StorageExceeded(HeldoutError):
    code = "storage-exceeded"


class Unavailable(HeldoutError):
    code = "unavailable"


def suggest_choice(invalid_name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices`, or else lists the first 25."""
    names = list(choices)
    names_by_casefold = {name.casefold(): name for name in names}
    if matches := get_close_matches(invalid_name[:100].casefold(), names_by_casefold, n=1):
        return f"Did you mean '{names_by_casefold[matches[0]]}'?"
    return f"Choose from: {format_list(names, 25)}."
